"""Small messages between workers, apart from the tensors and alive while a step is blocked."""

import abc
import json
import time
from collections.abc import Sequence
from typing import Any

from tfdist.errors import WorkerError


class Control(abc.ABC):
    """Carries JSON values by topic, in order. Any thread may use it. Ranks are the job's."""

    def __init__(self, rank: int) -> None:
        self.rank = rank

    @abc.abstractmethod
    def post(self, peer: int, topic: str, text: str) -> None:
        """Sends `text` without waiting for `peer` to take it."""

    @abc.abstractmethod
    def poll(self, peer: int, topic: str) -> str | None:
        """Takes the oldest message from `peer` on `topic`, if there is one."""

    def drain(self, deadline: float) -> None:  # noqa: B027
        """Sees what was posted on its way, where that takes more work from this worker."""

    def has_left(self, peer: int) -> bool:
        """Whether `peer` is known to have exited."""
        return False

    def share(self, topic: str, value: Any, ranks: Sequence[int], timeout: float) -> list[Any]:
        """Waits until all of `ranks` have come to `topic`, and returns the value of each."""
        deadline = time.monotonic() + timeout
        leader, *others = ranks
        if self.rank != leader:
            self.post(leader, topic, json.dumps(value))
            # The leader knows who is missing, so it gets the first chance to say so.
            return self._take(leader, topic, deadline + 2, timeout)
        values = [value, *(self._take(peer, topic, deadline, timeout) for peer in others)]
        text = json.dumps(values)
        for peer in others:
            self.post(peer, topic, text)
        self.drain(time.monotonic() + timeout)
        return json.loads(text)

    def _take(self, peer: int, topic: str, deadline: float, timeout: float) -> Any:
        pause = 1e-5
        while True:
            left = self.has_left(peer)
            if (text := self.poll(peer, topic)) is not None:
                return json.loads(text)
            if left:
                raise WorkerError(f"Rank {peer} exited without coming to {topic}.")
            if time.monotonic() > deadline:
                raise WorkerError(f"Rank {peer} did not come to {topic} within {timeout:g} s.")
            time.sleep(pause)
            pause = min(2 * pause, 0.01)
