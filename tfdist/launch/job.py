"""Runs one job: starts its workers through `mpiexec`, watches them, and ends them together."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import IO, Any

from tfdist import cluster
from tfdist.errors import UsageError
from tfdist.launch import cores, output

MAX_WORKERS = 256

#: The status of a command that has refused its input and said why.
REFUSED = 2

_START_SECONDS = 60  # for mpiexec to start the keepers
_LAST_WORDS_SECONDS = 1  # for workers that fail together to say why
_STOP_SECONDS = 5  # between the polite signal and SIGKILL
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_job(command: Sequence[str], workers: int, *, chief_speaks: bool = False) -> int:
    """Runs `command` as `workers` MPI processes, and returns the job's exit status.

    Args:
        command: The program and its arguments, which reach the workers unchanged.
        workers: How many processes to start.
        chief_speaks: Rank 0 writes straight to this process's output, untagged, as a live
            display needs, and a worker that exits with `REFUSED` is taken to have said why.
    """
    if not 1 <= workers <= MAX_WORKERS:
        raise UsageError(f"a host runs 1 to {MAX_WORKERS} workers, not {workers}")
    # The path of a Unix socket is limited to about 100 bytes.
    parent = None if len(os.fsencode(tempfile.gettempdir())) < 70 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="tfdist-", dir=parent) as folder:
        return asyncio.run(_Job(command, workers, chief_speaks).run(Path(folder)))


class _Job:
    def __init__(self, command: Sequence[str], size: int, chief_speaks: bool) -> None:
        self._command = list(command)
        self._size = size
        self._chief_speaks = chief_speaks
        self._keepers: list[socket.socket] = []
        self._running: dict[int, int] = {}  # rank -> process id
        self._finished = 0
        self._tasks: list[asyncio.Task[None]] = []
        self._relays: list[asyncio.Task[None]] = []
        self._failure: tuple[int, str] | None = None  # the first one: exit status and cause
        self._signal: int | None = None

    async def run(self, folder: Path) -> int:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        with socket.socket(socket.AF_UNIX) as door, open(folder / "mpiexec", "w+") as log:
            door.bind(str(folder / "socket"))
            door.listen(self._size)
            door.setblocking(False)
            mpiexec = _start_keepers(self._size, folder / "socket", log)
            try:
                self._start(self._admit(door))
                await self._watch(mpiexec, log)
                await self._stop_workers()
            finally:
                await self._clean_up(mpiexec)
        status, cause = self._failure or (0, "")
        if status and not (self._chief_speaks and status == REFUSED):
            print(f"tfdist: {cause}", file=sys.stderr)
        return status

    async def _watch(self, mpiexec: subprocess.Popen[bytes], log: IO[str]) -> None:
        """Waits until every worker is done, or something has gone wrong."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _START_SECONDS
        while self._finished < self._size and not self._failure:
            await asyncio.sleep(0.02)
            started = len(self._running) + self._finished == self._size
            if not started and (mpiexec.poll() is not None or loop.time() > deadline):
                log.seek(0)
                self._fail(1, f"mpiexec did not start the workers. {log.read().strip()}")

    async def _admit(self, door: socket.socket) -> None:
        for _ in range(self._size):
            keeper, _ = await asyncio.get_running_loop().sock_accept(door)
            self._keepers.append(keeper)
            self._start(self._serve(keeper))

    async def _serve(self, keeper: socket.socket) -> None:
        """Gives one keeper its order, and follows its worker to the end."""
        loop = asyncio.get_running_loop()
        rank = await _read_number(keeper)
        if rank is None:
            return self._fail(1, "mpiexec ended a worker before it started.")
        streams = [self._stream(rank, sys.stdout), self._stream(rank, sys.stderr)]
        socket.send_fds(keeper, [b"\0"], streams)
        for stream in streams:
            os.close(stream)
        await loop.sock_sendall(keeper, json.dumps(self._order(rank)).encode() + b"\n")
        pid = await _read_number(keeper)
        if pid is None:
            return self._fail(1, f"rank {rank} could not be started.")
        self._running[rank] = pid
        status = await _read_number(keeper)
        if status is None:
            _signal_group(pid, signal.SIGKILL)
            self._fail(1, f"rank {rank} was ended by MPI, or lost its keeper process.")
        elif status < 0:
            name = signal.strsignal(-status)
            self._fail(128 - status, f"rank {rank} was killed by signal {-status} ({name}).")
        elif status > 0:
            self._fail(status, f"rank {rank} exited with status {status}.")
        del self._running[rank]
        self._finished += 1

    def _order(self, rank: int) -> dict[str, Any]:
        available = cores.available()
        defaults = {"PYTHONUNBUFFERED": "1", **cores.thread_variables(len(available), self._size)}
        return {
            "command": self._command,
            "cores": cores.share(available, rank, self._size),
            "env": {
                **{name: value for name, value in defaults.items() if name not in os.environ},
                cluster.LAUNCHED: "1",
                "TFDIST_LOCAL_RANK": str(rank),
            },
        }

    def _stream(self, rank: int, destination: Any) -> int:
        """A new file descriptor through which a worker writes to `destination`."""
        if self._chief_speaks and rank == 0:
            return os.dup(destination.fileno())
        ours, theirs = os.pipe()
        relay = output.relay(ours, destination.buffer, f"[{rank}] ".encode())
        self._relays.append(asyncio.create_task(relay))
        return theirs

    def _on_signal(self, number: int) -> None:
        if self._signal is not None:  # asked twice
            self._signal_workers(signal.SIGKILL)
        self._signal = number
        self._fail(128 + number, f"stopped by {signal.Signals(number).name}.")

    async def _stop_workers(self) -> None:
        if self._signal is None:
            await self._wait_for_workers(_LAST_WORDS_SECONDS)
        for number in (signal.SIGTERM, signal.SIGKILL):
            self._signal_workers(number)
            await self._wait_for_workers(_STOP_SECONDS)

    async def _wait_for_workers(self, seconds: float) -> None:
        deadline = asyncio.get_running_loop().time() + seconds
        while self._running and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.02)

    def _signal_workers(self, number: int) -> None:
        for pid in self._running.values():
            _signal_group(pid, number)

    async def _clean_up(self, mpiexec: subprocess.Popen[bytes]) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for keeper in self._keepers:
            keeper.close()  # on which it kills what is left of its worker's process group
        if self._relays:
            await asyncio.wait(self._relays, timeout=_STOP_SECONDS)
        try:
            mpiexec.wait(_STOP_SECONDS if len(self._keepers) == self._size else 0)
        except subprocess.TimeoutExpired:
            _signal_group(mpiexec.pid, signal.SIGKILL)
            mpiexec.wait(_STOP_SECONDS)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except OSError as error:
                self._fail(1, f"lost touch with a worker: {error}")

        self._tasks.append(asyncio.create_task(guarded()))

    def _fail(self, status: int, cause: str) -> None:
        self._failure = self._failure or (status, cause)


def _start_keepers(size: int, address: Path, log: IO[str]) -> subprocess.Popen[bytes]:
    # Whatever job this process belongs to, its workers do not.
    inherited = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "TF_CONFIG")
    env = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    env.setdefault("UCX_TLS", "self,sm")  # shared memory alone, or UCX listens on every interface
    keeper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")), str(address)]
    return subprocess.Popen(
        [_find_mpiexec(), "-n", str(size), *keeper],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops the rest in order
    )


def _find_mpiexec() -> str:
    """The MPICH wheel's `mpiexec.gforker`, which opens no port, or else the site's launcher."""
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    path = os.pathsep.join(
        [*(sysconfig.get_path("scripts", s) for s in schemes), *os.get_exec_path()]
    )
    found = shutil.which("mpiexec.gforker", path=path) or shutil.which("mpiexec", path=path)
    if not found:
        raise UsageError("no MPI launcher was found; run `pip install mpich`")
    return found


async def _read_number(keeper: socket.socket) -> int | None:
    """The keeper's next line, or None if it has gone."""
    line = b""
    while not line.endswith(b"\n"):
        byte = await asyncio.get_running_loop().sock_recv(keeper, 1)
        if not byte:
            return None
        line += byte
    return int(line)


def _signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)
