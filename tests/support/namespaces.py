"""Network namespaces that stand in for hosts, and mount namespaces. Making them takes root."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import unittest
from pathlib import Path

from tests.support import commands

INTERFACE = "lan0"


class Hosts:
    def __init__(self, count, folder):
        self.addresses = [f"10.78.0.{n + 1}" for n in range(count)]
        self.prefix = f"tfdist-{os.getpid()}-"
        self._shell = folder / "shell"
        # Like ssh, it takes options and a host, and has a shell run the rest without our variables.
        self._shell.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nhost=$1; shift\n'
            f'[ -e "{folder}/$host.down" ] && echo "$host: no route to host" >&2 && exit 255\n'
            f'cd /; exec ip netns exec "{self.prefix}$host" env -i sh -c "$*"\n'
        )
        self._shell.chmod(0o700)

    def launch(self, *words, hosts=None, **options):
        """`tfdist.launch` on the first host, by default with one worker on each."""
        hosts = hosts or ("--hosts", ",".join(self.addresses))
        return commands.started(
            *("netns", "exec", self.prefix + self.addresses[0], sys.executable),
            *("-m", "tfdist.launch", *hosts),
            *("--interface", INTERFACE, "--rsh", self._shell, *words),
            executable="ip",
            **options,
        )

    def cut(self, host):
        """From now on its packets vanish, and nobody is told."""
        _ip(f"-n {self.prefix}switch link set port{host} nomaster")

    def processes(self, address):
        line = ["ip", "netns", "pids", self.prefix + address]
        return list(map(int, subprocess.check_output(line, timeout=30).split()))

    def switch_off(self, address, number=signal.SIGKILL):
        """Ends or freezes all its processes, empties its memory, and lets nobody log in."""
        self._shell.with_name(f"{address}.down").touch()
        folders = set()
        for pid in (pids := self.processes(address)):
            with contextlib.suppress(OSError):
                folders.update(
                    re.findall(r"/dev/shm/tfdist-\w+", Path(f"/proc/{pid}/cmdline").read_text())
                )
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def switch_on(self, address):
        self._shell.with_name(f"{address}.down").unlink(missing_ok=True)

    def make(self, stack):
        switch = f"{self.prefix}switch"
        for name in (switch, *(self.prefix + address for address in self.addresses)):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        _ip(f"-n {switch} link add name bridge0 up type bridge")
        for index, address in enumerate(self.addresses):
            host, port = self.prefix + address, f"port{index}"
            _ip(f"-n {host} link add {INTERFACE} type veth peer name {port} netns {switch}")
            _ip(f"-n {switch} link set {port} up master bridge0")
            _ip(f"-n {host} address add {address}/24 dev {INTERFACE}")
            _ip(f"-n {host} link set {INTERFACE} up")
            _ip(f"-n {host} link set lo up")


@contextlib.contextmanager
def hosts(count, folder):
    with contextlib.ExitStack() as stack:
        made = Hosts(count, folder)
        try:
            made.make(stack)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or error
            raise unittest.SkipTest(f"Namespaces need root and iproute2: {cause}") from None
        yield made


def run_with_shared_memory(size, *command, **options):
    """Runs a command in a mount namespace whose /dev/shm is new, and of this size."""
    script = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    prefix = "--mount", "--propagation", "private", "sh", "-c", script, "sh"
    try:
        subprocess.run(["unshare", *prefix, "true"], check=True, capture_output=True, timeout=30)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        raise unittest.SkipTest(f"A mount namespace needs root and unshare: {cause}") from None
    return commands.python(*prefix, *command, executable="unshare", **options)


def _ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True, text=True, timeout=30)
