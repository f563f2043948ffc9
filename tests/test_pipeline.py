"""A pipeline gives the answers of plain Keras on one device."""

import contextlib
import warnings
from concurrent import futures
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import batched, sgd, table
from tfdist import collectives, internals
from tfdist.errors import UsageError
from tfdist.optimizers import Accumulate, LossScale
from tfdist.parallel.pipeline import schedules, subgraphs


def stack(*middle):
    first, last = layers.Dense(4, "tanh", name="a"), layers.Dense(3, "softmax", name="z")
    return keras.Sequential(
        [keras.Input((5,)), first, *(middle or [layers.Dense(4, name="m")]), last]
    )


def deep():
    return stack(*(layers.Activation("tanh") for _ in range(3)), layers.Dense(4, use_bias=False))


def tangled():
    """Masks, a skip, a tied weight, added losses and a nested model; two inputs and outputs."""
    tokens, extra = (
        keras.Input((None,), dtype="int32", name="tokens"),
        keras.Input((5,), name="extra"),
    )
    early = layers.Embedding(9, 4, mask_zero=True, embeddings_regularizer="l2")(tokens)
    tied = layers.Dense(4, "tanh", activity_regularizer="l2")
    inner = keras.Sequential(
        [layers.SimpleRNN(4, return_sequences=True, name="second"), layers.Dense(4, name="third")]
    )
    late = tied(layers.Add()([inner(tied(early)), early]))
    pooled = layers.Concatenate()([layers.GlobalAveragePooling1D()(late), extra])
    outputs = {"label": layers.Dense(3, "softmax")(pooled), "size": layers.Dense(1)(pooled)}
    return keras.Model({"tokens": tokens, "extra": extra}, outputs)


def sentences(rows, length):
    random = np.random.default_rng(length)
    kept = np.arange(length) <= random.integers(0, length, (rows, 1))
    return (random.integers(1, 9, (rows, length)) * kept).astype("int32")


class Overflow(layers.Layer):
    """Passes its input on, but makes the gradient infinite if a value is huge."""

    def call(self, x):
        @tf.custom_gradient
        def spoil(x):
            factor = tf.where(tf.reduce_max(tf.abs(x)) > 1e3, np.inf, 1.0)
            return tf.tanh(x), lambda dy: dy * (1 - tf.tanh(x) ** 2) * factor

        return spoil(x)


def state_of(optimizer):
    optimizer.save_own_variables(state := {})
    return state


class PipelineCase(oracle.TestCase):
    def piped(self, arguments, build=stack, optimizer=sgd, *args, recompute=False, **options):
        self.pipeline = tfdist.PipelineStrategy(*arguments, recompute=recompute, timeout=120)
        with self.pipeline.scope():
            return oracle.compiled(build, optimizer, *args, **options)

    def assertSameState(self, model, ref):
        self.assertSame(model.get_weights(), ref.get_weights())
        ours, theirs = state_of(model.optimizer), state_of(ref.optimizer)
        if "tfdist_format" in ours and "tfdist_format" not in theirs:
            ours = {key[6:]: value for key, value in ours.items() if key.startswith("inner.")}
        self.assertSame(ours, theirs)


class SchedulesTest(PipelineCase):
    CASES = tuple(
        (size, schedule, stages, micro_batches)
        for schedule in schedules.NAMES
        for size, stages, micro_batches in ((2, 2, 3), (3, 3, 2), (4, 2, 3))
    )

    @workers.on_each(
        *(workers.extra(*CASES) or [case for i, case in enumerate(CASES) if i in (0, 4, 6, 9, 14)])
    )
    @workers.extra_test
    def test_gives_the_weights_of_one_device(self, schedule, stages, micro_batches):
        """The last batch has one row: fewer micro-batches than stages, and an idle replica."""
        chunks = 2 if schedule == "interleaved" else 1
        micro_batches = stages if schedule == "interleaved" else micro_batches
        arguments = stages, micro_batches, schedule, None, chunks
        model, ref = self.piped(arguments, deep, recompute=stages == 3), oracle.reference(deep)
        self.assertIdentical(model.get_weights(), ref.get_weights())
        data = batched(table(17), 8)
        self.assertTrainsLike("model.fit", model, data, ref, data, epochs=1)


class GuaranteesTest(PipelineCase):
    @workers.on(3)
    def test_f1_f2_any_graph_and_any_shape(self):
        def batch(rows, length):
            x, y = table(rows, length)
            return {"tokens": sentences(rows, length), "extra": x}, {"label": y, "size": x[:, :1]}

        def optimizer():
            return sgd(global_clipnorm=0.5)

        loss = {"label": "sparse_categorical_crossentropy", "size": "mse"}
        parts = [batch(8, 16), batch(8, 17), batch(2, 16)]
        spec = tf.nest.map_structure(lambda a: tf.TensorSpec([None] * a.ndim, a.dtype), parts[0])
        data = tf.data.Dataset.from_generator(lambda: parts, output_signature=spec)
        data = data.apply(tf.data.experimental.assert_cardinality(3))
        arguments = 3, 3, "zero_bubble", ["second", "third"]
        model = self.piped(arguments, tangled, optimizer, loss, recompute=True)
        ref = oracle.reference(tangled, optimizer, loss)
        oracle.fit("model.fit", ref, data)
        history = oracle.fit("model.fit", model, data)
        self.assertSameState(model, ref)
        self.assertSame(history["loss"], ref.history.history["loss"])
        x, _ = batch(5, 6)
        self.assertSame(model.predict_on_batch(x), ref.predict_on_batch(x))

    @workers.on(2)
    def test_f1_micro_batches_count_by_their_valid_tokens(self):
        def build():
            ends = layers.Embedding(9, 4, mask_zero=True), layers.Dense(9, "softmax", name="z")
            return keras.Sequential([keras.Input((6,), dtype="int32"), *ends])

        x = sentences(8, 6)
        x[6:] = 0
        model, ref = self.piped((2, 4), build), oracle.reference(build)
        self.assertSame(model.train_on_batch(x, x[::-1]), ref.train_on_batch(x, x[::-1]))
        self.assertSameState(model, ref)

    @workers.on(2)
    def test_f1_refuses_what_cannot_be_cut(self):
        def build():
            x, noise = keras.Input((5,)), layers.Dropout(0.5, name="noise")
            return keras.Model(x, noise(layers.Dense(3, name="z")(noise(x))))

        with self.assertRaisesRegex(UsageError, "noise.* changes variable .* in the forward pass"):
            self.piped((2, 2, "1f1b", ["z"]), build).train_on_batch(*table(4))
        with self.assertRaisesRegex(UsageError, "2 workers .* stages=3. These fit: stages=2; st"):
            tfdist.PipelineStrategy(3, 2)

    @workers.on(2)
    def test_f3_overflow_and_norms_span_the_stages(self):
        """Through `tfdist.fit`, with accumulation, metrics and an evaluation."""

        def build():
            first, last = layers.Dense(4), layers.Dense(3, "softmax", name="z")
            return keras.Sequential([keras.Input((5,)), first, Overflow(), last])

        def clipped():
            return sgd(global_clipnorm=0.05)

        (x, y), test = table(24), table(5, seed=1)
        x[9] *= 1e6
        model = self.piped(
            (2, 2, "1f1b", ["z"]),
            build,
            lambda: LossScale(Accumulate(clipped(), 2)),
            metrics=["acc"],
        )
        ref = oracle.reference(build, clipped, metrics=["acc"])
        kept = np.r_[0:8, 16:24]
        expected = oracle.fit(
            "model.fit", ref, batched((x[kept], y[kept]), 8), validation_data=test
        )
        history = tfdist.fit(model, batched((x, y), 4), steps=3, validation_data=test).history
        self.assertSameState(model, ref)
        self.assertSame(history, expected)
        self.assertEqual((model.optimizer.skipped_steps, model.optimizer.scale), (1, 2**14))

    @workers.on(2)
    def test_f4_a_stage_computes_and_holds_only_its_own_weights(self):
        computed = []
        stock = keras.initializers.GlorotUniform.__call__

        def counting(initializer, shape, dtype=None):
            computed.append(tuple(shape))
            return stock(initializer, shape, dtype)

        with mock.patch.object(keras.initializers.GlorotUniform, "__call__", counting):
            model = self.piped((2, 2, "1f1b", ["z"]), stack, lambda: Accumulate("adam", 2))
        self.assertEqual(computed, [[(5, 4), (4, 4)], [(4, 3)]][self.rank])
        with self.pipeline.scope():
            model.optimizer.build(model.trainable_variables)
        variables = [v for v in model.weights + model.optimizer.variables if v.shape.rank]
        stored = [
            tf.raw_ops.ReadVariableOp(resource=v.value._handle, dtype=v.dtype) for v in variables
        ]
        self.assertEqual(sum(np.size(value) for value in stored), 4 * [44, 15][self.rank])
        with self.assertRaisesRegex(UsageError, f"is on stage {1 - self.rank}"):
            model.weights[self.rank - 1].numpy()
        with self.assertRaisesRegex(UsageError, "replica_ranks"):
            collectives.broadcast_variables(model.variables)
        collectives.broadcast_variables(variables, group=self.pipeline.replica_ranks)


class Noting(layers.Layer):
    """Does something on the side."""

    def __init__(self, action, **options):
        super().__init__(**options)
        self.action, self.mean = action, keras.metrics.Mean(name=f"{self.name}_mean")

    def call(self, x):
        return x + 0 * tf.cast(tf.reduce_sum(self.action(self, x) or 0), x.dtype)


class UnusualModelsTest(PipelineCase):
    @workers.on(2)
    def test_one_micro_batch_of_tensors_that_differ_in_length(self):
        def build():
            nodes, edges = keras.Input((5,)), keras.Input((2,))
            mixed = layers.Dense(2)(nodes) + keras.ops.mean(edges, 0, keepdims=True)
            return keras.Model([nodes, edges], layers.Dense(3, "softmax", name="z")(mixed))

        (x, y), edges = table(4), table(9, 1)[0][:, :2]
        data = tf.data.Dataset.from_tensors(((x, edges), y))
        model, ref = self.piped((2, 1, "1f1b", ["z"]), build), oracle.reference(build)
        self.assertTrainsLike("model.fit", model, data, ref, data, epochs=1)

    @workers.on(2)
    @workers.extra_test
    def test_a_metric_on_the_first_stage_and_a_loop_under_xla(self):
        def note(layer, x):
            layer.mean.update_state(x)

        def build():
            return stack(Noting(note, name="n"), layers.Reshape((2, 2)), layers.SimpleRNN(4))

        model, data = (
            self.piped((2, 2, "1f1b", ["z"]), build, jit_compile=True),
            batched(table(8), 4),
        )
        self.assertTrainsLike("model.fit", model, data, oracle.reference(build), data, epochs=1)

    @workers.on(2)
    def test_state_that_micro_batches_or_stages_would_get_wrong_is_refused(self):
        def draw(layer, x):
            keras.random.normal(tf.shape(x))

        def recurrent():
            rnn = layers.SimpleRNN(3, stateful=True, name="z")
            return keras.Sequential([keras.Input((5,), 4), layers.Reshape((5, 1)), rnn])

        for build, message in (
            (lambda: stack(Noting(draw), Noting(draw, name="m")), "without a `seed`"),
            (recurrent, "'z' keeps a state for each row"),
        ):
            with self.assertRaisesRegex(UsageError, message):
                self.piped((2, 2, "1f1b", ["m"]), build).train_on_batch(*table(4))

    @workers.on(1)
    def test_threads_that_predict_at_once_keep_their_own_activations(self):
        model, ref = self.piped((2, 4)), oracle.reference(stack)
        inputs = [table(8, seed)[0] for seed in range(2)]
        model.predict_on_batch(inputs[0])
        with futures.ThreadPoolExecutor(2) as pool:
            found = list(pool.map(model.predict_on_batch, inputs * 50, timeout=60))
        self.assertSame(found, [ref.predict_on_batch(x) for x in inputs] * 50)

    @workers.on(1)
    def test_a_call_that_fails_halfway_leaves_nothing_for_the_next(self):
        def build():
            return stack(layers.Lambda(lambda x: tf.debugging.check_numerics(x, "no luck"), (4,)))

        model, (x, _), (other, _) = self.piped((2, 4, "gpipe"), build), table(8), table(8, seed=1)
        other[-1] = np.nan
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "no luck"):
            model.predict_on_batch(other)
        self.assertSame(model.predict_on_batch(x), oracle.reference(build).predict_on_batch(x))

    @workers.on(1)
    def test_the_loss_of_a_batch_counts_by_its_inputs_if_the_labels_have_other_rows(self):
        def build():
            return stack(layers.Lambda(lambda x: tf.reduce_mean(x, 0, keepdims=True), (4,)))

        x, y = table(22)
        ends = tf.data.Dataset.from_tensor_slices(([0, 2], [2, 22]))
        data = ends.map(lambda a, b: (tf.constant(x)[a:b], tf.constant(y)[a : a + 1]))
        ref = oracle.reference(build)
        self.assertTrainsLike("model.fit", self.piped((2, 1), build), data, ref, data, epochs=1)

    @workers.on(1)
    def test_an_added_loss_beside_a_masked_one_gets_a_warning(self):
        def build():
            words = layers.Embedding(9, 9, mask_zero=True, activity_regularizer="l2")
            return keras.Sequential([keras.Input((6,), dtype="int32"), words, layers.Dense(9)])

        with self.assertWarnsRegex(tfdist.errors.LayoutWarning, "not made of sums over one count"):
            self.piped((2, 2), build).train_on_batch(sentences(4, 6), sentences(4, 6))


class CompositionTest(PipelineCase):
    @workers.on(3, transports=("tensorflow",))
    def test_the_other_transport(self):
        self.pipeline = tfdist.PipelineStrategy(3, 3, transport="tensorflow", timeout=120)
        with self.pipeline.scope():
            model = oracle.compiled(stack, sgd)
        data = batched(table(10), 8)
        self.assertTrainsLike("model.fit", model, data, oracle.reference(stack), data, epochs=1)

    @workers.on(2)
    @workers.extra_test
    def test_callbacks_evaluate_predict_and_save(self):
        def optimizer():
            return keras.optimizers.Nadam(0.1, use_ema=True, ema_momentum=0.5)

        def build():
            model = stack()
            model.get_layer("a").trainable = False  # all of stage 0
            return model

        def callbacks(name):
            return [
                keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
                keras.callbacks.ModelCheckpoint(self.folder / f"{name}.keras"),
                keras.callbacks.EarlyStopping("loss", min_delta=9, restore_best_weights=True),
            ]

        model = self.piped((2, 3, "gpipe", ["m"]), build, optimizer, metrics=["acc"])
        ref, (x, y) = oracle.reference(build, optimizer, metrics=["acc"]), table(10)
        ours, theirs = (
            oracle.fit("model.fit", m, batched((x, y), 8), epochs=5, callbacks=callbacks(name))
            for m, name in ((model, "ours"), (ref, f"ref_{self.rank}"))
        )
        self.assertLen(ours["loss"], 2)
        self.assertSame(ours, theirs)
        self.assertSameState(model, ref)
        self.assertSame(model.evaluate(x, y, verbose=0), ref.evaluate(x, y, verbose=0))
        self.assertSame(model.predict(x, 8, verbose=0), ref.predict(x, verbose=0))
        self.assertSameState(
            *(keras.saving.load_model(self.folder / f"{name}.keras") for name in ("ours", "ref_0"))
        )
        with self.pipeline.scope():
            outer = keras.Model(image := keras.Input((5,)), model(image * 2))
        outer.save(self.folder / "outer.keras")
        self.assertSame(keras.saving.load_model(self.folder / "outer.keras")(x), ref(2 * x))

    @workers.on(2)
    def test_state_moves_between_layouts(self):
        """From one device to a pipeline and back, in the middle of a window each time."""

        def optimizer():
            return LossScale(Accumulate(keras.optimizers.Adam(0.1), 2))

        def hand_over(source, target):
            target.set_weights(source.get_weights())
            target.optimizer.load_own_variables(state_of(source.optimizer))

        model = self.piped((2, 2), stack, optimizer)
        whole = self.distributed(stack, optimizer, run_eagerly=True)
        ref = oracle.reference(stack, lambda: keras.optimizers.Adam(0.1))
        x, y = table(16)
        ref.fit(x, y, batch_size=8, shuffle=False, verbose=0)
        whole.train_on_batch(x[:4], y[:4])
        hand_over(whole, model)
        before = self.pipeline.bytes_sent
        for rows in (slice(4, 8), slice(8, 12)):
            model.train_on_batch(x[rows], y[rows])
        self.assertEqual(self.pipeline.bytes_sent - before, 8 * 4 * 4)  # rows, width and float32
        hand_over(model, whole)
        whole.train_on_batch(x[12:], y[12:])
        self.assertSameState(whole, ref)

    @workers.on(2)
    def test_a_lone_caller_is_told_so(self):
        model = self.piped((2, 2))
        if self.rank == 0:
            for call in (model.get_weights, lambda: model.load_weights("unread.weights.h5")):
                self.enter_context(mock.patch.object(self.pipeline.stages, "timeout", 0.1))
                with self.assertRaisesRegex(UsageError, "call it on every worker"):
                    call()

    @workers.on(4)
    @workers.extra_test
    def test_replicas_read_shards_and_pool_batch_norm(self):
        """No seed is shared, and the second stages read other rows than the first."""

        def build():
            return stack(layers.BatchNormalization(synchronized=True, name="m"))

        pipeline, (x, y) = tfdist.PipelineStrategy(2, 1, splits=["m"], timeout=120), table(13)
        keras.utils.set_random_seed(self.rank)
        with pipeline.scope():
            model = build()
            model.compile(sgd(), "sparse_categorical_crossentropy")
        self.assertEqual(pipeline.replica_ranks, (self.rank % 2, self.rank % 2 + 2))
        ref = oracle.reference(build)
        ref.set_weights(model.get_weights())

        def shard(context):
            mine = slice(context.input_pipeline_id, None, context.num_input_pipelines)
            return batched((x[mine], y[mine][:: -1 if pipeline.stage else 1]), 4)

        data = pipeline.distribute_datasets_from_function(shard)
        self.assertTrainsLike("model.fit", model, data, ref, batched((x, y), 8), epochs=1)

    @workers.on(2)
    @workers.extra_test
    def test_recomputation_keeps_masks_and_moving_statistics(self):
        """Against accumulation in one piece, in float16: on two stages, and in turn on one."""

        def build():
            with oracle.policy("mixed_float16"):
                noisy = [layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5)]
                return stack(*noisy, layers.BatchNormalization(name="m"), layers.Dropout(0.5))

        def trained(strategy, rows, steps):
            with strategy.scope():
                model = oracle.compiled(build, lambda: LossScale(Accumulate(sgd(), steps), 64))
            for start in range(0, 16, rows):
                model.train_on_batch(*(a[start : start + rows] for a in table(16)))
            seeds = [v.numpy() for v in model.variables if v.name == internals.SEED_STATE]
            return model.get_weights(), seeds

        with mock.patch("tfdist.runtime.cluster.detect") as detect:
            detect.return_value.size = 1
            alone = tfdist.PipelineStrategy(1, 2, splits=["m"], recompute=True)
            plain = tfdist.DataParallelStrategy()
        spread = tfdist.PipelineStrategy(2, 2, splits=["m"], recompute=True, timeout=120)
        other = trained(plain, 4, 2) if self.rank else trained(alone, 8, 1)
        self.assertSame(trained(spread, 8, 1), other)


class GraphTest(PipelineCase):
    """What one process traces."""

    @contextlib.contextmanager
    def subgraphs(self):
        found = {}

        def partition(*args):
            found.update(stock(*args))
            raise InterruptedError

        stock = subgraphs.partition
        with (
            mock.patch.object(subgraphs, "partition", partition),
            self.assertRaises(InterruptedError),
            warnings.catch_warnings(action="error"),
        ):
            yield found

    def test_zero_bubble_puts_off_the_weights(self):
        with self.subgraphs() as found:
            self.piped((2, 2, "zero_bubble", ["m"])).train_on_batch(*table(4))
        products = {key: [op.type for op in s.ops].count("MatMul") for key, s in found.items()}
        self.assertEqual([products[kind, 1] for kind in "FBW"], [2, 2, 2])
        self.assertEqual([products[kind, 0] for kind in "FBW"], [1, 0, 1])

    @parameterized.parameters((False, 3), (True, 0))
    def test_recomputation_keeps_no_activation(self, recompute, kept):
        def build():
            return stack(layers.Dense(4, "tanh"), layers.Dense(4, "tanh"))

        with self.subgraphs() as found:
            self.piped((1, 1, "1f1b", ["z"]), build, recompute=recompute).train_on_batch(*table(7))
        (channel,) = [c for c in found["B", 0].incoming if c.source == ("F", 0)]
        self.assertLen([x for x in channel.tensors if x.shape == [7, 4]], kept)
        self.assertNotIn("Softmax", [op.type for op in found["B", 1].ops])  # it would save nothing

    def test_is_traced_once_for_any_number_of_micro_batches(self):
        def traced(micro_batches):
            calls = []
            spy = layers.Lambda(lambda x: calls.append(x.graph.name) or x, lambda shape: shape)
            model = self.piped((2, micro_batches, "gpipe"), lambda: stack(spy))
            ref = oracle.reference(lambda: stack(layers.Identity()))
            with mock.patch.object(internals, "copy_op", wraps=internals.copy_op) as copy:
                for each in (model, ref):
                    oracle.fit("model.fit", each, batched(table(70), 32))
            self.assertSameState(model, ref)
            return calls.count("pipeline"), len(calls), copy.call_count

        few = traced(2)
        self.assertEqual(few[0], 1)
        self.assertEqual(traced(32), few)
