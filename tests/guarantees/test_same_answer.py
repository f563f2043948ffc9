"""Rules A1-A10."""

import secrets

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, sgd, table
from tests.support.workers import extra, in_turn, on_each
from tfdist import collectives
from tfdist.optimizers import Accumulate, LossScale

on_two_and_three = workers.on(2, 3)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = layers.Dense(8, "tanh"), layers.Dense(3, "softmax")

    def call(self, x):
        return self.out(self.hidden(x))


def with_dict_input():
    inputs = {"a": keras.Input((2,)), "b": keras.Input((3,))}
    joined = layers.Concatenate()([inputs["a"], inputs["b"]])
    return keras.Model(inputs, layers.Dense(3, "softmax")(joined))


class Pages(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return -(-len(self.x) // 8)

    def __getitem__(self, index):
        return self.x[8 * index :][:8], self.y[8 * index :][:8]


class FromTheKerasGuide(Subclassed):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=predicted)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, predicted]))
        return {metric.name: metric.result() for metric in self.metrics}


class WithItsOwnMean(Subclassed):
    def __init__(self):
        super().__init__()
        self.tracker = keras.metrics.Mean("tracker")

    def average(self, losses):
        return tf.reduce_mean(losses)

    @tf.function
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.average(keras.losses.sparse_categorical_crossentropy(y, self(x)))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"renamed": self.tracker.result(), "latest": loss}


class WrittenForTfDistribute(WithItsOwnMean):
    def average(self, losses):
        penalty = tf.nn.scale_regularization_loss(tf.nn.l2_loss(self.out.kernel))
        return tf.nn.compute_average_loss(losses, global_batch_size=8) + penalty


def tagger(mask_zero):
    return keras.Sequential(
        [
            keras.Input((15,), dtype="int32"),
            layers.Embedding(10, 4, mask_zero=mask_zero),
            layers.Dense(10, "softmax", kernel_regularizer="l2"),
        ]
    )


def sentences(lengths):
    random = np.random.default_rng(0)
    valid = np.arange(15) < np.array(lengths)[:, None]
    return [random.integers(1, 10, valid.shape, dtype="int32") * valid for _ in range(2)]


def random_layout(seed):
    """Workers, accumulation steps, rows of a micro-batch, rows in all, and the seed."""
    random = np.random.default_rng(seed)
    return *(int(random.integers(*r)) for r in ((1, 4), (1, 5), (1, 8), (9, 40))), seed


class SameAnswerTest(oracle.TestCase):
    @in_turn("numpy", *extra("dict", "generator", "dataset", "pydataset"))
    def test_a1_inputs_and_kinds_of_model(self, kind):
        x, y = table(17)  # the last batch has one row, so some workers get none
        build = {"dataset": Subclassed, "dict": with_dict_input}.get(kind, network)

        def data():
            if kind in ("numpy", "dict"):
                features = {"a": x[:, :2], "b": x[:, 2:]} if kind == "dict" else x
                return {"x": features, "y": y, "batch_size": 8}
            pages = Pages(x, y)
            sources = {"dataset": batched((x, y), 8), "generator": (pages[i] for i in range(3))}
            return {"x": sources.get(kind, pages)}

        results = []
        for make in (self.distributed, reference):
            model = make(build, metrics=["accuracy"])
            history = model.fit(**data(), shuffle=False, verbose=0).history
            scores = model.evaluate(**data(), verbose=0)
            inputs = {key: value for key, value in data().items() if key != "y"}
            results.append(
                [history, scores, model.predict(**inputs, verbose=0), oracle.state(model)]
            )
        self.assertSame(*results)
        self.assertSameOnAllWorkers(results[0])

    @workers.on(2, *extra(3))
    def test_a1_on_batch_methods(self):
        x, y = table(7)
        results = []
        for make in (self.distributed, reference):
            model = make(metrics=["accuracy"])
            results.append(
                [
                    [
                        model.train_on_batch(x[:n], y[:n], class_weight={0: 2, 1: 1, 2: 3})
                        for n in (7, 1)
                    ],
                    model.test_on_batch(x, y, return_dict=True),
                    model.predict_on_batch(x[:2]),
                    oracle.state(model),
                ]
            )
        self.assertSame(*results)

    @in_turn((FromTheKerasGuide, 21), *extra((WithItsOwnMean, 21), (WrittenForTfDistribute, 24)))
    def test_a1_custom_train_step(self, build, rows):
        data = batched(table(rows), 8)
        # These steps never call `scale_loss`, and so their gradients must not be unscaled.
        metrics = ["accuracy"] if build is FromTheKerasGuide else None
        model = self.distributed(build, lambda: LossScale(sgd()), metrics=metrics)
        ref = reference(build, metrics=metrics)
        ref(table(1)[0])
        self.assertTrainsLike("model.fit", model, data, ref, data, epochs=1)

    @workers.on(2)
    def test_a1_ragged_and_string_inputs(self):
        class Words(keras.Model):
            def __init__(self):
                super().__init__()
                self.out = layers.Dense(3, "softmax")

            def call(self, x):
                sums = tf.reduce_sum(x["counts"], axis=1)
                features = tf.stack([sums, tf.cast(tf.strings.length(x["text"]), tf.float32)], 1)
                return self.out(tf.ensure_shape(features, [None, 2]))

            def compute_output_spec(self, x, **kwargs):
                return self.out(keras.KerasTensor((None, 2)))

        def data(shift):
            counts = tf.ragged.constant([[0.1 * shift + 0.3] * (row % 4) for row in range(5)])
            text = ["é" * (row % 3 + shift) for row in range(5)]
            return batched(({"counts": counts, "text": text}, table(5)[1]), 4)

        # Every worker reads other batches, so the chief's have to travel.
        self.assertTrainsLike(
            "model.fit", self.distributed(Words), data(self.rank), reference(Words), data(0)
        )

    @in_turn(2, *workers.extra(1))
    def test_a2_added_losses_and_class_weights(self, steps):
        class Penalty(keras.Layer):
            def call(self, x):
                self.add_loss(0.3 * keras.ops.mean(x**2))
                return x

        def build():
            return network(
                layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1"), Penalty()
            )

        data = table(17)
        model = self.distributed(build, lambda: Accumulate(sgd(), steps))
        self.assertTrainsLike(
            "model.fit",
            model,
            batched(data, 8 // steps),
            reference(build),
            batched(data, 8),
            class_weight={0: 0.5, 1: 2.0, 2: 1.0},
        )

    @workers.on(2, *extra(3))
    def test_a2_sample_weights_and_several_outputs(self):
        def build():
            x = keras.Input((5,))
            hidden = layers.Dense(8, "tanh")(x)
            heads = layers.Dense(3, "softmax", name="kind"), layers.Dense(1, name="size")
            return keras.Model(x, tuple(head(hidden) for head in heads))

        x, y = table(19)
        data = x, (y, x[:, :1]), np.abs(x[:, 1])
        loss = ["sparse_categorical_crossentropy", "mse"]
        options = {"loss_weights": [1.0, 0.3], "weighted_metrics": [["accuracy"], ["mae"]]}
        model = self.distributed(build, lambda: Accumulate(sgd(), 2), loss, **options)
        ref = reference(build, sgd, loss, **options)
        self.assertTrainsLike("model.fit", model, batched(data, 4), ref, batched(data, 8))

    @in_turn("sum", *extra("mean_with_sample_weight"))
    def test_a2_other_reductions(self, reduction):
        def build():
            return network(layers.Dense(4, kernel_regularizer="l2"))

        x, y = table(17)
        data = x, y, np.abs(x[:, 0]) / 8
        loss = keras.losses.SparseCategoricalCrossentropy(reduction=reduction)
        model = self.distributed(build, lambda: Accumulate(sgd(), 2), loss)
        self.assertTrainsLike(
            "model.fit",
            model,
            batched(data, 4),
            reference(build, sgd, loss),
            batched(data, 8),
            validation_data=batched(data, 5),
        )

    @oracle.through("tfdist.fit")
    def test_a3_an_empty_part_gives_no_nan(self, loop):
        data = batched(table(9), 8)
        self.assertTrainsLike(
            loop, self.distributed(), data, reference(), data, validation_data=data
        )

    @workers.on(2)
    def test_a3_an_empty_part_through_convolutions(self):
        def build():
            convolutions = [
                layers.Conv2D(4, 3, activation="relu"),
                layers.MaxPool2D(),
                layers.Conv2D(3, 2),
            ]
            norm = layers.BatchNormalization(synchronized=True)
            return keras.Sequential(
                [
                    keras.Input((8, 8, 1)),
                    *convolutions,
                    norm,
                    layers.Flatten(),
                    layers.Dense(3, "softmax"),
                ]
            )

        x = np.random.default_rng(0).normal(size=(5, 8, 8, 1)).astype("float32")
        data, model, ref = batched((x, table(5)[1]), 4), self.distributed(build), reference(build)
        self.assertTrainsLike("model.fit", model, data, ref, data, epochs=1, validation_data=data)
        self.assertSame(model.predict(data, verbose=0), ref(x))

    @in_turn("mask", *extra("ignore_class"))
    def test_a3_parts_are_weighted_by_their_tokens(self, how):
        # Micro-batches of 1, 9, 30 and 0 valid tokens, then a window without any.
        data = tuple(sentences([1, 0, 2, 7, 15, 15, 0, 0] + [0] * 4))
        loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=0 if how != "mask" else None)
        options = {"weighted_metrics": ["accuracy"]}

        def build():
            return tagger(how == "mask")

        model = self.distributed(build, lambda: Accumulate(sgd(), 4), loss, **options)
        self.assertTrainsLike(
            "model.fit",
            model,
            batched(data, 2),
            reference(build, sgd, loss, **options),
            batched(data, 8),
            validation_data=batched(data, 5),
        )

    @workers.on(2)
    def test_a3_terms_with_different_denominators(self):
        def build():
            x = keras.Input((15,), dtype="int32")
            tokens = layers.Embedding(10, 4, mask_zero=True)(x)
            pooled = layers.GlobalAveragePooling1D()(tokens)
            return keras.Model(x, (layers.Dense(10)(tokens), layers.Dense(10)(pooled)))

        x, y = sentences([3, 9])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model, ref = (make(build, sgd, [loss, loss]) for make in (self.distributed, reference))
        self.assertSame(*(each.train_on_batch(x, (y, y[:, 0])) for each in (model, ref)))
        self.assertSameState(model, ref)

    @on_each((2, True), *extra((3, False), (2, False), (3, True)))
    def test_a4_workers_start_equal_and_draw_different_noise(self, seeded):
        def run(seed):
            keras.utils.set_random_seed(seed)
            with self.strategy.scope():
                model = network(layers.Dropout(0.5))
                model.compile(sgd(), "sparse_categorical_crossentropy")
            self.assertSameOnAllWorkers(model.get_weights())
            model.fit(*table(16), batch_size=8, verbose=0)
            noise = model.layers[1](tf.ones([64]), training=True).numpy().tolist()
            self.assertLen({tuple(theirs) for theirs in self.everyones(noise)}, self.size)
            self.assertSameOnAllWorkers(model.get_weights())
            return model.get_weights()

        if seeded:
            self.assertIdentical(run(5), run(5))
        else:
            run(secrets.randbits(31))

    @oracle.through_both_loops
    def test_a5_running_out_of_data_never_hangs(self, loop):
        lengths = [11, 10, 0] if self.size == 3 else [0, 3]
        shards = [table(2 * length, seed=rank) for rank, length in enumerate(lengths)]

        def own(context):
            self.assertEqual(context.num_input_pipelines, self.size)
            return batched(shards[context.input_pipeline_id], 2).filter(lambda x, y: True)

        joined = [
            tuple(np.concatenate([shard[i][2 * t : 2 * t + 2] for shard in shards]) for i in (0, 1))
            for t in range(max(lengths))
        ]
        specs = tf.TensorSpec([None, 5]), tf.TensorSpec([None], tf.int64)
        whole = tf.data.Dataset.from_generator(lambda: joined, output_signature=specs)
        data = self.strategy.distribute_datasets_from_function(own)
        self.assertTrainsLike(loop, self.distributed(), data, reference(), whole)

    @on_two_and_three
    def test_a6_each_example_is_seen_once_an_epoch(self):
        class Recorder(Subclassed):
            def train_step(self, data):
                tf.numpy_function(lambda ids: seen[-1].extend(ids[:, 0].tolist()), [data[0]], [])
                return super().train_step(data)

        seen, path = [], self.folder / f"ids-{self.rank}.txt"
        path.write_text("".join(f"{number}\n" for number in range(100)))
        model = self.distributed(Recorder)
        tf.random.set_seed(None)
        lines = tf.data.TextLineDataset(str(path)).shuffle(100)
        data = lines.map(lambda line: ([tf.strings.to_number(line)], 0)).batch(16)
        fresh = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: seen.append([]))
        fit("model.fit", model, data, epochs=2, callbacks=[fresh])
        for epoch in zip(*self.everyones(seen), strict=True):
            self.assertCountEqual([number for mine in epoch for number in mine], range(100))
        self.assertNotEqual(seen[0], seen[1])

    @in_turn(2, *workers.extra(1))
    def test_a7_sparse_and_missing_gradients(self, steps):
        rows = 1_000_000 if (self.size, steps) == (2, 1) else 20_000

        class Lookup(keras.Model):
            def __init__(self):
                super().__init__()
                self.table = layers.Embedding(rows, 16)
                self.unused = self.add_weight((2,), "ones")

            def call(self, ids):
                return keras.ops.sum(self.table(ids), axis=-1)

        class Densifying(keras.optimizers.Adam):
            def apply(self, grads, variables):
                super().apply(
                    [g if g is None else tf.convert_to_tensor(g) for g in grads], variables
                )

        random = np.random.default_rng(0)
        data = random.integers(0, 10, 4096) * 1999, random.normal(size=4096).astype("float32")
        options = {"learning_rate": 0.01, "global_clipnorm": 0.01, "weight_decay": 0.1}
        model = self.distributed(
            Lookup, lambda: Accumulate(keras.optimizers.Adam(**options), steps), "mse"
        )
        model(data[0])
        ref = reference(Lookup, lambda: Densifying(**options), "mse")
        ref(data[0])
        ref.set_weights([collectives.broadcast(w).numpy() for w in model.get_weights()])
        model.set_weights(ref.get_weights())
        before = self.strategy.bytes_sent
        fit("model.fit", model, batched(data, 4096 // steps))
        fit("model.fit", ref, batched(data, 4096))
        for ours, theirs in zip(oracle.state(model), oracle.state(ref), strict=True):
            self.assertLess(np.abs(ours - theirs).max(), oracle.TOLERANCE)
        ten_rows = (self.size - 1) * 10 * (4 * 16 + 8)
        if not workers.IS_SHARDED:  # or the table travels too
            self.assertBetween(self.strategy.bytes_sent - before, ten_rows, ten_rows + 32)

    @on_two_and_three
    def test_a8_clipping_sees_the_whole_gradient(self):
        def build():
            return keras.Sequential([keras.Input((1,)), layers.Dense(1, None, False, "zeros")])

        model = self.distributed(
            build, lambda: keras.optimizers.SGD(1.0, global_clipnorm=1.0), lambda _, out: out
        )
        contributions = np.array([[10.0], [-8.0], [0.0]][: self.size], "float32") * self.size
        model.fit(contributions, contributions, shuffle=False, verbose=0)
        self.assertSame(model.get_weights(), [[[-1.0]]])

    @on_each((2, False), (2, True), *extra((3, False), (3, True)))
    def test_a9_moving_statistics_are_the_same_everywhere(self, synchronized):
        def build():
            norm = layers.BatchNormalization(momentum=0.0, synchronized=synchronized)
            return keras.Sequential([keras.Input((1,)), norm])

        mine = np.array([[0, 0, 0], [4], []][self.rank], "float32")[:, None]
        model = self.distributed(build, sgd, "mse")
        fit(
            "model.fit",
            model,
            self.strategy.distribute_datasets_from_function(lambda _: batched((mine, mine), 3)),
        )
        self.assertSame(model.get_weights()[2:], [[1.0], [3.0 if synchronized else 0.0]])
        model.save(path := self.folder / f"{self.rank}.keras")
        self.assertSameOnAllWorkers(keras.models.load_model(path).get_weights())
        self.assertIdentical(keras.models.load_model(path).get_weights(), model.get_weights())

    @workers.on(3)
    def test_a9_synchronized_batch_norm_trains_like_one_device(self):
        def build():
            return network(layers.BatchNormalization(momentum=0.5, synchronized=True))

        data = batched(table(23), 7)  # parts of 3, 2 and 2 rows, then of 1, 1 and 0
        self.assertTrainsLike(
            "model.fit", self.distributed(build), data, reference(build), data, epochs=1
        )

    @workers.on(2, *workers.extra(3))
    def test_a10_fine_tuning(self):
        data, model, ref = table(16), self.distributed(), reference()
        start = model.layers[0].get_weights()
        for trainable in (False, True):
            for each, optimizer in ((model, Accumulate(sgd(), 2)), (ref, sgd())):
                each.layers[0].trainable = trainable
                each.compile(optimizer, "sparse_categorical_crossentropy", run_eagerly=each is ref)
            self.assertTrainsLike("model.fit", model, batched(data, 4), ref, batched(data, 8))
            if not trainable:
                self.assertIdentical(model.layers[0].get_weights(), start)

    @on_each(*map(random_layout, (5, *extra(0, 1, 2, 3, 4))))
    @workers.extra_test
    def test_random_layouts(self, steps, micro, rows, seed):
        data, loop = table(rows, seed), ("model.fit", "tfdist.fit")[seed % 2]
        model = self.distributed(network, lambda: Accumulate(LossScale(sgd()), steps))
        self.assertTrainsLike(
            loop, model, batched(data, micro), reference(), batched(data, micro * steps)
        )
