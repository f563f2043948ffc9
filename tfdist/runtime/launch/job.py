"""Runs a job, and restarts it after a failure that may be transient."""

import contextlib
import json
import signal
from collections.abc import Iterator, Sequence

from tfdist.errors import UsageError
from tfdist.runtime.launch import events
from tfdist.runtime.launch.agent import WorkerSpec
from tfdist.runtime.launch.agent_group import AgentGroup, MultiHostAgents, SingleHostAgents
from tfdist.runtime.launch.attempt import Attempt
from tfdist.runtime.launch.hosts import MAX_ON_A_HOST, Hosts
from tfdist.runtime.launch.output import say


def run_job(
    command: Sequence[str],
    workers: int | Hosts,
    *,
    max_restarts: int = 0,
    raw_chief_output: bool = False,
) -> int:
    """Runs `command` as MPI processes, and returns the job's exit status.

    Args:
        command: The program and its arguments, which reach the workers unchanged.
        workers: How many processes to start on this host, or else where to start them.
        max_restarts: How often to restart all workers.
        raw_chief_output: Whether rank 0 writes directly to this process's output, without the
            `[0]` prefix, as a progress display needs. It applies on this host only.
    """
    if isinstance(workers, int) and not 1 <= workers <= MAX_ON_A_HOST:
        raise UsageError(f"a host runs 1 to {MAX_ON_A_HOST} workers, not {workers}")
    hosts = [""] * workers if isinstance(workers, int) else workers.of_ranks
    spec, restarts = WorkerSpec(list(command), hosts, raw_chief_output=raw_chief_output), 0
    state: events.RestartState = {"max_restarts": max_restarts}
    with caught_signals() as signals:
        while True:
            with agents_for(spec, state, workers) as agents:
                outcome = Attempt(agents, hosts, signals, state, raw_chief_output).run()
            if outcome.status == 0 or outcome.is_final or signals or restarts == max_restarts:
                return outcome.status
            restarts += 1
            say(f"starting again ({restarts} of {max_restarts}).")


def agents_for(spec: WorkerSpec, state: events.RestartState, workers: int | Hosts) -> AgentGroup:
    env = {events.RESTART_STATE: json.dumps(state)}
    if isinstance(workers, int):
        return SingleHostAgents(spec, env)
    return MultiHostAgents(spec, env, workers)


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Yields a list, to which each signal that asks the job to end is appended."""
    caught: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                before = signal.signal(number, lambda number, _: caught.append(number))
                stack.callback(signal.signal, number, before)
        yield caught
