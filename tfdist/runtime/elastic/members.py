"""Which hosts an elastic job has, and which of them its next attempt uses."""

import collections
import dataclasses
import time
from collections.abc import Collection
from typing import Self

from tfdist.runtime.elastic.discovery import Discovery
from tfdist.runtime.elastic.standby import Standby
from tfdist.runtime.launch.output import say

_RETRY_SECONDS = 3

#: A host is set aside when it has failed this often, and the job has saved nothing new in between.
_FAILURES = 2


@dataclasses.dataclass(frozen=True)
class Elastic:
    """The options of an elastic job.

    Attributes:
        slots: The workers for each host, unless `discovery` names a program that lists them.
        least, most: The limits of the number of workers.
        wait_seconds: How long the job waits for `least` of them.
        interface, shell: As in `Hosts`.
    """

    slots: dict[str, int]
    least: int
    most: int
    wait_seconds: float = 600
    discovery: str | None = None
    interface: str | None = None
    shell: str = "ssh"


class Members:
    """The hosts that are listed, each with a standby. `poll` keeps them up to date.

    Attributes:
        snapshots: For each host that has one, a key that is largest for the latest.
        aside: The hosts that have failed too often. One is forgotten when it is no longer listed.
    """

    def __init__(self, options: Elastic) -> None:
        self._options = options
        self._discovery = Discovery(options.discovery) if options.discovery else None
        self.standbys: dict[str, Standby] = {}
        self.snapshots: dict[str, tuple[int, int]] = {}
        self.aside: set[str] = set()
        self._failures, self._dropped = collections.Counter[str](), collections.Counter[str]()
        self._lost_at: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        for standby in self.standbys.values():
            standby.close()
        if self._discovery:
            self._discovery.close()

    @property
    def listed(self) -> dict[str, int]:
        return self._discovery.slots if self._discovery else self._options.slots

    @property
    def is_settled(self) -> bool:
        """Whether each host is ready, or has been tried in vain."""
        return all(each.is_ready or host in self._lost_at for host, each in self.standbys.items())

    @property
    def lost(self) -> list[str]:
        return [host for host in self._lost_at if host in self.listed]

    def poll(self, in_use: Collection[str] = ()) -> list[str]:
        """Returns the hosts that have been lost since the last call."""
        if self._discovery:
            self._discovery.poll()
        self.aside &= self.listed.keys()
        lost = [host for host, standby in self.standbys.items() if standby.is_lost]
        for host in lost:
            was_ready, reason = self.standbys[host].is_ready, self._remove(host)
            if was_ready or host not in self._lost_at:
                say(f"{host} {'is lost' if was_ready else 'cannot be reached'}. {reason}")
            self._lost_at[host] = time.monotonic()
        for host in self.standbys.keys() - {*self.listed, *in_use, *self.holders()[:1]}:
            self._remove(host)
        for host in self.listed:
            is_due = time.monotonic() - self._lost_at.get(host, -_RETRY_SECONDS) >= _RETRY_SECONDS
            if host not in self.standbys and is_due:
                self.standbys[host] = Standby(host, self._options.shell)
            elif host in self.standbys and self.standbys[host].is_ready:
                self._lost_at.pop(host, None)
        return lost

    def ranks(self, before: list[str], multiple: int) -> list[str]:
        """Each rank's host, or none if there are too few. `before` are those of the last attempt.

        Rank 0 is where the latest snapshot is. If that host is to leave, it stays until another has
        a copy.
        """
        usable = [host for host in self.listed if self._is_usable(host)]
        slots = {host: self.listed[host] - self._dropped[host] for host in usable}
        if (
            min(sum(slots.values()), self._options.most) // multiple * multiple
            < self._options.least
        ):
            return []
        order = dict.fromkeys([*self.holders()[:1], *filter(slots.get, before), *usable])
        ranks = [host for host in order for _ in range(slots.get(host, 1))]
        most = (
            max(self._options.most, multiple + 1) if ranks[0] not in slots else self._options.most
        )
        return ranks[: min(len(ranks), most) // multiple * multiple]

    def rescue(self) -> None:
        """Has the latest snapshot copied to a disk, before the job ends without a checkpoint."""
        for host in sorted(self.snapshots, key=self.snapshots.__getitem__)[-1:]:
            if reason := self.standbys.pop(host).close(rescue=True):
                say(f"{host} has the latest state, and has failed to save it. {reason}")
            else:
                say(f"the latest state is now among the checkpoints, as {host} sees them.")

    def note_progress(self) -> None:
        self._failures.clear()

    def note_failure(self, host: str, is_alone: bool) -> None:
        """A job's only host loses one worker at a time."""
        self._failures[host] += 1
        if self._failures[host] < _FAILURES:
            return
        del self._failures[host]
        if is_alone and self.listed.get(host, 0) - self._dropped[host] > self._options.least:
            self._dropped[host] += 1
            say(f"{host} has failed {_FAILURES} times in a row, and goes on with one worker less.")
        else:
            self.aside.add(host)
            say(f"{host} has failed {_FAILURES} times in a row, and is set aside.")

    def _is_usable(self, host: str) -> bool:
        is_ready = host in self.standbys and self.standbys[host].is_ready
        return is_ready and host not in self.aside and self.listed[host] > self._dropped[host]

    def holders(self) -> list[str]:
        """The hosts with a snapshot, best first. A listed one wins if it lags by one at most."""
        known = {host: key for host, key in self.snapshots.items() if host not in self.aside}
        attempt, number = max(known.values(), default=(0, 0))

        def merit(host: str) -> tuple[bool, tuple[int, int]]:
            return host in self.listed and known[host] >= (attempt, number - 1), known[host]

        return sorted(known, key=merit, reverse=True)

    def _remove(self, host: str) -> str:
        self.snapshots.pop(host, None)
        return self.standbys.pop(host).close()
