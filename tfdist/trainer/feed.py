"""The input pipeline, and which of its steps run on the host and which on the device.

    read, crop and resize -> normalise -> flip and shift (small images) -> mix

Each random step is a function of the rows' keys, so it gives the same wherever it runs. Images
may be mixed before they are normalised where that is the same for every image, and so commutes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict

import keras
import tensorflow as tf

from tfdist import models
from tfdist.data import Description, ImageSet, augment, mixing, streams
from tfdist.flags import Config
from tfdist.trainer import objective
from tfdist.trainer.slices import Share
from tfdist.types import Nest


class _Step(NamedTuple):
    apply: Callable[[tf.Tensor, tf.Tensor | None], tf.Tensor]  # to images and their keys
    on_host: bool
    is_random: bool = True  # and then only for training


class _Reading(TypedDict):
    parallel: int
    readers: int | None


class Feed:
    """Makes a replica's batches, and the models that take them."""

    def __init__(self, config: Config, images: Description, network: keras.Model) -> None:
        self._config, self._images, self._network = config, images, network
        options = config.preprocessing
        self._mixer = mixing.Mixer(
            options.mixup_alpha, options.cutmix_lambda, options.cutmix_version
        )
        self._normalise = self._normalisation()
        is_synthetic = config.data.synthetic_data
        is_early = options.hostside_norm or (images.kind == "cifar" and not options.eight_bit_io)
        is_early = is_early and not is_synthetic
        self._steps = [_Step(lambda x, _: self._normalise.apply(x), is_early, is_random=False)]
        if images.kind == "cifar" and not (options.train_with_valid_preprocessing or is_synthetic):
            self._steps.append(_Step(augment.flip_and_shift, is_early))
        if self._mixer.is_active:
            self._steps.append(_Step(self._mixer.images, options.hostside_image_mixing))
        self._sends_keys = any(step.is_random and not step.on_host for step in self._steps)
        is_float = any(step.on_host for step in self._steps) or images.kind == "imagenet"
        self._sent = "float32" if is_float and not options.eight_bit_io else "uint8"

    def trained_model(self, sample: tf.Tensor | None = None) -> keras.Model:
        """The on-device steps, then the network. A `sample` replaces every row's image."""
        shape = self._images.shape if sample is None else (0,)
        image = keras.Input(shape, dtype=self._sent, name="image")
        key = keras.Input((2,), dtype="int64", name="key") if self._sends_keys else None
        steps = [step for step in self._steps if not step.on_host]
        prepared = _OnDevice(steps, self._network.input_shape, sample)(image, key)
        inputs = image if key is None else {"image": image, "key": key}
        return keras.Model(inputs, self._network(prepared), name=self._network.name)

    def exported_model(self) -> keras.Model:
        """From raw pixels to the network's outputs, with no layer that needs the trainer."""
        image = keras.Input(self._images.shape, name="image")
        return keras.Model(image, self._network(self._normalise(image)), name=self._network.name)

    def training(
        self, images: ImageSet, share: Share, done: int, shares: Callable[[tf.Tensor], tf.Tensor]
    ) -> tf.data.Dataset:
        """Endless micro-batches after the first `done`. `shares` maps labels to dense targets."""
        size, options = self._config.training.batch_size, self._config.preprocessing
        is_elastic = bool(self._config.workers.min_replicas)
        total = size * (self._config.workers.replicas if is_elastic else share.readers)
        size = len(streams.rows_of(share.rank, share.readers, total))
        if self._config.data.synthetic_data:
            return (
                self._blanks(images)
                .repeat()
                .batch(size, drop_remainder=True)
                .take(1)
                .cache()
                .repeat()
            )

        def prepare(pixels: tf.Tensor, labels: tf.Tensor, keys: tf.Tensor) -> Nest:
            if self._mixer.is_active:
                mixed = self._mixer.targets(shares(labels), keys, *self._images.shape[:2])
                labels = objective.with_shares(labels, mixed)
            return self._inputs(pixels, keys, training=True), labels

        is_as_read = self._images.kind != "imagenet" and not any(
            step.on_host or step.is_random for step in self._steps
        )
        batches = streams.training(
            share.records,
            size,
            share.seed,
            share.rank,
            share.readers,
            total=total,
            start=done * total,
            distort=not options.train_with_valid_preprocessing,
            keyed=not is_as_read,
            **self._reading(),
        )
        return batches if is_as_read else batches.map(prepare)

    def validation(
        self, images: ImageSet, place: tf.distribute.InputContext, size: int
    ) -> tf.data.Dataset:
        rank, replicas = place.input_pipeline_id, place.num_input_pipelines
        if self._config.data.synthetic_data:
            rows = len(range(rank, len(images.validation), replicas))
            return self._blanks(images).repeat(rows).batch(size)

        def prepare(pixels: tf.Tensor, labels: tf.Tensor) -> Nest:
            keys = tf.zeros([tf.shape(labels)[0], 2], tf.int64)
            return self._inputs(pixels, keys, training=False), labels

        return streams.validation(images.validation, size, rank, replicas, **self._reading()).map(
            prepare
        )

    def _inputs(self, pixels: tf.Tensor, keys: tf.Tensor, training: bool) -> Nest:
        pixels = _through([step for step in self._steps if step.on_host], pixels, keys, training)
        if self._sent == "uint8" and pixels.dtype != tf.uint8:
            pixels = tf.round(pixels)
        pixels = tf.cast(pixels, self._sent)
        return {"image": pixels, "key": keys} if self._sends_keys else pixels

    def _blanks(self, images: ImageSet) -> tf.data.Dataset:
        """A row that holds nothing but its label."""
        return tf.data.Dataset.from_tensors((tf.zeros([0], self._sent), sample_of(images)[1]))

    def _reading(self) -> _Reading:
        options = self._config.data
        readers = 1 if options.standard_imagenet else None
        return {"parallel": options.pipeline_num_parallel, "readers": readers}

    def _normalisation(self) -> models.Normalise:
        options, images = self._config.preprocessing, self._images
        fused = options.fused_preprocessing
        if options.raw_pixels or models.takes_raw_pixels(self._network):
            return models.Normalise("scale", 1, fused)
        large = "channel_statistics" if options.normalise_input else "subtract_mean"
        kind = {"plain": "scale", "cifar": "standardise", "imagenet": large}[images.kind]
        return models.Normalise(kind, images.white, fused)


def sample_of(images: ImageSet) -> tuple[tf.Tensor, tf.Tensor]:
    """The first held-out image, and its label."""
    pixels, labels = streams.validation(images.validation, 1, 0, 1).take(1).get_single_element()
    return pixels[0], labels[0]


def _through(
    steps: list[_Step], images: tf.Tensor, keys: tf.Tensor | None, training: bool
) -> tf.Tensor:
    for step in steps:
        if training or not step.is_random:
            images = step.apply(tf.cast(images, tf.float32) if step.is_random else images, keys)
    return images


class _OnDevice(keras.Layer):
    def __init__(
        self, steps: list[_Step], shape: Sequence[int | None], sample: tf.Tensor | None
    ) -> None:
        super().__init__(name="prepare", dtype="float32", autocast=False)
        self._prepare = functools.partial(_through, steps)
        self._shape, self._sample = tuple(shape), sample

    def compute_output_spec(self, *args: object, **kwargs: object) -> keras.KerasTensor:
        return keras.KerasTensor(self._shape, "float32")

    def call(self, images: tf.Tensor, keys: tf.Tensor | None, training: bool = False) -> tf.Tensor:
        if self._sample is not None:
            images = tf.broadcast_to(self._sample, [tf.shape(images)[0], *self._sample.shape])
        return tf.cast(self._prepare(images, keys, bool(training)), tf.float32)
