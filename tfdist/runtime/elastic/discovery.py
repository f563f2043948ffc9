"""Asks a user's program, again and again, which hosts a job may use."""

import collections
import os
import shutil
import tempfile
import time
from typing import IO

from tfdist.errors import UsageError
from tfdist.runtime.launch import hosts
from tfdist.runtime.launch.output import say
from tfdist.runtime.process import ChildProcess

_PERIOD_SECONDS, _LIMIT_SECONDS, _MAX_CHARACTERS = 2, 30, 1 << 20


class Discovery:
    """Never blocks. An answer that is of no use changes nothing, and is reported once.

    Attributes:
        slots: The workers for each host, from the latest good answer.
    """

    def __init__(self, program: str) -> None:
        found = shutil.which(program) or shutil.which(os.path.join(".", program))
        if not found:
            raise UsageError(f"There is no program {program!r}, or it is not executable.")
        self.slots: dict[str, int] = {}
        self._program, self._complaint = os.path.abspath(found), ""
        self._process: ChildProcess | None = None
        self._since = time.monotonic() - _PERIOD_SECONDS

    def poll(self) -> None:
        waited = time.monotonic() - self._since
        try:
            if self._process is None and waited >= _PERIOD_SECONDS:
                self._since = time.monotonic()
                self._output, self._errors = _scratch(), _scratch()
                self._process = ChildProcess(
                    [self._program], stdout=self._output, stderr=self._errors
                )
            elif self._process and (self._process.status is not None or waited > _LIMIT_SECONDS):
                self.slots, self._complaint = self._answer(self._process), ""
        except (OSError, UsageError) as error:
            if str(error) != self._complaint:
                say(f"host discovery has failed, so the hosts stay as they are. {error}")
            self._complaint = str(error)

    def close(self) -> None:
        if self._process and self._process.status is None:
            self._process.kill()
        self._process = None

    def _answer(self, process: ChildProcess) -> dict[str, int]:
        status = process.status
        self.close()
        with self._output as output, self._errors as errors:
            output.seek(0)
            errors.seek(0)
            text, reason = output.read(_MAX_CHARACTERS + 1), errors.read(500).strip()
        if status is None:
            raise UsageError(f"{self._program} gave no answer in {_LIMIT_SECONDS} s.")
        if status:
            raise UsageError(f"{self._program} exited with status {status}. {reason}")
        if len(text) > _MAX_CHARACTERS:
            raise UsageError(f"{self._program} printed more than {_MAX_CHARACTERS:,} characters.")
        return collections.Counter(hosts.spread(hosts.from_lines(text, "its output"), None))


def _scratch() -> IO[str]:
    return tempfile.TemporaryFile("w+", encoding="utf-8-sig", errors="replace")
