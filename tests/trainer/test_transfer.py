"""Fine-tuning: pretrained bases, their preprocessing, and freezing them for a while."""

import inspect
import json
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

from tests.support import files, workers
from tests.trainer.support import TestCase, arguments, flat, parse, rows, shows, weights
from tfdist import data
from tfdist.checkpoint import file
from tfdist.data import streams
from tfdist.flags.model import APPLICATION_SIDES
from tfdist.models import structure
from tfdist.trainer import dataset, feed, network

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3)).astype("float32")
PREPROCESS = keras.applications.imagenet_utils.preprocess_input
#: Four epochs of two updates, of which the first three are frozen.
FROZEN = "--seed 0 --optimiser adam --warmup-epochs 0 --epochs 4 --freeze-epochs 1.51"


def on_a_base(shape, classes, *extra):
    locked = layers.Dense(12, "tanh", trainable=False, name="locked")
    steps = layers.Flatten(), locked, layers.BatchNormalization(), layers.Dense(8, "tanh"), *extra
    image = keras.Input(shape)
    base = keras.Sequential([keras.Input(shape), *steps], name="base")
    return keras.Model(image, layers.Dense(classes, name="head")(base(image)))


def noisy(shape, classes):
    return on_a_base(shape, classes, layers.Dropout(0.3))


def preprocessing(shape, classes, prepare=PREPROCESS):
    image = keras.Input(shape)
    x = layers.ZeroPadding2D()(prepare(image))
    return keras.Model(image, layers.Dense(classes)(layers.Flatten()(x)))


def tiny_application(include_top, weights, input_shape):
    """Stands in for a model of `keras.applications`, with `preprocess_input` beside it."""
    steps = layers.Conv2D(4, 3, 2), layers.BatchNormalization(), layers.ReLU()
    return keras.Sequential([keras.Input(input_shape), *steps])


preprocess_input = PREPROCESS


def drop_after(run, iteration):
    for path in run.glob("ckpt-*.npz"):
        if int(path.stem.removeprefix("ckpt-")) > iteration:
            path.unlink()


class FreezingTest(TestCase):
    @shows("freeze_epochs")
    @workers.extra_test
    def test_freezing_is_the_two_fits_of_plain_keras(self):
        line = f"{FROZEN} --model {__name__}:on_a_base --batch-size 718 --lr-schedule cosine"
        run = self.train(f"{line} --learning-rate 0.01")
        model = on_a_base((8, 8, 1), 10)
        model.set_weights(file.read(run / "ckpt-0.npz").weights)
        batches = iter(streams.training(data.load("digits").train, 718, 0, 0, 1, keyed=False))
        rates = 0.01 * (1 + np.cos(np.pi * np.arange(8) / 8)) / 2
        for trainable, stretch in ((False, rates[:3]), (True, rates[3:])):
            model.get_layer("base").trainable = trainable
            model.get_layer("base").get_layer("locked").trainable = False
            model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
            for model.optimizer.learning_rate in stretch:
                images, labels = next(batches)
                model.train_on_batch(images.numpy() / 16, labels)
        self.assertAllClose(weights(run), flat(model.get_weights()), atol=1e-5, rtol=0)
        self.assertIn("From update 4 the base trains too: 218 trainable weights.", self.output)
        *_, last = table = rows(run / "training.csv")
        self.assertGreater(min(float(row["it_time"]) for row in table), 0)
        self.assertEqual((last["step"], last["skipped_steps"]), ("5", "0"))
        self.assertAllClose(float(last["lr"]), rates[-1])
        scores = rows(run / "validation.csv")
        self.assertEqual([row["iteration"] for row in scores], ["2", "3", "4", "6", "8"])
        self.command("evaluate", f"--restore-path {run / 'ckpt-2'} --logs-path {run / 'scores'}")
        self.assertEqual(rows(run / "scores/validation.csv")[0]["val_loss"], scores[0]["val_loss"])

    @workers.on_each(
        (2, "--batch-size 359", (2,)),
        *workers.extra(
            (2, "--batch-size 359 --freeze-epochs 2", (0, 4, 6)),
            (2, "--batch-size 359 --shard-optimizer", (2, 4)),
            (2, "--batch-size 359 --algorithm local_sgd --sync-period 2", (2, 4)),
            (2, "--batch-size 359 --compression powersgd", (2, 4)),
            (2, "--batch-size 718 --shards 2 --pipeline --pipeline-splits auto", (2, 4)),
        ),
    )
    @workers.extra_test
    def test_a_resume_on_either_side_of_the_unfreezing_is_exact(self, layout, stops):
        run = self.train(f"{FROZEN} --model {__name__}:noisy {layout}")
        self.everyones("trained")
        expected = weights(run)
        for stop in stops:
            self.everyones("read")
            if self.strategy.is_chief:
                drop_after(run, stop)
            self.command("train", f"--restore-path {run}")
            self.everyones("resumed")
            self.assertAllEqual(weights(run), expected)

    @shows("sync_batch_norm")
    @workers.on(2, *workers.extra(3))
    @workers.extra_test
    def test_same_answer_with_pooled_batch_norm(self):
        line = f"{FROZEN} --model {__name__}:on_a_base --optimiser momentum --no-validation"
        run = self.train(f"{line} --sync-batch-norm --batch-size {714 // self.strategy.size}")
        if self.strategy.is_chief:
            one = weights(self.alone(f"{line} --batch-size 714"))
            self.assertAllClose(weights(run), one, atol=1e-5, rtol=0)

    @parameterized.parameters(
        (f"--model {__name__}:preprocessing --dataset cifar-10", "has no base to freeze"),
        (f"--model {__name__}:noisy --variable-filter gamma", "nothing left to train"),
        ("--model lenet", "applies only with a pretrained --model or your own"),
        ("--model VGG16 --sync-batch-norm --algorithm diloco", "all replicas in step"),
    )
    def test_refusals(self, line, message):
        self.assertIn(message, self.command("train", f"{line} --freeze-epochs 1 --dry-run", 2))


class ApplicationsTest(TestCase):
    def test_the_flags_offer_every_model(self):
        functions = inspect.getmembers(keras.applications, inspect.isfunction)
        self.assertCountEqual(APPLICATION_SIDES, dict(functions))
        for _, function in functions:
            self.assertTrue(callable(inspect.getmodule(function).preprocess_input))

    @shows("weights")
    def test_the_base_has_the_files_weights_and_its_own_preprocessing(self):
        base = keras.applications.MobileNet((32, 32, 3), include_top=False, weights=None)
        for weight in base.weights:  # or nothing of the image would reach the end
            weight.assign(weight * (0.02 if weight.name == "moving_variance" else 1))
        base.save_weights(path := self.folder / "base.weights.h5")
        config = parse(f"--model mobilenet --weights {path} --image-size 32 --precision 32.32")
        digits = dataset.describe(config)
        built = network.build(config, digits)
        grey = PIXELS[:, :8, :8, :1] // 16
        pixels = np.repeat(tf.image.resize(grey * 255 / 16, (32, 32)), 3, -1)
        features = np.mean(base(pixels / 127.5 - 1), (1, 2))
        self.assertGreater(np.abs(features[0] - features[1]).max(), 1e-2)
        got = feed.Feed(config, digits, built).exported_model()(grey)
        self.assertAllClose(got, built.get_layer("fc1")(features), atol=1e-4)

    @workers.extra_test
    def test_a_run_saves_a_model_that_takes_pixels_and_can_be_tuned_again(self):
        folder = files.write_folder(self.folder / "pictures", 30, 10)
        line = f"--data-dir {folder} --batch-size 10 --epochs 2 --freeze-epochs 1"
        with mock.patch.object(keras.applications, "ResNet50", tiny_application):
            run = self.train(f"{line} --model resnet50 --image-size 80")
        self.assertIn("ResNet50, weights pretrained, images of 80x80, frozen for 3 up", self.output)
        pixels, labels = files.contents(data.load("folder", folder).validation)
        logits = keras.models.load_model(run / "model.keras")(pixels)
        loss = np.mean(keras.losses.sparse_categorical_crossentropy(labels, logits, True))
        self.assertAllClose(float(rows(run / "validation.csv")[-1]["val_loss"]), loss, rtol=1e-4)
        config = parse(f"{line} --model {run / 'model.keras'} --precision 32.32")
        again = network.build(config, images := dataset.describe(config))
        self.assertAllClose(feed.Feed(config, images, again).exported_model()(pixels), logits)

    def test_a_dry_run_downloads_nothing_and_photographs_get_the_models_size(self):
        spy = mock.create_autospec(tiny_application, side_effect=tiny_application)
        spy.__module__ = __name__
        with mock.patch.object(keras.applications, "Xception", spy):
            run = self.train("--model keras.applications.Xception --dataset imagenet --dry-run")
        spy.assert_called_once_with(include_top=False, weights=None, input_shape=(299, 299, 3))
        self.assertIn("images of 299x299x3", self.output)
        usual = {"optimiser": "adam", "abs_learning_rate": 1e-4, "lr_schedule": "constant"}
        self.assertDictContainsSubset(usual | {"epochs": 10, "warmup_epochs": 0}, arguments(run))

    def test_a_failed_download_names_the_way_out(self):
        with mock.patch.object(keras.applications, "VGG16", side_effect=Exception("URL fetch")):
            message = self.command("train", "--model VGG16 --no-logs", 2)
        self.assertRegex(message, "URL fetch.* give --weights a file, or none")

    @parameterized.parameters(
        ("--model VGG16 --weights absent.h5", "no weights file /.*absent.h5"),
        ("--model VGG16 --image-size 16", "at least 32x32.*--image-size"),
        ("--weights none", "applies only with a preset or a keras.applications name"),
        ("--model hf://some/preset", r'pip install "\.\[hub\]"'),
    )
    def test_refusals(self, line, message):
        with mock.patch.dict(sys.modules, keras_hub=None):
            self.assertRegex(self.command("train", f"{line} --dry-run", 2), message)


class RawPixelsTest(TestCase):
    def test_preprocess_input_is_recognised_in_any_form(self):
        for prepare, expected in (
            (PREPROCESS, True),
            (keras.applications.densenet.preprocess_input, True),
            (layers.Lambda(keras.applications.xception.preprocess_input), True),
            (lambda x: 2 * x - 1, False),
            (keras.ops.tanh, False),
        ):
            model = preprocessing((32, 32, 3), 2, prepare)
            self.assertEqual(structure.applies_preprocess_input(model, (32, 32, 3)), expected)

    @shows("raw_pixels")
    def test_such_a_model_is_not_normalised_twice(self):
        folder = files.write_cifar(self.folder / "cifar")
        line = f"--model {__name__}:preprocessing --data-dir {folder} --iterations 1"
        run = self.train(f"{line} --no-validation")
        self.assertIn("applies preprocess_input, so it gets raw pixels", self.output)
        saved = keras.models.load_model(run / "model.keras")
        self.assertAllEqual(saved(PIXELS), saved.layers[-1](PIXELS))
        record = arguments(run)
        self.assertTrue(record.pop("raw_pixels"))
        (run / "arguments.json").write_text(json.dumps(record))  # as release 1 wrote it
        for words, is_raw in ((f"--restore-path {run}", False), (f"{line} --raw-pixels", True)):
            config = parse(words)
            images, inner = dataset.describe(config), saved.layers[-1]
            config = network.with_input_settled(config, images, inner)
            scores = feed.Feed(config, images, inner).exported_model()(PIXELS)
            self.assertEqual(np.array_equal(scores, inner(PIXELS)), is_raw)


class UnreadableTest(TestCase):
    @shows("skip_unreadable")
    def test_a_run_lists_what_it_skips(self):
        folder = files.write_folder(self.folder / "pictures", 30, 10)
        (bad := folder / "train/3/bad.png").write_bytes(b"")
        line = f"--data-dir {folder} --model mlp --batch-size 10 --epochs 1"
        self.assertIn("give --skip-unreadable", self.command("train", line, 2))
        for extra in ("--dry-run", "--no-validation"):
            run = self.train(f"{line} --skip-unreadable {extra}", extra)
            self.assertIn(f"Cannot read {bad}", (run / "log.txt").read_text())
            self.assertEqual(arguments(run)["train_size"], 30)
