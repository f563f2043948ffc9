"""The trainer as a command: everything that can be settled before TensorFlow loads."""

import contextlib
import dataclasses
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tfdist import cluster, data, flags
from tfdist.errors import DivergenceError, UsageError, WorkerError
from tfdist.launch.job import REFUSED, run_job
from tfdist.trainer.plan import Plan
from tfdist.trainer.run_directory import RunDirectory

#: How long another worker leaves it to the chief to report an error that they probably share.
_DEFERENCE_SECONDS = 10


def main(argv: Sequence[str]) -> int:
    place = cluster.Cluster()
    try:
        place = cluster.detect()
        return _run(argv, place)
    except flags.HelpRequested as text:
        if place.rank == 0:
            with contextlib.suppress(BrokenPipeError):
                print(text, flush=True)
        return 0
    except KeyboardInterrupt:
        print("tfdist: stopped by SIGINT.", file=sys.stderr)
        return 130
    except (UsageError, WorkerError, DivergenceError) as error:
        return _fail(error, place)


def _run(argv: Sequence[str], place: cluster.Cluster) -> int:
    config = flags.parse(argv)
    replicas = config.workers.replicas
    if replicas > 1 and place.size == 1 and cluster.LAUNCHED not in os.environ:
        command = [sys.executable, "-m", "tfdist.train", *argv]
        return run_job(command, replicas, chief_speaks=True)
    if replicas not in (1, place.size):
        notice = f"--replicas {replicas} has no effect: the launcher started {place.size} workers."
        config = dataclasses.replace(config, notices=(*config.notices, notice))
    workers = dataclasses.replace(config.workers, replicas=place.size)
    config = dataclasses.replace(config, workers=workers)

    folder = config.data.data_dir
    images = data.load(config.data.dataset, Path(folder).expanduser() if folder else None)
    plan = Plan.of(config, len(images.train))
    if place.rank == 0:
        RunDirectory.check(config.logs)
    _load_tensorflow()
    from tfdist.trainer import run

    run.train(config, images, plan, shlex.join(["python", "-m", "tfdist.train", *argv]))
    return 0


def _fail(error: Exception, place: cluster.Cluster) -> int:
    """Reports once: if the chief fails too, the launcher ends the others while they wait."""
    if place.rank > 0:
        time.sleep(_DEFERENCE_SECONDS)
    print(f"tfdist: {error}", file=sys.stderr, flush=True)
    status = REFUSED if isinstance(error, UsageError) else 1
    if place.size > 1:
        sys.stdout.flush()
        os._exit(status)  # a clean exit would wait for the other workers
    return status


def _load_tensorflow() -> None:
    """Holds back TensorFlow's notes on its own start, unless that fails or the user asks."""
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            import tensorflow as tf

            tf.config.list_physical_devices()
        except BaseException:
            held.seek(0)
            os.write(stderr, held.read())
            raise
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
