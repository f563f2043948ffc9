"""One checkpoint as a file.

Format 1 is a zip archive without compression, which `numpy.load` opens. Zip keeps a CRC-32 of
each member, and nothing is pickled.

    manifest.json           format, iteration, notes, and the names and dtypes of the weights
    weights/<index>.npy     the model's weights, in order; bfloat16 as its 16 bits
    state/<key>.npy         what else a resume needs: the optimizer's variables and random states

The notes are those of whoever wrote the file:

    the Checkpoint callback    position: a `strategies.course.Position`; is_in_epoch: whether the
                               callbacks have seen that epoch begin
    the trainer                progress: the totals that its logs go on from; is_planned: false if
                               a pre-emption asked for it, and then averages leave it out
"""

import contextlib
import dataclasses
import io
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tfdist import files
from tfdist.errors import UsageError

FORMAT = 1
SUFFIX = ".npz"


class DamagedCheckpoint(UsageError):
    """A file is cut short or altered, or never was a checkpoint."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model after `iteration` updates. An average has no `state`.

    Attributes:
        notes: What the loop that saved it needs to go on, as JSON values.
    """

    iteration: int
    names: list[str]
    weights: list[np.ndarray]
    state: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def require_fit(self, names: list[str], shapes: list[tuple[int, ...]], subject: str) -> None:
        """Refuses weights other than these. Names do not count, as Keras makes some up."""
        for name, shape, own, weight in zip(names, shapes, self.names, self.weights, strict=False):
            if shape != weight.shape:
                raise UsageError(
                    f"{subject} is of another model: it has {own} of shape {weight.shape} where "
                    f"this one has {name} of shape {shape}."
                )
        if len(names) != len(self.names):
            extra = max(names, self.names, key=len)[min(len(names), len(self.names))]
            raise UsageError(
                f"{subject} is of another model: it has {len(self.names)} weights and this one "
                f"has {len(names)}. Only one of them has {extra}."
            )


def write(checkpoint: Checkpoint, path: Path) -> None:
    manifest = {
        "format": FORMAT,
        "iteration": checkpoint.iteration,
        "names": checkpoint.names,
        "dtypes": [weight.dtype.name for weight in checkpoint.weights],
        "state": list(checkpoint.state),
        "notes": checkpoint.notes,
    }
    arrays = {f"weights/{index}": weight for index, weight in enumerate(checkpoint.weights)}
    arrays |= {f"state/{key}": value for key, value in checkpoint.state.items()}
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest))
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    plain = array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
                    np.save(member, plain, allow_pickle=False)


def read(path: Path) -> Checkpoint:
    with _opened(path) as archive:
        return _read(archive, path)


def notes(path: Path) -> dict[str, Any]:
    with _opened(path) as archive:
        return json.loads(archive.read("manifest.json"))["notes"]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except UsageError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UsageError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
    except Exception as error:  # a changed byte can trip zipfile, json or numpy anywhere
        raise DamagedCheckpoint(f"{path} is damaged, or no checkpoint ({error}).") from None


def _read(archive: zipfile.ZipFile, path: Path) -> Checkpoint:
    def array(key: str) -> np.ndarray:
        # Only reading a member to its end checks its CRC.
        return np.load(io.BytesIO(archive.read(f"{key}.npy")), allow_pickle=False)

    manifest = json.loads(archive.read("manifest.json"))
    if manifest["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {manifest['format']}, and this tfdist reads up to {FORMAT}. "
            "Upgrade tfdist."
        )
    weights = [array(f"weights/{i}").view(dtype) for i, dtype in enumerate(manifest["dtypes"])]
    state = {key: array(f"state/{key}") for key in manifest["state"]}
    return Checkpoint(manifest["iteration"], manifest["names"], weights, state, manifest["notes"])
