"""Runs the checks in turn, and prints one line for each."""

import functools
import logging
import sys

from tfdist import errors
from tfdist.check import bandwidth, collectives, machines, training
from tfdist.check.finding import Check, Finding
from tfdist.errors import WorkerError
from tfdist.runtime.launch import events, output
from tfdist.strategies import DataParallelStrategy, MeshStrategy


def all_checks(transport: str, timeout: float) -> int:
    """Collective. Returns the exit status, which is the same on all workers."""
    logging.getLogger("tensorflow").setLevel(logging.ERROR)  # it warns of the many models' traces
    strategy = DataParallelStrategy(transport, timeout=timeout)
    group = strategy.transport
    show = functools.partial(_show, strategy)
    for line in machines.describe(group):
        show(line)
    passes = functools.partial(_passes, strategy)
    of_machines = {"versions": machines.versions, "devices": machines.devices}
    failed = [name for name, check in of_machines.items() if not passes(name, check)]
    for name, check in (collectives.CHECKS | {"bandwidth": bandwidth.measure}).items():
        if not passes(name, check):
            failed.append(name)
            show("The other checks build on this one, and are left out.")
            break
    else:
        failed += [name for name, check in training.layouts(group) if not passes(name, check)]
    show(f"\nFailed: {', '.join(failed)}." if failed else "\nAll checks passed.")
    group.all_gather_object("the end of the check")  # the first failing status ends the job
    events.emit(final=True)
    return 1 if failed else 0


def _passes(strategy: MeshStrategy, name: str, check: Check) -> bool:
    """Runs a check. Results go over the control channel, which needs no tensor collective."""
    try:
        mine = check(strategy.transport)
    except Exception as error:  # the others may be waiting in a collective, so this is the end
        raise WorkerError(f"The check of {name} failed: {errors.summary(error)}") from error
    findings = [
        Finding(*each)
        for each in strategy.transport.all_gather_object(f"the check of {name}", mine)
    ]
    faults = [(rank, each.text) for rank, each in enumerate(findings) if not each.is_right]
    if not faults:
        _show(strategy, f"ok      {name}: {mine.text}")
        return True
    (rank, text), more = faults[0], f" and {len(faults) - 1} more" * (len(faults) > 1)
    _show(strategy, f"FAILED  {name}, on rank {rank}{more}: {text}")
    return False


def _show(strategy: MeshStrategy, line: str) -> None:
    if strategy.is_chief:
        output.write(sys.stdout, line + "\n")
