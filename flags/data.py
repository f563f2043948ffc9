"""Which data to train on."""

import dataclasses
import os

from tfdist import data
from tfdist.errors import UsageError
from tfdist.flags.option import TEXT, Computed, Values, When, choice, option


def _dataset(values: Values) -> str:
    folder = values.get("typed_data_dir")
    if folder is None:
        return "digits"
    for clue, name in (("fashion", "fashion_mnist"), ("mnist", "mnist")):
        if clue in folder.lower():
            return name
    raise UsageError(
        f"The name of --data-dir {folder!r} does not say which data set it holds. Add --dataset."
    )


@dataclasses.dataclass(frozen=True)
class Data:
    """Data"""

    dataset: str = option(
        choice(*data.NAMES),
        Computed("as the name of --data-dir suggests; without that, digits", _dataset),
        "The data set. digits comes with the package.",
    )
    data_dir: str | None = option(
        TEXT,
        Computed("$DATA_DIR", lambda _: os.environ.get("DATA_DIR") or None),
        "The folder with the data set's files. If it holds none, TensorFlow Datasets downloads "
        "the set there.",
        when=When("with a --dataset other than digits", lambda v: v["dataset"] != "digits", True),
    )
