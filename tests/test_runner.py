"""`tfdist.run`, from this process and from a real Jupyter kernel, and the tutorial."""

import contextlib
import io
import os
import re
import shutil
import threading
import time
from pathlib import Path

import keras
import nbclient
import nbformat
from jupyter_client import manager

import tfdist
from tests.support import commands, oracle, workers
from tfdist.errors import UsageError, WorkerError

CELLS = """
import os, time, keras, numpy as np, tensorflow as tf, tfdist

@tf.function
def halve(x):
    if tf.reduce_sum(x) > 1e9:  # AutoGraph needs this cell's source
        x = -x
    return x / 2

class Halved(keras.Layer):
    def call(self, x):
        return halve(x)

def loss(labels, outputs):
    return keras.ops.mean((outputs - labels) ** 2, -1)

def build():
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), Halved()])
    model.compile(keras.optimizers.SGD(0.1), loss)
    return model

x, y = np.random.default_rng(0).normal(size=(2, 16, 4)).astype("float32")
ref = build()
expected = ref.fit(x[:, :3], y, batch_size=8, shuffle=False, verbose=0).history

def train(rows, *, verbose):
    with (strategy := tfdist.FullyShardedStrategy(min_shard_size=0)).scope():
        model = build()
    history = model.fit(x[:, :3], y, batch_size=rows, shuffle=False, verbose=verbose)
    return strategy.rank, model, history

(first, model, history), (second, *_) = tfdist.run(train, 2, args=[8], kwargs={"verbose": 1})
assert (first, second) == (0, 1) and type(model.layers[1]) is Halved
np.testing.assert_allclose(model(x[:, :3]), ref(x[:, :3]), atol=1e-6)
np.testing.assert_allclose(history.history["loss"], expected["loss"], atol=1e-6)
model.fit(x[:, :3], y, verbose=0)
# ---
class Oops(Exception):
    pass

def fail():
    from tfdist.runtime import cluster
    if cluster.detect().rank == 1:
        raise Oops("on the second")
    time.sleep(100)

tfdist.run(fail, 2)
# ---
tfdist.run(lambda: print("asleep") or time.sleep(200), 2)
"""


class KernelTest(workers.TestCase):
    def test_a_result_an_exception_an_interrupt_and_no_process_left(self):
        kernel, client = manager.start_new_kernel(
            cwd=str(commands.ROOT), env=commands.environment()
        )
        self.addCleanup(kernel.shutdown_kernel, now=True)
        self.addCleanup(client.stop_channels)
        pid, printed, started = kernel.provisioner.pid, [], []

        def note(message):
            printed.append(message["content"].get("text", ""))
            if "".join(printed).count("asleep") == 2 and not started:
                started.extend(commands.descendants(pid))
                kernel.interrupt_kernel()

        result, failure, interrupt = (
            client.execute_interactive(cell, timeout=150, output_hook=note, stop_on_error=False)[
                "content"
            ]
            for cell in CELLS.split("# ---")
        )
        self.assertEqual(result["status"], "ok", "\n".join(result.get("traceback", ())))
        self.assertRegex("".join(printed), r"2/2.* loss: ")
        self.assertEqual((failure["ename"], failure["evalue"]), ("Oops", "on the second"))
        self.assertRegex("".join(failure["traceback"]), r"(?s)on rank 1.* in fail.*raise Oops")
        self.assertEqual(interrupt["ename"], "KeyboardInterrupt")
        self.assertGreater(len(started), 4)
        commands.wait_until(lambda: not any(map(commands.is_running, started)), 10)

    @workers.extra_test
    def test_the_tutorial_runs(self):
        notebook = nbformat.read(commands.ROOT / "docs/tutorial.ipynb", 4)
        client = nbclient.NotebookClient(
            notebook, timeout=300, resources={"metadata": {"path": self.folder}}
        )
        client.execute(env=commands.environment(PYTHONPATH=str(commands.ROOT)))


class RunTest(oracle.TestCase):
    def setUp(self):
        super().setUp()
        self.printed = self.enter_context(contextlib.redirect_stdout(io.StringIO()))

    def test_a_closure_with_variables_and_text_in_any_script(self):
        word = "größer ✓"

        def work():
            print(word, end="")
            time.sleep(os.environ["PMI_RANK"] == "0")  # so the others print in the chief's line
            print()
            return os.environ["MINE"] + os.environ["PMI_RANK"]

        self.assertEqual(tfdist.run(work, 3, env={"MINE": "a"}), ["a0", "a1", "a2"])
        self.assertEqual(
            sorted(self.printed.getvalue().splitlines()), [f"[1] {word}", f"[2] {word}", word]
        )

    def test_a_worker_that_dies_or_leaves_is_named(self):
        with self.assertRaisesRegex(WorkerError, "rank 0 was killed by signal 9"):
            tfdist.run(lambda: os.kill(os.getpid(), 9), 1)
        with self.assertRaisesRegex(WorkerError, "Rank 0 exited before"):
            tfdist.run(lambda: os._exit(0), 1)
        with self.assertRaisesRegex(TypeError, "cannot pickle"):
            tfdist.run(threading.Lock, 1)

    def test_bad_arguments(self):
        lock = threading.Lock()
        for function, count, message in (
            (None, 2, "takes a function"),
            (print, 0, "`nproc` must be"),
            (print, 1000, "up to 256"),
            (lambda: lock, 2, "cannot be sent .* inside it"),
        ):
            with self.assertRaisesRegex(UsageError, message):
                tfdist.run(function, count)

    @workers.extra_test
    def test_a_model_whose_classes_are_the_functions_own_with_our_wrappers(self):
        def train():
            class Twice(keras.Layer):
                def call(self, x):
                    return 2 * x

            class Constant(keras.optimizers.schedules.LearningRateSchedule):
                def __call__(self, step):
                    return 0.1

                def get_config(self):
                    return {}

            def halved(x):
                return x / 2

            def penalty(w):
                return keras.ops.sum(w * w) / 100

            with tfdist.DataParallelStrategy().scope():
                optimizer = tfdist.optimizers.Shard(keras.optimizers.SGD(Constant()))
                dense = keras.layers.Dense(4, halved, kernel_regularizer=penalty)
                model = oracle.compiled(lambda: oracle.network(Twice(), dense), lambda: optimizer)
            model.fit(*oracle.table(8), verbose=0)
            return model, model.predict(oracle.table(3)[0], verbose=0)

        for model, outputs in tfdist.run(train, 2):
            self.assertAllClose(model(oracle.table(3)[0]), outputs)

    @workers.extra_test
    def test_a_model_that_keras_cannot_load_is_kept(self):
        def build():
            class Fussy(keras.layers.Dense):
                @classmethod
                def from_config(cls, config):
                    raise ValueError("not this way")

            keras.utils.set_random_seed(1)
            return oracle.network(Fussy(3))

        with self.assertRaisesRegex(UsageError, "kept as") as caught:
            tfdist.run(build, 1)
        path = Path(re.search(r"kept as (\S+)\. ", str(caught.exception))[1])
        self.addCleanup(shutil.rmtree, path.parent)
        expected = (model := build()).get_weights()
        model.set_weights([0 * weight for weight in expected])
        model.load_weights(path)
        self.assertIdentical(model.get_weights(), expected)
