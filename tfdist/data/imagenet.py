"""Reads ImageNet from TFRecord shards."""

import re
from pathlib import Path

import numpy as np

from tfdist.data import tfrecord, tree
from tfdist.data.description import Description
from tfdist.data.sets import ImageSet
from tfdist.data.stored import Stored
from tfdist.errors import UsageError

_FOLDER = "imagenet-data"
_SCHEMA = tfrecord.Schema("image/encoded", "image/class/label", 1, "image/object/bbox/")
_SHARD = re.compile(r"(train|validation)-\d+-of-0*([1-9]\d*)(\.tfrecords?)?")


def holds_set(folder: Path) -> bool:
    return bool(_shards(folder, "train"))


def read_set(root: Path, description: Description, percentage: int, cache: bool) -> ImageSet:
    """The first `percentage` of both splits. Shards beyond it are not opened, and may be absent."""
    folder = tree.search(root, _FOLDER, holds_set)
    if folder is None:
        raise UsageError(
            f"Neither {str(root)!r} nor a folder {_FOLDER} below it holds ImageNet's TFRecords, "
            "train-*-of-*. For folders of pictures, use --dataset folder."
        )
    notices = []

    def records(split: str) -> Stored:
        shards = _shards(folder, split)
        if not shards:
            raise UsageError(f"{str(folder)!r} lacks the files {split}-*-of-*.")
        total, *others = sorted(set(shards.values()))
        if others:
            raise UsageError(
                f"{str(folder)!r} mixes {split} shards of a set of {total} with some of a set of "
                f"{others[0]}. Remove one set."
            )
        whole, hundredths = divmod(total * percentage, 100)
        wanted = whole + bool(hundredths)
        if len(shards) < wanted:
            notices.append(f"{folder} holds only {len(shards):,} of the {total:,} {split} shards.")
        source = tfrecord.Shards(list(shards)[:wanted], _SCHEMA)
        if not source:
            raise UsageError(f"The files {split}-*-of-* in {str(folder)!r} hold no records.")
        count = sum(source.counts[:whole]) + sum(source.counts[whole:]) * hundredths // 100
        return Stored(source, description, cache, np.arange(max(1, count)))

    train, validation = records("train"), records("validation")
    return ImageSet(description, train, validation, tuple(notices))


def _shards(folder: Path, split: str) -> dict[Path, int]:
    """A split's files, here or in a sub-folder of its name, and how many their names promise."""
    for place in filter(Path.is_dir, (folder, folder / split)):
        names = (_SHARD.fullmatch(entry.name) for entry in tree.entries(place))
        if found := {place / name[0]: int(name[2]) for name in names if name and name[1] == split}:
            return found
    return {}
