"""Starts, signals and ends child processes. Every process that tfdist supervises goes through here.

    launcher -> mpiexec -> worker agent -> worker -> watchdog
    launcher -> ssh -> standby -> spares, in an elastic job
    tfdist.run -> launcher
    tfdist.compare -> trainer

Each arrow is a `ChildProcess`, except for those that start at `mpiexec` or `ssh`.
"""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import IO

#: The least time that a program gets to write a last checkpoint after SIGTERM.
SAVE_SECONDS = 600

_REAP_SECONDS = 30  # after SIGKILL, for the kernel to free a large process
_PR_SET_PDEATHSIG = 1

Stream = int | IO[str] | None


class ChildProcess:
    """A running program. The constructor starts it, and its owner ends it with `stop` or `kill`.

    Args:
        command: The program and its arguments.
        env: Its environment, if not this process's.
        stdin: As for `subprocess.Popen`, like `stdout` and `stderr`. A pipe is unbuffered.
        inherit_fds: Whether it keeps all inheritable descriptors, such as the one to `mpiexec`.
        new_session: Whether it leads its own session and process group. Ctrl-C then does not reach
            it, and the signals of `signal_group` and `kill` reach its descendants too.
        parent_death_signal: What Linux sends it when the thread that started it ends, even by
            SIGKILL. With None it outlives this process.
        blocked_signals: The signals that it starts with blocked.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: Stream = subprocess.DEVNULL,
        stdout: Stream = None,
        stderr: Stream = None,
        inherit_fds: bool = False,
        new_session: bool = True,
        parent_death_signal: int | None = signal.SIGKILL,
        blocked_signals: Sequence[int] = (),
    ) -> None:
        self._leads_group = new_session
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            env=env,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            close_fds=not inherit_fds,
            start_new_session=new_session,
            preexec_fn=_before_exec(parent_death_signal, blocked_signals),
        )
        self.stdin: IO[bytes] | None = self._process.stdin
        self.stdout: IO[bytes] | None = self._process.stdout
        self.stderr: IO[bytes] | None = self._process.stderr

    @property
    def status(self) -> int | None:
        """The exit status, minus the signal's number if it was killed, or None while it runs."""
        return self._process.poll()

    def wait(self, seconds: float | None) -> int | None:
        """Returns `status` once it has exited, or after `seconds`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self.status

    def send_signal(self, number: int) -> None:
        """Signals the process alone, unless it has exited."""
        self._process.send_signal(number)

    def signal_group(self, number: int) -> None:
        """Signals the group that it leads, or else the process alone: never the caller's group."""
        if not self._leads_group:
            return self.send_signal(number)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def stop(self, grace_seconds: float) -> None:
        """Lets it exit by itself for this long, and kills it after that or on an exception."""
        try:
            self.wait(grace_seconds)
        finally:
            if self.status is None:
                self.kill()

    def kill(self) -> int | None:
        """Kills its group, also what is left of that if it has just exited. Returns `status`."""
        self.signal_group(signal.SIGKILL)
        return self.wait(_REAP_SECONDS)


def die_with_parent() -> None:
    """Has Linux kill this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _before_exec(death_signal: int | None, blocked: Sequence[int]) -> Callable[[], None] | None:
    """What the child runs before `exec`.

    If that is nothing, Python can use `vfork`, which is safe in a worker with MPI's threads.
    """
    steps: list[Callable[[], object]] = []
    if death_signal and sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        steps.append(functools.partial(prctl, _PR_SET_PDEATHSIG, int(death_signal)))
    if blocked:
        steps.append(functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, blocked))

    def run() -> None:
        for step in steps:
            step()

    return run if steps else None
