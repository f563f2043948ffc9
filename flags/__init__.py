"""The trainer's command line: absl flags by topic, resolved into a frozen `Config`.

Nothing here imports TensorFlow, and nothing outside reads a flag.
"""

from tfdist.flags.config import Config
from tfdist.flags.parser import HelpRequested, parse

__all__ = ["Config", "HelpRequested", "parse"]
