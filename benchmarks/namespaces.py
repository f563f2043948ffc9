"""Two network namespaces, joined by one link of limited rate. Making them takes root."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

#: The link's name at both of its ends.
DEVICE = "slow0"

_ADDRESSES = ("10.77.0.1", "10.77.0.2")
_ENVIRONMENT = {
    "MPIR_CVAR_CH4_NETMOD": "ofi",  # the wheel's UCX fails over TCP
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": DEVICE,
    "GLOO_SOCKET_IFNAME": DEVICE,
    "OMP_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
}


class Hosts(NamedTuple):
    """The namespaces, as two hosts with half of the cores each."""

    enter_first: list[str]
    remote_shell: Path

    def launch(self, each: int, command: Sequence[object]) -> list[object]:
        """The command line that starts `each` workers on each host, through MPI's launcher."""
        hosts = ",".join(f"{address}:{each}" for address in _ADDRESSES)
        return [
            *self.enter_first,
            *("env", *(f"{name}={value}" for name, value in _ENVIRONMENT.items())),
            Path(sys.executable).with_name("mpiexec.hydra"),
            *("-launcher", "rsh", "-launcher-exec", self.remote_shell),
            *("-localhost", _ADDRESSES[0], "-hosts", hosts, "-n", 2 * each),
            *command,
        ]


@contextlib.contextmanager
def joined(megabits: float) -> Iterator[Hosts]:
    """`megabits` is the rate a second in each direction."""
    names = [f"tfdist-{os.getpid()}-{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # to clean up then too
        stack.callback(signal.signal, signal.SIGTERM, before)
        for name in names:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {names[0]} link add {DEVICE} type veth peer name {DEVICE} netns {names[1]}")
        for name, address in zip(names, _ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {DEVICE}")
            _run(f"ip -n {name} link set {DEVICE} up")
            _run(f"ip -n {name} link set lo up")
            limit = f"tbf rate {megabits:g}mbit burst 16kb latency 400ms"
            _run(f"tc -n {name} qdisc add dev {DEVICE} root {limit}")
        first, second = (
            ["ip", "netns", "exec", name, "taskset", "-c", ",".join(map(str, cores_of(host)))]
            for host, name in enumerate(names)
        )
        shell = Path(stack.enter_context(tempfile.TemporaryDirectory()), "shell")
        shell.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(second)} sh -c "$*"\n')
        shell.chmod(0o700)
        yield Hosts(first, shell)


def cores_of(host: int) -> list[int]:
    cores = sorted(os.sched_getaffinity(0))
    return cores[host::2] or cores


def bytes_carried() -> int:
    """From inside a namespace: the link's own count of both directions, headers and all."""
    counters = Path("/sys/class/net", DEVICE, "statistics")
    return sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))


def _run(line: str) -> None:
    try:
        subprocess.run(line.split(), check=True, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        cause = getattr(error, "stderr", None) or error
        sys.exit(f"`{line}` failed: {str(cause).strip()}\nThis needs iproute2, and root.")
