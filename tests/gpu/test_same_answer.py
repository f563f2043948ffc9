"""What runs on GPUs over NCCL ends where it does on CPUs over MPI, which has its own oracles."""

import contextlib
import copy
import functools
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfdist
from tests import test_tensor
from tests.gpu import stand_in, support
from tests.support import oracle, workers
from tests.support.oracle import sgd
from tests.support.workers import extra
from tfdist import compression, optimizers
from tfdist.check import collectives
from tfdist.sharding.layout import held, local


def plain_sgd():
    return keras.optimizers.SGD(0.1)


def compressed(kind, *args, **options):
    return lambda: optimizers.Compress(plain_sgd(), kind(*args, **options))


WRAPPERS = {
    "LossScale(Accumulate)": lambda: optimizers.LossScale(optimizers.Accumulate(sgd(), 2)),
    "Shard": lambda: optimizers.Shard(keras.optimizers.AdamW(0.01, global_clipnorm=0.5)),
    "TopK": compressed(compression.TopK, 0.2, momentum=0.5, warmup_steps=1),
    "Float16": compressed(compression.Float16),
    "BiSparse": compressed(compression.BiSparse, 0.2, min_size=10),
    "BFloat16": compressed(compression.BFloat16),
    "PowerSGD": compressed(compression.PowerSGD, 1, dense_steps=1),
    "MPQ": compressed(compression.MPQ, 0.2, min_size=10),
    "LocalSGD": lambda: optimizers.LocalSGD(sgd(), 2, warmup_steps=1),
    "DiLoCo": lambda: optimizers.DiLoCo(sgd(), 2),
    "EASGD": lambda: optimizers.EASGD(plain_sgd(), 0.2),
    "EASGD in turn": lambda: optimizers.EASGD(plain_sgd(), 0.2, mode="round_robin"),
    "DANE": lambda: optimizers.DANE(plain_sgd(), 2, 0.1),
    "ADMM": lambda: optimizers.ADMM(plain_sgd(), 2, 0.1),
    "Shard(LARS)": lambda: optimizers.Shard(optimizers.LARS(0.5)),
}

HIERARCHIES = {
    "sync": {},
    "compressed": {"between": compression.Float16(), "relay": True},
    "periodic": {"mode": "periodic", "period": 1, "global_period": 2},
}


sharding = functools.partial(tfdist.FullyShardedStrategy, min_shard_size=0)


def deep():
    return oracle.network(*(layers.Dense(8, "tanh") for _ in range(5)))


def text():
    """Masks, sparse gradients, and int32 tensors that pass from stage to stage."""
    tokens = keras.Input((None,), dtype="int32")
    hidden = layers.Embedding(20, 4, mask_zero=True)(tokens)
    hidden = layers.GlobalAveragePooling1D()(layers.Dense(4, "tanh")(hidden))
    again = layers.GlobalAveragePooling1D()(layers.Embedding(20, 4)(tokens))
    return keras.Model(tokens, layers.Dense(3, "softmax")(layers.add([hidden, again])))


def sentences(rows):
    random = np.random.default_rng(0)
    return random.integers(0, 20, (rows, 6), "int32"), random.integers(0, 3, rows)


def devices(model):
    return {local(w).device.split(":")[-2] for w in held(model.weights)}


class SameAnswerTest(oracle.TestCase):
    def trained(self, strategy, build, optimizer, table, loop):
        data = oracle.batched(table(29), 12)  # the last batch is short
        with strategy.scope():
            model = oracle.compiled(build, optimizer, metrics=["accuracy"])
        start = model.get_weights()
        history = oracle.fit(loop, model, data, updates=3, epochs=2)
        self.assertNotAllClose(model.get_weights(), start, atol=100 * oracle.TOLERANCE)
        return model, [history, model.get_weights()]

    def assertAsOnCpus(
        self,
        strategy=tfdist.DataParallelStrategy,
        build=oracle.network,
        optimizer=sgd,
        table=oracle.table,
        loop="model.fit",
    ):
        train = functools.partial(self.trained, build=build, optimizer=optimizer, table=table)
        before = stand_in.counts()
        model, ours = train(strategy(transport="tensorflow"), loop=loop)
        self.assertGreater((stand_in.counts() - before).nccl_calls, 0)
        self.assertEqual(devices(model), {"GPU"})
        with tf.device("CPU:0"):
            before = stand_in.counts()
            model, theirs = train(strategy(transport="mpi"), loop=loop)
        self.assertEqual((stand_in.counts() - before).nccl_calls, 0)
        self.assertEqual(devices(model), {"CPU"})
        self.assertSame(ours, theirs)
        self.assertSameOnAllWorkers(ours)

    @support.on(3, *extra(2))
    def test_every_collective_in_every_dtype(self):
        self.assertTrue(self.strategy.transport.keeps_on_device)
        for name, check in collectives.CHECKS.items():
            finding = check(self.strategy.transport)
            self.assertTrue(finding.is_right, f"{name}: {finding.text}")

    @support.on(3)
    def test_a_reduce_scatter_that_fails_its_trial_is_not_used(self):
        group = copy.copy(self.strategy.transport)
        self.assertTrue(group._has_reduce_scatter)

        def wrong(input, **options):
            return input[:1]

        wrong.__name__ = tf.raw_ops.CollectiveReduceScatterV2.__name__
        with mock.patch.object(tf.raw_ops, "CollectiveReduceScatterV2", wrong):
            group._has_reduce_scatter = group._try_reduce_scatter()
            self.assertAllEqual(
                group.reduce_scatter(tf.range(3.0) + self.rank), [3 * self.rank + 3]
            )

    @support.on(3)
    def test_empty_tensors(self):
        calls = tfdist.collectives
        for call in (calls.allreduce, calls.reduce_scatter, calls.allgather, calls.alltoall):
            self.assertEqual(call(tf.zeros([0, 2])).shape, [0, 2])

    @support.in_turn(*WRAPPERS)
    def test_wrappers(self, name):
        self.assertAsOnCpus(optimizer=WRAPPERS[name])

    @support.in_turn(*HIERARCHIES)
    def test_hierarchies(self, name):
        options = HIERARCHIES[name]
        self.assertAsOnCpus(functools.partial(tfdist.HierarchicalStrategy, 1, **options))

    @support.in_turn("gpipe", "1f1b", "zero_bubble", "interleaved", "sequential")
    def test_pipelines(self, schedule):
        options = {
            "chunks": 2 if schedule == "interleaved" else 1,
            "recompute": schedule == "gpipe",
        }
        pipeline = functools.partial(tfdist.PipelineStrategy, self.size, 6, schedule, **options)
        self.assertAsOnCpus(pipeline, deep)

    @support.in_turn("LossScale(Accumulate)", "Shard(LARS)")
    def test_fully_sharded(self, name):
        self.assertAsOnCpus(sharding, deep, WRAPPERS[name])

    @support.in_turn("LossScale(Accumulate)", "Shard(LARS)")
    def test_tensor_parallel(self, name):
        def build():
            model = test_tensor.transformer()
            return keras.Model(model.input, layers.Softmax()(model.output))

        sliced = functools.partial(tfdist.MeshStrategy, tensor=self.size, min_shard_size=0)
        self.assertAsOnCpus(sliced, build, WRAPPERS[name], test_tensor.tokens)

    @workers.extra_test
    @support.on(4)
    def test_tensor_parallel_beside_other_axes(self):
        for others in ({"fsdp": 2}, {"stages": 2, "micro_batches": 2}):
            mix = functools.partial(tfdist.MeshStrategy, tensor=2, min_shard_size=0, **others)
            self.assertAsOnCpus(mix, deep)

    @support.in_turn("a pipeline", "replicas", "shards")
    def test_embeddings(self, layout):
        pipeline = functools.partial(tfdist.PipelineStrategy, self.size, 2)
        kinds = {
            "a pipeline": pipeline,
            "replicas": tfdist.DataParallelStrategy,
            "shards": sharding,
        }
        self.assertAsOnCpus(kinds[layout], text, table=sentences)

    @support.in_turn("tfdist.fit")
    def test_synchronized_batch_norm(self, loop):
        def build():
            return oracle.network(layers.BatchNormalization(synchronized=True))

        self.assertAsOnCpus(build=build, loop=loop)

    @support.in_turn("Shard", *extra("LossScale(Accumulate)"))
    def test_a_run_on_gpus_is_resumed_on_cpus_and_back(self, name):
        data = oracle.batched(oracle.table(48), 12)

        def fit(transport, epochs, folder):
            on_cpu = tf.device("CPU:0") if transport == "mpi" else contextlib.nullcontext()
            with on_cpu:
                with tfdist.DataParallelStrategy(transport).scope():
                    model = oracle.compiled(oracle.network, WRAPPERS[name])
                saving = tfdist.callbacks.Checkpoint(self.folder / folder)
                trained = []
                noting = keras.callbacks.LambdaCallback(lambda epoch, _: trained.append(epoch))
                oracle.fit("model.fit", model, data, epochs=epochs, callbacks=[saving, noting])
                return trained, model.get_weights()

        for epochs, transport in enumerate(("tensorflow", "mpi", "tensorflow"), start=1):
            trained, weights = fit(transport, epochs, "resumed")
            self.assertEqual(trained, [epochs - 1])
        self.assertSame(weights, fit("mpi", 3, "whole")[1])

    @support.on(2)
    def test_evaluating_predicting_and_saving(self):
        x, y = oracle.table(29)
        ref = oracle.reference(deep)
        for strategy in (self.strategy, tfdist.PipelineStrategy(2, 3), sharding()):
            with strategy.scope():
                model = oracle.compiled(deep, sgd)
            model.save(self.folder / "model.keras")
            with tf.device("CPU:0"):
                expected = ref.evaluate(x, y, 12, verbose=0), ref.predict(x, verbose=0)
                saved = keras.saving.load_model(self.folder / "model.keras", compile=False)
            found = model.evaluate(x, y, 12, verbose=0), model.predict(x, 12, verbose=0)
            self.assertSame(found, expected)
            self.assertIdentical(saved.get_weights(), ref.get_weights())
            self.everyones("the file is read")
