"""`python -m tfdist.launch --nproc N script.py [args]`, or `-m module [args]`."""

import argparse
import collections
import os
import shutil
import socket
import sys

from tfdist.errors import UsageError, require_count, require_positive
from tfdist.runtime.elastic.job import run_elastic_job
from tfdist.runtime.elastic.members import Elastic
from tfdist.runtime.launch import hosts
from tfdist.runtime.launch.job import run_job


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        parser.error("name the script to run, or a module after -m")
    if not options.module and not os.path.exists(program[0]):
        parser.error(f"there is no script {program[0]!r}; to run a module, put -m before it")
    if options.max_restarts < 0:
        parser.error("--max-restarts must be 0 or more")
    arguments = ["-m", *program] if options.module else program
    try:
        if options.min_nproc is not None or options.host_discovery is not None:
            return run_elastic_job(arguments, _elastic(options))
        if options.elastic_timeout is not None:
            raise UsageError("--elastic-timeout needs --min-nproc or --host-discovery")
        command, restarts = [sys.executable, *arguments], options.max_restarts
        return run_job(command, _workers(options), max_restarts=restarts)
    except UsageError as error:
        parser.error(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tfdist.launch",
        usage="%(prog)s [options] (script.py | -m module) [args ...]",
        description="Runs a Python program as MPI workers, on this host or on several.",
        allow_abbrev=False,
    )
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--nproc", "-n", type=int, metavar="N", help="the number of workers, on all hosts together")
    either("--hosts", metavar="A,B:4", help="the hosts, each perhaps with its number of workers")
    either("--hostfile", metavar="FILE", help="the same, one on each line")
    either(
        "--host-discovery", metavar="PROGRAM", help="prints the same, and is asked again and again"
    )
    add(
        "--min-nproc",
        type=int,
        metavar="N",
        help="go on when hosts are lost, with at least N workers",
    )
    add("--elastic-timeout", type=float, metavar="S", help="the longest wait for those; 600 s")
    add("--interface", metavar="NAME", help="the network interface that joins the hosts")
    add("--rsh", metavar="PROGRAM", help="what runs a command on a host, if not ssh")
    add("--max-restarts", type=int, default=0, metavar="N", help="after a transient failure")
    add("-m", dest="module", action="store_true", help="run a module, by name")
    add("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def _workers(options: argparse.Namespace) -> int | hosts.Hosts:
    if options.hosts is None and options.hostfile is None:
        if options.interface or options.rsh:
            raise UsageError("--interface and --rsh need --hosts or --hostfile")
        if options.nproc is None:
            raise UsageError("give --nproc, --hosts or --hostfile")
        return options.nproc
    _check_interface(options.interface)
    from_file = options.hosts is None
    listed = hosts.from_file(options.hostfile) if from_file else hosts.from_option(options.hosts)
    return hosts.Hosts(hosts.spread(listed, options.nproc), options.interface, options.rsh or "ssh")


def _elastic(options: argparse.Namespace) -> Elastic:
    least = require_count("--min-nproc", 1 if options.min_nproc is None else options.min_nproc)
    seconds = Elastic.wait_seconds if options.elastic_timeout is None else options.elastic_timeout
    if options.max_restarts:
        raise UsageError("an elastic job restarts by itself. Remove --max-restarts")
    _check_interface(options.interface)
    if options.host_discovery is not None:
        ranks, most = [], hosts.MAX_WORKERS if options.nproc is None else options.nproc
    elif isinstance(workers := _workers(options), int):
        ranks, most = (
            hosts.spread([(hosts.LOCALHOST, None)], require_count("--nproc", workers)),
            workers,
        )
    else:
        ranks, most = workers.of_ranks, len(workers.of_ranks)
    if least > most:
        raise UsageError(f"--min-nproc {least} is more than the {most} workers of the job")
    shell = options.rsh or "ssh"
    if (options.rsh or set(ranks) - {hosts.LOCALHOST}) and not shutil.which(shell):
        raise UsageError(f"There is no program {shell!r}. Install it, or change --rsh.")
    return Elastic(
        collections.Counter(ranks),
        least,
        most,
        require_positive("--elastic-timeout", seconds),
        options.host_discovery,
        options.interface,
        shell,
    )


def _check_interface(name: str | None) -> None:
    interfaces = [each for _, each in socket.if_nameindex()]
    if name not in (None, *interfaces):
        raise UsageError(f"there is no interface {name!r}, only {', '.join(interfaces)}")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
