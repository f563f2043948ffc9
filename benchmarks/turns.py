"""Lets running jobs take turns on the cores, a fraction of a second each.

A shared host's speed changes by a factor of two within a minute, so jobs that run one after the
other cannot be compared. Here all stay alive, and all but one are stopped.
"""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tests.support import commands
from tfdist.runtime.launch import cores

_TURN_SECONDS, _PATIENCE_SECONDS = 0.4, 600


class Race(contextlib.ExitStack):
    """Its jobs end with its `with` block.

    Attributes:
        home: A folder that lasts as long.
    """

    def __init__(self) -> None:
        super().__init__()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = itertools.count()
        self.jobs: dict[Any, Job] = {}

    def enter(
        self,
        name: Any,
        command: Sequence[object],
        work: float,
        progress: Path | None = None,
        warm_up: int = 4,
    ) -> str:
        """Starts a job, and stops it when it has warmed up. Returns its output so far."""
        output = self.home / str(next(self._numbers))
        job = self.jobs[name] = Job(command, work, output, progress)
        self.callback(job.close)
        job.warm_up(warm_up)
        return output.read_text()

    def run(self, rounds: int, goes_on: bool = False) -> dict[Any, float]:
        """Each job's work a second in these rounds, or with `goes_on` also in the ones before."""
        for job in () if goes_on else self.jobs.values():
            job.forget_turns()
        for _ in range(rounds):
            for job in self.jobs.values():
                job.take_turn()
        return {name: job.speed for name, job in self.jobs.items()}


def last_numbers(output: str) -> list[float]:
    """Those of the last whole line, without the launcher's tag."""
    return [float(word) for word in output.split("\n")[-2].removeprefix("[0]").split()]


class Job:
    """A command that adds a line to a file for each `work` that it has done.

    Args:
        output: Where its output goes. That is the file, unless it writes `progress`.

    Attributes:
        first_seconds: From its start to its first line.
    """

    def __init__(
        self, command: Sequence[object], work: float, output: Path, progress: Path | None = None
    ) -> None:
        cores.prefer_fast_kernels()  # for plain Keras as for tfdist
        self._work, self._progress = work, progress or output
        self._errors, self._start = output.with_suffix(".errors"), time.perf_counter()
        self.forget_turns()
        with output.open("w") as lines, self._errors.open("w") as errors:
            self._process = subprocess.Popen(list(map(str, command)), stdout=lines, stderr=errors)
        self._family = [self._process.pid]

    def warm_up(self, lines: int) -> None:
        self._await(1)
        self.first_seconds = time.perf_counter() - self._start
        self._await(lines)
        self._family = [self._process.pid, *commands.descendants(self._process.pid)]
        self._signal(signal.SIGSTOP)

    def forget_turns(self) -> None:
        self._seconds, self._lines = 0.0, 0

    def take_turn(self) -> None:
        """It ends at a line, so no work is left out of the count."""
        before, start = self._count(), time.perf_counter()
        self._signal(signal.SIGCONT)
        time.sleep(_TURN_SECONDS)
        self._await(self._count() + 1)
        self._signal(signal.SIGSTOP)
        self._seconds += time.perf_counter() - start
        self._lines += self._count() - before

    @property
    def speed(self) -> float:
        return self._lines * self._work / self._seconds

    @property
    def peak_mib(self) -> float:
        """That of its largest process."""
        reports = (Path(f"/proc/{pid}/status").read_text() for pid in self._family)
        return max(map(int, re.findall(r"VmHWM:\s+(\d+)", "".join(reports)))) / 1024

    def close(self) -> None:
        if self._process.returncode is not None:  # its id may be another process's by now
            return
        with contextlib.suppress(OSError):
            self._family = [self._process.pid, *commands.descendants(self._process.pid)]
        self._signal(signal.SIGKILL)
        self._process.wait(60)

    def _count(self) -> int:
        return self._progress.read_bytes().count(b"\n") if self._progress.exists() else 0

    def _await(self, lines: int) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._count() < lines:
            if self._process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{self._process.args} stalled:\n{self._errors.read_text()[-4000:]}")
            time.sleep(0.005)

    def _signal(self, number: int) -> None:
        for pid in self._family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
