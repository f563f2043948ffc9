"""The description of the options, made from their definitions."""

import textwrap

from tfdist.flags.config import TOPICS
from tfdist.flags.option import SWITCH, Computed, Option, options_of, spelt

_INTRODUCTION = """\
usage: python -m tfdist.train [flags]

Trains an image classifier on one or more workers. Without flags it learns the embedded digits.

Write --batch-size 8 or --batch_size=8. Turn a switch off as --no-validation or --novalidation.
--flagfile FILE reads flags from a file. Where a flag is repeated, the last one wins.
"""


def for_terminal() -> str:
    lines = [_INTRODUCTION]
    for topic in TOPICS.values():
        lines.append(f"{topic.__doc__}:")
        for name, option in options_of(topic).items():
            lines.append(f"  {', '.join(map(spelt, (name, *option.aliases)))}")
            text = f"{_description(option)} Default: {_default(option)}."
            lines += textwrap.wrap(
                text, 96, initial_indent=" " * 6, subsequent_indent=" " * 6, break_on_hyphens=False
            )
        lines.append("")
    return "\n".join(lines)


def as_markdown() -> str:
    """The page `docs/flags.md`."""
    lines = [
        "# Flags of `python -m tfdist.train`",
        "",
        "`make docs` writes this page from the definitions in `flags/`.",
    ]
    for topic in TOPICS.values():
        lines += ["", f"## {topic.__doc__}", "", "| Flag | Meaning | Default |", "|---|---|---|"]
        for name, option in options_of(topic).items():
            names = ", ".join(f"`{spelt(spelling)}`" for spelling in (name, *option.aliases))
            lines.append(f"| {names} | {_description(option)} | {_default(option)} |")
    return "\n".join(lines)


def _description(option: Option) -> str:
    takes = f" Takes {option.kind.expects}." if option.kind.expects.startswith("one of") else ""
    return option.help + takes + (f" Only {option.when.case}." if option.when else "")


def _default(option: Option) -> str:
    default = option.default
    if isinstance(default, Computed):
        return default.rule
    if option.kind is SWITCH:
        return "on" if default else "off"
    if isinstance(default, tuple):
        return ",".join(map(str, default)) or "none"
    return (
        "unset"
        if default is None
        else f"{default:g}"
        if isinstance(default, float)
        else str(default)
    )
