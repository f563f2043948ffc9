"""Starts a command's workers, unless this process is already one of them."""

import collections
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tfdist.errors import UsageError
from tfdist.flags import Config, saved
from tfdist.flags.config import OPTIONS, resolve
from tfdist.flags.device import Device
from tfdist.flags.option import Values, options_of
from tfdist.runtime import cluster
from tfdist.runtime.control import mpi
from tfdist.runtime.elastic import spares
from tfdist.runtime.elastic.job import run_elastic_job
from tfdist.runtime.elastic.members import Elastic
from tfdist.runtime.launch import events, hosts
from tfdist.runtime.launch.job import run_job
from tfdist.trainer import devices


def launched() -> int | None:
    """The size of the job that this process is a worker of, if it is one."""
    size = cluster.detect().size
    return size if size > 1 or cluster.LAUNCHED in os.environ else None


def start(name: str, argv: Sequence[str], config: Config) -> int | None:
    """Runs the command as a job and returns its status, or None if this process is the worker."""
    workers = config.size
    restarts = config.workers.max_restarts
    if config.workers.distributed:
        _join_tf_config()
    elif (least := config.workers.min_replicas) and launched() is None:
        slots = collections.Counter(hosts.spread([(hosts.LOCALHOST, None)], workers))
        options = Elastic(slots, least * workers // config.workers.replicas, workers)
        return run_elastic_job(["-m", f"tfdist.{name}", *argv], options, raw_chief_output=True)
    elif spares.own_folder() and name == "train" and not least:
        raise UsageError(
            "In an elastic job the global batch must not follow the workers. Give the trainer "
            "--replicas, which fixes it, and --min-replicas."
        )
    elif (workers > 1 or restarts) and launched() is None:
        command = [sys.executable, "-m", f"tfdist.{name}", *argv]
        return run_job(command, workers, max_restarts=restarts, raw_chief_output=True)
    return None


def chiefs_record(run: Path, typed: Values) -> Values:
    """Reads a run's saved options on rank 0, and broadcasts them. `typed` has the given flags."""
    if typed.get("distributed"):
        _join_tf_config()
    place, timeout = cluster.detect(), typed.get("timeout", OPTIONS["timeout"].default)
    if place.size == 1:
        return _record(run)
    if not place.has_mpi:  # the chief's failure reaches the others only through TensorFlow
        devices.start(resolve({n: v for n, v in typed.items() if n in options_of(Device)}), place)
        from tfdist import comm

        control = comm.connect("tensorflow", timeout).control
    else:
        control = mpi.join(place, timeout)
    assert control
    record = _record(run) if place.rank == 0 else None
    ranks = range(place.size)
    return control.all_gather_object("the options of the run", record, ranks, timeout)[0]


def _record(run: Path) -> Values:
    """The launcher keeps it, since an elastic job's next chief may not see the run directory."""
    record = events.recall("record") or saved.record(run)
    events.emit(remember={"record": dict(record)})
    return record


def _join_tf_config() -> None:
    if cluster.LAUNCHED in os.environ:
        raise UsageError("tfdist.launch makes its own cluster. Remove --distributed.")
    if not cluster.detect().addresses or not os.environ.get("TF_CONFIG", "").strip():
        raise UsageError(
            "--distributed needs a cluster in TF_CONFIG. For one host, use --replicas."
        )
    if rank := os.environ.get("OMPI_COMM_WORLD_RANK"):
        description = json.loads(os.environ["TF_CONFIG"])
        description["task"]["index"] = rank
        os.environ["TF_CONFIG"] = json.dumps(description)
