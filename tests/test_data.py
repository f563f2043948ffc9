"""Readers and streams."""

import gzip
from unittest import mock

import numpy as np
import tensorflow_datasets as tfds
from absl.testing import parameterized

from tests.support import files, workers
from tfdist import data
from tfdist.data import streams
from tfdist.errors import UsageError

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def numbered(count):
    return data.Records(np.zeros((count, 1, 1, 1), "uint8"), np.arange(count))


class ReaderTest(workers.TestCase):
    def test_digits(self):
        digits = data.load("digits")
        self.assertEqual((len(digits.train), len(digits.validation)), (1437, 360))
        self.assertEqual((digits.image_shape, digits.train.images.max()), ((8, 8, 1), digits.white))
        self.assertAllEqual(digits.validation.labels[:4], [0, 5, 0, 5])

    @parameterized.named_parameters(
        ("_gzipped", lambda name: f"{name}.gz", gzip.compress),
        ("_unpacked_by_a_browser", lambda name: f"{name}.gz", bytes),
        ("_packed_without_saying_so", str, gzip.compress),
        ("_with_a_dot", lambda name: name.replace("-idx", ".idx"), bytes),
        ("_in_capitals", str.upper, bytes),
        ("_each_in_a_folder", lambda name: f"{name}/{name}", bytes),
    )
    def test_idx_files_as_people_have_them(self, rename, encode):
        clean = files.write_idx_set(self.folder / "clean")
        for path in clean.iterdir():
            other = self.folder / "données 1" / rename(path.name)
            other.parent.mkdir(parents=True, exist_ok=True)
            other.write_bytes(encode(path.read_bytes()))
        got, digits = data.load("mnist", self.folder / "données 1"), data.load("digits")
        for ours, theirs in ((got.train, digits.train), (got.validation, digits.validation)):
            self.assertAllEqual(ours.labels, theirs.labels)
            self.assertAllEqual(ours.images[:, 2:26:3, 2:26:3], theirs.images * 15)

    @parameterized.parameters(
        (IMAGES, lambda content: content[:-1], "is truncated: it declares"),
        (IMAGES, lambda content: content[:9], "inside its header"),
        (IMAGES, lambda content: b"", "inside its header"),
        (IMAGES, lambda content: gzip.compress(content)[:-500], "truncated or damaged"),
        (IMAGES, lambda content: content + b"\0", "holds more than"),
        (IMAGES, lambda content: b"<html>Not found</html>", "not an IDX file of images"),
        (IMAGES, lambda content: content[:4] + b"\xff" * 12, "the limits are"),
        (IMAGES, lambda content: files.idx(np.zeros((1437, 9, 9))), r"\(9, 9\) pixels"),
        (LABELS, lambda content: files.idx(np.zeros(5)), "1,437 images, but .* has 5 labels"),
        (LABELS, lambda content: content[:-1] + b"\x0a", "label 10 in record 1436"),
        (LABELS, None, f"lacks {LABELS}"),
    )
    def test_bad_idx_files_are_named(self, name, spoil, message):
        path = files.write_idx_set(self.folder) / name
        path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
        with self.assertRaisesRegex(UsageError, message) as caught:
            data.load("fashion_mnist", self.folder)
        self.assertIn(name, str(caught.exception))

    def test_tensorflow_datasets_prepares_what_the_folder_lacks(self):
        digits = data.load("digits")

        class Local(tfds.core.GeneratorBasedBuilder, skip_registration=True):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                label = tfds.features.ClassLabel(num_classes=10)
                features = {"image": tfds.features.Image(shape=(8, 8, 1)), "label": label}
                return tfds.core.DatasetInfo(
                    builder=self,
                    features=tfds.features.FeaturesDict(features),
                    supervised_keys=("image", "label"),
                )

            def _split_generators(self, _):
                return {"train": self._generate_examples(20), "test": self._generate_examples(7)}

            def _generate_examples(self, count):
                for i in range(count):
                    yield i, {"image": digits.train.images[i], "label": int(digits.train.labels[i])}

        with mock.patch.object(tfds, "builder", lambda name, data_dir: Local(data_dir=data_dir)):
            got = data.load("mnist", self.folder)
        self.assertEqual((len(got.train), got.classes), (20, 10))
        self.assertCountEqual(got.validation.labels, digits.train.labels[:7])
        with (
            mock.patch.object(tfds, "builder", side_effect=ConnectionError("No route.")),
            self.assertRaisesRegex(UsageError, "could not prepare it there: No route. Point"),
        ):
            data.load("mnist", self.folder)


class StreamTest(workers.TestCase):
    def stream(self, count, batch_size, workers, length, seed=1):
        """The examples in the order in which a job consumes them."""
        turns = length // (batch_size * workers)
        shares = [
            [
                labels
                for _, labels in streams.training(
                    numbered(count), batch_size, seed, rank, workers
                ).take(turns)
            ]
            for rank in range(workers)
        ]
        return np.transpose(shares, (1, 0, 2)).ravel()

    @parameterized.parameters(range(4))
    def test_any_layout_reads_the_same_permutations(self, seed):
        random = np.random.default_rng(seed)
        count, batch_size, workers = (int(random.integers(*r)) for r in ((9, 40), (1, 9), (2, 5)))
        length = 2 * count * batch_size * workers
        order = self.stream(count, batch_size, workers, length)
        self.assertAllEqual(order, self.stream(count, batch_size * workers * 2, 1, length))
        epochs = order.reshape(-1, count)
        self.assertAllEqual(np.sort(epochs), np.tile(range(count), (len(epochs), 1)))
        self.assertLen({tuple(epoch) for epoch in epochs}, len(epochs))
        self.assertNotAllEqual(order, self.stream(count, batch_size, workers, length, seed=2))

    @parameterized.parameters((97, 3), (96, 2), (1, 3))
    def test_validation_covers_each_record_once(self, count, workers):
        shares = [streams.validation(numbered(count), 16, rank, workers) for rank in range(workers)]
        self.assertCountEqual(
            [int(i) for share in shares for _, ids in share for i in ids], range(count)
        )
