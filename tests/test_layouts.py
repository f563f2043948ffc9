"""Layouts say where variables are, and `gather` puts them together again."""

import contextlib
import io
import re
import time
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import network, sgd, table
from tests.test_pipeline import stack, state_of
from tests.test_shard import Anchored, saved
from tests.test_wrappers import weights
from tfdist.comm import ProcessGroup
from tfdist.compression import TopK
from tfdist.errors import UsageError
from tfdist.optimizers import Accumulate, Compress, LocalSGD, Shard, accumulate, storage


class Momentum(keras.Optimizer):
    """Its slots are made from shapes alone."""

    is_element_wise = True

    def __init__(self):
        super().__init__(0.1)

    def build(self, variables):
        super().build(variables)
        self.velocities = [self.add_variable(variable.shape) for variable in variables]

    def update_step(self, gradient, variable, rate):
        velocity = self.velocities[self._get_variable_index(variable)]
        velocity.assign(0.9 * velocity + gradient)
        variable.assign_sub(rate * velocity)


class Summing(keras.optimizers.SGD):
    """Its slots are not used by `update_step`."""

    def build(self, variables):
        super().build(variables)
        self.sums = [self.add_variable(variable.shape) for variable in variables]

    def _backend_update_step(self, gradients, variables, rate):
        super()._backend_update_step(gradients, variables, rate)
        for gradient, variable in zip(gradients, variables, strict=True):
            self.sums[self._get_variable_index(variable)].assign_add(gradient)


class LayoutTest(oracle.TestCase):
    @workers.on(4)
    @workers.extra_test
    def test_layout_of_and_summary(self):
        strategy = tfdist.MeshStrategy(stages=2, micro_batches=2, splits=["m"], timeout=120)
        with strategy.scope():
            model = oracle.compiled(stack, lambda: Accumulate(Shard(sgd()), 2))
        before = strategy.bytes_sent
        oracle.fit("model.fit", model, oracle.batched(table(16), 8))
        sent, stage = strategy.bytes_sent - before, strategy.stage

        kernel = strategy.layout_of(model.get_layer("a").kernel)
        self.assertEqual((kernel.shape, kernel.stages), ((5, 4), (0,)))
        self.assertEqual((kernel.local_size, kernel.is_replicated), ([20, 0][stage], True))
        slots = list(map(strategy.layout_of, model.optimizer.inner_optimizer.momentums))
        self.assertEqual([slot.shape for slot in slots], [tuple(w.shape) for w in model.weights])
        self.assertFalse(any(slot.is_replicated for slot in slots))
        self.assertEqual(self.everyones(sum(slot.local_size for slot in slots)), [12, 18, 12, 17])

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            strategy.summary(model)
        self.assertEqual(bool(printed.getvalue()), strategy.is_chief)
        text = self.everyones(printed.getvalue())[0]
        self.assertIn("data=2 x stages=2, 4 workers", text)
        self.assertRegex(text, r"\nm +20 +on stage 1\n")
        row = re.search(rf"\n{stage} +(\d+) B +(\d+) B +(\d+) B +(\d+) B", text)
        held, _, gradients, activations = map(int, row.groups())
        self.assertEqual(held, 4 * [24, 35][stage])
        self.assertNear(sent, gradients + 8 * activations, 16)  # the weight and the rows travel too

    @workers.on(1)
    def test_one_worker_holds_everything(self):
        strategy = tfdist.MeshStrategy()
        with strategy.scope():
            model, unbuilt = network(), keras.Sequential([keras.layers.Dense(2)])
        layout = strategy.layout_of(model.weights[0])
        self.assertEqual((layout.shape, layout.local_size, layout.stages), ((5, 8), 40, None))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            strategy.summary(model)
        self.assertRegex(printed.getvalue(), r"(?s)48 +replicated.*300 B +not built yet +0 B")
        self.assertRaisesRegex(UsageError, "Build it", strategy.summary, unbuilt)

    @workers.on(2)
    def test_every_slot_has_its_weight(self):
        for wrap in (lambda inner: inner, Shard, lambda inner: Compress(inner, TopK(0.5))):
            with self.strategy.scope():
                variables = weights()[:3]
                (optimizer := wrap(keras.optimizers.Adafactor())).build(variables)
            owners, state = storage.slot_owners(optimizer), state_of(optimizer)
            self.assertEqual(
                {key for key in state if np.ndim(state[key]) and "layout" not in key}, set(owners)
            )
            for key, weight in owners.items():
                self.assertContainsSubset(
                    state[key].shape[key.startswith("workers") :], weight.shape
                )

    @workers.on(2)
    def test_a_scalar_for_each_variable_is_saved_right_after_a_resume(self):
        def built(variables, wrap, store=None):
            (optimizer := wrap(Anchored())).build(variables)
            if store:
                optimizer.load_own_variables(store)
            return optimizer

        with self.strategy.scope():
            ours = weights()[:3]
        plain, store = built(theirs := weights()[:3], lambda inner: inner), None
        for _ in range(2):
            with self.strategy.scope():
                optimizer = built(ours, Shard, store)
            self.strategy.run(optimizer.apply, args=([tf.ones(v.shape) for v in ours], ours))
            plain.apply([tf.fill(v.shape, 2.0) for v in theirs], theirs)
            store = state_of(optimizer)
        self.assertSame(saved(optimizer), saved(plain))

    @workers.on(2)
    def test_saving_sends_one_message_however_many_slots_there_are(self):
        with self.strategy.scope():
            variables = [keras.Variable(np.ones((9, 9), "float32")) for _ in range(20)]
            (optimizer := Shard(keras.optimizers.Adam())).build(variables)
        stock = ProcessGroup.allgather
        with mock.patch.object(ProcessGroup, "allgather", autospec=True, side_effect=stock) as sent:
            self.assertLen(saved(optimizer), 42)
        self.assertEqual(sent.call_count, 1)

    @workers.on_each((2, 0.5, 1), *workers.extra((3, 120, 25)))
    @workers.extra_test
    def test_e9_the_chief_may_be_late_to_a_save(self, timeout, delay):
        for wrap in (Shard, lambda inner: Accumulate(inner, 4), lambda inner: LocalSGD(inner, 4)):
            model = self.distributed(network, lambda wrap=wrap: wrap(sgd()), run_eagerly=True)
            model.train_on_batch(*table(6))
            time.sleep(delay * self.strategy.is_chief)
            with self.timeout(timeout):
                late = state_of(model.optimizer)
            self.assertIdentical(late, state_of(model.optimizer))

    @workers.on(2)
    def test_slots_that_are_not_made_from_their_weights_are_saved_whole(self):
        for kind in (Momentum, Summing):
            model = self.distributed(network, lambda kind=kind: Shard(kind()), run_eagerly=True)
            ref = oracle.reference(network, kind)
            for each in (model, ref):
                each.train_on_batch(*table(6))
            self.assertSame(saved(model.optimizer), saved(ref.optimizer))

    @workers.on_each((2, True), *workers.extra((2, False)))
    def test_a_stage_without_gradients_keeps_its_averages_and_counters(self, is_built_outside):
        def build():
            return stack(
                keras.layers.Lambda(tf.stop_gradient, (4,)), keras.layers.Dense(4, name="m")
            )

        def nadam():
            return keras.optimizers.Nadam(0.1, use_ema=True, ema_overwrite_frequency=2)

        strategy, optimizer = tfdist.MeshStrategy(stages=2, splits=["m"], timeout=120), nadam()
        with strategy.scope():
            keras.utils.set_random_seed(1)
            model = build()
        if is_built_outside:
            optimizer.build(model.trainable_variables)
        model.compile(optimizer, "sparse_categorical_crossentropy")
        ref = oracle.reference(build, nadam)
        for each in (model, ref):
            oracle.fit("model.fit", each, oracle.batched(table(12), 4))
        self.assertSame(model.get_weights(), ref.get_weights())
        self.assertSame(state_of(model.optimizer), state_of(ref.optimizer))

    @workers.on(2)
    def test_a_pipeline_compresses_no_sparse_gradient(self):
        def build():
            ends = keras.layers.Embedding(9, 4), keras.layers.Dense(9, "softmax", name="z")
            return keras.Sequential([keras.Input((6,), dtype="int32"), *ends])

        x = np.arange(24).reshape(4, 6) % 9
        with tfdist.MeshStrategy(stages=2, splits=["z"], timeout=120).scope():
            model = oracle.compiled(build, lambda: Compress(sgd(), TopK(0.1)))
        ref = oracle.reference(build)
        for each in (model, ref):
            each.train_on_batch(x, x[::-1])
        self.assertSame(model.get_weights()[0], ref.get_weights()[0])

    @workers.on(2)
    def test_a_checkpoint_with_an_open_window_resumes(self):
        def trained(*callbacks):
            model = self.distributed(network, lambda: Accumulate(sgd(), 2), run_eagerly=True)
            oracle.fit("model.fit", model, oracle.batched(table(24), 4), callbacks=list(callbacks))
            return model.get_weights()

        stop = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: setattr(stop.model, "stop_training", batch == 2)
        )
        trained(stop, tfdist.callbacks.Checkpoint(self.folder))
        self.assertSame(trained(tfdist.callbacks.Checkpoint(self.folder)), trained())

    @workers.on(2)
    def test_a_lone_save_in_mid_window_ends_long_before_the_timeout(self):
        model = self.distributed(network, lambda: Accumulate(sgd(), 4), run_eagerly=True)
        model.train_on_batch(*table(6))
        if self.strategy.is_chief:
            self.enter_context(mock.patch.object(accumulate, "_IDLE_SECONDS", 0.5))
            with self.assertRaisesRegex(UsageError, "is collective.* within 0.5 s"):
                state_of(model.optimizer)
        tfdist.collectives.barrier()
