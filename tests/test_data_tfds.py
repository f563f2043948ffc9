"""Sets of TensorFlow Datasets, prepared here with its builder API."""

from unittest import mock

import numpy as np
import tensorflow_datasets as tfds

from tests.support import files, workers
from tests.support.files import contents
from tfdist import data
from tfdist.errors import UsageError


def builder(splits, shape=(8, 8, 1), unlabelled=(), label=None):
    """Record i is a picture of the grey value i, in class `i % 3`."""

    class Shades(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "photo": tfds.features.Image(shape=shape),
                "shade": label or tfds.features.ClassLabel(names=["x", "y", "z"]),
                "coarse": label or tfds.features.ClassLabel(num_classes=1),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("photo", "shade"),
            )

        def _split_generators(self, _):
            return {split: self._generate_examples(split) for split in splits}

        def _generate_examples(self, split):
            for i in range(splits[split]):
                pixels = np.full((shape[0] or 70 + i, shape[1] or 90, shape[2]), i, "uint8")
                shade = -1 if split in unlabelled else i % 3
                yield i, {"photo": pixels, "shade": shade, "coarse": 0}

    return Shades


class TfdsTest(workers.TestCase):
    def stand_in(self, *arguments, **options):
        made = builder(*arguments, **options)
        return mock.patch.object(tfds, "builder", lambda name, data_dir: made(data_dir=data_dir))

    def shades(self, records):
        images, labels = contents(records)
        self.assertAllEqual(images[:, 0, 0, 0] % 3, labels)
        return images[:, 0, 0, 0].tolist()

    def test_a_prepared_set_of_various_sizes_is_found_by_its_name(self):
        made = builder({"train": 9, "validation": 4, "test": 5}, (None, None, 3))
        with mock.patch.object(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
            made(data_dir=self.folder).download_and_prepare(
                download_config=tfds.download.DownloadConfig(num_shards=2)
            )
        got = data.load("tfds:shades", self.folder)
        self.assertEqual(
            got.description,
            data.Description(9, 4, 3, (224, 224, 3), "imagenet", 255, ("x", "y", "z")),
        )
        self.assertEqual(got.description, data.describe("tfds:shades", self.folder))
        self.assertCountEqual(self.shades(got.train), range(9))
        small = data.load("tfds:shades", self.folder, image_size=16)
        self.assertEqual((small.description.kind, small.description.shape), ("cifar", (16, 16, 3)))
        self.assertCountEqual(self.shades(small.validation), range(4))
        next(self.folder.rglob("*train.tfrecord-00001*")).write_bytes(b"")
        with self.assertRaisesRegex(UsageError, "records instead of 9"):
            data.load("tfds:shades", self.folder)

    def test_a_share_is_held_out_if_the_test_split_has_no_labels(self):
        with self.stand_in({"train": 20, "test": 5}, unlabelled=["test"]):
            got = data.load("tfds:shades", self.folder)
        self.assertEqual(got.description, data.describe("tfds:shades", self.folder))
        self.assertIn("2 of its 20 images are held out", got.notices[0])
        self.assertCountEqual(self.shades(got.train) + self.shades(got.validation), range(20))

    def test_it_prepares_a_named_set_that_the_folder_lacks(self):
        with self.stand_in({"train": 6, "test": 4}):
            got = data.load("mnist", self.folder)
        self.assertEqual((len(got.train), got.description.kind), (6, "plain"))
        self.assertCountEqual(self.shades(got.validation), range(4))
        files.write_cifar(self.folder / "not the usual name")
        with (
            mock.patch.object(tfds, "builder", side_effect=ConnectionError("No route.")),
            self.assertRaisesRegex(UsageError, "cifar10, .* prepare it there: No route. Point"),
        ):
            data.load("cifar-10", self.folder)

    def test_sets_for_other_tasks_are_refused(self):
        with (
            self.stand_in({"train": 2}, label=tfds.features.Scalar(np.int64)),
            self.assertRaisesRegex(UsageError, "not a set for image classification"),
        ):
            data.load("tfds:shades", self.folder)
