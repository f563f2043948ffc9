"""One job of `benchmarks.real_size` on Keras: `model.fit` with stock layers.

After each update it prints the number of weights, and the MiB that it held when idle.
"""

import argparse
import contextlib
import itertools
import math
import os

from benchmarks.large_models import mib

#: The `limit` makes an update's multiplications in products of squares of this side.
_SIDE = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=("tfdist", "tensorflow", "jax", "limit"))
    parser.add_argument("model")
    parser.add_argument("policy")
    parser.add_argument("--xla", action="store_true", help="set `jit_compile=True`")
    options = parser.parse_args()
    os.environ["KERAS_BACKEND"] = "jax" if options.peer == "jax" else "tensorflow"
    import keras

    from benchmarks import large_keras

    scope, is_chief, batch = contextlib.nullcontext(), True, large_keras.batch(options.model)
    if options.peer in ("tfdist", "limit"):
        import tfdist

        strategy = tfdist.DataParallelStrategy()
        scope, is_chief = strategy.scope(), strategy.is_chief
    if options.peer == "jax":
        data = (batch for _ in itertools.count())
    else:
        import tensorflow as tf

        data = tf.data.Dataset.from_tensors(batch).repeat()
    keras.config.set_dtype_policy(options.policy)
    idle = mib("VmRSS")
    with scope:
        model = large_keras.compiled(options.model, jit_compile=options.xla or "auto")
    weights = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    if options.peer == "limit":
        square = tf.cast(tf.random.uniform([_SIDE, _SIDE]), model.compute_dtype)
        products = large_keras.operations(options.model, model) / strategy.size / (2 * _SIDE**2)
        whole, rest = divmod(round(products), _SIDE)
        for _ in range(10**4):
            for rows in [square] * whole + [square[:rest]]:
                tf.matmul(rows, square)
            strategy.transport.largest(0)  # the slower core sets the pace
            if is_chief:
                print(weights, idle, flush=True)

    class Report(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
            float(logs["loss"])  # JAX computes in the background
            if is_chief:
                print(weights, idle, flush=True)

    model.fit(data, steps_per_epoch=10**4, shuffle=False, verbose=0, callbacks=[Report()])


if __name__ == "__main__":
    main()
