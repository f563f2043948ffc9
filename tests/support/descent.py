"""Drives an optimizer with gradients that a test works out in NumPy."""

import keras
import numpy as np
import tensorflow as tf

from tests.support import oracle
from tfdist.optimizers.local import LocalMethod
from tfdist.optimizers.wrapper import find

#: The bytes of a message's weight, which counts as payload.
WEIGHT = 4


class Echo(keras.Optimizer):
    """Makes each variable the gradient that it is given."""

    def __init__(self):
        super().__init__(learning_rate=1.0)

    def update_step(self, gradient, variable, learning_rate):
        self.assign(variable, gradient)


class Descent:
    """One worker's variables and optimizer. `make` returns the latter."""

    def __init__(self, strategy, make, *starts, dtype="float64", traced=False):
        self._strategy, self._dtype = strategy, dtype
        with strategy.scope():
            self.variables = [keras.Variable(np.array(s, dtype), dtype=dtype) for s in starts]
            self.optimizer = strategy.wrap(make())
            self.optimizer.build(self.variables)
        self._method = find(self.optimizer, LocalMethod)
        self._apply = tf.function(self._apply, autograph=False) if traced else self._apply

    @property
    def own(self):
        """This worker's first variable."""
        if self._method:
            self._method.use_local()
        return self.variables[0].numpy()

    @property
    def consensus(self):
        self.optimizer.finalize_variable_values(self.variables)
        return self.variables[0].numpy()

    def give(self, *gradients):
        """Updates with the gradients of this worker's mean loss, and returns `own`."""
        if self._method:
            self._method.use_local()
        shares = [np.asarray(g, "float64") / self._strategy.size for g in gradients]
        self._apply([tf.constant(share, self._dtype) for share in shares])
        return self.own

    def descend(self, gradient, steps=1):
        for _ in range(steps):
            self.give(gradient(self.own))
        return self

    def _apply(self, gradients):
        self._strategy.run(lambda: self.optimizer.apply(gradients, self.variables))


class TestCase(oracle.TestCase):
    def counted(self, work, count=None):
        """The bytes that all workers send during `work`."""
        count = count or (lambda: self.strategy.bytes_sent)
        before = count()
        work()
        return sum(self.everyones(count() - before))

    def stacked(self, mine):
        return np.array(self.everyones(np.asarray(mine).tolist()))

    def assertNear64(self, ours, theirs):
        """Keras keeps the learning rate in float32, whatever the weights are."""
        self.assertAllClose(ours, theirs, rtol=1e-6, atol=1e-7)
