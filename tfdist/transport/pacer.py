"""Spends the time between two polls: on the core, which is quickest, unless others need it."""

import os
import time

_EAGER_SECONDS = 2e-4  # so short a wait always keeps its core
_SPIN_SECONDS = 1.0  # and so long a one never does
_SAMPLE_SECONDS = 0.25


class Pacer:
    """Yielding is not enough: Linux hands the core on only within one session or control group."""

    def __init__(self) -> None:
        self._sampled_at, self._is_crowded = 0.0, False

    def pause(self, waited: float) -> None:
        """`waited` is how long the present wait has lasted."""
        if waited > _SPIN_SECONDS or (waited > _EAGER_SECONDS and self._others_need_the_core()):
            time.sleep(min(1e-3, waited / 8))
        else:
            os.sched_yield()

    def _others_need_the_core(self) -> bool:
        if (now := time.monotonic()) > self._sampled_at + _SAMPLE_SECONDS:
            self._sampled_at, self._is_crowded = now, _runnable() > (os.cpu_count() or 1) + 1
        return self._is_crowded


def _runnable() -> int:
    """The threads of this host that are running, or waiting for a core."""
    try:
        with open("/proc/loadavg") as load:
            return int(load.read().split()[3].partition("/")[0])
    except (OSError, ValueError, IndexError):
        return 0
