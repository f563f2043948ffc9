"""The launcher and the workers of `tfdist.run`: `launch FOLDER NPROC` and `work FOLDER`."""

import io
import os
import sys
from pathlib import Path
from typing import cast

from tfdist import errors
from tfdist.runner import messages
from tfdist.runtime import cluster, quiet
from tfdist.runtime.control import heartbeat
from tfdist.runtime.launch.job import run_job


def _work(folder: Path) -> None:
    rank = cluster.detect().rank
    streams = cast(list[io.TextIOWrapper], [sys.stdout, sys.stderr])
    for stream in streams:  # unbuffered, `print` writes twice, and another worker gets in between
        stream.reconfigure(line_buffering=True, write_through=False)
    try:
        with quiet.importing():
            call = messages.read_call(folder)
        messages.write_result(folder, rank, call())
    except Exception as error:  # the caller shows its traceback
        messages.write_error(folder, rank, error)
        heartbeat.fail(f"rank {rank} failed: {errors.summary(error)}", final=True)
        for stream in streams:
            stream.flush()
        os._exit(1)  # a clean exit would wait for the other workers


if __name__ == "__main__":
    if sys.argv[1] == "work":
        _work(Path(sys.argv[2]))
    else:
        worker = [sys.executable, "-m", __package__, "work", sys.argv[2]]
        sys.exit(run_job(worker, int(sys.argv[3]), raw_chief_output=True))
