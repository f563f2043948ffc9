"""Stands between `mpiexec` and one worker. Run as a script, with the standard library alone.

`mpiexec.gforker` opens no network port, but it exits with 0 when a worker is killed, mixes the
workers' output and splits their arguments at a colon. So it starts keepers instead. A keeper
takes its worker's command and output pipes from the launcher over a Unix socket, reports the
worker's process id and exit status, and kills the worker when the launcher hangs up or dies.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading


def keep(address: str) -> None:
    launcher = socket.socket(socket.AF_UNIX)
    launcher.connect(address)
    rank = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    launcher.sendall(f"{rank}\n".encode())
    _, (stdout, stderr), _, _ = socket.recv_fds(launcher, 1, 2)
    order = json.loads(launcher.makefile("rb").readline())
    os.set_inheritable(stdout, False)
    os.set_inheritable(stderr, False)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, order["cores"])
        # A thread that is woken need not displace its waker: that costs switches on one core, and
        # makes the tuner of tf.data miss its signal to stop.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    worker = subprocess.Popen(
        order["command"],
        env={**os.environ, **order["env"]},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        close_fds=False,  # the worker inherits the connection to mpiexec
        start_new_session=True,
    )
    os.close(stdout)
    os.close(stderr)

    def report() -> None:
        with contextlib.suppress(OSError):
            launcher.sendall(f"{worker.pid}\n".encode())
            launcher.sendall(f"{worker.wait()}\n".encode())

    threading.Thread(target=report, daemon=True).start()
    try:
        launcher.recv(1)  # returns when the launcher is done, or dead
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait(timeout=30)


if __name__ == "__main__":
    keep(sys.argv[1])
