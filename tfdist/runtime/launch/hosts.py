"""Parses `--hosts` and host files, and assigns ranks to hosts."""

import dataclasses
import re
from collections.abc import Iterable

from tfdist import files
from tfdist.errors import UsageError

MAX_ON_A_HOST, MAX_WORKERS = 256, 8192

LOCALHOST = "localhost"

_ENTRY = re.compile(
    r"(\w[\w.-]{0,252})(?:(?:\s*:\s*|\s+slots\s*=\s*)(\d{1,9}))?(?:\s+max[-_]slots=\d+)?",
    re.ASCII | re.IGNORECASE,
)

#: Each entry's host, and its number of workers if it has one.
Listed = list[tuple[str, int | None]]


@dataclasses.dataclass(frozen=True)
class Hosts:
    """Where a job runs, and how to get there.

    Attributes:
        of_ranks: The name of each rank's host. A host's ranks are consecutive.
        interface: The network interface to use on all of them, if not the default.
        shell: The program that runs a command on one, and is called as `ssh` is.
    """

    of_ranks: list[str]
    interface: str | None = None
    shell: str = "ssh"


def from_option(text: str) -> Listed:
    return _read(("--hosts", entry) for entry in text.split(","))


def from_file(path: str) -> Listed:
    return from_lines(files.read_text(path, "host file"), path)


def from_lines(text: str, source: str) -> Listed:
    lines = enumerate(text.splitlines(), start=1)
    return _read((f"Line {number} of {source}", line.partition("#")[0]) for number, line in lines)


def _read(entries: Iterable[tuple[str, str]]) -> Listed:
    listed: Listed = []
    for place, entry in entries:
        if not entry.strip():
            continue
        if not (found := _ENTRY.fullmatch(entry.strip())) or int(found[2] or 1) == 0:
            raise UsageError(
                f"{place} has {entry.strip()[:80]!r}. Write HOST, HOST:N or `HOST slots=N`, with a "
                "name or an IPv4 address and N above 0. User names and ports go in ssh's config."
            )
        listed.append((found[1].lower(), int(found[2]) if found[2] else None))
    if not listed:
        raise UsageError("The list of hosts is empty. Name at least one.")
    return listed


def spread(listed: Listed, workers: int | None) -> list[str]:
    """Each rank's host. Entries without a count share what the others leave of `workers`."""
    counted = sum(count or 0 for _, count in listed)
    uncounted = sum(count is None for _, count in listed)
    rest = uncounted if workers is None else workers - counted
    each = rest // (uncounted or 1)
    if each * uncounted != rest or (uncounted and each < 1):
        raise UsageError(
            f"--nproc {workers} does not fit the hosts, which have counts for {counted} workers "
            f"and {uncounted} entries to share the rest evenly. Change it, or leave it out."
        )
    counts: dict[str, int] = {}
    for name, count in listed:
        counts[name] = counts.get(name, 0) + (count or each)
    if max(counts.values()) > MAX_ON_A_HOST or sum(counts.values()) > MAX_WORKERS:
        raise UsageError(f"A host runs up to {MAX_ON_A_HOST} workers, and a job {MAX_WORKERS:,}.")
    return [name for name, count in counts.items() for _ in range(count)]
