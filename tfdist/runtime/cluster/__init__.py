"""Reads this process's rank and the job's size from the variables of whichever launcher ran it."""

import dataclasses
import os

from tfdist.runtime.cluster import mpiexec, slurm, tf_config, torchrun
from tfdist.runtime.cluster.place import (
    HOST,
    INTERFACE,
    LAUNCHED,
    LOCAL_RANK,
    LOCAL_SIZE,
    Cluster,
    Environment,
    Launcher,
    Rendezvous,
    address,
)

__all__ = [
    "HOST",
    "INTERFACE",
    "LAUNCHED",
    "LOCAL_RANK",
    "LOCAL_SIZE",
    "Cluster",
    "Launcher",
    "Rendezvous",
    "address",
    "detect",
    "innermost_launcher",
    "outside_any_job",
]


def detect(env: Environment = os.environ) -> Cluster:
    """Follows `TF_CONFIG`, else the innermost launcher, else `RANK` and `WORLD_SIZE`.

    A job of one worker gives way to a later one of several. Variables that describe another job
    than the one that is followed are named in `notice`.
    """
    described, started = tf_config.read(env), innermost_launcher(env)
    if described and not described.addresses:  # an evaluator
        return described
    place = _prefer(described, started) or Cluster(local_size=1)
    if place.launcher == Launcher.TFDIST:
        return place  # any RANK is that of the job in which the launcher runs
    if place.size == 1 and (ranked := torchrun.read(env)):
        return _prefer(described, ranked) or ranked
    return dataclasses.replace(place, notice=place.notice or torchrun.contradiction(env, place))


def innermost_launcher(env: Environment = os.environ) -> Cluster | None:
    """The job of the launcher that started this process.

    Every launcher can run in a step of `srun`, and `torchrun` also under `mpiexec`.
    """
    mpich = mpiexec.read_mpich(env)
    if mpich and mpich.launcher == Launcher.TFDIST:
        return mpich
    if torchrun.RUN_ID in env and (elastic := torchrun.read(env)) and elastic.size > 1:
        return elastic
    return _prefer(mpich, mpiexec.read_open_mpi(env)) or slurm.read(env)


def _prefer(first: Cluster | None, second: Cluster | None) -> Cluster | None:
    """`first`, unless only `second` has several workers. A conflict is named in its `notice`."""
    if not first or not second or second.size == 1:
        return first or second
    if first.size == 1:
        first, second = second, first
    if (first.rank, first.size) == (second.rank, second.size):
        return first
    theirs = f"{second.launcher} makes it rank {second.rank} of {second.size}"
    return dataclasses.replace(first, notice=first.overruling(theirs))


def outside_any_job(env: Environment) -> dict[str, str]:
    """A launcher may itself run in a job, of which its workers are no part."""
    foreign = "PMI_", "PMIX_", "OMPI_COMM_WORLD_", "TF_CONFIG", HOST
    return {name: value for name, value in env.items() if not name.startswith(foreign)}
