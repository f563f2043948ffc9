"""Collective operations: eager or traced, differentiable, over all workers or a group of them.

Every worker of the group makes the same calls in the same order. `group` is a list of ranks, the
same on all its members; the default is the whole job.
"""

from tfdist.collectives.operations import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    reduce_scatter,
)
from tfdist.collectives.state import allreduce_logs, allreduce_metric, broadcast_variables

__all__ = [
    "allgather",
    "allreduce",
    "allreduce_logs",
    "allreduce_metric",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_variables",
    "reduce_scatter",
]
