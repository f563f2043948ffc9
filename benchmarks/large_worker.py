"""One worker of the benchmarks of layouts: a large network under a `MeshStrategy`."""

import argparse
import json
import time
from pathlib import Path

import keras
import tensorflow as tf

import tfdist
from benchmarks import large_keras
from benchmarks.large_models import forget_peak, mib


class Watch(keras.callbacks.Callback):
    """Notes how long each update takes, and the peak memory of each phase."""

    LEAVES_WEIGHTS_ALONE = True

    def __init__(self, prints_updates: bool) -> None:
        super().__init__()
        self._prints_updates, self._idle = prints_updates, mib("VmRSS")
        self.seconds: list[float] = []
        self.peaks: dict[str, float] = {}
        forget_peak()

    def end_phase(self, name: str) -> None:
        self.peaks[name] = mib("VmHWM") - self._idle
        forget_peak()

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self._start, self._before = time.perf_counter(), self.model.distribute_strategy.bytes_sent

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        sent = self.model.distribute_strategy.bytes_sent - self._before
        if self._prints_updates:
            most = self.model.distribute_strategy.transport.largest(sent)
            if self.model.distribute_strategy.is_chief:
                print(self.model.count_params(), self._idle, most, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("layout", type=json.loads, help="the strategy's arguments, as JSON")
    parser.add_argument("task", choices=("race", "train", "checkpoint", "resume"))
    parser.add_argument("--policy", default="float32")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    task = options.task
    strategy = tfdist.MeshStrategy(**options.layout)
    keras.config.set_dtype_policy(options.policy)
    batches = tf.data.Dataset.from_tensors(large_keras.batch(options.model))
    watch = Watch(task == "race")
    with strategy.scope():
        model = large_keras.compiled(options.model)
    watch.end_phase("building")

    def fit(epochs: int, *callbacks: keras.callbacks.Callback) -> None:
        data = batches.repeat(10**6 if task == "race" else 4)
        model.fit(data, epochs=epochs, shuffle=False, verbose=0, callbacks=[watch, *callbacks])

    if task != "resume":
        fit(1)
        watch.end_phase("training")
    if task in ("checkpoint", "resume"):  # it saves while it trains on
        saving = tfdist.callbacks.Checkpoint(options.folder / "run", every=3, keep=1)
        fit(1 if task == "checkpoint" else 2, saving)
        watch.end_phase(f"training with a {task}")
    if task == "resume":
        model.save_weights(options.folder / "model.weights.h5")
        watch.end_phase("save_weights")
    report = {"peaks": watch.peaks, "seconds": watch.seconds}
    print(json.dumps(report | {"weights": model.count_params()}))


if __name__ == "__main__":
    main()
