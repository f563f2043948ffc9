"""Small problems, and the oracle for them: plain Keras on one device with the whole batch."""

import contextlib
import functools

import keras
import numpy as np
import tensorflow as tf

import tfdist
from tests.support import workers

TOLERANCE = 1e-5


def table(rows, seed=0):
    """Rows of five features, each with one of three labels."""
    random = np.random.default_rng(seed)
    return random.normal(size=(rows, 5)).astype("float32"), random.integers(0, 3, rows)


def batched(data, size):
    options = tf.data.Options()
    options.autotune.enabled = False  # its thread can stall the oracle; see strategies/dataset.py
    return tf.data.Dataset.from_tensor_slices(data).batch(size).with_options(options)


def network(*middle):
    layers = keras.layers
    ends = layers.Dense(8, "tanh"), layers.Dense(3, "softmax", dtype="float32")
    return keras.Sequential([keras.Input((5,)), ends[0], *middle, ends[1]])


def sgd(**options):
    """Unlike Adam, it shows a gradient that is wrong by a constant factor."""
    return keras.optimizers.SGD(0.1, momentum=0.9, **options)


def compiled(build, optimizer, loss="sparse_categorical_crossentropy", **options):
    """`build()` from the same initial weights each time. `optimizer` is a function too."""
    with workers.keeping_kernels():
        keras.utils.set_random_seed(1)
    model = build()
    model.compile(optimizer(), loss, **options)
    return model


def reference(build=network, optimizer=sgd, *args, **options):
    """Runs eagerly, which for a few small batches is quicker than tracing."""
    return compiled(build, optimizer, *args, **{"run_eagerly": True, **options})


def fit(loop, model, data, *, updates=None, epochs=1, **options):
    """Trains through `model.fit` or `tfdist.fit`. `updates` is their number in one epoch."""
    if loop == "model.fit":
        return model.fit(data, epochs=epochs, shuffle=False, verbose=0, **options).history
    return tfdist.fit(model, data, steps=updates * epochs, eval_every=updates, **options).history


def through(*loops):
    """Runs `test(self, loop)` with each of `loops`: `tfdist.fit` on 2 workers, `model.fit` on 3.

    The whole matrix has both loops, and `model.fit` on 2 workers as well.
    """
    sizes = {"tfdist.fit": 2, "model.fit": 3}
    others = [(size, loop) for loop, size in sizes.items() if loop not in loops]
    return workers.on_each(
        *((sizes[loop], loop) for loop in loops), *workers.extra(*others, (2, "model.fit"))
    )


through_both_loops = through("tfdist.fit", "model.fit")


def state(model):
    """The weights, and the variables of the plain optimizer."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    return [np.asarray(v.numpy(), "float64") for v in (*model.weights, *optimizer.variables)]


@functools.cache
def mirrored():
    """The stock strategy. Two of them in one process would share their collectives' keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@contextlib.contextmanager
def policy(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


class TestCase(workers.TestCase):
    def distributed(self, build=network, optimizer=sgd, *args, **options):
        with self.strategy.scope():
            return compiled(build, optimizer, *args, **options)

    def assertSame(self, ours, theirs):
        self.assertAllClose(ours, theirs, rtol=0, atol=TOLERANCE)

    def assertSameState(self, model, ref):
        self.assertSame(state(model), state(ref))

    def assertIdentical(self, ours, theirs):
        self.assertAllClose(ours, theirs, rtol=0, atol=0)

    def assertTrainsLike(self, loop, model, data, ref, whole, epochs=2, **options):
        """`model` on `data` ends where `ref` does on the batches `whole`, with the same history."""
        start = ref.get_weights()
        expected = fit("model.fit", ref, whole, epochs=epochs, **options)
        updates = int(ref.optimizer.iterations) // epochs
        history = fit(loop, model, data, updates=updates, epochs=epochs, **options)
        self.assertSameState(model, ref)
        self.assertSame(history, expected)
        self.assertSameOnAllWorkers(history, model.get_weights())
        if start:
            self.assertNotAllClose(ref.get_weights(), start, atol=100 * TOLERANCE)
