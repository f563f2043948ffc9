"""The commands' options: absl flags by topic, resolved into frozen dataclasses.

Nothing here imports TensorFlow, and nothing outside reads a flag.
"""

from tfdist.flags.config import Config
from tfdist.flags.entry import parse, parse_evaluate, parse_only
from tfdist.flags.helptext import HelpRequested

__all__ = ["Config", "HelpRequested", "parse", "parse_evaluate", "parse_only"]
