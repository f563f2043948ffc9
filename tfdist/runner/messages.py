"""What a caller and its workers hand each other, as files in a folder of their own."""

import contextlib
import dataclasses
import io
import linecache
import marshal
import pickle
import shutil
import sys
import tempfile
import time
import traceback
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from tfdist import errors, files
from tfdist.errors import UsageError, WorkerError

_CALL = "call.pickle"


class RemoteTraceback(Exception):
    """The cause of a worker's exception in the caller. Its text is the worker's traceback."""


@dataclasses.dataclass
class _Call:
    """The worker needs `path` to unpickle `payload`, and AutoGraph a notebook's `sources`."""

    path: list[str]
    sources: dict[str, tuple[int, None, list[str], str]]
    payload: bytes


class _Pickler(cloudpickle.Pickler):
    """Also takes a `tf.function` that has been called, and a `History` without its model."""

    def reducer_override(self, thing: object) -> object:
        if isinstance(thing, types.CodeType):  # tracebacks and AutoGraph need its file's name
            return marshal.loads, (marshal.dumps(thing),)
        if keras := sys.modules.get("keras"):
            from tfdist.internals import tracing

            if isinstance(thing, tracing.Function):
                return tracing.untraced(thing).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            if isinstance(thing, keras.callbacks.History):
                names = "history", "epoch", "params"
                return keras.callbacks.History, (), {n: getattr(thing, n, None) for n in names}
        return super().reducer_override(thing)


class _NotingPickler(_Pickler):
    """Notes the caller's own classes and functions, which a returned model may use."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.defined: dict[str, object] = {}

    def reducer_override(self, thing: object) -> object:
        if isinstance(thing, type | types.FunctionType) and thing.__module__ == "__main__":
            self.defined[thing.__name__] = thing
        return super().reducer_override(thing)


def write_call(
    folder: Path,
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> dict[str, object]:
    """Returns the caller's classes and functions that went with the call, by name."""
    pickler = _NotingPickler(payload := io.BytesIO())
    try:
        pickler.dump((function, args, kwargs))
    except Exception as error:
        raise UsageError(
            f"The function or its arguments cannot be sent to the workers. It raised "
            f"{errors.summary(error)}. Make strategies, datasets and open files inside it."
        ) from error
    cells = {k: entry for k, entry in linecache.cache.items() if len(entry) == 4 and not entry[1]}
    with files.writing(folder):
        (folder / _CALL).write_bytes(pickle.dumps(_Call(sys.path, cells, payload.getvalue())))  # type: ignore[arg-type]
    return pickler.defined


def read_call(folder: Path) -> Callable[[], object]:
    call: _Call = pickle.loads((folder / _CALL).read_bytes())
    sys.path[:] = call.path
    linecache.cache.update(call.sources)
    function, args, kwargs = pickle.loads(call.payload)
    return lambda: function(*args, **kwargs)


class _SavedModel(NamedTuple):
    """Keras leaves a model with a `compile` of its own uncompiled, so that has `compile_config`."""

    name: str
    custom_objects: dict[str, object]
    compile_config: dict[str, object] | None


class _ResultPickler(_Pickler):
    """A Keras model goes into a file of its own, since saving it may need all workers."""

    def __init__(self, file: io.BufferedWriter, folder: Path, rank: int) -> None:
        super().__init__(file)
        self._folder, self._rank = folder, rank
        self._saved: dict[int, _SavedModel] = {}

    def persistent_id(self, thing: object) -> object:
        if not (keras := sys.modules.get("keras")) or not isinstance(thing, keras.Model):
            return None
        from tfdist.internals import writers
        from tfdist.keras_compat.saving import saver_of

        if id(thing) not in self._saved:
            is_shared = (saver := saver_of(thing)) and saver.is_spread
            name = f"{len(self._saved)}-{'all' if is_shared else self._rank}.keras"
            try:
                with writers.noting_custom_objects() as custom:
                    thing.save(self._folder / name)
            except UsageError as error:
                remedy = "A model is saved to be returned, so return a sharded one on every worker."
                raise UsageError(f"{error} {remedy}") from None
            is_own = type(thing).compile is not keras.Model.compile
            config = keras.Model.get_compile_config(thing) if is_own else None
            self._saved[id(thing)] = _SavedModel(name, custom, config)
        return self._saved[id(thing)]


def write_result(folder: Path, rank: int, result: object) -> None:
    with files.writing(folder), (folder / f"result-{rank}").open("wb") as file:
        _ResultPickler(file, folder, rank).dump(result)


def read_results(folder: Path, count: int, defined: Mapping[str, object]) -> Iterator[object]:
    models: dict[str, object] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: _SavedModel) -> object:
            if saved.name not in models:
                known = {**defined, **saved.custom_objects}
                models[saved.name] = _load(folder / saved.name, known, saved.compile_config)
            return models[saved.name]

    for rank in range(count):
        if not (path := folder / f"result-{rank}").exists():
            raise WorkerError(f"Rank {rank} exited before its function returned.")
        with path.open("rb") as file:
            yield Unpickler(file).load()


def _load(path: Path, known: dict[str, object], compile_config: dict[str, object] | None) -> object:
    import keras

    import tfdist.optimizers  # noqa: F401  # which registers the wrappers

    try:
        if not compile_config:
            return keras.models.load_model(path, known, safe_mode=False)
        with warnings.catch_warnings():  # that the optimizer is left out
            warnings.simplefilter("ignore", UserWarning)
            model = keras.models.load_model(path, known, compile=False, safe_mode=False)
        options = keras.saving.deserialize_keras_object(compile_config, known, safe_mode=False)
        keras.Model.compile(model, **options)
        if model.optimizer and model.built:
            model.optimizer.build(model.trainable_variables)
            model.load_weights(path)
        return model
    except Exception as error:
        kept = shutil.move(path, Path(tempfile.mkdtemp(prefix="tfdist-"), "model.keras"))
        raise UsageError(
            f"Keras cannot load the model that the workers returned, so it is kept as {kept}. "
            "Build the model here, and give that path to `load_weights`."
        ) from error


def write_error(folder: Path, rank: int, error: BaseException) -> None:
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    text = f"on rank {rank}\n\n{''.join(traceback.format_exception(error))}".rstrip()
    report = isinstance(error, WorkerError), time.time(), errors.summary(error), text, pickled
    with files.replacing(folder / f"error-{rank}") as draft:
        draft.write_bytes(pickle.dumps(report))


def first_error(folder: Path) -> BaseException | None:
    """The first that was no mere effect of another worker's, with its traceback as its cause."""
    if not (reports := [pickle.loads(path.read_bytes()) for path in folder.glob("error-*")]):
        return None
    *_, summary, text, pickled = min(reports)
    error: BaseException = WorkerError(f"A worker has raised {summary}")
    with contextlib.suppress(Exception):  # not every exception can be made again
        error = pickle.loads(pickled)
    error.__cause__ = RemoteTraceback(text)
    return error
