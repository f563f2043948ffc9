"""Writes data sets in their real formats, and reads them back."""

import gzip
import io
import struct

import numpy as np
import tensorflow as tf
from PIL import Image

from tfdist import data, graph
from tfdist.data import streams


def contents(records):
    """All images and all labels, as validation gets them."""
    with graph.plain_errors():
        images, labels = zip(*streams.validation(records, 64, 0, 1), strict=True)
    return np.concatenate(images), np.concatenate(labels)


def idx(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype("uint8").tobytes()


def write_idx_set(folder, packed=False):
    """The embedded digits, enlarged to 28 x 28, as the four files of MNIST."""
    digits = data.load("digits")
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, records in (("train", digits.train), ("t10k", digits.validation)):
        images = np.pad(
            np.kron(records.images[..., 0] * 15, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)]
        )
        for name, content in (("images-idx3", idx(images)), ("labels-idx1", idx(records.labels))):
            path = folder / f"{prefix}-{name}-ubyte{'.gz' * packed}"
            path.write_bytes(gzip.compress(content) if packed else content)
    return folder


def cifar_records(count, classes=10, seed=0):
    """Noise on a colour that tells the class. Record i has label `i % classes`."""
    labels = np.arange(count) % classes
    colours = np.random.default_rng(0).integers(0, 192, (classes, 1, 1, 3), "uint8")
    noise = np.random.default_rng(seed).integers(0, 64, (count, 32, 32, 3), "uint8")
    return data.Records(colours[labels] + noise, labels)


def write_cifar(folder, train=64, validation=32, classes=10):
    """`cifar_records`, with seeds 0 and 1, as the binary files of CIFAR-10 or CIFAR-100."""
    names = {
        10: ([f"data_batch_{number}.bin" for number in range(1, 6)], ["test_batch.bin"]),
        100: (["train.bin"], ["test.bin"]),
    }[classes]
    folder.mkdir(parents=True, exist_ok=True)
    for seed, count in enumerate((train, validation)):
        records = cifar_records(count, classes, seed)
        coarse = [records.labels // 5] if classes == 100 else []
        labels = np.column_stack([*coarse, records.labels]).astype("uint8")
        table = np.hstack([labels, records.images.transpose(0, 3, 1, 2).reshape(count, 3072)])
        for name, rows in zip(names[seed], np.array_split(table, len(names[seed])), strict=True):
            (folder / name).write_bytes(rows.tobytes())
    return folder


def encoded(image, format="PNG", **options):
    """The bytes of a file that holds an array or a Pillow image."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def imagenet_example(picture, label, boxes=()):
    """A serialised record. Labels start at 1, and a box is (ymin, xmin, ymax, xmax)."""
    example = tf.train.Example()
    features = example.features.feature
    features["image/encoded"].bytes_list.value.append(picture)
    features["image/class/label"].int64_list.value.append(label)
    for box in boxes:
        for edge, value in zip(("ymin", "xmin", "ymax", "xmax"), box, strict=True):
            features[f"image/object/bbox/{edge}"].float_list.value.append(value)
    return example.SerializeToString()


def write_tfrecords(path, records):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            writer.write(record)
    return path


def write_imagenet(folder, train=16, validation=8, shards=2):
    """JPEGs of various sizes, every other one with a box. Record i is of class `i % 1000`."""
    random = np.random.default_rng(0)

    def example(index):
        blots = Image.fromarray(random.integers(0, 256, (6, 6, 3), "uint8"))
        picture = blots.resize(random.integers(80, 160, 2).tolist(), Image.Resampling.BILINEAR)
        boxes = [(0.2, 0.1, 0.9, 0.7)] * (index % 2)
        return imagenet_example(encoded(picture, "JPEG"), index % 1000 + 1, boxes)

    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train), ("validation", validation)):
        for shard, indices in enumerate(np.array_split(np.arange(count), shards)):
            write_tfrecords(folder / f"{split}-{shard:05}-of-{shards:05}", map(example, indices))
    return folder


def write_folder(folder, train=1437, validation=360, scale=1):
    """The first of the embedded digits as grey PNGs of `8 * scale` pixels a side.

    They go to `train/0` to `val/9`, and the first 30 have every class. With `validation=0` there
    is no `val`.
    """
    digits = data.load("digits")
    for split, records, count in (
        ("train", digits.train, train),
        ("val", digits.validation, validation),
    ):
        for index in range(count):
            path = folder / split / str(records.labels[index]) / f"{index:04}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = records.images[index, ..., 0] * 15
            path.write_bytes(encoded(pixels.repeat(scale, 0).repeat(scale, 1)))
    return folder
