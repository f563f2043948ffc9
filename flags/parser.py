"""Reads a command line, in absl's spelling (`--batch_size=8`) or the usual (`--batch-size 8`)."""

import collections
import difflib
import re
from collections.abc import Sequence
from typing import Any

from absl import flags

from tfdist.errors import UsageError
from tfdist.flags import flagfile, helptext
from tfdist.flags.config import OPTIONS, Config, resolve
from tfdist.flags.option import SWITCH, Computed, spelt

_HELP = ("help", "h", "helpfull", "helpshort")


class HelpRequested(Exception):
    """The command line asks for help. The message is the text to show."""


def parse(argv: Sequence[str]) -> Config:
    """The configuration for these arguments. Where a flag is repeated, the last one wins."""
    words = collections.deque(flagfile.expand(argv))
    if any(word.startswith("-") and word.lstrip("-") in _HELP for word in words):
        raise HelpRequested(helptext.for_terminal())
    # Our own registry: absl's global one has `log_dir` already, and belongs to the program.
    registry = define(flags.FlagValues())
    while words:
        name, text = _next_flag(words)
        try:
            registry[name].parse(text)
        except flags.IllegalFlagValueError:
            expects = OPTIONS[name].kind.expects
            raise UsageError(f"{spelt(name)} takes {expects}, not {text!r}.") from None
    return resolve({name: registry[name].value for name in OPTIONS if registry[name].present})


def define(registry: Any) -> Any:
    """Defines every option as an absl flag."""
    for name, option in OPTIONS.items():
        default = None if isinstance(option.default, Computed) else option.default
        flags.DEFINE(option.kind, name, default, option.help, registry, flags.ArgumentSerializer())
    return registry


def _spellings() -> dict[str, tuple[str, bool]]:
    """Each spelling's option, and whether the spelling negates it."""
    spellings = {}
    for name, option in OPTIONS.items():
        for spelling in (name, *option.aliases):
            key = spelling.lower()
            spellings[key] = name, False
            if option.kind is SWITCH:
                spellings[f"no{key}"] = spellings[f"no_{key}"] = name, True
                if key.startswith("no_"):
                    spellings[key[3:]], spellings[f"no{key[3:]}"] = (name, True), (name, False)
    return spellings


_SPELLINGS = _spellings()


def _next_flag(words: collections.deque[str]) -> tuple[str, str]:
    """Takes one flag and its value from the front."""
    word = words.popleft()
    if not _is_flag(word):
        raise UsageError(
            f"{word!r} follows no flag that takes it. Flags start with --; see --help."
        )
    flag, equals, text = word.partition("=")
    key = flag.lstrip("-").lower().replace("-", "_")
    if key not in _SPELLINGS:
        near = difflib.get_close_matches(key, _SPELLINGS, n=1)
        hint = f"Did you mean {spelt(near[0])}?" if near else "--help lists the flags."
        raise UsageError(f"There is no flag {flag}. {hint}")
    name, negates = _SPELLINGS[key]
    has_value = bool(equals) or (bool(words) and not _is_flag(words[0]))
    if has_value and not equals:
        text = words.popleft()
    if OPTIONS[name].kind is not SWITCH:
        if not has_value:
            raise UsageError(f"{flag} needs a value: {OPTIONS[name].kind.expects}.")
        return name, text
    try:
        return name, str((SWITCH.parse(text) if has_value else True) != negates)
    except ValueError:
        raise UsageError(f"{flag} takes no value, or true or false, not {text!r}.") from None


def _is_flag(word: str) -> bool:
    return re.match(r"--|-[A-Za-z]", word) is not None
