"""What reaches the network is the same wherever it is prepared."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.support import files, workers
from tests.trainer.support import TestCase, parse, shows
from tfdist.data import streams
from tfdist.trainer import dataset, feed
from tfdist.trainer.slices import Share

MIXED = "--mixup-alpha 0.5 --cutmix-lambda 0.6"
SETS = {
    "cifar": (files.write_cifar, "--dataset cifar-10"),
    "imagenet": (files.write_imagenet, "--dataset imagenet --image-size 72"),
}


class FeedTest(TestCase):
    def fed(self, kind, line=""):
        """The first training batch: as it is sent, as the network sees it, and its targets."""
        write, naming = SETS[kind]
        if not (self.folder / kind).exists():
            write(self.folder / kind)
        config = parse(f"{naming} --data-dir {self.folder / kind} --batch-size 4 {line}")
        self.images = dataset.load(config)
        *plane, channels = self.images.description.shape
        image = keras.Input((*plane, channels + config.preprocessing.fused_preprocessing))
        self.feed = feed.Feed(config, self.images.description, keras.Model(image, image * 1))
        sample = feed.sample_of(self.images)[0] if config.data.synthetic_data else None
        batches = self.feed.training(
            self.images, Share(self.images.train, 0, 1, 1), 0, lambda y: tf.one_hot(y, 1000)
        )
        inputs, targets = next(iter(batches))
        seen = self.feed.trained_model(sample)(inputs, training=True)
        return tf.nest.flatten(inputs)[0].numpy(), seen.numpy(), targets.numpy()

    @shows("eight_bit_io", "hostside_norm", "hostside_image_mixing")
    @parameterized.parameters(
        ("cifar", "--eight-bit-io", 1e-5),
        ("cifar", "--hostside-image-mixing", 1e-5),
        ("imagenet", "--hostside-norm", 1e-3),
        ("imagenet", "--hostside-image-mixing", 1e-3),
        ("imagenet", "--eight-bit-io", 0.501),  # resized pixels are rounded
    )
    @workers.extra_test
    def test_moving_a_step_changes_what_is_sent_and_nothing_else(self, kind, line, tolerance):
        sent, seen, targets = self.fed(kind, MIXED)
        sent_now, seen_now, targets_now = self.fed(kind, f"{MIXED} {line}")
        self.assertNotAllClose(sent_now, sent, atol=0.01)
        self.assertEqual(sent_now.dtype, "uint8" if "eight" in line else "float32")
        self.assertAllClose(seen_now, seen, atol=tolerance, rtol=0)
        self.assertAllEqual(targets_now, targets)

    @shows("min_replicas")
    def test_any_number_of_readers_share_an_elastic_runs_global_batch(self):
        self.fed("cifar", "--replicas 2 --min-replicas 1")

        def second_batch(readers):
            shares = (Share(self.images.train, rank, readers, 1) for rank in range(readers))
            parts = (self.feed.training(self.images, each, 1, tf.identity) for each in shares)
            return np.concatenate([tf.nest.flatten(next(iter(each)))[0] for each in parts])

        self.assertLen(whole := second_batch(1), 8)
        self.assertAllEqual(second_batch(3), whole)

    @shows("train_with_valid_preprocessing")
    def test_small_images_are_standardised_and_then_padded_with_zeros(self):
        _, plain, _ = self.fed("cifar", "--train-with-valid-preprocessing")
        self.assertAllClose(
            [plain.mean((1, 2, 3)), plain.std((1, 2, 3))], [[0] * 4, [1] * 4], atol=1e-4
        )
        for shifted, image in zip(self.fed("cifar")[1], plain, strict=True):
            padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
            crops = [
                p[y : y + 32, x : x + 32]
                for p in (padded, padded[:, ::-1])
                for y in range(9)
                for x in range(9)
            ]
            self.assertLess(min(np.abs(crop - shifted).max() for crop in crops), 1e-5)
        self.assertNotAllClose(shifted, image)

    @shows("normalise_input", "fused_preprocessing", "image_size")
    def test_large_images(self):
        pixels, seen, _ = self.fed("imagenet")
        self.assertAllClose(seen, pixels - [123.68, 116.78, 103.94], atol=1e-3)
        expected = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        _, seen, _ = self.fed("imagenet", "--normalise-input --fused-preprocessing")
        self.assertEqual(seen.shape, (4, 72, 72, 4))
        self.assertAllClose(seen, np.pad(expected, [(0, 0)] * 3 + [(0, 1)]), atol=1e-4)
        self.assertAllClose(self.feed.exported_model()(pixels), seen)

    @shows("mixup_alpha", "cutmix_lambda", "cutmix_version")
    def test_mixing_keeps_the_labels_and_leaves_validation_alone(self):
        _, plain, labels = self.fed("cifar")
        results = [plain]
        for line in (
            "--mixup-alpha 2",
            "--cutmix-lambda 0.6",
            "--cutmix-lambda 0.6 --cutmix-version 2",
        ):
            _, seen, targets = self.fed("cifar", line)
            self.assertAllEqual(targets[:, 0], labels)
            self.assertAllClose(targets[:, 2:].sum(1), np.ones(4))
            self.assertFalse(any(np.allclose(seen, other) for other in results), line)
            results.append(seen)
        inputs, _ = next(iter(self.feed.validation(self.images, tf.distribute.InputContext(), 4)))
        self.assertAllEqual(self.feed.trained_model()(inputs), inputs["image"])

    @shows("generated_data", "synthetic_data")
    def test_made_up_data(self):
        sent, seen, labels = self.fed("imagenet", "--generated-data")
        self.assertEqual((sent.shape, len(self.images.train)), ((4, 72, 72, 3), 1_281_167))
        sent, resident, same = self.fed("imagenet", "--synthetic-data")
        self.assertEqual((sent.size, resident.shape, list(same)), (0, seen.shape, list(labels)))
        self.assertGreater(resident.std(), 10)

    @shows("standard_imagenet", "pipeline_num_parallel", "no_dataset_cache")
    def test_ways_of_reading_change_no_result(self):
        expected = self.fed("imagenet")
        with (
            mock.patch.object(streams, "training", wraps=streams.training) as training,
            mock.patch.object(dataset.data, "load", wraps=dataset.data.load) as load,
        ):
            got = self.fed(
                "imagenet", "--standard-imagenet --pipeline-num-parallel 1 --no-dataset-cache"
            )
        self.assertAllClose(got, expected, atol=0, rtol=0)
        self.assertDictContainsSubset({"readers": 1, "parallel": 1}, training.call_args.kwargs)
        self.assertFalse(load.call_args.kwargs["cache"])
