"""How a topic declares its options: as the fields of a frozen dataclass."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags

#: The values of all options, by name. `given_<name>` is there only if the option was given, and
#: `kind` is that of the data: "plain", "cifar" or "imagenet".
Values = Mapping[str, Any]


class Kind(flags.ArgumentParser):
    """Reads an option's text.

    Attributes:
        expects: Completes "--flag takes ..." in errors and in the help.
        is_list: Whether the value may be several words, which are read joined by commas.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "Kind":
        return object.__new__(cls)

    def __init__(self, expects: str, read: Callable[[str], Any], is_list: bool = False) -> None:
        self.expects = expects
        self.is_list = is_list
        self._read = read

    def parse(self, argument: Any) -> Any:
        return self._read(argument) if isinstance(argument, str) else argument


def _accept(value: Any, condition: bool) -> Any:
    if not condition:
        raise ValueError(value)
    return value


def whole(minimum: int, maximum: int = 2**31 - 1) -> Kind:
    def read(text: str) -> int:
        value = float(text)  # so that 1e4 works
        return int(_accept(value, minimum <= value <= maximum and value.is_integer()))

    return Kind(f"a whole number from {minimum} to {maximum}", read)


def number(expects: str = "a number", holds: Callable[[float], bool] = lambda _: True) -> Kind:
    return Kind(expects, lambda text: _accept(x := float(text), math.isfinite(x) and holds(x)))


def choice(*names: str) -> Kind:
    """One of `names`, in any letter case, with `-` and `_` alike."""
    spellings = {name.lower().replace("-", "_"): name for name in names}

    def read(text: str) -> str:
        key = text.strip().lower().replace("-", "_")
        return spellings[_accept(key, key in spellings)]

    return Kind(f"one of {', '.join(names)}", read)


def either(word: str, kind: Kind) -> Kind:
    """A value of `kind`, or `word` in any letter case."""
    return Kind(
        f"{kind.expects}, or {word}",
        lambda text: word if text.strip().lower() == word.lower() else kind.parse(text),
    )


def list_of(kind: Kind) -> Kind:
    def read(text: str) -> tuple[Any, ...]:
        return tuple(kind.parse(word) for word in text.replace(",", " ").split())

    return Kind(f"a list, each {kind.expects}", read, is_list=True)


def _switch(text: str) -> bool:
    word = text.strip().lower()
    words = {"yes": True, "on": True, "no": False, "off": False}
    return words[word] if word in words else flags.BooleanParser().parse(word)


POSITIVE = number("a number above 0", lambda x: x > 0)
NON_NEGATIVE = number("a number of at least 0", lambda x: x >= 0)
FRACTION = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
TEXT = Kind("some text", lambda text: _accept(text, text != "" and "\0" not in text))
SWITCH = Kind("true or false", _switch)
EXPONENT = number("a number from -100 to 100", lambda x: abs(x) <= 100)


@dataclasses.dataclass(frozen=True)
class Computed:
    """A default that follows from other options.

    Attributes:
        rule: Says how, for the help.
    """

    rule: str
    value: Callable[[Values], Any]


@dataclasses.dataclass(frozen=True)
class When:
    """The case in which an option has an effect. In any other, it keeps its default.

    Attributes:
        case: Completes "it applies only ...".
        strict: Typing the option in another case is an error, not merely a notice.
    """

    case: str
    holds: Callable[[Values], bool]
    strict: bool = False


def only_with(name: str, *values: str, strict: bool = True) -> When:
    case = f"with --{name.replace('_', '-')} {' or '.join(values)}"
    return When(case, lambda given: given[name] in values, strict)


def only_if(name: str) -> When:
    return When(f"with {spelt(name)}", lambda given: bool(given[name]))


def unless(*names: str) -> When:
    case = f"without {' and '.join(map(spelt, names))}"
    return When(case, lambda given: not any(given[name] for name in names))


def on_large_images(values: Values) -> bool:
    return values["kind"] == "imagenet"


@dataclasses.dataclass(frozen=True)
class Option:
    kind: Kind
    default: Any
    help: str
    aliases: tuple[str, ...]
    when: When | None
    settle: Callable[[Any, Values], Any] | None


def option(
    kind: Kind,
    default: Any,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    when: When | None = None,
    settle: Callable[[Any, Values], Any] | None = None,
) -> Any:
    """Declares a field as a flag.

    `default` is a value, None for unset, or `Computed`. `settle` checks a given value against the
    other options, and returns its one spelling.
    """
    declared = Option(kind, default, help, aliases, when, settle)
    return dataclasses.field(metadata={"option": declared})


def options_of(topic: Any) -> dict[str, Option]:
    return {field.name: field.metadata["option"] for field in dataclasses.fields(topic)}


def filled(topic: Any, values: Values) -> Any:
    return topic(**{name: values[name] for name in options_of(topic)})


def spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"
