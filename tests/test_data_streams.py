"""The order of the streams, and what is done to the images in them."""

import itertools
import threading
import time
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.support import commands, files, workers
from tfdist import data
from tfdist.data import augment, crops, draws, mixing, stored, streams
from tfdist.errors import UsageError


def numbered(count):
    return data.Records(np.zeros((count, 1, 1, 1), "uint8"), np.arange(count))


def keys(count, seed=1):
    return np.stack([np.full(count, seed), np.arange(count)], axis=1)


def consumed(records, batch_size, workers, length, seed=1, **options):
    """The images, labels and keys in the order in which a job consumes them."""
    turns = length // (batch_size * workers)
    shares = [
        list(streams.training(records, batch_size, seed, rank, workers, **options).take(turns))
        for rank in range(workers)
    ]
    batches = itertools.chain.from_iterable(zip(*shares, strict=True))
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def bilinear(image, height, width):
    for axis, new in enumerate((height, width)):
        old = image.shape[axis]
        centres = (np.arange(new) + 0.5) * old / new - 0.5
        weights = np.array([np.interp(centres, range(old), row) for row in np.eye(old)])
        image = np.moveaxis(np.tensordot(weights, image, (0, axis)), 0, axis)
    return image


class StreamTest(workers.TestCase):
    def assert_same(self, got, expected):
        for ours, theirs in zip(got, expected, strict=True):
            self.assertAllEqual(ours, theirs)

    @parameterized.parameters(range(3))
    @workers.extra_test
    def test_any_layout_reads_the_same_permutations(self, seed):
        random = np.random.default_rng(seed)
        count, batch_size, workers = (int(random.integers(*r)) for r in ((9, 40), (1, 9), (2, 5)))
        records, length = numbered(count), 2 * count * batch_size * workers
        _, order, row_keys = whole = consumed(records, batch_size, workers, length)
        self.assert_same(whole, consumed(records, batch_size * workers * 2, 1, length))
        self.assertAllEqual(row_keys, keys(length))
        epochs = order.reshape(-1, count)
        self.assertAllEqual(np.sort(epochs), np.tile(range(count), (len(epochs), 1)))
        self.assertLen({tuple(epoch) for epoch in epochs}, len(epochs))
        self.assertNotAllEqual(order, consumed(records, length, 1, length, seed=2)[1])

    @parameterized.parameters(0, 10**15)
    def test_a_stream_starts_anywhere_at_once(self, base):
        whole = consumed(numbered(10), 50, 1, 50, start=base)
        later = consumed(numbered(10), 3, 2, 24, start=base + 13)
        self.assert_same(later, [part[13:37] for part in whole])
        self.assertEqual(later[2][0, 1], base + 13)

    @parameterized.parameters(
        ("imagenet", files.write_imagenet, 16, tf.float32),
        *workers.extra(("cifar-10", files.write_cifar, 32, tf.uint8)),
    )
    def test_files_give_the_same_images_on_any_layout(self, name, write, side, dtype):
        records = data.load(name, write(self.folder, 10), image_size=side, cache=False).train
        whole = consumed(records, 6, 1, 30, parallel=1, readers=1)
        self.assert_same(consumed(records, 2, 2, 16, start=7), [part[7:23] for part in whole])
        self.assertAllEqual(whole[1], consumed(numbered(10), 30, 1, 30)[1])
        stream = streams.training(records, 3, 1, 0, 1)
        self.assertEqual(stream.cardinality(), tf.data.INFINITE_CARDINALITY)
        shapes, dtypes = ([3, side, side, 3], [3], [3, 2]), (dtype, tf.int32, tf.int64)
        self.assertEqual(stream.element_spec, tuple(map(tf.TensorSpec, shapes, dtypes)))

    def test_without_distortion_all_records_are_still_shuffled(self):
        records = data.load("imagenet", files.write_imagenet(self.folder), image_size=16).train
        images, labels, _ = consumed(records, 16, 1, 32, distort=False)
        self.assertAllEqual(labels, consumed(numbered(16), 32, 1, 32)[1])
        self.assertAllEqual(images, files.contents(records)[0][labels])
        distorted = consumed(records, 16, 1, 32)[0]
        self.assertLen(np.unique(np.concatenate([images, distorted]), axis=0), 16 + 32)

    @parameterized.parameters((97, 3), (96, 2), (1, 3))
    def test_validation_covers_each_record_once(self, count, workers):
        shares = [streams.validation(numbered(count), 16, rank, workers) for rank in range(workers)]
        self.assertCountEqual(
            [int(i) for share in shares for _, ids in share for i in ids], range(count)
        )

    @parameterized.parameters("cifar", "imagenet")
    def test_a_worker_reads_only_its_share(self, kind):
        source = Watched()
        records = stored.Stored(source, data.Description(5000, 0, 5000, (2, 2, 1), kind), False)
        mine = consumed(numbered(5000), 5000, 1, 5000)[1].reshape(-1, 2, 4)[:, 1]
        with mock.patch.object(streams, "_CHUNK_RECORDS", 8):
            self.assertAllEqual(next(iter(streams.training(records, 4, 1, 1, 2)))[1], mine[0])
        self.assertContainsSubset(source.seen, mine.ravel())
        source.seen.clear()
        labels = [ids for _, ids in streams.validation(records.take(np.arange(11)), 3, 1, 2)]
        self.assertAllEqual(np.concatenate(labels), [3, 4, 5, 9, 10])
        self.assertCountEqual(source.seen, [3, 4, 5, 9, 10])

    @parameterized.parameters(
        (1, 48, {"read": 1, "decode": 2}), (None, 1, {"read": 4, "decode": 1})
    )
    def test_readers_and_decoders_are_limited(self, readers, parallel, most):
        source = Watched(seconds=0.03)
        records = stored.Stored(source, data.Description(1, 1, 9, (2, 2, 1), "imagenet"), False)
        with mock.patch.object(streams, "_cores", return_value=2):
            list(
                streams.validation(
                    records.take(np.arange(9)), 9, 0, 1, parallel=parallel, readers=readers
                )
            )
        self.assertEqual(source.most, most)

    @workers.extra_test
    def test_the_process_ends_while_a_stream_reads_ahead(self):
        script = (
            "import pathlib, sys; from tfdist import data; from tfdist.data import streams;"
            "records = data.load('imagenet', pathlib.Path(sys.argv[1])).train;"
            "batches = iter(streams.training(records, 256, 1, 0, 1)); next(batches)"
        )
        done = commands.python("-c", script, files.write_imagenet(self.folder))
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertNotIn("StopIteration", done.stderr)


class Watched:
    """A source that notes what is read, and how many threads are at work at once."""

    def __init__(self, seconds=0):
        self.seen, self.most, self._now = [], {"read": 0, "decode": 0}, {"read": 0, "decode": 0}
        self._seconds, self._lock = {"read": seconds, "decode": 3 * seconds}, threading.Lock()

    def __len__(self):
        return 5000

    def where(self, index):
        return str(index)

    def read(self, index):
        self.seen.append(index)
        self._work("read")
        return b"raw"

    def decode(self, index, raw, description):
        self._work("decode")
        return stored.Example(np.zeros((2, 2, 1), "uint8"), index)

    def _work(self, task):
        with self._lock:
            self._now[task] += 1
            self.most[task] = max(self.most[task], self._now[task])
        time.sleep(self._seconds[task])
        with self._lock:
            self._now[task] -= 1


class AugmentationTest(workers.TestCase):
    def test_draws_are_the_same_eagerly_traced_and_compiled(self):
        def draw(row_keys):
            return tf.stack(draws.uniform(row_keys, draws.Purpose.SHIFT, 3))

        row_keys = tf.constant([[0, 0], [1, 2], [-1, 10**15]], tf.int64)
        for compiled in (False, True):
            traced = tf.function(draw, autograph=False, jit_compile=compiled)
            self.assertAllEqual(traced(row_keys), draw(row_keys))

    def test_flip_and_shift(self):
        image = np.arange(1, 1 + 6 * 7 * 2, dtype="float32").reshape(6, 7, 2)
        choices = {}
        for flip, top, left in itertools.product((1, -1), range(9), range(9)):
            padded = np.pad(image[:, ::flip], [(4, 4), (4, 4), (0, 0)])
            choices[padded[top : top + 6, left : left + 7].tobytes()] = len(choices)
        count = 100 * len(choices)
        signs = np.resize(np.float32([1, -1]), count)[:, None, None, None]
        got = augment.flip_and_shift(tf.constant(signs * image), keys(count)).numpy()
        self.assertAllGreaterEqual(got * signs, 0)
        counts = np.bincount([choices[np.abs(row).tobytes()] for row in got], minlength=162)
        self.assertBetween(np.sum((counts - 100) ** 2 / 100), 110, 220)  # chi-squared, 161 degrees
        some = tf.constant(signs[5:9] * image)
        self.assertAllEqual(augment.flip_and_shift(some, keys(9)[5:]), got[5:9])
        self.assertNotAllEqual(augment.flip_and_shift(some, keys(9, seed=2)[5:]), got[5:9])

    @parameterized.parameters("float16", "bfloat16", "float64")
    def test_in_a_layer_with_an_unknown_batch(self, dtype):
        mixer = mixing.Mixer(0.5, 0.5, 2)

        def change(pair):
            return mixer.images(augment.flip_and_shift(*pair), pair[1])

        layer = keras.layers.Lambda(change, dtype=dtype)
        signature = [tf.TensorSpec([None, 6, 7, 3], dtype), tf.TensorSpec([None, 2], tf.int64)]
        traced = tf.function(lambda *pair: layer(pair), autograph=False).get_concrete_function(
            *signature
        )
        self.assertEqual(traced.structured_outputs.shape.as_list(), [None, 6, 7, 3])
        images = tf.random.stateless_uniform([5, 6, 7, 3], [1, 2])
        got = traced(tf.cast(images, dtype), tf.constant(keys(5)))
        self.assertEqual(got.dtype, dtype)
        self.assertAllClose(tf.cast(got, tf.float32), change((images, keys(5))), atol=2**-6)

    @parameterized.parameters(((30, 50), (16, 26)), ((11, 7), (25, 16)))
    def test_central_crop(self, size, resized):
        image = np.random.default_rng(0).integers(0, 256, (*size, 3), "uint8")
        top, left = (resized[0] - 14) // 2, (resized[1] - 14) // 2
        expected = bilinear(image, *resized)[top : top + 14, left : left + 14]
        self.assertAllClose(crops.central(tf.constant(image), 14), expected, atol=1e-3)

    def test_random_crop(self):
        # Each pixel holds its own place, and enlarging keeps the corners, so they show the box.
        image = np.stack(np.mgrid[:40, :50], axis=-1).astype("uint8")
        boxes = np.float32([[0, 0, 0.25, 0.2]])
        crop = tf.function(
            lambda key: crops.at_random(tf.constant(image), boxes, key, 50), autograph=False
        )
        areas, flips = [], []
        for key in keys(200):
            got = crop(key).numpy()
            flips.append(got[0, 0, 1] > got[0, -1, 1])
            got = got[:, ::-1] if flips[-1] else got
            (top, left), (bottom, right) = got[0, 0].astype(int), got[-1, -1].astype(int) + 1
            self.assertAllClose(got, bilinear(image[top:bottom, left:right], 50, 50), atol=1e-3)
            height, width = bottom - top, right - left
            self.assertBetween(width, 0.75 * height - 0.5, 1.33 * height + 0.5)
            self.assertGreaterEqual(max(0, 10 - top) * max(0, 10 - left), 10)
            areas.append(height * width / 2000)
        self.assertBetween(min(areas), 0.05, 0.2)
        self.assertGreater(max(areas), 0.8)
        self.assertBetween(np.mean(flips), 0.4, 0.6)

    def test_the_boxes_of_a_record_steer_its_crop(self):
        image = np.zeros((80, 80, 3), "uint8")
        image[60:, :20] = 255
        record = files.imagenet_example(files.encoded(image), 1, [(0.75, -0.01, 1.01, 0.25)])
        files.write_tfrecords(
            files.write_imagenet(self.folder, 1, 1, 1) / "train-00000-of-00001", [record]
        )
        records = data.load("imagenet", self.folder, image_size=80).train
        self.assertAllEqual(consumed(records, 40, 1, 40)[0].max(axis=(1, 2, 3)), [255] * 40)


class MixingTest(workers.TestCase):
    def kept_shares(self, mixer, count, side=200):
        def kept(key):
            return mixer.targets(tf.eye(2), tf.stack([key, key + 1]), side, side)[0, 0]

        return np.array(
            list(tf.data.Dataset.from_tensor_slices(keys(count)).map(kept).batch(count))
        )[0]

    @parameterized.product(size=(2, 5), alpha=(0, 0.7), version=(1, 2))
    def test_the_formulas(self, size, alpha, version):
        mixer, row_keys = mixing.Mixer(alpha, 0.6, version), keys(size, seed=3)
        random = np.random.default_rng(0)
        x, y = random.random((size, 12, 20, 3)), random.random((size, 4))
        images = mixer.images(tf.constant(x), row_keys).numpy()
        targets = mixer.targets(tf.constant(y), row_keys, 12, 20)

        own = np.diag(mixing.Mixer(alpha).targets(tf.eye(size), row_keys, 12, 20))[:, None]
        x = own[..., None, None] * x + (1 - own[..., None, None]) * np.roll(x, 1, 0)
        y = own * y + (1 - own) * np.roll(y, 1, 0)
        rows, columns = np.nonzero(~np.isclose(images, x).all(axis=(0, 3)))
        box = np.s_[:, rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        distance = 1 if size == 2 else 2
        x[box] = np.roll(x, distance, 0)[box]
        kept = 1 - x[box][0, ..., 0].size / 240
        self.assertAllClose(images, x)
        self.assertAllClose(targets, kept * y + (1 - kept) * np.roll(y, distance, 0))
        if version == 2:
            self.assertAllClose(x[box].shape[1:3], np.sqrt(0.4) * np.array([12, 20]), atol=1)

    @parameterized.parameters(0.001, 0.2, 1, 8)
    def test_mixup_draws_from_the_beta_distribution(self, alpha):
        count, quantiles = 40_000, np.linspace(0.02, 0.98, 25)
        alternating = np.float32(np.arange(count) % 2)[:, None]
        mixed = mixing.Mixer(alpha).targets(tf.constant(alternating), keys(count), 1, 1)
        drawn = np.random.default_rng(0).beta(alpha, alpha, count)
        self.assertAllClose(
            np.quantile(1 - np.abs(mixed - alternating), quantiles),
            np.quantile(np.maximum(drawn, 1 - drawn), quantiles),
            atol=0.015,
        )

    @parameterized.parameters((0.5, 0), (0.85, 0.3575))
    def test_cutmix_version_1_draws_the_kept_share(self, cutmix_lambda, skipped):
        kept = self.kept_shares(mixing.Mixer(0, cutmix_lambda), 4000)
        self.assertNear(np.mean(kept == 1), skipped, 0.025)
        quantiles = np.linspace(0.1, 0.9, 9)
        expected = 1 + np.log(np.exp(-4) + (1 - np.exp(-4)) * quantiles) / 4
        self.assertAllClose(np.quantile(kept[kept < 1], quantiles), expected, atol=0.025)

    def test_the_box_moves_and_stays_inside(self):
        mixer, images = mixing.Mixer(0, 0.75, 2), tf.repeat(tf.range(2.0), 64)
        cut = tf.function(
            lambda k: mixer.images(tf.reshape(images, [2, 8, 8, 1]), k)[0, ..., 0], autograph=False
        )
        boxes = np.array([cut(keys(2, seed)) for seed in range(400)])
        self.assertAllEqual(boxes.sum(axis=(1, 2)), [16] * 400)
        self.assertLen(np.unique(boxes, axis=0), 25)

    def test_settings(self):
        mixers = mixing.Mixer(), mixing.Mixer(0.1), mixing.Mixer(0, 0.9)
        self.assertEqual([mixer.is_active for mixer in mixers], [False, True, True])
        for settings in ((-1,), (0, 1.5), (0, 1, 3)):
            with self.assertRaisesRegex(UsageError, "must be"):
                mixing.Mixer(*settings)
