"""Rules H1-H5 and H8 along the `fsdp` axis. `pytest --fsdp` runs the other guarantees on it."""

import contextlib
import io
import itertools
import re
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table
from tests.support.workers import extra
from tfdist.errors import MismatchError, UsageError
from tfdist.optimizers import LARS, Accumulate, LossScale, Shard
from tfdist.parallel import fsdp
from tfdist.sharding import shards
from tfdist.sharding.layout import local

ALL_SIZES = 2, *extra(3, 4)


def tokens(rows, seed=0):
    """Rows of five tokens out of seven, each with the next ones. 0 is padding."""
    ids = np.random.default_rng(seed).integers(0, 7, (rows, 6))
    return ids[:, :-1], ids[:, 1:]


@keras.saving.register_keras_serializable("tests")
class Block(keras.Layer):
    def build(self, shape):
        self.norm, self.attention = layers.LayerNormalization(), layers.MultiHeadAttention(3, 2)
        self.up, self.down = layers.Dense(11, "tanh"), layers.Dense(shape[-1])
        self.call(keras.KerasTensor(shape))

    def call(self, x):
        x = x + self.attention(h := self.norm(x), h, use_causal_mask=True)
        return x + self.down(self.up(x))


def language_model(blocks=2):
    """Its embedding is used twice: for a look-up, and as the output's matrix."""
    ids, embedding = keras.Input((5,), dtype="int32"), layers.ReversibleEmbedding(7, 5)
    x = embedding(ids)
    for _ in range(blocks):
        x = Block()(x)
    return keras.Model(ids, layers.Softmax(dtype="float32")(embedding(x, reverse=True)))


def deep(count=6, **options):
    return network(*(layers.Dense(8, "tanh", **options) for _ in range(count)))


def constrained():
    bounded, penalty = keras.constraints.MaxNorm(0.5), keras.regularizers.OrthogonalRegularizer(0.1)
    return network(
        layers.Dense(6, kernel_constraint=bounded, kernel_regularizer=penalty),
        layers.SpectralNormalization(layers.Dense(4)),
    )


class TestCase(oracle.TestCase):
    def sharding(self, **options):
        options = {"fsdp": -1, "min_shard_size": 0, **options}
        return tfdist.MeshStrategy(transport=self.strategy.transport.name, **options)

    def sharded(self, build=network, optimizer=sgd, *args, layout=None, **options):
        with self.sharding(**layout or {}).scope():
            return oracle.compiled(build, optimizer, *args, **options)

    def assertTrainsAsOne(self, build=network, optimizer=sgd, data=None, plain=None, **options):
        """The last batch has one row, so that some workers have none."""
        loop, data = options.pop("loop", "model.fit"), data or table(17)
        is_eager = options.pop("eager_oracle", True)
        model = self.sharded(build, optimizer, **options)
        rows = 8 // getattr(model.optimizer, "steps", 1)
        ref = reference(build, plain or optimizer, run_eagerly=is_eager)
        self.assertTrainsLike(loop, model, batched(data, rows), ref, batched(data, 8))
        return model, ref


class RunsTest(workers.TestCase):
    def test_runs_cover_each_element_once(self):
        sizes = [*range(20), *np.random.default_rng(0).integers(1, 10**6, 50).tolist()]
        for size, count in itertools.product(sizes, (2, 3, 7)):
            runs = shards.even_runs(size, count)
            self.assertEqual([run.start for run in runs], [0, *(run.stop for run in runs[:-1])])
            self.assertEqual(runs[-1].stop, size)
            self.assertLess(max(map(len, runs)), size / count + 64)


class AnyShapeTest(TestCase):
    @workers.on(3, *extra(2, 4), transports=("mpi", *extra("tensorflow")))
    @workers.extra_test
    def test_h1_a_language_model_with_tied_weights(self):
        model, _ = self.assertTrainsAsOne(language_model, data=tokens(17))
        self.assertTrue(all(map(shards.store_of, model.weights)))

    @workers.on(2, transports=("tensorflow",))
    @workers.extra_test
    def test_h1_on_the_tensorflow_transport(self):
        self.assertTrainsAsOne(loop="tfdist.fit")

    @workers.on(3, *extra(4))
    def test_h1_fewer_elements_than_workers_and_a_sparse_gradient(self):
        class Scale(keras.Layer):
            def build(self, shape):
                self.factor = self.add_weight((), "ones")

            def call(self, x):
                return x * self.factor

        def build():
            ends = layers.Dense(2), Scale(), layers.Dense(7, "softmax")
            return keras.Sequential([keras.Input((5,)), layers.Embedding(7, 4), *ends])

        self.assertTrainsAsOne(build, data=tokens(17))

    @workers.on(4)
    def test_shards_within_groups_and_replicas_across_them(self):
        def optimizer():
            return sgd(global_clipnorm=0.1)

        layout = {"fsdp": 2, "min_shard_size": 10}
        model, _ = self.assertTrainsAsOne(network, optimizer, layout=layout)
        strategy, (kernel, bias) = model.distribute_strategy, model.layers[0].weights
        self.assertEqual(strategy.mesh.fsdp.members, ((0, 1), (2, 3))[self.rank // 2])
        self.assertEqual([strategy.layout_of(v).local_size for v in (kernel, bias)], [20, 8])

    @workers.on(4)
    @workers.extra_test
    def test_beside_stages(self):
        def optimizer():
            return sgd(global_clipnorm=0.1)

        layout = {"stages": 2, "micro_batches": 2}
        model, ref = self.sharded(deep, optimizer, layout=layout), reference(deep, optimizer)
        data = batched(table(17), 8)
        self.assertSame(fit("model.fit", model, data), fit("model.fit", ref, data))
        self.assertSame(model.get_weights(), ref.get_weights())
        sizes = [model.distribute_strategy.layout_of(w).local_size for w in model.weights]
        self.assertEqual(sum(self.everyones(sum(sizes))), model.count_params())
        self.assertSame(model.predict(table(5)[0], verbose=0), ref(table(5)[0]))

    @workers.on(*ALL_SIZES)
    @workers.extra_test
    def test_recomputation_loss_scaling_and_accumulation(self):
        def optimizer():
            return Accumulate(LossScale(Shard(sgd())), 2)

        self.assertTrainsAsOne(
            lambda: language_model(3), optimizer, tokens(17), sgd, layout={"recompute": True}
        )

    @workers.on(2, *extra(3), transports=("mpi", *extra("tensorflow")))
    def test_mixed_precision_gathers_halves(self):
        data, sent = table(16), {}
        for policy in ("float32", "mixed_bfloat16"):
            with oracle.policy(policy):
                model, ref = self.sharded(deep), self.distributed(deep)
            before = self.strategy.bytes_sent
            model.train_on_batch(*data)
            sent[policy] = self.strategy.bytes_sent - before
        ref.train_on_batch(*data)
        # Kernels are fused differently, so a gradient's last of 8 bits may differ.
        self.assertAllClose(model.get_weights(), ref.get_weights(), rtol=0, atol=2e-4)
        self.assertBetween(sent["mixed_bfloat16"] / sent["float32"], 0.6, 0.8)

    @workers.on(2)
    def test_an_overflow_in_one_shard_skips_the_update_on_all(self):
        def build():
            return keras.Sequential([keras.Input((2,)), layers.Dense(1, use_bias=False)])

        model = self.sharded(build, lambda: LossScale(sgd()), "mse")
        before = model.get_weights()
        model.layers[0].kernel.assign([[1.0], [0.0]])
        model.train_on_batch(np.float32([[1, 1e38]] * 2), np.float32([0, 0]))
        self.assertEqual(int(model.optimizer.skipped_steps), 1)
        self.assertIdentical(model.get_weights(), [[[1], [0]]])
        self.assertNotAllClose(before, model.get_weights())

    @workers.on(2, *extra(3))
    def test_an_eager_step(self):
        self.assertTrainsAsOne(run_eagerly=True)


OPTIMIZERS = {
    "clipnorm": lambda: sgd(clipnorm=0.05),
    "clipvalue": lambda: sgd(clipvalue=0.02, weight_decay=0.1),
    "ema": lambda: sgd(use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2),
    "LARS": lambda: LARS(trust=0.05),
    "Lamb": lambda: optimizers.Lamb(0.02, global_clipnorm=0.1, use_ema=True),
    "Adafactor": lambda: optimizers.Adafactor(0.02, weight_decay=0.1),
    "Adadelta": lambda: optimizers.Adadelta(5.0),
    "Muon": lambda: optimizers.Muon(0.02),
    **{
        name: lambda name=name: getattr(optimizers, name)(0.02)
        for name in "Adagrad Adam Adamax AdamW Ftrl Lion Nadam RMSprop".split()  # noqa: SIM905
        + ["ScheduleFreeAdamW"] * hasattr(optimizers, "ScheduleFreeAdamW")
    },
}
_BY_DEFAULT = "clipnorm", "ema", "Lamb", "Adafactor"


class WholeVariablesTest(TestCase):
    @workers.in_turn(*_BY_DEFAULT, *extra(*(n for n in OPTIMIZERS if n not in _BY_DEFAULT)))
    @workers.extra_test
    def test_h2_optimizers(self, name):
        model, _ = self.assertTrainsAsOne(optimizer=OPTIMIZERS[name])
        slots = [v for v in model.optimizer.variables if tuple(v.shape) == (5, 8)]
        self.assertTrue(slots and all(map(shards.store_of, slots)))

    @workers.on(*ALL_SIZES)
    @workers.extra_test
    def test_h2_penalties_constraints_and_weights_that_a_layer_sets(self):
        self.assertTrainsAsOne(constrained)

    @workers.on(*ALL_SIZES)
    @workers.extra_test
    def test_h2_frozen_and_quantized_weights_under_lora(self):
        def build():
            model = deep(2)
            model.layers[0].trainable = False
            model.layers[1].enable_lora(2)
            model.layers[2].quantize("int8")
            model.layers[2].enable_lora(2)
            return model

        model, _ = self.assertTrainsAsOne(build)
        kernels = [w for w in model.weights if w.name == "kernel"]
        self.assertEqual([w.dtype for w in kernels].count("int8"), 1)
        self.assertTrue(all(map(shards.store_of, kernels)))

    @workers.on(2)
    def test_a_custom_gradient_with_a_tape_of_its_own(self):
        class Damped(layers.Dense):
            def call(self, x):
                def inner(x):
                    return layers.Dense.call(self, x)

                @tf.custom_gradient
                def damped(x):
                    def backward(dy, variables):
                        with tf.GradientTape() as tape:
                            tape.watch(x)
                            y = inner(x)
                        dx, weights = tape.gradient(y, (x, variables), dy)
                        return dx, [0.5 * gradient for gradient in weights]

                    return inner(x), backward

                return damped(x)

        self.assertTrainsAsOne(lambda: network(Damped(4)))

    @workers.on_each(*extra((2, 1)), (2, 2))
    def test_a_teacher_that_follows_its_student(self, window):
        class Distilling(keras.Model):
            def __init__(self):
                super().__init__()
                self.student, self.teacher = network(), network()
                self.teacher.trainable = False

            def call(self, x):
                return 0.7 * self.student(x) + 0.3 * self.teacher(x)

            def train_step(self, data):
                logs = super().train_step(data)
                for theirs, ours in zip(self.teacher.weights, self.student.weights, strict=True):
                    theirs.assign(0.5 * theirs + 0.5 * ours)
                return logs

        self.enter_context(mock.patch.object(fsdp, "_UNITS", 1))  # so that both are in one unit
        self.assertTrainsAsOne(Distilling, lambda: Accumulate(sgd(), window), plain=sgd)

    @workers.on(2, *extra(3))
    @workers.extra_test
    def test_a_loop_of_ones_own_may_look_at_the_gradients(self):
        def train(model, run, data, clips):
            def step(x, y):
                with tf.GradientTape() as tape:
                    losses = keras.losses.sparse_categorical_crossentropy(y, model(x))
                    loss = tf.reduce_sum(losses) / 8
                gradients = tape.gradient(loss, model.trainable_variables)
                model.optimizer.apply([0.5 * g for g in gradients] if clips else gradients)

            @tf.function
            def epoch():
                for batch in data:
                    run(step, batch)

            epoch()

        for clips in (False, True):
            model, ref, data = self.sharded(deep), reference(deep), batched(table(16), 8)
            strategy = model.distribute_strategy
            with strategy.scope():
                model.optimizer.build(model.trainable_variables)
            ref.optimizer.build(ref.trainable_variables)
            train(model, strategy.run, strategy.experimental_distribute_dataset(data), clips)
            train(ref, lambda step, batch: step(*batch), data, clips)
            self.assertSameState(model, ref)

    @workers.on(2)
    def test_a_sharded_variable_acts_as_a_whole_one(self):
        with self.sharding().scope():
            ours = keras.Variable("ones", (3, 2))
        theirs = keras.Variable("ones", (3, 2))
        for variable in (ours, theirs):
            variable.assign(np.arange(6).reshape(3, 2))
            variable.value.assign_sub(tf.ones((3, 2))).assign_add(variable * 2)
            variable.value.scatter_add(tf.IndexedSlices(tf.ones((1, 2)), tf.constant([1])))
            variable.value[0, 1].assign(9)
        self.assertIdentical(ours.numpy(), theirs.numpy())
        self.assertIdentical(tf.gather(ours.value, [2]), tf.gather(theirs.value, [2]))
        with tf.GradientTape() as tape:
            total = tf.function(lambda: tf.reduce_sum(ours * ours))()
        self.assertIdentical(tape.gradient(total, ours), 2 * theirs.numpy())
        path = tf.train.Checkpoint(v=ours).write(f"{self.folder}/{self.rank}")
        ours.assign(tf.zeros((3, 2)))
        tf.train.Checkpoint(v=ours).read(path)
        self.assertIdentical(ours.numpy(), theirs.numpy())
        self.assertIn("sharded", repr(ours))


class StartTest(TestCase):
    @workers.on(2, 3, *extra(4))
    def test_h3_one_seed_gives_the_weights_of_one_device(self):
        def build():
            return deep(2, kernel_initializer="orthogonal")

        self.assertIdentical(self.sharded(build).get_weights(), reference(build).get_weights())

    @workers.on(2)
    def test_a_model_from_outside_the_scope_is_sharded_from_the_chiefs_values(self):
        keras.utils.set_random_seed(1 + self.rank)
        model = network()
        with self.sharding().scope():
            model.compile(sgd(), "sparse_categorical_crossentropy")
        self.assertTrue(all(map(shards.store_of, model.weights)))
        self.assertIdentical(model.get_weights(), reference().get_weights())

    @workers.on(2)
    def test_an_assignment_on_one_worker_is_told(self):
        for wrap in (lambda assign: assign, tf.function):
            model, path = self.sharded(), self.folder / "a.weights.h5"
            model.save_weights(path)
            saved, kernel = path.read_bytes(), model.layers[0].kernel
            if self.rank == 0:
                wrap(kernel.assign)(tf.ones((5, 8)))
            with self.assertRaisesRegex(MismatchError, "assigned different values to .*kernel"):
                model.fit(*table(4), verbose=0)
            with self.assertRaisesRegex(MismatchError, "kernel' before a save"):
                model.save_weights(path)
            self.everyones("refused")
            self.assertEqual(path.read_bytes(), saved)

    @workers.on(3)
    def test_bad_arguments(self):
        with self.assertRaisesRegex(UsageError, "3 workers cannot be divided .* fsdp=1; fsdp=3"):
            tfdist.FullyShardedStrategy(2)
        with self.assertRaisesRegex(UsageError, "group_size"):
            tfdist.FullyShardedStrategy(0)
        with self.assertRaisesRegex(UsageError, "min_shard_size"):
            tfdist.MeshStrategy(fsdp=3, min_shard_size=-1)

    def test_one_process_holds_everything(self):
        with tfdist.MeshStrategy(fsdp=4, min_shard_size=0).scope():
            self.assertEmpty(shards.stores_of(network().weights))


class MemoryTest(TestCase):
    @workers.on(2, *extra(3))
    @workers.extra_test
    def test_h4_weights_slots_and_sums_are_shards(self):
        model = self.sharded(deep, lambda: Accumulate(optimizers.Adam(), 2))
        model.fit(*table(8), batch_size=4, verbose=0)
        state = [v for v in (*model.weights, *model.optimizer.variables) if len(v.shape)]
        held = sum(local(variable).numpy().size for variable in state)
        self.assertEqual(sum(self.everyones(held)), 4 * model.count_params())
        self.assertEqual({int(tf.size(v.value.get_whole())) for v in state}, {0})
        with contextlib.redirect_stdout(io.StringIO()) as text:
            model.distribute_strategy.summary(model)
        if self.rank == 0:
            self.assertRegex(text.getvalue(), rf"(?s)fsdp={self.size}.*sharded over.*Weights sent")

    @workers.on_each((2, False), *extra((2, True)))
    def test_h4_a_step_holds_a_few_units_at_a_time(self, recompute):
        """Whatever order the executor picks, a gathered kernel or a gradient is soon dropped."""
        count, graphs = 16, []

        class Watched(keras.Sequential):
            def train_step(self, data):
                graphs.append(tf.compat.v1.get_default_graph())
                return super().train_step(data)

        def build():
            middle = [layers.Dense(8, "tanh", use_bias=False) for _ in range(count)]
            return Watched([keras.Input((5,)), *middle, layers.Dense(3, "softmax")])

        self.assertTrainsAsOne(build, layout={"recompute": recompute})
        ops = graphs[-1].get_operations()
        before = {}

        def behind(op):
            """The ops that must have run before `op`."""
            if op not in before:
                direct = {*(x.op for x in op.inputs), *op.control_inputs}
                before[op] = direct.union(*map(behind, direct))
            return before[op]

        gathers = [op for op in ops if re.search(r"/allgather(_\d+)?$", op.name)]
        products = [op for op in ops if op.type == "MatMul"]
        self.assertBetween(len(gathers), count + 4, 2 * count + 4)
        for op in ops:
            behind(op)
        for gather in gathers:
            later = [each for each in gathers if gather in behind(each)][4:]
            users = [op for op in products if gather in map(_maker, op.inputs)]
            late = [u.name for u in users if any(u not in behind(each) for each in later)]
            self.assertEmpty(late, gather.name)
        scatters = [op for op in ops if re.search(r"/reduce_scatter(_\d+)?$", op.name)]
        self.assertGreater(sum(op in behind(gathers[-1]) for op in scatters), count // 2)


def _maker(tensor):
    while tensor.op.type in ("Identity", "IdentityN", "Reshape"):
        tensor = tensor.op.inputs[0]
    return tensor.op


class Routed(keras.Layer):
    """Each row takes one of two experts, which is not run if no row of the part takes it."""

    def build(self, shape):
        self.experts = {name: layers.Dense(8, name=name) for name in ("left", "right")}
        for expert in self.experts.values():
            expert.build(shape)

    def call(self, x):
        def through(expert, takes):
            return tf.cond(
                tf.reduce_any(takes), lambda: tf.where(takes, expert(x), 0), lambda: 0 * x
            )

        left = x[:, :1] > 0.5
        return through(self.experts["left"], left) + through(self.experts["right"], ~left)


class OrderTest(TestCase):
    @workers.on(3, *extra(2, 4), transports=("mpi", *extra("tensorflow")))
    @workers.extra_test
    def test_h5_a_branch_on_the_data(self):
        # Eagerly an expert that is not run has no gradient. In a graph it has zeros.
        self.assertTrainsAsOne(lambda: network(Routed()), eager_oracle=False)

    @workers.on(2, *extra(3))
    @workers.extra_test
    def test_h5_a_loop_whose_length_depends_on_the_rows(self):
        def build():
            ends = layers.GRU(4, return_sequences=True), layers.Dense(7, "softmax")
            return keras.Sequential([keras.Input((None,)), layers.Embedding(7, 3), *ends])

        self.assertTrainsAsOne(build, data=tokens(17))

    @workers.on_each((2, False), (2, True))
    def test_h5_layers_in_another_order_on_each_worker_are_told(self, is_traced):
        model = self.sharded(lambda: deep(2, use_bias=False))
        first, second = model.layers[1:3][:: 1 if self.rank else -1]

        def call():
            return first(tf.ones((1, 8))) + second(tf.ones((1, 8)))

        with self.assertRaisesRegex((MismatchError, UsageError), "variable 2.*variable 3|3.*2"):
            tfdist.graph.plain_errors()(tf.function(call) if is_traced else call)()

    @workers.on(2)
    def test_a_loop_may_not_change_what_it_reads(self):
        kernel = self.sharded().layers[0].kernel

        @tf.function
        def halve():
            for _ in tf.range(2):
                tf.function(kernel.assign)(kernel / 2)

        with self.assertRaisesRegex(Exception, "UsageError: .* reads and changes .*kernel"):
            halve()

    @workers.on(2)
    def test_a_lone_call_is_told(self):
        model = self.sharded()
        with self.assertRaisesRegex((MismatchError, UsageError), "variable 0.* every worker"):
            model(table(2)[0]) if self.rank == 0 else model.evaluate(*table(2), verbose=0)


class UseTest(TestCase):
    @workers.on_each((2, 1), (2, 2), *extra((3, 1), (4, 1), (4, 2)))
    @workers.extra_test
    def test_h8_predict_call_save_load_and_export(self, stages):
        layout, (x, y) = {"stages": stages}, table(8)
        model, ref = self.sharded(deep, layout=layout), reference(deep)
        for each in (model, ref):
            each.train_on_batch(x, y)
        self.assertSame(model.predict(x[:5], batch_size=4, verbose=0), ref(x[:5]))
        self.assertSame(model(x[self.rank :]), ref(x[self.rank :]))
        paths = [str(self.folder / name) for name in ("a.keras", "a.weights.h5", "exported")]
        model.save(paths[0])
        model.save_weights(paths[1])
        model.export(paths[2], verbose=False)
        self.everyones("written")
        self.assertCountEqual(map(str, self.folder.iterdir()), paths)
        self.assertSameState(keras.saving.load_model(paths[0]), ref)
        exported = tf.saved_model.load(paths[2])
        self.assertSame(exported.serve(x), ref(x))
        with self.sharding(**layout).scope():
            loaded = keras.saving.load_model(paths[0])
        fresh = self.sharded(deep, lambda: Accumulate(sgd(), 1), layout=layout)
        fresh.load_weights(paths[1])
        ref.train_on_batch(x, y)
        for each in (loaded, fresh):
            each.train_on_batch(x, y)
            self.assertSame(each.get_weights(), ref.get_weights())

    @workers.on(2)
    def test_keras_callbacks_that_save_or_swap_weights(self):
        def callbacks(name):
            return [
                keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
                keras.callbacks.ModelCheckpoint(
                    self.folder / f"{name}.weights.h5", "loss", 0, 1, 1
                ),
                keras.callbacks.BackupAndRestore(self.folder / name),
                keras.callbacks.EarlyStopping("loss", restore_best_weights=True),
            ]

        def optimizer():
            return sgd(use_ema=True, ema_momentum=0.5)

        data, model = batched(table(16), 8), self.sharded(network, optimizer)
        ref = reference(network, optimizer)
        fit("model.fit", model, data, epochs=2, callbacks=callbacks("ours"))
        fit("model.fit", ref, data, epochs=2, callbacks=callbacks(own := f"theirs{self.rank}"))
        self.assertSameState(model, ref)
        saved = [reference(network, optimizer) for _ in range(2)]
        for each, name in zip(saved, ("ours", own), strict=True):
            each.optimizer.build(each.trainable_variables)
            each.load_weights(self.folder / f"{name}.weights.h5")
        self.assertSameState(*saved)
