"""What a worker computes on: rules G9, G10 and G12, and predictions that cannot be joined."""

import contextlib
import gc
import itertools
import logging
import warnings
import weakref
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfdist
from tests.support import oracle, workers
from tests.support.oracle import batched, fit, reference, sgd, table
from tests.support.workers import extra, on_each
from tfdist import collectives
from tfdist.engine import splitter
from tfdist.errors import LayoutWarning, UsageError
from tfdist.internals import epochs
from tfdist.optimizers import Accumulate

WORDS = ["ash", "birch", "cedar", "elm", "fir"]
LOOPS = "model.fit", "tfdist.fit"


def layouts(*usual, group=LOOPS):
    """Workers, accumulation steps and one of `among`. All but the `usual` ones are extra."""
    rest = [case for case in itertools.product((2, 3), (1, 2), group) if case not in usual]
    return on_each(*usual, *extra(*rest))


def words(rows, seed=0):
    random = np.random.default_rng(seed)
    return tf.constant(random.choice(WORDS, (rows, 1)), tf.string), random.integers(0, 3, rows)


def closed_vocabulary():
    """It fails on an empty string."""
    lookup = layers.StringLookup(vocabulary=WORDS, num_oov_indices=0)
    rest = layers.Embedding(5, 4), layers.Flatten(), layers.Dense(3, "softmax")
    return keras.Sequential([keras.Input((1,), dtype="string"), lookup, *rest])


def joined(shards, size):
    """The global batches that shards make, when each is read `size` rows at a time."""
    starts = range(0, max(len(y) for _, y in shards), size)
    steps = [[tf.concat([s[i][t : t + size] for s in shards], 0) for i in (0, 1)] for t in starts]
    first, *rest = (tf.data.Dataset.from_tensors(tuple(step)) for step in steps)
    return next(reversed([*itertools.accumulate(rest, tf.data.Dataset.concatenate, initial=first)]))


@contextlib.contextmanager
def layout_warnings():
    told = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield told
    told += [str(w.message) for w in caught if w.category is LayoutWarning]


class EmptyPartTest(oracle.TestCase):
    @layouts((3, 2, "model.fit"))
    @workers.extra_test
    def test_g9_a_one_row_tail_of_a_closed_vocabulary(self, steps, loop):
        data = words(9)
        model = self.distributed(closed_vocabulary, lambda: Accumulate(sgd(), steps))
        ref, whole = reference(closed_vocabulary), batched(data, 4)
        self.assertTrainsLike(
            loop, model, batched(data, 4 // steps), ref, whole, validation_data=whole
        )
        self.assertSame(model.predict(whole, verbose=0), ref(data[0]))

    @layouts((2, 1, "tfdist.fit"))
    @workers.extra_test
    def test_g9_shards_that_run_out_borrow_a_row(self, steps, loop):
        shards = [words(rows, rows) for rows in (2, 7, 0)[: self.size]]  # the chief cannot lend
        data = self.strategy.distribute_datasets_from_function(
            lambda context: batched(shards[context.input_pipeline_id], 2 // steps)
        )
        model = self.distributed(closed_vocabulary, lambda: Accumulate(sgd(), steps))
        ref = reference(closed_vocabulary)
        self.assertTrainsLike(loop, model, data, ref, joined(shards, 2))
        expected = ref.predict(joined(shards, 2 // steps), verbose=0)
        self.assertSame(model.predict(data, verbose=0), expected)

    @workers.on(3, *extra(2), transports=("mpi", *extra("tensorflow")))
    def test_g9_any_kind_of_row_is_lent_and_only_when_needed(self):
        def part(rows):
            numbers = np.arange(1, 2 * rows + 1, dtype="float32").reshape(rows, 2)
            return {
                "ragged": tf.RaggedTensor.from_tensor(numbers, [1] * rows),
                "sparse": tf.sparse.from_dense(numbers),
                "dense": tf.constant(numbers),
            }

        group, last = self.strategy.replicas, self.rank == self.size - 1
        with mock.patch.object(splitter, "_from_one", side_effect=AssertionError):
            self.assertEqual(splitter.own_part(group, part(1 + self.rank)).rows, 1 + self.rank)
        batch = splitter.own_part(group, part(3 * last))
        expected = part(3 if last else 1)
        self.assertEqual((batch.rows, batch.total_rows), (3 * last, 3))
        self.assertEqual(batch.filled["ragged"].to_list(), expected["ragged"].to_list())
        self.assertAllEqual(tf.sparse.to_dense(batch.filled["sparse"]), expected["dense"])
        self.assertEqual([leaf.shape[0] for leaf in batch.data.values()], [3 * last] * 3)

        # The edges of a graph refer to its nodes, so it cannot be cut.
        nodes, edges = tf.ones([3, 2]), tf.constant([[0, 2]])
        batch = splitter.own_part(group, (nodes, edges) if last else (nodes[:0], edges[:0]))
        self.assertAllClose(batch.filled, (nodes, edges))

        batch = splitter.own_part(group, part(0)["dense"])  # there is no row to lend
        self.assertAllEqual(batch.filled, [[0, 0]])

    @on_each((2, 1), *extra((2, 2), (3, 1), (3, 2)))
    def test_g9_on_batch_methods(self, steps):
        x, y = words(1)
        model = self.distributed(closed_vocabulary, lambda: Accumulate(sgd(), steps))
        ref = reference(closed_vocabulary)
        losses = [model.train_on_batch(x, y) for _ in range(steps)]
        self.assertSame(losses[0], ref.train_on_batch(x, y))
        self.assertSame(model.test_on_batch(x, y), ref.test_on_batch(x, y))
        self.assertSame(model.predict_on_batch(x), ref.predict_on_batch(x))

    @on_each((2, 1, 1), *extra((2, 2, 2), (3, 1, 2), (3, 3, 1)))
    def test_g9_pipelines(self, stages, steps):
        with tfdist.PipelineStrategy(stages, micro_batches=3).scope():
            model = oracle.compiled(closed_vocabulary, lambda: Accumulate(sgd(), steps))
        data, ref = words(5), reference(closed_vocabulary)
        expected = fit("model.fit", ref, batched(data, 4))
        self.assertSame(fit("model.fit", model, batched(data, 4 // steps)), expected)
        self.assertSame(model.predict(batched(data, 4), verbose=0), ref(data[0]))

    @workers.on(3, *extra(2))
    def test_g9_collectives_in_predict_leave_the_stand_in_out(self):
        def share(x):
            return x / collectives.allreduce(tf.reduce_sum(x, 0))

        with self.strategy.scope():
            model = keras.Sequential([keras.Input((1,)), layers.Lambda(share, output_shape=(1,))])
        x = np.array([[1.0], [3.0]], "float32")[: self.size - 1]
        self.assertSame(model.predict_on_batch(x), x / x.sum())


class Reshapes(layers.Layer):
    """Needs the rows as a number. A functional model is built without them."""

    def __init__(self, seen):
        super().__init__()
        self.note = seen.add

    def call(self, x):
        self.note(int(x.shape[0]))
        return tf.reshape(x, [x.shape[0], x.shape[1]])

    def compute_output_shape(self, shape):
        return shape


class Unbuilt(keras.Model):
    def __init__(self, seen):
        super().__init__()
        self.out, self.note = layers.Dense(3, "softmax"), seen.add

    def call(self, x):
        self.note(int(x.shape[0]))
        return self.out(tf.reshape(x, [x.shape[0], 5]))


def fixed(data, size):
    return batched(data, size).rebatch(size, drop_remainder=True)


class FixedRowsTest(oracle.TestCase):
    def twins(self, seen, steps):
        model = self.distributed(lambda: Unbuilt(seen), lambda: Accumulate(sgd(), steps))
        ref = reference(lambda: Unbuilt(set()))
        ref(table(1)[0])
        return model, ref

    @layouts((2, 2, "model.fit"))
    def test_g10_the_rows_are_a_number_with_drop_remainder(self, steps, loop):
        seen, data = set(), fixed(table(24), 12 // steps)
        model, ref = self.twins(seen, steps)
        self.assertTrainsLike(loop, model, data, ref, fixed(table(24), 12), validation_data=data)
        self.assertSame(model.predict(data, verbose=0), ref(table(24)[0]))
        rows = 12 // steps // self.size
        self.assertEqual(seen, {rows, 2 * rows})  # the step is also traced on twice the rows

    @layouts((3, 1, "tfdist.fit"))
    def test_g10_also_in_shards_that_run_out(self, steps, loop):
        seen, shards = set(), [table(rows, rows) for rows in (4, 8, 0)[: self.size]]
        data = self.strategy.distribute_datasets_from_function(
            lambda context: fixed(shards[context.input_pipeline_id], 4 // steps)
        )
        self.assertIsNone(data.element_spec[0].shape[0])  # a loop of one's own gets empty parts
        model, ref = self.twins(seen, steps)
        self.assertTrainsLike(loop, model, data, ref, joined(shards, 4))
        self.assertEqual(seen, {4 // steps, 8 // steps})

    @on_each(*extra((2, 1, 2), (3, 3, 2), (3, 1, 1)), (2, 2, 1))
    def test_g10_also_in_micro_batches(self, stages, steps):
        seen, data = set(), fixed(table(24), 12 // steps)
        with tfdist.PipelineStrategy(stages, micro_batches=3 if self.size == 2 else 2).scope():
            model = oracle.compiled(
                lambda: oracle.network(Reshapes(seen), layers.Dense(4)),
                lambda: Accumulate(sgd(), steps),
            )
        ref = reference(lambda: oracle.network(Reshapes(set()), layers.Dense(4)))
        expected = fit("model.fit", ref, fixed(table(24), 12))
        seen.clear()  # `compile` has traced the model to cut it
        self.assertSame(fit("model.fit", model, data), expected)
        self.assertSame(model.predict(data, verbose=0), ref(table(24)[0]))
        self.assertEqual(min(seen), 2 * stages // steps)  # building it takes a whole part

    @workers.on(2, 3)
    def test_g10_the_spec_of_a_part(self):
        ragged = tf.ragged.constant([[1], [2, 3]] * 3)
        for size, rows in (6, 6 // self.size), (5, None):
            data = tf.data.Dataset.from_tensor_slices((ragged, range(6))).batch(size, True)
            parts = self.strategy.experimental_distribute_dataset(data)
            self.assertEqual([spec.shape[0] for spec in parts.element_spec], [rows] * 2)
            iterator = iter(parts)
            for spec, leaf in zip(iterator.element_spec, next(iterator), strict=True):
                self.assertTrue(spec.is_compatible_with(leaf))


class Pages(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.order = x, y, np.arange(len(x) // 4)

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        return self.x[4 * self.order[index] :][:4], self.y[4 * self.order[index] :][:4]


class OtherRowsTest(oracle.TestCase):
    @contextlib.contextmanager
    def assertTold(self, words="only the chief's rows count.*distribute_datasets_from_function"):
        with layout_warnings() as told:
            yield
        self.assertLen(told, int(self.rank == 0))
        for message in told:
            self.assertRegex(message, words)

    @layouts((2, 1, "model.fit"), (3, 2, "tfdist.fit"))
    def test_g12_a_shard_given_to_fit(self, steps, loop):
        model, mine = self.distributed(optimizer=lambda: Accumulate(sgd(), steps)), self.rank
        with self.assertTold():
            data, chiefs = batched(table(12, mine), 6 // steps), batched(table(12), 6)
            self.assertTrainsLike(loop, model, data, reference(), chiefs)

    @on_each((2, 1), *extra((2, 2), (3, 1), (3, 2)))
    def test_g12_other_rows_given_to_the_other_methods(self, steps):
        model, ref = self.distributed(optimizer=lambda: Accumulate(sgd(), steps)), reference()
        mine, chiefs = table(5, self.rank), table(5)
        with self.assertTold():
            self.assertSame(model.evaluate(*mine, verbose=0), ref.evaluate(*chiefs, verbose=0))
        with self.assertTold():
            self.assertSame(model.predict(mine[0], verbose=0), ref(chiefs[0]))
        with self.assertTold():
            self.assertSame(model.predict_on_batch(mine[0]), ref(chiefs[0]))
            self.assertSame(model.test_on_batch(*mine), ref.test_on_batch(*chiefs))
            for _ in range(steps):
                model.train_on_batch(*mine)
        ref.train_on_batch(*chiefs)
        self.assertSameState(model, ref)

    @workers.on(3, *extra(2))
    def test_g12_shards_of_different_sizes_are_refused(self):
        model, (x, y) = self.distributed(), table(4 + 4 * self.rank)
        for call in (
            lambda: model.fit(x, y, batch_size=4, verbose=0),
            lambda: model.fit(Pages(x, y), verbose=0),
            lambda: model.fit(*table(4), validation_data=(x, y), batch_size=4, verbose=0),
            lambda: model.predict(x, batch_size=4, verbose=0),
            lambda: model.evaluate(fixed((x, y), len(x)), verbose=0),
            lambda: model.predict_on_batch(x),
            lambda: model.test_on_batch(x, y),
        ):
            with self.assertRaisesRegex(UsageError, "distribute_datasets_from_function"):
                call()

    @layouts((2, 1, "arrays"), group=("arrays", "pages"))
    def test_g12_the_shuffle_of_keras_is_no_shard(self, steps, kind):
        def train(seed):
            x, y = table(32, seed)
            data = {"x": x, "y": y, "batch_size": 4} if kind == "arrays" else {"x": Pages(x, y)}
            model.fit(**data, epochs=2, verbose=0)

        model = self.distributed(optimizer=lambda: Accumulate(sgd(), steps))
        keras.utils.set_random_seed(self.rank)  # as if there were no seed
        stateless = tf.random.experimental.stateless_shuffle
        # Keras 3.16 derives the order from the epoch. Older versions draw it.
        with mock.patch.object(
            tf.random.experimental,
            "stateless_shuffle",
            lambda x, seed: stateless(x, seed + self.rank),
        ):
            with layout_warnings() as told:
                train(seed=0)
            self.assertEmpty(told)
            with self.assertTold():
                train(seed=self.rank)

    @workers.extra_test
    @workers.on(2, 3)
    def test_g12_stages_that_read_other_rows(self):
        strategy = tfdist.PipelineStrategy(self.size, micro_batches=2)
        with strategy.scope():
            model = oracle.compiled(lambda: oracle.network(layers.Dense(4)), sgd)
        mine, ref = table(4, self.rank), reference(lambda: oracle.network(layers.Dense(4)))
        with self.assertTold():
            self.assertSame(model.train_on_batch(*mine), ref.train_on_batch(*table(4)))
        with self.assertTold("only the first one's rows count.*InputContext"):
            shards = strategy.distribute_datasets_from_function(lambda _: batched(mine, 4))
            self.assertSame(model.evaluate(shards, verbose=0), ref.test_on_batch(*table(4)))

    def test_keras_opens_its_inputs_through_the_hook(self):
        def hook(arguments, open_input):
            dataset, length = open_input()
            opened.append((len(arguments["x"]), arguments["shuffle"], length, len(list(dataset))))

        opened, model = [], reference()
        with epochs.opening_inputs(hook):
            model.fit(*table(5), batch_size=2, validation_data=table(4), verbose=0)
            model.predict(table(3)[0], verbose=0)
        self.assertEqual(opened, [(5, True, 3, 3), (4, False, 2, 2), (3, False, 1, 1)])


def tagger(**options):
    vectorize = layers.TextVectorization(vocabulary=WORDS, **options)
    rest = [] if options.get("ragged") else [layers.Embedding(7, 2)]
    return keras.Sequential([keras.Input((1,), dtype="string"), vectorize, *rest])


class PredictionsTest(oracle.TestCase):
    TEXT = tf.constant([["ash elm fir"], ["ash"], ["elm fir"]])

    @workers.on(2, *extra(3))
    def test_a1_a_length_that_depends_on_the_rows_is_told(self):
        with self.assertRaisesRegex(UsageError, "depends on the rows.*output_sequence_length"):
            self.distributed(tagger).predict(self.TEXT, verbose=0)

    @workers.extra_test
    @workers.on(2, 3)
    def test_a1_its_remedies_work(self):
        for options in {"output_sequence_length": 4}, {"ragged": True}:
            ours, theirs = (
                make(lambda options=options: tagger(**options)).predict(self.TEXT, verbose=0)
                for make in (self.distributed, reference)
            )
            self.assertAllClose(ours, theirs)

    @workers.on(2, *extra(3))
    def test_a1_the_length_of_a_stand_in_does_not_matter(self):
        mine = self.TEXT[1:] if self.rank == 1 else self.TEXT[:0]
        data = self.strategy.distribute_datasets_from_function(lambda _: batched(mine, 2))
        expected = reference(tagger)(self.TEXT[1:])
        self.assertSame(self.distributed(tagger).predict(data, verbose=0), expected)

    @workers.on(2, *extra(3))
    def test_a1_an_output_without_rows_is_told(self):
        class Summary(keras.Model):
            def call(self, x):
                return {"mean": tf.reduce_mean(x), "flat": tf.reshape(x, [-1]), "rows": x}

        with self.strategy.scope():
            model = Summary()
        with layout_warnings() as told:
            outputs = model.predict_on_batch(x := table(6)[0])
        self.assertSame([outputs["flat"], outputs["rows"]], [x.ravel(), x])
        self.assertLen(told, int(self.rank == 0))
        for message in told:
            self.assertRegex(message, "Output 'mean' .* a value for each row")


class DatasetTest(oracle.TestCase):
    @workers.on(1)
    def test_many_datasets_leave_nothing_and_are_no_retracing(self):
        splitters = []
        with self.assertNoLogs(tf.get_logger(), logging.WARNING):
            for size in range(1, 7):
                data = tf.data.Dataset.range(size).repeat().batch(size, drop_remainder=True)
                parts = iter(self.strategy.experimental_distribute_dataset(data))
                self.assertAllEqual(next(parts), range(size))
                splitters.append(weakref.ref(parts.splitter))
        del parts
        gc.collect()
        self.assertEqual([each() for each in splitters], [None] * 6)
