"""A time limit for native calls that have none, and that hold the interpreter's lock."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

_WATCH = """
import os, select, signal, sys
seconds, pid, message = sys.argv[1:]
if not select.select([sys.stdin], [], [], min(float(seconds), 1e8))[0]:
    print(message, file=sys.stderr, flush=True)
    os.kill(int(pid), signal.SIGKILL)
"""


@contextlib.contextmanager
def killed_after(seconds: float, cause: str) -> Iterator[None]:
    """If the block takes longer, another process prints `cause` and kills this one."""
    arguments = [str(seconds), str(os.getpid()), f"tfdist: {cause}"]
    command = [sys.executable, "-I", "-S", "-c", _WATCH, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield
