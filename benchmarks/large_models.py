"""The sizes of the large networks that Keras and PyTorch both build, and their memory."""

import re
from pathlib import Path
from typing import NamedTuple


class Size(NamedTuple):
    """A decoder with a tied vocabulary and learned positions. `rows` are a whole batch's."""

    blocks: int
    width: int
    heads: int
    vocabulary: int
    rows: int
    tokens: int


class Images(NamedTuple):
    """The input of ResNet-50. `rows` are a whole batch's."""

    rows: int
    side: int
    classes: int


IMAGES = Images(16, 128, 1000)
SIZES = {"gpt": Size(6, 768, 12, 50_257, 8, 128), "deep": Size(16, 1280, 20, 4096, 4, 32)}
#: KerasHub's, with random weights. The second has the shapes of Llama 3's 8 billion.
LLAMAS = {
    "llama": Size(4, 1024, 16, 16_000, 4, 128),
    "llama-8b": Size(32, 4096, 32, 128_256, 64, 4096),
}
LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01


def mib(field: str) -> float:
    """`VmRSS` is what this process holds, and `VmHWM` the most that it has held."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
