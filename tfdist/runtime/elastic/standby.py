"""The process that an elastic job keeps on each host, through all its restarts.

It owns a folder in the host's memory, for snapshots, and runs `spares`. It and the launcher send
each other a byte at least once a second, which is how a lost host is noticed. Without those it
ends, and so do that host's workers.
"""

import contextlib
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

from tfdist import files
from tfdist.runtime import cluster
from tfdist.runtime.control import heartbeat
from tfdist.runtime.elastic import spares
from tfdist.runtime.launch import hosts
from tfdist.runtime.process import SAVE_SECONDS, ChildProcess

#: The standby gives up first, so that no worker of a host that is taken for lost still writes.
_STANDBY_SECONDS, _LAUNCHER_SECONDS = 10, 15
_START_SECONDS = 120
_BUSY, _READY, _RESCUE = b"\x01", b"\x02", b"\x03"

#: In a folder of snapshots, a link to the folder of checkpoints that they go with.
DESTINATION = ".destination"


class Standby:
    """The launcher's end. The constructor starts the process, and `close` ends it.

    Attributes:
        folder: Its own, on its host.
        is_ready: Whether workers can start there without a wait.
    """

    def __init__(self, host: str, shell: str) -> None:
        self.folder, self.is_ready = f"/dev/shm/tfdist-{uuid.uuid4().hex}", False
        command = [sys.executable, "-m", __name__, self.folder]
        if host != hosts.LOCALHOST:
            path = f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}"
            remote = f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(['env', path, *command])}"
            command = ["env", shell, host, remote]  # which reports a missing program
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = ChildProcess(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            parent_death_signal=None,  # it cleans up when its input ends
        )
        self._is_closed, self._farewell = threading.Event(), b""
        self._thread = heartbeat.start_thread(f"the watch on {host}", self._listen)

    @property
    def is_lost(self) -> bool:
        return not self._thread.is_alive()

    def close(self, rescue: bool = False) -> str:
        """Returns the last line that it or `ssh` has printed as an error.

        Args:
            rescue: Whether it first copies its snapshots to their checkpoints, on its host's disk.
        """
        is_lost, self._farewell = self.is_lost, _RESCUE * rescue
        self._is_closed.set()
        self._thread.join(1)
        self._process.stop(0 if is_lost else SAVE_SECONDS if rescue else 5)
        with self._errors as errors:
            errors.seek(0)
            return errors.read(1 << 16).strip().rpartition("\n")[2][:200]

    def _listen(self) -> None:
        assert self._process.stdin and self._process.stdout
        with (
            contextlib.suppress(OSError),
            self._process.stdin as ours,
            self._process.stdout as theirs,
        ):
            with open(ours.fileno(), "wb", closefd=False) as buffered:
                buffered.write(json.dumps(cluster.outside_any_job(os.environ)).encode() + b"\n")
            silence, limit = 0.0, _START_SECONDS  # counted in turns, in case all were suspended
            while silence < limit and not self._is_closed.is_set():
                ours.write(_BUSY)
                if not select.select([theirs], [], [], 0.25)[0]:
                    silence += 0.25
                elif not (heard := theirs.read(4096)):
                    return
                elif _BUSY in heard or _READY in heard:
                    silence, limit = 0, _LAUNCHER_SECONDS
                    self.is_ready |= _READY in heard
            ours.write(self._farewell)
            while self._farewell and theirs.read(4096):  # `close` limits this
                pass


def _stand_by(folder: Path) -> None:
    env = json.loads(sys.stdin.buffer.readline()) | {"PYTHONUNBUFFERED": "1"}
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the workers then save, and need the folder
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    folder.mkdir(0o700)
    try:
        command = [sys.executable, "-m", spares.__name__, "serve", str(folder)]
        server = ChildProcess(
            command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        silence, beat_at, heard = 0.0, 0.0, b""
        while silence < _STANDBY_SECONDS:
            if time.monotonic() > beat_at:
                is_ready = (folder / spares.WARM).exists() or server.status is not None
                os.write(1, _READY if is_ready else _BUSY)
                beat_at = time.monotonic() + (1 if is_ready else 0.2)
            if not select.select([0], [], [], 0.25)[0]:
                silence += 0.25
            elif (heard := os.read(0, 4096)) and _RESCUE not in heard:
                silence = 0
            else:
                break
        server.kill()
        for snapshots in filter(Path.is_dir, folder.iterdir()) if _RESCUE in heard else ():
            files.copy_missing(snapshots, (snapshots / DESTINATION).readlink())
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        _stand_by(Path(sys.argv[1]))
