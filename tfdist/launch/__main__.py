"""`python -m tfdist.launch --nproc N script.py [args]`, or `-m module [args]`."""

import argparse
import os
import sys

from tfdist.errors import UsageError
from tfdist.launch.job import run_job


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tfdist.launch",
        usage="%(prog)s --nproc N (script.py | -m module) [args ...]",
        description="Runs a Python program as N MPI workers on this host.",
        allow_abbrev=False,
    )
    parser.add_argument("--nproc", "-n", type=int, required=True, help="the number of workers")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, by name")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args(argv)
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        parser.error("name the script to run, or a module after -m")
    if not options.module and not os.path.exists(program[0]):
        parser.error(f"there is no script {program[0]!r}; to run a module, put -m before it")
    python = [sys.executable, "-m"] if options.module else [sys.executable]
    try:
        return run_job(python + program, options.nproc)
    except UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
