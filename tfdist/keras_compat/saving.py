"""Saves a model so that its files are whole, whichever workers write them."""

import contextlib
import contextvars
import functools
import inspect
import io
import os
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np

from tfdist import files
from tfdist.comm.meeting import meet, require_everyone
from tfdist.engine.step import use_consensus
from tfdist.engine.strategy import Strategy
from tfdist.errors import UsageError
from tfdist.internals import writers
from tfdist.keras_compat import tasks
from tfdist.keras_compat.replicated import Checksum
from tfdist.optimizers.reducer import GradientReducer
from tfdist.optimizers.wrapper import Wrapper, find
from tfdist.overrides import override
from tfdist.sharding import state
from tfdist.sharding.layout import layout_of

_ATTRIBUTE = "_tfdist_saver"

#: The methods of Keras's and KerasHub's models that write to the path in their first argument.
_WITH_OPTIMIZER = ("save", "save_weights", "save_task_weights", "save_to_preset")
_WITHOUT_OPTIMIZER = ("export", "export_to_transformers", "save_lora_weights")

#: A path that ends so is a file, whose folder must exist as it must in Keras.
_FILE_SUFFIXES = (".keras", ".h5", ".hdf5", ".json", ".onnx", ".tflite", ".xml")

#: Where Keras saves to: a path, or an open file.
Target: TypeAlias = str | os.PathLike[str] | io.IOBase

_is_saving = contextvars.ContextVar("is_saving", default=False)


class Saver:
    """All ways of saving one model, its `get_weights` and its `generate`. It shadows these methods.

    A model in shards or stages is saved one weight at a time. Every worker runs Keras's code for
    that, since it must join each gather, but those that do not write throw the values away.

    Attributes:
        checksum: Compares the model's state between the workers.
        writes_files: If not, this worker only does its share of a save that is collective.
    """

    def __init__(self, model: keras.Model, strategy: Strategy) -> None:
        self._model = model
        self._mesh = strategy.mesh
        self.checksum = Checksum(model, strategy.mesh)
        self.writes_files = True
        names = [n for n in (*_WITH_OPTIMIZER, *_WITHOUT_OPTIMIZER) if hasattr(type(model), n)]
        vars(model).update({name: functools.partial(self._method, name) for name in names})
        vars(model).update({_ATTRIBUTE: self, "get_weights": self._get_weights})
        if tasks.is_task(model) and hasattr(type(model), "generate"):
            vars(model)["generate"] = self._generate
        _hook_functions()

    def join(self) -> None:
        """Does this worker's share of a save that the chief writes."""
        if self.is_spread:
            with override(self, "writes_files", False):
                return self._model.save_weights("unused.weights.h5")
        with self._collecting(with_optimizer=True):
            for optimizer in self._wrapped():
                optimizer.save_own_variables(_Discarded())

    def save(
        self, write: Callable[[Target], object], path: Target, with_optimizer: bool = True
    ) -> object:
        """Has `write` save to a draft, which then takes the place of `path`."""
        if _is_saving.get():  # one way of saving calls another
            return write(path)
        if not (self.writes_files or self.is_spread):
            self.join()
            return None
        is_local = isinstance(path, str | os.PathLike) and "://" not in os.fspath(path)
        with contextlib.ExitStack() as stack:
            stack.callback(_is_saving.reset, _is_saving.set(True))
            if self.is_spread and not self._is_writer(Path(str(path)) if is_local else None):
                path = stack.enter_context(_discarding(Path(str(path)).name))
            elif is_local:
                is_folder = not str(path).endswith(_FILE_SUFFIXES)
                path = stack.enter_context(_drafting(path, is_folder))  # type: ignore[arg-type]
            stack.enter_context(self._collecting(with_optimizer))
            result = write(path)
        if self.is_spread and self._mesh.has_shards:  # all may now read what one has written
            meet(self._mesh.world, "the end of a save", None)
        return result

    @property
    def is_spread(self) -> bool:
        """Whether no worker has all the weights."""
        layouts = map(layout_of, self._model.weights)
        return any(each.sharded or state.needs_other_stages(each) for each in layouts)

    def _is_writer(self, path: Path | None) -> bool:
        """Of the workers that save a sharded model to one place on one host, the first writes."""
        world, place = self._mesh.world, None
        if not self._mesh.has_shards:  # the stages of one replica may save without the others
            return self.writes_files
        if self.writes_files and path and os.access(path.absolute().parent, os.W_OK):
            place = [socket.gethostname(), str(path.absolute())]
        everyones = require_everyone(world, "saving", "The weights are sharded", value=place)
        return self.writes_files and (place is None or everyones.index(place) == world.rank)

    def _generate(self, *args: object, **kwargs: object) -> object:
        """Gathers the weights once, and not for each token."""
        with state.resident(self._model.weights, "`generate`"):
            return type(self._model).generate(self._model, *args, **kwargs)

    def _get_weights(self) -> list[np.ndarray]:
        use_consensus(self._model)
        with state.readable(self._model.weights, "`get_weights`"):
            return type(self._model).get_weights(self._model)

    def _method(self, name: str, *args: Any, **kwargs: Any) -> object:
        stock = functools.partial(getattr(type(self._model), name), self._model)
        key = next(iter(inspect.signature(stock).parameters))
        if not args and key not in kwargs:
            return stock(**kwargs)  # it finds its own path, or says that it has none
        path, *args = args or [kwargs.pop(key)]  # type: ignore[assignment]
        if name == "save":
            self.refuse_legacy_format(path)
        overwrite = kwargs.get("overwrite", args[0] if args else True)
        if name in ("save", "save_weights") and not overwrite and os.path.exists(path):
            return stock(path, *args, **kwargs)  # Keras asks, and then calls one of its functions

        def write(path: Target) -> object:
            return stock(path, *args, **kwargs)

        if name == "export":
            use_consensus(self._model)
        with state.resident(self._model.weights if name == "export" else (), "saving"):
            return self.save(write, path, name in _WITH_OPTIMIZER)

    def refuse_legacy_format(self, path: Target) -> None:
        if self._is_state_spread() and str(path).endswith((".h5", ".hdf5")):
            raise UsageError(
                "The legacy HDF5 format cannot hold an optimizer whose state is spread over the "
                "workers. Save to a `.keras` file."
            )

    def _is_state_spread(self) -> bool:
        """Whether the replicas of an optimizer differ, so that only its wrapper can gather it."""
        return self._mesh.world.size > 1 and any(find(w, GradientReducer) for w in self._wrapped())

    def _wrapped(self) -> list[Wrapper]:
        """The model's optimizers that are ours, in the order in which Keras saves them."""
        found = (value for _, value in sorted(vars(self._model).items()))
        return list({id(each): each for each in found if isinstance(each, Wrapper)}.values())

    @contextlib.contextmanager
    def _collecting(self, with_optimizer: bool) -> Iterator[None]:
        """Makes the state readable. If the workers had to meet for that, they then compare it."""
        mesh, optimizer = self._mesh, getattr(self._model, "optimizer", None)
        axes = [mesh.world, mesh.batch, mesh.data, *mesh.model_axes]
        groups = {g.members: g for g in axes + ([mesh.hierarchy.group] if mesh.hierarchy else [])}
        meetings = mesh.world.control.meetings if mesh.world.control else Counter()
        before = dict(meetings)
        use_consensus(self._model)
        has_slots = optimizer and with_optimizer and not self._is_state_spread()
        slots = optimizer.variables if optimizer and has_slots else ()
        with contextlib.ExitStack() as stack:
            stack.enter_context(state.readable([*self._model.weights, *slots], "saving"))
            if self.is_spread:
                stack.enter_context(override(*writers.FITS_IN_MEMORY, lambda model: False))
            yield
        for ranks, group in groups.items():
            if meetings.get(ranks) != before.get(ranks):
                self.checksum.require_equal("a save", at_consensus=True, group=group)


class _Discarded(dict[str, np.ndarray]):
    """A store that keeps nothing."""

    def __setitem__(self, key: str, value: np.ndarray) -> None:
        pass


def saver_of(model: keras.Model) -> Saver | None:
    return vars(model).get(_ATTRIBUTE)


@contextlib.contextmanager
def _discarding(name: str) -> Iterator[str]:
    """A path to save to for a worker that only joins the gathers."""
    with (
        tempfile.TemporaryDirectory() as folder,
        writers.discarding_weights(),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        yield os.path.join(folder, name)


@contextlib.contextmanager
def _drafting(path: str | os.PathLike[str], is_folder: bool) -> Iterator[str | Path]:
    """A draft for `path`. What Keras prints about the draft names `path` instead."""
    printed = io.StringIO()
    with files.drafting(Path(path), is_folder) as draft:
        try:
            with contextlib.redirect_stdout(printed):
                yield str(draft) if isinstance(path, str) else draft
        finally:
            if text := printed.getvalue():
                sys.stdout.write(text.replace(str(draft), os.fspath(path)))


@functools.cache
def _hook_functions() -> None:
    """Leads `keras.saving`'s functions to a model's `Saver`. Other models are saved as ever.

    They open the file before they call any method of the model, and are used outside any scope.
    """
    for module, name in writers.FUNCTIONS:
        setattr(module, name, _hooked(getattr(module, name)))


def _hooked(stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def function(model: keras.Model, filepath: Target, *args: object, **kwargs: object) -> object:
        if not (saver := saver_of(model)):
            return stock(model, filepath, *args, **kwargs)
        if stock.__name__ == writers.LEGACY:
            saver.refuse_legacy_format(filepath)
        return saver.save(lambda path: stock(model, path, *args, **kwargs), filepath)

    return function
