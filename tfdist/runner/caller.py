"""Starts the launcher for a call, shows what the workers print, and collects what they leave."""

import codecs
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, cast

from tfdist.errors import UsageError, WorkerError, require_count
from tfdist.runner import messages
from tfdist.runtime import cluster, quiet
from tfdist.runtime.launch.hosts import MAX_ON_A_HOST
from tfdist.runtime.process import ChildProcess

#: How long the launcher gets to end its workers before it is killed, which ends them too.
_STOP_SECONDS = 5

T = TypeVar("T")


def run(
    function: Callable[..., T],
    nproc: int,
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    env: Mapping[str, str] | None = None,
) -> list[T]:
    """Calls a function on fresh workers of this host, and returns their results by rank.

    It works from a script, IPython or Jupyter, also after the caller has used TensorFlow. What the
    workers print appears as they print it. A worker's exception is raised here, with its traceback.
    An interrupt stops all workers, after a save if they train with a `Checkpoint`.

    The function and what it uses travel by `cloudpickle`, and so do the results. Make the strategy,
    the model and any `tf.data.Dataset` inside it. A Keras model that all workers return arrives as
    a plain one, whatever its layout was. A `History` arrives without its model.

    Args:
        function: What each worker calls.
        nproc: The number of workers.
        args, kwargs: The function's arguments, the same for all workers.
        env: Environment variables for the workers, beside the caller's own.

    Example:

        def train(epochs):
            with tfdist.DataParallelStrategy().scope():
                model = build_model()
                model.compile("adam", "sparse_categorical_crossentropy")
            model.fit(x, y, epochs=epochs)
            return model

        model = tfdist.run(train, 2, args=(5,))[0]
    """
    if not callable(function):
        raise UsageError(
            f"`tfdist.run` takes a function, not {function!r}. Do not call it yourself."
        )
    if require_count("nproc", nproc) > MAX_ON_A_HOST:
        raise UsageError(f"A host runs up to {MAX_ON_A_HOST} workers, not {nproc}.")
    if cluster.LAUNCHED in os.environ or cluster.detect().size > 1:
        raise UsageError("This process is a worker already. Call the function itself.")
    inherited = dict(os.environ)
    if inherited.get(quiet.LEVEL) == "1":  # which the import of TensorFlow has set
        del inherited[quiet.LEVEL]
    with tempfile.TemporaryDirectory(prefix="tfdist-") as name:
        folder = Path(name)
        defined = messages.write_call(folder, function, tuple(args), dict(kwargs or {}))
        launcher = ChildProcess(
            [sys.executable, "-m", __package__, "launch", name, str(nproc)],
            env=inherited | dict(env or {}) | {"PYTHONIOENCODING": "utf-8"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        with _Output(launcher) as output:
            _wait(launcher, output)
        if launcher.status:
            raise messages.first_error(folder) or WorkerError(
                output.last_message or f"The workers ended with status {launcher.status}."
            )
        return cast(list[T], list(messages.read_results(folder, nproc, defined)))


class _Output(selectors.DefaultSelector):
    """Copies the launcher's output to `sys.stdout` and `sys.stderr`, which a notebook shows."""

    def __init__(self, launcher: ChildProcess) -> None:
        super().__init__()
        self._tail = ""
        for name in ("stdout", "stderr"):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            self.register(getattr(launcher, name), selectors.EVENT_READ, (name, decoder))
        self._pipes = launcher.stdout, launcher.stderr

    @property
    def last_message(self) -> str:
        return self._tail.rpartition("tfdist: ")[2].strip() if "tfdist: " in self._tail else ""

    def copy(self, seconds: float) -> bool:
        """Returns whether there was anything."""
        for key, _ in (ready := self.select(seconds)):
            (name, decoder), chunk = key.data, os.read(key.fd, 1 << 16)
            if not chunk:
                self.unregister(key.fileobj)
            print(text := decoder.decode(chunk), end="", file=getattr(sys, name), flush=True)
            self._tail = (self._tail + text)[-2000:] if name == "stderr" else self._tail
        return bool(ready)

    def close(self) -> None:
        super().close()
        for pipe in filter(None, self._pipes):
            pipe.close()


def _wait(launcher: ChildProcess, output: _Output) -> None:
    """The launcher limits the waits of a job, and the time for a save after an interrupt."""

    def until_the_end() -> None:
        while launcher.status is None:
            output.copy(0.1)
        while output.copy(0):
            pass

    try:
        until_the_end()
    except KeyboardInterrupt:
        launcher.send_signal(signal.SIGINT)
        until_the_end()
        raise
    finally:
        launcher.send_signal(signal.SIGINT)  # after a second interrupt it stops them at once
        launcher.stop(_STOP_SECONDS)
