"""The launcher and the workers of `tfdist.run`: `launch FOLDER NPROC` and `work FOLDER`."""

import os
import sys
from pathlib import Path

from tfdist import errors
from tfdist.runner import messages
from tfdist.runtime import cluster, quiet
from tfdist.runtime.control import heartbeat
from tfdist.runtime.launch.job import run_job


def _work(folder: Path) -> None:
    rank = cluster.detect().rank
    try:
        with quiet.importing():
            call = messages.read_call(folder)
        messages.write_result(folder, rank, call())
    except Exception as error:  # the caller shows its traceback
        messages.write_error(folder, rank, error)
        heartbeat.fail(f"rank {rank} failed: {errors.summary(error)}", final=True)
        sys.stdout.flush()
        os._exit(1)  # a clean exit would wait for the other workers


if __name__ == "__main__":
    if sys.argv[1] == "work":
        _work(Path(sys.argv[2]))
    else:
        worker = [sys.executable, "-m", __package__, "work", sys.argv[2]]
        sys.exit(run_job(worker, int(sys.argv[3]), raw_chief_output=True))
