"""Starts workers as forks of a process that has imported TensorFlow, and has not yet used it.

    python -m tfdist.runtime.elastic.spares serve FOLDER
    python -m tfdist.runtime.elastic.spares run (script.py | -m module) [args]

To its agent, the second command is the worker. It hands its descriptors, variables and cores to a
fork, passes signals on to that, and ends as it does.
"""

import contextlib
import fcntl
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

from tfdist.runtime import cluster
from tfdist.runtime.launch import cores, events, hosts
from tfdist.runtime.process import die_with_parent

#: This file appears in the folder when the imports are done.
WARM = "warm"

_SOCKET = "spares"
_PRELOADED = "tfdist.strategies", "tfdist.callbacks", "tfdist.loop"
_MAX_DESCRIPTORS, _REQUEST_SECONDS, _FORK_SECONDS = 250, 10, 60


class _Request(NamedTuple):
    """What a worker would have inherited. `numbers` are those of its descriptors."""

    arguments: list[str]
    env: dict[str, str]
    directory: str
    cpus: list[int]
    numbers: list[int]


def own_folder() -> Path | None:
    """That of this host's standby, if this process is a worker of an elastic job."""
    folder = (events.recall("folders") or {}).get(os.environ.get(cluster.HOST, hosts.LOCALHOST))
    return Path(folder) if folder else None


def _run(arguments: list[str]) -> NoReturn:
    numbers = list(filter(_is_inherited, map(int, os.listdir("/proc/self/fd"))))
    request = _Request(arguments, dict(os.environ), os.getcwd(), cores.available(), numbers)
    line = socket.socket(socket.AF_UNIX)
    line.settimeout(_FORK_SECONDS)
    try:
        line.connect(f"{own_folder()}/{_SOCKET}")
        socket.send_fds(line, [b"\0"], numbers)
        line.sendall(json.dumps(request).encode() + b"\n")
        answers = line.makefile()
        worker = int(answers.readline())
        line.settimeout(None)
    except (OSError, ValueError):  # the imports have failed, and the worker will say why
        os.execv(sys.executable, [sys.executable, *arguments])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: _signal_group(worker, number))
    status = int(answers.readline() or -signal.SIGKILL)
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _is_inherited(number: int) -> bool:
    try:
        return os.get_inheritable(number)
    except OSError:  # it was the listing's own
        return False


def _serve(folder: Path) -> list[str]:
    """Returns only in a fork, with the arguments of the program that it is to run."""
    listener = socket.create_server(str(folder / _SOCKET), family=socket.AF_UNIX)
    cores.prefer_fast_kernels()
    for name in _PRELOADED:
        importlib.import_module(name)
    (folder / WARM).touch()
    workers: dict[socket.socket, int] = {}
    while True:
        ready = select.select([listener, *workers], [], [], 0.05 if workers else 1)[0]
        for line in workers.keys() & ready:  # the process that stands for it has been killed
            _signal_group(workers[line], signal.SIGKILL)
        if ready == [listener]:  # a dying worker may still hold its GPU
            line = listener.accept()[0]
            line.settimeout(_REQUEST_SECONDS)
            try:
                descriptors = socket.recv_fds(line, 1, _MAX_DESCRIPTORS)[1]
                with line.makefile() as text:
                    request = _Request(*json.loads(text.readline()))
            except (OSError, ValueError):
                continue
            if not (worker := os.fork()):
                for each in (listener, line, *workers):
                    each.close()
                return _become(request, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            workers[line] = worker
            _answer(line, worker)
        for line, worker in list(workers.items()):
            if os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _signal_group(worker, signal.SIGKILL)  # its id is taken until it is reaped
                _answer(line, os.waitstatus_to_exitcode(os.waitpid(workers.pop(line), 0)[1]))
                line.close()


def _become(request: _Request, descriptors: list[int]) -> list[str]:
    os.setsid()
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(request.numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, request.numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.update(request.env)
    os.chdir(request.directory)
    cores.pin(request.cpus)
    sys.modules["numpy"].random.seed()  # or all forks would draw the same numbers
    return request.arguments


def _answer(line: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        line.sendall(f"{number}\n".encode())


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, number)


if __name__ == "__main__":
    if sys.argv[1] == "run":
        _run(sys.argv[2:])
    first, *rest = _serve(Path(sys.argv[2]))
    if first == "-m":
        sys.argv, sys.path[0] = rest, os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(os.path.realpath(first))
        runpy.run_path(first, run_name="__main__")
