"""A task that `tfdist.run` returns."""

import contextlib
import io
import os
import warnings
from unittest import mock

import keras

import tfdist
from tests.hub import tiny
from tests.support import oracle, workers


class RunTest(oracle.TestCase):
    @workers.extra_test
    def test_a_sharded_task_arrives_with_its_optimizer_and_without_noise(self):
        def train():
            with tfdist.FullyShardedStrategy(min_shard_size=0).scope():
                model = tiny.causal_lm()
                model.compile(keras.optimizers.SGD(0.25, momentum=0.5))
            model.fit(tiny.sentences(8), batch_size=4, shuffle=False, verbose=0)
            return model, model.get_weights()

        self.enter_context(mock.patch.dict(os.environ, TF_CPP_MIN_LOG_LEVEL="1"))  # its default
        with (
            contextlib.redirect_stderr(io.StringIO()) as errors,
            warnings.catch_warnings(record=True) as told,
        ):
            model, weights = tfdist.run(train, 2)[0]
        self.assertIdentical(model.get_weights(), weights)
        self.assertEqual((model.optimizer.momentum, int(model.optimizer.iterations)), (0.5, 2))
        self.assertTrue(model.optimizer.momentums[0].numpy().any())
        self.assertEmpty([each for each in told if each.category is UserWarning])
        self.assertEqual(errors.getvalue(), "")
        model.fit(tiny.sentences(4), shuffle=False, verbose=0)
