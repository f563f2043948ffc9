"""The events that workers and their agents send to `tfdist.launch`, each as one line of JSON.

A worker writes to a pipe of its agent, which adds the rank and forwards the event. Under any other
launcher there is no pipe, and events are dropped.
"""

import contextlib
import json
import os
from typing import Literal, TypedDict, Unpack, overload

from tfdist.runtime.launch.output import say

#: The agent's pipe, as "descriptor:inode". A worker's children inherit this, but not the pipe.
PIPE = "TFDIST_EVENTS"

#: The `RestartState` as JSON.
RESTART_STATE = "TFDIST_RESTART_STATE"

#: The exit status of a command that has rejected its input and printed why.
USAGE_ERROR = 2


class RestartState(TypedDict, total=False):
    """What the launcher keeps across restarts, and hands to the workers of each attempt."""

    max_restarts: int
    run: str  # the trainer's run directory
    record: dict[str, object]  # the options in that of `--restore-path`
    attempt: str  # in an elastic job, as "job:number"
    folders: dict[str, str]  # in an elastic job, that of each host's standby
    multiple: int  # the number of workers must be a multiple of this


class Event(TypedDict, total=False):
    """One report about a worker. It has only the keys that are news."""

    # From the worker:
    joins: float  # it now waits for the others to start, for this many seconds
    joined: bool  # they all have
    saves: bool  # whether it would answer SIGTERM with a checkpoint
    snapshot: int | None  # its host now has the attempt's snapshot with this number, or keeps none
    saved: int  # a checkpoint or a snapshot of this update is whole
    stopped: int  # it has answered SIGTERM, and the job is to exit with this status
    cause: str  # why the job must end...
    status: int  # ...and with which exit status
    final: bool  # a restart would fail in the same way
    remember: RestartState  # for `recall` after a restart

    # From its agent:
    rank: int  # in every event
    started: int  # the agent's process id
    stdout: str  # the worker's output, with one character for each byte
    stderr: str
    exited: int | None  # the worker's exit status, or None if MPI has aborted it
    lacks_shared_memory: bool  # it died because /dev/shm is full

    # From the launcher itself:
    lost: bool  # the agent's connection has closed


def emit(**event: Unpack[Event]) -> bool:
    """Sends an event to the launcher, and returns whether one is listening."""
    with contextlib.suppress(KeyError, OSError):
        descriptor, inode = map(int, os.environ[PIPE].split(":"))
        if os.fstat(descriptor).st_ino == inode:
            return bool(os.write(descriptor, json.dumps(event).encode() + b"\n"))
    return False


def report_failure(cause: str, status: int = 1, final: bool = False) -> None:
    """Says why the job ends. Of all its workers' causes, the launcher prints only the first."""
    if not emit(cause=cause, status=status, final=final):
        say(cause)


@overload
def recall(name: Literal["max_restarts"]) -> int | None: ...
@overload
def recall(name: Literal["run", "attempt"]) -> str | None: ...
@overload
def recall(name: Literal["folders"]) -> dict[str, str] | None: ...
@overload
def recall(name: Literal["record"]) -> dict[str, object] | None: ...
def recall(name: str) -> object:
    """A value of the `RestartState`, or None if it is not set."""
    return json.loads(os.environ.get(RESTART_STATE, "{}")).get(name)
