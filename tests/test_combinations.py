"""The table "What combines" of docs/layouts.md is true, and combinations save and skip as one."""

import re

import keras
import numpy as np
from keras import layers

import tfdist
from tests.support import commands, oracle, replicas, workers
from tests.support.oracle import batched, table
from tests.test_pipeline import Overflow, stack, state_of
from tfdist.compression import PowerSGD, TopK
from tfdist.errors import UsageError
from tfdist.optimizers import (
    ADMM,
    DANE,
    EASGD,
    Accumulate,
    Compress,
    DiLoCo,
    LocalSGD,
    LossScale,
    Shard,
)
from tfdist.sharding.layout import layout_of

WRAPPERS = {
    "Shard": Shard,
    "Compress": lambda inner: Compress(inner, TopK(0.5)),
    "Accumulate": lambda inner: Accumulate(inner, 2),
    "LossScale": LossScale,
    "LocalSGD": lambda inner: LocalSGD(inner, 2),
    "DiLoCo": lambda inner: DiLoCo(inner, 2),
    "EASGD": lambda inner: EASGD(inner, 0.2, 2),
    "DANE": lambda inner: DANE(inner, 2, 0.1),
    "ADMM": lambda inner: ADMM(inner, 2, 0.5),
}
METHODS = {
    "Compress": replicas.top_half,
    "LocalSGD": replicas.local_sgd,
    "DiLoCo": replicas.diloco,
    "EASGD": replicas.easgd,
    "DANE": replicas.dane,
    "ADMM": replicas.admm,
    "periodic hierarchy": replicas.local_sgd,
}
#: One group is all that an asynchronous mode can repeat exactly.
HIERARCHIES = {
    "hierarchy": {"group_size": 2},
    "periodic hierarchy": {"group_size": 2, "mode": "periodic", "period": 2, "global_period": 1},
    "async hierarchy": {"group_size": 4, "mode": "async"},
}
REASONS = {"no (1)": "both (would )?own the exchange", "no (2)": "slots of its own"}
QUICK = {
    *((name, "stages") for name in ("hierarchy", "Shard", "Compress", "DiLoCo", "Adafactor")),
    ("Shard", "hierarchy"),
    ("DiLoCo", "fsdp"),
}


def cells():
    text = (commands.ROOT / "docs/layouts.md").read_text().partition("## What combines")[2]
    head, _, *rows = (re.split(r" *\| *", line)[1:-1] for line in re.findall(r"(?m)^\|.*", text))
    return [
        (row[0], column, answer)
        for row in rows
        for column, answer in zip(head[1:], row[1:], strict=True)
        if answer
    ]


def strategy_for(features, **options):
    options |= {"timeout": 120, "recompute": "recompute" in features}
    if "stages" in features:
        options |= {"stages": 2, "micro_batches": 2, "splits": ["m"]}
    if "fsdp" in features:
        options |= {"fsdp": 2, "min_shard_size": 0 if "Compress" in features else 10}
    if "tensor" in features:
        options |= {"tensor": 2, "min_shard_size": 0 if "Compress" in features else 10}
    for name in HIERARCHIES.keys() & set(features):
        return tfdist.HierarchicalStrategy(**HIERARCHIES[name], **options)
    return tfdist.MeshStrategy(**options)


def plain_for(features):
    if "Adafactor" in features:
        return keras.optimizers.Adafactor(0.1)
    return oracle.sgd(global_clipnorm=0.5)


def compiled(features, build=stack, plain=plain_for):
    def optimizer():
        made = plain(features)
        for name in features:
            made = WRAPPERS[name](made) if name in WRAPPERS else made
        return made

    with strategy_for(features).scope():
        return oracle.compiled(build, optimizer)


def with_a_tied_layer():
    x, tied = keras.Input((5,)), layers.Dense(5, "tanh")
    return keras.Model(x, layers.Dense(3, "softmax")(tied(layers.Dense(5, name="m")(tied(x)))))


class CombinationsTest(oracle.TestCase):
    def assertTrainsRight(self, features, build=stack):
        model, (x, y) = compiled(features, build), table(32)
        mesh, window = model.distribute_strategy.mesh, 1 + ("Accumulate" in features)
        count = mesh.data.size
        oracle.fit("model.fit", model, batched((x, y), 8 // window))

        method = next((METHODS[name] for name in features if name in METHODS), replicas.exact)
        run = replicas.Replicas(
            [oracle.reference(build, lambda: plain_for(features)) for _ in range(count)],
            [layout_of(weight).sliced for weight in model.trainable_weights],
            mesh.fsdp.size,
        )
        start = run.shaped(run.common)
        for update, rows in enumerate(np.arange(32).reshape(4, window, count, -1)):
            run.rows = [(x[own.ravel()], y[own.ravel()]) for own in rows.swapaxes(0, 1)]
            method(run, update)
        trained = [w.trainable for w in model.weights]
        ours = [w for w, is_trained in zip(model.get_weights(), trained, strict=True) if is_trained]
        self.assertSame(ours, replicas.consensus(run, method))
        self.assertNotAllClose(ours, start, atol=1e-3)
        self.assertSameOnAllWorkers(ours)
        first = run.models[0].optimizer
        if mesh.data.rank == 0 or method is replicas.exact:
            expected = {f"inner.{key}": value for key, value in state_of(first).items()}
        else:
            expected = {}
        saved = state_of(model.optimizer)
        saved = saved if "tfdist_format" in saved else {f"inner.{k}": v for k, v in saved.items()}
        self.assertSame({key: saved[key] for key in expected}, expected)

    @workers.on_each(
        *((4, *c) for c in cells() if c[2] != "yes" or c[:2] in QUICK or workers.extra(c))
    )
    def test_the_table(self, first, second, answer):
        if answer == "yes":
            return self.assertTrainsRight((first, second))
        for features in ((first, second), (second, first)):
            with self.assertRaisesRegex(UsageError, REASONS[answer]):
                compiled(features)

    @workers.on_each(
        (4, "LocalSGD"),
        *workers.extra(*((4, name) for name in ("Shard", *METHODS, "async hierarchy"))),
    )
    @workers.extra_test
    def test_a_stage_without_a_weight_to_train(self, name):
        def build():
            model = stack()
            model.get_layer("a").trainable = False
            return model

        self.assertTrainsRight((name, "stages"), build)

    @workers.on_each(*workers.extra((4, "Compress"), (4, "LocalSGD")), (4, "Shard"))
    @workers.extra_test
    def test_a_weight_that_two_stages_share(self, name):
        self.assertTrainsRight((name, "stages", "Accumulate"), with_a_tied_layer)

    @workers.on(4)
    def test_an_asynchronous_mode_refuses_a_weight_that_two_stages_share(self):
        with strategy_for(["stages"]).scope():
            model = oracle.compiled(with_a_tied_layer, lambda: EASGD("sgd", 0.2, mode="async"))
        with self.assertRaisesRegex(UsageError, "Several stages share the weight"):
            model.train_on_batch(*table(8))

    @workers.on(4)
    def test_what_cannot_work_on_shards_is_refused(self):
        for optimizer, reason in (
            (lambda: EASGD("sgd", 0.2, mode="async"), "cannot work under `fsdp`"),
            (lambda: Compress("sgd", PowerSGD(1)), "PowerSGD compresses matrices"),
        ):
            with self.assertRaisesRegex(UsageError, reason), strategy_for(["fsdp"]).scope():
                model = oracle.compiled(stack, optimizer)
                model.optimizer.build(model.trainable_variables)

    @workers.on(4)
    def test_an_overflow_on_one_stage_of_one_replica_leaves_no_trace(self):
        def build():
            first, last = layers.Dense(4), layers.Dense(3, "softmax", name="m")
            return keras.Sequential([keras.Input((5,)), first, Overflow(), last])

        model, (x, y) = compiled(("Compress", "Shard", "LossScale", "stages"), build), table(8)
        model.train_on_batch(x, y)
        weights, before = model.get_weights(), state_of(model.optimizer)
        x[7] *= 1e6
        model.train_on_batch(x, y)
        self.assertEqual(model.optimizer.skipped_steps, 1)
        self.assertIdentical(model.get_weights(), weights)
        after = state_of(model.optimizer)
        keys = [key for key in before if "LossScale" not in key]
        self.assertIn("workers.Compress.0", keys)
        self.assertIdentical([after[key] for key in keys], [before[key] for key in keys])

    @workers.on_each(
        (4, "DiLoCo", "Accumulate"),
        (4, "Shard", "Adafactor"),
        *workers.extra((4, "PowerSGD", "Shard"), (4, "ADMM", "LossScale")),
        *workers.extra((4, "Shard", "async hierarchy"), (4, "Shard", "hierarchy")),
    )
    @workers.extra_test
    def test_a_saved_pipeline_goes_on_in_mid_round(self, *features):
        def plain(features):
            inner = plain_for(features)
            return Compress(inner, PowerSGD(1, dense_steps=0)) if "PowerSGD" in features else inner

        def build():
            return stack(layers.BatchNormalization(), layers.Dense(16, name="m"))

        model, path = compiled((*features, "stages"), build, plain), self.folder / "model.keras"
        for seed in range(3):
            model.train_on_batch(*table(8, seed))
        model.save(path)
        self.everyones("saved")
        with model.distribute_strategy.scope():
            again = keras.models.load_model(path)
        for each in (model, again):
            for seed in range(3, 6):
                each.train_on_batch(*table(8, seed))
        self.assertIdentical(again.get_weights(), model.get_weights())
        self.assertIdentical(state_of(again.optimizer), state_of(model.optimizer))
