"""Reads the binary files of CIFAR-10 and CIFAR-100."""

import bisect
import dataclasses
import itertools
from pathlib import Path

import numpy as np

from tfdist.data import tree
from tfdist.data.description import Description
from tfdist.data.idx import MAX_BYTES
from tfdist.data.records import Records
from tfdist.data.sets import ImageSet
from tfdist.data.stored import Example, Stored, blame
from tfdist.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Layout:
    """The files of a set. A record is `label_bytes`, of which the last counts, and the pixels."""

    folder: str
    train: tuple[str, ...]
    validation: str
    names: str
    label_bytes: int

    @property
    def record_bytes(self) -> int:
        return self.label_bytes + 3 * 32 * 32

    def holds_set(self, folder: Path) -> bool:
        return any((folder / name).exists() for name in (*self.train, self.validation))

    def parse(self, raw: bytes) -> Records:
        table = np.frombuffer(raw, np.uint8).reshape(-1, self.record_bytes)
        planes = table[:, self.label_bytes :].reshape(-1, 3, 32, 32)
        return Records(planes.transpose(0, 2, 3, 1), table[:, self.label_bytes - 1])


_BATCHES = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
LAYOUTS = {
    "cifar-10": Layout("cifar-10-batches-bin", _BATCHES, "test_batch.bin", "batches.meta.txt", 1),
    "cifar-100": Layout("cifar-100-binary", ("train.bin",), "test.bin", "fine_label_names.txt", 2),
}


def read_set(root: Path, layout: Layout, nominal: Description, cache: bool) -> ImageSet | None:
    """The set in or below `root`, or None if there is none."""
    folder = tree.search(root, layout.folder, layout.holds_set)
    if folder is None:
        return None
    if missing := [n for n in (*layout.train, layout.validation) if not (folder / n).exists()]:
        raise UsageError(f"{str(folder)!r} lacks {' and '.join(missing)}.")
    names = _class_names(folder / layout.names, nominal.classes)
    description = dataclasses.replace(nominal, class_names=names)

    def records(*files: str) -> Records | Stored:
        paths = [folder / name for name in files]
        parts = (_read(path, layout, nominal.classes) for path in paths)
        if not cache:
            return Stored(_Files(paths, [len(part) for part in parts], layout), description, False)
        images, labels = zip(*((part.images, part.labels) for part in parts), strict=True)
        return Records(np.concatenate(images), np.concatenate(labels))

    train, validation = records(*layout.train), records(layout.validation)
    if not len(train) or not len(validation):
        empty = layout.validation if len(train) else layout.train[0]
        raise UsageError(f"{folder / empty} is empty. Fetch it again.")
    return ImageSet(description, train, validation)


def _read(path: Path, layout: Layout, classes: int) -> Records:
    with blame(path):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it has more than the limit of {MAX_BYTES:,} bytes")
        raw = path.read_bytes()
    count, rest = divmod(len(raw), layout.record_bytes)
    if rest:
        raise UsageError(
            f"{path} is truncated: record {count} has {rest:,} of its {layout.record_bytes:,} "
            "bytes. Fetch it again."
        )
    records = layout.parse(raw)
    if (wrong := np.flatnonzero(records.labels >= classes)).size:
        raise UsageError(
            f"{path} has label {records.labels[wrong[0]]} in record {wrong[0]}; labels go from 0 "
            f"to {classes - 1}."
        )
    return records


def _class_names(path: Path, classes: int) -> tuple[str, ...]:
    if not path.exists():
        return ()
    with blame(path), path.open(encoding="utf-8-sig") as file:
        names = tuple(filter(None, map(str.strip, file.read(1 << 20).splitlines())))
        if len(names) != classes:
            raise ValueError(f"it names {len(names)} classes, and the set has {classes}")
    return names


class _Files:
    """Records that are read anew each time."""

    def __init__(self, paths: list[Path], counts: list[int], layout: Layout) -> None:
        self._paths, self._layout = paths, layout
        self._firsts = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def where(self, index: int) -> str:
        return "{}, record {}".format(*self._locate(index))

    def read(self, index: int) -> bytes:
        (path, number), size = self._locate(index), self._layout.record_bytes
        with path.open("rb", buffering=0) as file:
            file.seek(number * size)
            raw = file.read(size)
        if len(raw) < size:
            raise ValueError("it is truncated")
        return raw

    def decode(self, index: int, raw: bytes, description: Description) -> Example:
        record = self._layout.parse(raw)
        if (label := record.labels[0]) >= description.classes:
            raise ValueError(f"it has label {label}; labels go from 0 to {description.classes - 1}")
        return Example(record.images[0], label)

    def _locate(self, index: int) -> tuple[Path, int]:
        file = bisect.bisect_right(self._firsts, index) - 1
        return self._paths[file], index - self._firsts[file]
