"""The launcher's side of the worker agents: starts them with `mpiexec`, and reads their events."""

import abc
import collections
import contextlib
import json
import os
import resource
import selectors
import shutil
import signal
import socket
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from tfdist.errors import UsageError
from tfdist.runtime import cluster
from tfdist.runtime.launch import agent
from tfdist.runtime.launch.agent import WorkerSpec
from tfdist.runtime.launch.events import Event
from tfdist.runtime.launch.hosts import Hosts
from tfdist.runtime.launch.output import LineBuffer
from tfdist.runtime.process import ChildProcess

_EXIT_SECONDS = 5  # for mpiexec to exit by itself


class AgentGroup(abc.ABC):
    """The agents of one attempt. They start on entering the `with` block, and end with it.

    Args:
        spec: What they run.
        env: Environment variables to add to the launcher's.
    """

    _BLOCKED_IN_MPIEXEC: tuple[int, ...] = ()

    def __init__(self, spec: WorkerSpec, env: dict[str, str]) -> None:
        self._spec, self._env = spec, env
        self._stack = contextlib.ExitStack()
        self._selector = self._stack.enter_context(selectors.DefaultSelector())
        self._start_events: dict[int, Event] = {}  # by the descriptor of each agent's stream

    def __enter__(self) -> Self:
        with self._stack:
            _allow_open_files(len(self._spec.hosts) + 100)
            # The path of a Unix socket is limited to about 100 bytes.
            parent = None if len(os.fsencode(tempfile.gettempdir())) < 70 else "/tmp"
            self._folder = tempfile.TemporaryDirectory(prefix="tfdist-", dir=parent)
            folder = Path(self._stack.enter_context(self._folder))
            self._log = self._stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            self._mpiexec = self._start(self._prepare(folder))
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        have_all_started = len(self._start_events) == len(self._spec.hosts)
        self.send_signal(agent.KILL)
        self._stack.close()
        self._mpiexec.stop(_EXIT_SECONDS if have_all_started else 0)

    @property
    def has_mpiexec_exited(self) -> bool:
        return self._mpiexec.status is not None

    @property
    def mpiexec_output(self) -> str:
        """The start of what `mpiexec` itself has printed."""
        self._log.seek(0)
        return self._log.read(4000).strip()

    def poll(self, seconds: float) -> Iterator[Event]:
        """The events that are ready, after waiting for at most `seconds`."""
        for key, _ in self._selector.select(seconds):
            yield from key.data()

    @abc.abstractmethod
    def send_signal(self, number: int) -> None:
        """Sends a signal to every agent."""

    @abc.abstractmethod
    def _prepare(self, folder: Path) -> list[str]:
        """Sets up the agents' streams in `folder`, and returns `mpiexec` with its options."""

    def _start(self, mpiexec: list[str]) -> ChildProcess:
        env = cluster.outside_any_job(os.environ)
        return ChildProcess(  # in a new session: Ctrl-C reaches the launcher, which stops the rest
            [*mpiexec, "-n", str(len(self._spec.hosts)), sys.executable, "-m", agent.__name__],
            env={**env, **self._env, cluster.LAUNCHED: "1", agent.SPEC: self._spec.encoded()},
            stdout=self._log,
            stderr=self._log,
            blocked_signals=self._BLOCKED_IN_MPIEXEC,
        )

    def _add_stream(self, stream: int) -> None:
        """Has `poll` read one agent's events from this descriptor."""
        lines = LineBuffer()

        def read() -> Iterator[Event]:
            chunk = b""
            with contextlib.suppress(ConnectionError):
                chunk = os.read(stream, 1 << 16)
            if not chunk:
                self._selector.unregister(stream)
                if stream in self._start_events:
                    yield {"rank": self._start_events[stream]["rank"], "lost": True}
            for text in lines.add(chunk):
                if text.startswith(b'{"rank"'):  # a site's start-up files may print too
                    event: Event = json.loads(text)
                    if "started" in event:
                        self._record_start(stream, event)
                    yield event

        self._stack.callback(os.close, stream)
        self._selector.register(stream, selectors.EVENT_READ, read)

    def _record_start(self, stream: int, event: Event) -> None:
        self._start_events[stream] = event
        if len(self._start_events) == len(self._spec.hosts):
            self._folder.cleanup()  # now, since a launcher that is killed cannot do it later

    def _set_env_defaults(self, **variables: str) -> None:
        self._env |= {name: value for name, value in variables.items() if name not in os.environ}


class SingleHostAgents(AgentGroup):
    """Agents on this host, started by `mpiexec.gforker`, which opens no port."""

    # A scheduler sends SIGTERM to every process, and `mpiexec.gforker` would then kill the workers.
    _BLOCKED_IN_MPIEXEC = (signal.SIGTERM,)

    def send_signal(self, number: int) -> None:
        for stream, event in self._start_events.items():
            if stream in self._selector.get_map():  # otherwise the agent has exited
                with contextlib.suppress(ProcessLookupError):
                    os.kill(event["started"], number)

    def _prepare(self, folder: Path) -> list[str]:
        path = str(folder / "sock")
        self._spec = self._spec._replace(socket_path=path)
        # Shared memory only, or UCX listens on every interface.
        self._set_env_defaults(UCX_TLS="self,sm")
        server = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(path)
        server.listen(len(self._spec.hosts))

        def accept() -> list[Event]:
            connection = server.accept()[0]
            with contextlib.suppress(ConnectionError):
                socket.send_fds(connection, [b"\0"], [sys.stdout.fileno(), sys.stderr.fileno()])
            self._add_stream(connection.detach())
            return []

        self._selector.register(server, selectors.EVENT_READ, accept)
        return [_find("mpiexec.gforker", "mpiexec")]


class MultiHostAgents(AgentGroup):
    """Agents on any hosts, started by MPICH's Hydra, which forwards output and signals."""

    def __init__(self, spec: WorkerSpec, env: dict[str, str], hosts: Hosts) -> None:
        super().__init__(spec, env)
        self._hosts = hosts

    def send_signal(self, number: int) -> None:
        self._mpiexec.send_signal(number)

    def _prepare(self, folder: Path) -> list[str]:
        hosts, shell = self._hosts, shutil.which(self._hosts.shell)
        if not shell:
            raise UsageError(f"There is no program {hosts.shell!r}. Install it, or change --rsh.")
        counts = collections.Counter(hosts.of_ranks)
        (folder / "hosts").write_text("".join(f"{name}:{n}\n" for name, n in counts.items()))
        for rank in range(len(hosts.of_ranks)):
            os.mkfifo(folder / str(rank))
            self._add_stream(os.open(folder / str(rank), os.O_RDWR))
        # The UCX of the `mpich` wheel cannot cross hosts over TCP.
        self._set_env_defaults(MPIR_CVAR_CH4_NETMOD="ofi", FI_PROVIDER="tcp")
        options = ["-f", str(folder / "hosts"), "-outfile-pattern", str(folder / "%r")]
        options += ["-launcher", "ssh", "-launcher-exec", shell, "-disable-auto-cleanup"]
        if hosts.interface:
            names = cluster.INTERFACE, "FI_TCP_IFACE", "NCCL_SOCKET_IFNAME"
            self._env |= dict.fromkeys(names, hosts.interface)
            options += ["-iface", hosts.interface]
        return [_find("mpiexec.hydra"), *options]


def _find(*names: str) -> str:
    """The first of these programs that the `mpich` wheel or the site has."""
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    folders = [*(sysconfig.get_path("scripts", s) for s in schemes), *os.get_exec_path()]
    for name in names:
        if found := shutil.which(name, path=os.pathsep.join(folders)):
            return found
    raise UsageError(
        f"There is no {names[0]}. Run `pip install mpich`, or use the site's launcher."
    )


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4 * count:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
