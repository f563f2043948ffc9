"""Runs contestants in interleaved rounds, so that a machine's moods fall on all of them alike."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfdist.launch import cores

_LIMIT_SECONDS = 600
_PEERS = Path(__file__).with_name(".peers")


class Finished(NamedTuple):
    output: str
    peak_mib: float  # of the largest process, the command or any below it


def run(command: Sequence[object]) -> Finished:
    cores.prefer_fast_kernels()  # for plain Keras as for tfdist
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(words, stdout=output, stderr=errors, start_new_session=True)
        timer = threading.Timer(_LIMIT_SECONDS, os.killpg, (process.pid, signal.SIGTERM))
        timer.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGTERM)
            raise
        finally:
            timer.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(words)} failed:\n{errors.read()[-4000:]}")
        return Finished(output.read(), usage.ru_maxrss / 1024)


def medians(contestants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each contestant's median over `rounds`. They take turns in going first."""
    names = list(contestants)
    results: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(contestants[name]())
        latest = ", ".join(f"{name} {values[-1]:,.0f}" for name, values in results.items())
        print(f"  round {turn + 1}: {latest}", file=sys.stderr, flush=True)
    return {name: statistics.median(values) for name, values in results.items()}


def peer_python(name: str, requirements: Sequence[str]) -> Path:
    """The interpreter of a peer's own environment, which is made on first use."""
    home, wanted = _PEERS / name, " ".join(requirements)
    stamp = home / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted} into {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True, timeout=300)
        install = [home / "bin/python", "-m", "pip", "install", "--quiet", *requirements]
        subprocess.run(install, check=True, timeout=3600)
        stamp.write_text(wanted)
    return home / "bin/python"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
