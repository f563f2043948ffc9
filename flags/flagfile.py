"""`--flagfile`: flags kept in a text file."""

import re
import shlex
from collections.abc import Iterator, Sequence

from tfdist.errors import UsageError
from tfdist.files import read_text

MAX_DEPTH = 8
MAX_WORDS = 10_000


def expand(argv: Sequence[str]) -> list[str]:
    """The arguments, with each `--flagfile` replaced by what its file holds."""
    words: list[str] = []
    for count, word in enumerate(_expand(argv, 0)):
        if count >= MAX_WORDS:
            raise UsageError(f"There are more than {MAX_WORDS:,} arguments, flag files included.")
        words += [] if word is None else [word]
    return words


def _expand(argv: Sequence[str], depth: int) -> Iterator[str | None]:
    """Yields None for each file, so that empty ones count towards the limit."""
    words = iter(argv)
    for word in words:
        flag, equals, path = word.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield word
            continue
        path = path if equals else next(words, "")
        if depth == MAX_DEPTH:
            raise UsageError(
                f"Flag files nest more than {MAX_DEPTH} deep. Does {path} name itself?"
            )
        yield None
        yield from _expand(_words(path), depth + 1)


def _words(path: str) -> list[str]:
    words = []
    for number, line in enumerate(read_text(path, "flag file").splitlines(), start=1):
        line = re.sub(r"(^|\s)\\$", "", line.strip()).strip()  # pasted from a shell script
        if line.startswith(("#", "//")):
            continue
        # In absl's form the rest of the line is the value, spaces and all.
        plain = re.fullmatch(r"(--?[\w-]+)\s*=\s*([^\"'].*?)(?:\s+#.*)?", line)
        if plain and not re.search(r"\s--\w", plain[2]):
            words.append(f"{plain[1]}={plain[2]}")
            continue
        try:
            words += shlex.split(re.sub(r"\s+#[^\"']*$", "", line))
        except ValueError as error:
            raise UsageError(f"Line {number} of {path!r}: {error}.") from None
    return words
