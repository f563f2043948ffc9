"""TensorFlow's cluster in this process: its server, its control channel, and leaving it."""

import atexit
import collections
import contextlib
import socket
import sys
import threading
import time
from collections.abc import Sequence

import tensorflow as tf

from tfdist import internals
from tfdist.errors import UsageError, WorkerError
from tfdist.transport.control import Control
from tfdist.transport.watchdog import killed_after

_POLL_MS = 200


class World(Control):
    """Starts this worker's server. Messages go through the chief's coordination service."""

    def __init__(self, rank: int, addresses: Sequence[str], timeout: float) -> None:
        super().__init__(rank)
        if internals.has_started():
            raise UsageError(
                "The `tensorflow` transport must start before TensorFlow does any work. Create "
                "the strategy first, before any tensor, dataset or model."
            )
        _check_port(addresses[rank])
        cause = (
            f"The {len(addresses)} workers at {', '.join(addresses)} did not all meet within "
            f"{timeout:g} s. Check that each is running and can reach the others."
        )
        with killed_after(timeout, cause):
            internals.start_cluster(rank, addresses, timeout + 10)
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        atexit.register(self._leave, len(addresses), timeout)

    def post(self, peer: int, topic: str, text: str) -> None:
        channel = f"tfdist/{self.rank}/{peer}/{topic}"
        with self._lock:
            internals.put_value(f"{channel}/{self._counts[channel]}", text)
            self._counts[channel] += 1

    def poll(self, peer: int, topic: str) -> str | None:
        channel = f"tfdist/{peer}/{self.rank}/{topic}"
        try:
            text = internals.take_value(f"{channel}/{self._counts[channel]}", _POLL_MS)
        except tf.errors.DeadlineExceededError:
            return None
        except tf.errors.OpError as error:
            raise WorkerError(
                f"Rank 0 cannot be reached: {error.message.splitlines()[0]}"
            ) from None
        self._counts[channel] += 1
        return text

    def _leave(self, size: int, timeout: float) -> None:
        """The chief serves the others, so it goes last."""
        if hasattr(sys, "last_value"):  # an uncaught exception ends the job anyway
            return
        deadline = time.monotonic() + timeout
        with contextlib.suppress(WorkerError, tf.errors.OpError):
            if self.rank:
                return self.post(0, "left", "")
            for peer in range(1, size):
                while self.poll(peer, "left") is None and time.monotonic() < deadline:
                    pass


def choose_addresses(control: Control, size: int, timeout: float) -> list[str]:
    """Free ports for workers that can talk already, as those that MPI started."""
    with socket.socket() as reserved:
        reserved.bind(("", 0))
        mine = [socket.gethostname(), reserved.getsockname()[1]]
        places = control.share("the choice of ports", mine, range(size), timeout)
    on_one_host = len({host for host, _ in places}) == 1
    return [f"{'localhost' if on_one_host else host}:{port}" for host, port in places]


def _check_port(address: str) -> None:
    """TensorFlow's own complaint about a port in use does not name the port."""
    try:
        socket.create_server(("", int(address.rpartition(":")[2]))).close()
    except OSError as error:
        raise UsageError(f"This worker cannot listen at {address}: {error.strerror}.") from None
