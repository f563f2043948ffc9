"""What all commands do alike: help, errors without a traceback, and starting their workers."""

import contextlib
import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tfdist import cluster, data, errors, flags
from tfdist.control import watch
from tfdist.errors import DivergenceError, UsageError, WorkerError
from tfdist.flags import Config
from tfdist.launch import notes
from tfdist.launch.job import run_job
from tfdist.launch.output import say

#: How long another worker leaves it to the chief to report an error that they probably share.
_DEFERENCE_SECONDS = 10

Command = Callable[[Sequence[str]], int]


def command(body: Command) -> Command:
    """Makes a function of the arguments a program, which returns its exit status."""

    def main(argv: Sequence[str]) -> int:
        try:
            return body(argv)
        except flags.HelpRequested as text:
            if _place().rank == 0:
                with contextlib.suppress(BrokenPipeError):
                    print(text, flush=True)
            return 0
        except KeyboardInterrupt:
            say("stopped by SIGINT.")
            return 130
        except (UsageError, WorkerError, DivergenceError) as error:
            return _fail(error, _place())

    return main


def launched() -> int | None:
    """The size of the job that this process is a worker of, if it is one."""
    size = cluster.detect().size
    return size if size > 1 or cluster.LAUNCHED in os.environ else None


def start_workers(name: str, argv: Sequence[str], config: Config) -> int | None:
    """Runs the command on its workers and returns their status, unless this process is to work."""
    workers = config.workers.replicas * config.pipeline.shards
    restarts = config.workers.max_restarts
    if config.workers.distributed:
        _join_tf_config()
    elif (workers > 1 or restarts) and launched() is None:
        if len(config.hierarchy.data_slice_idx) == 1 < config.workers.replicas:
            raise UsageError(
                "All replicas would get one slice. Give --data-slice-idx one for each."
            )
        command = [sys.executable, "-m", f"tfdist.{name}", *argv]
        return run_job(command, workers, max_restarts=restarts, chief_speaks=True)
    return None


def command_line(name: str, argv: Sequence[str]) -> str:
    return shlex.join(["python", "-m", f"tfdist.{name}", *argv])


def describe(config: Config) -> data.Description:
    return data.describe(config.data.dataset, _data_dir(config), **_extent(config))


def load(config: Config) -> data.ImageSet:
    options, seed = config.data, config.training.seed or 0
    if options.generated_data or options.synthetic_data:
        return data.generated(describe(config), seed)
    cache = not options.no_dataset_cache
    return data.load(options.dataset, _data_dir(config), seed=seed, cache=cache, **_extent(config))


def _data_dir(config: Config) -> Path | None:
    return Path(config.data.data_dir).expanduser() if config.data.data_dir else None


def _extent(config: Config) -> dict[str, Any]:
    options = config.data
    return {"image_size": options.image_size, "percentage": options.dataset_percentage_to_use}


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


def _place() -> cluster.Cluster:
    try:
        return cluster.detect()
    except UsageError:
        return cluster.Cluster()


def _fail(error: Exception, place: cluster.Cluster) -> int:
    """Reports once, also where all workers have the same error."""
    status = notes.REFUSED if isinstance(error, UsageError) else 1
    is_final = errors.is_sure_to_recur(error)
    if place.size == 1:
        say(str(error))
        notes.tell(final=is_final)
        return status
    if place.rank > 0 and cluster.LAUNCHED not in os.environ:
        time.sleep(_DEFERENCE_SECONDS)
    watch.fail(f"rank {place.rank}: {error}" if place.rank else str(error), status, is_final)
    sys.stdout.flush()
    os._exit(status)  # a clean exit would wait for the other workers
