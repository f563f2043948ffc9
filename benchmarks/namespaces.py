"""The tests' network namespaces, each with a link of limited rate. Making them takes root."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.support import namespaces

DEVICE = namespaces.INTERFACE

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
    """The namespaces, as hosts with half of the cores each."""

    addresses: list[str]
    enter_first: list[str]
    remote_shell: Path

    def launch(self, each: int, command: Sequence[object]) -> list[object]:
        """The command line that starts `each` workers on each host, through MPI's launcher."""
        hosts = ",".join(f"{address}:{each}" for address in self.addresses)
        return [
            *self.enter_first,
            *("env", *(f"{name}={value}" for name, value in _ENVIRONMENT.items())),
            Path(sys.executable).with_name("mpiexec.hydra"),
            *("-launcher", "rsh", "-launcher-exec", self.remote_shell),
            *("-localhost", self.addresses[0], "-hosts", hosts, "-n", len(self.addresses) * each),
            *command,
        ]


@contextlib.contextmanager
def joined(megabits: float, count: int = 2) -> Iterator[Hosts]:
    """`megabits` is the rate a second at which each host sends."""
    with contextlib.ExitStack() as stack:
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # to clean up then too
        stack.callback(signal.signal, signal.SIGTERM, before)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            made = stack.enter_context(namespaces.hosts(count, folder))
        except unittest.SkipTest as reason:
            sys.exit(str(reason))
        enter = {}
        for host, address in enumerate(made.addresses):
            limit(megabits, "-n", name := made.prefix + address)
            cores = ",".join(map(str, cores_of(host)))
            enter[address] = ["ip", "netns", "exec", name, "taskset", "-c", cores]
        cases = [f'{at}) shift; exec {shlex.join(way)} sh -c "$*";;' for at, way in enter.items()]
        (shell := folder / "pinned").write_text(f"#!/bin/sh\ncase $1 in {' '.join(cases)} esac\n")
        shell.chmod(0o700)
        yield Hosts(made.addresses, enter[made.addresses[0]], shell)


def limit(megabits: float, *namespace: str, burst_kb: int = 16) -> None:
    """Sets the rate of a host's link: without a `namespace`, from inside it."""
    line = f"qdisc replace dev {DEVICE} root tbf rate {megabits:g}mbit"
    line += f" burst {burst_kb}kb latency 400ms"
    subprocess.run(["tc", *namespace, *line.split()], check=True, timeout=30)


def cores_of(host: int) -> list[int]:
    cores = sorted(os.sched_getaffinity(0))
    return cores[host % 2 :: 2] or cores


def bytes_carried() -> int:
    """From inside a namespace: the link's own count of both directions, headers and all."""
    counters = Path("/sys/class/net", DEVICE, "statistics")
    return sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))
