"""Saves an adopted model so that the file is whole, whichever workers write it."""

import contextlib
import os
from pathlib import Path
from typing import Any

import keras

from tfdist import files
from tfdist.errors import UsageError
from tfdist.optimizers import storage
from tfdist.optimizers.exchanger import Exchanger
from tfdist.optimizers.wrapper import Wrapper, find
from tfdist.step.step import use_consensus


class Saver:
    """The `save`, `save_weights` and `get_weights` of one model.

    Attributes:
        writes_files: If not, this worker only does its share of a save that is collective.
    """

    def __init__(self, model: keras.Model, strategy: Any) -> None:
        self._model = model
        self._strategy = strategy
        self.writes_files = True

    def get_weights(self) -> Any:
        use_consensus(self._model)
        with self._strategy.whole(self._model.weights, "`get_weights`"):
            return type(self._model).get_weights(self._model)

    def save(
        self, name: str, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls the stock method `name`. Every worker may write the same file at once."""
        is_legacy = name == "save" and str(filepath).endswith((".h5", ".hdf5"))
        is_spread = self._strategy.size > 1 and any(find(w, Exchanger) for w in self._wrapped())
        if is_legacy and is_spread:
            raise UsageError(
                "The legacy HDF5 format cannot hold an optimizer whose state is spread over the "
                "workers. Save to a `.keras` file."
            )
        if not self.writes_files:
            return self.join()
        stock = getattr(type(self._model), name)
        local = "://" not in str(filepath) and str(filepath).endswith((".keras", ".h5"))
        one_file = (
            kwargs.get("zipped") is not False and not kwargs.get("max_shard_size") and not args
        )
        with self._whole():
            if not (local and one_file) or (not overwrite and os.path.exists(filepath)):
                return stock(self._model, filepath, overwrite, *args, **kwargs)
            with files.replacing(Path(filepath)) as draft:
                return stock(self._model, draft, True, **kwargs)

    def join(self) -> None:
        """Does this worker's share of a save that the chief writes."""
        with self._whole():
            for optimizer in self._wrapped():
                storage.export(optimizer)

    def _wrapped(self) -> list[Wrapper]:
        """The model's optimizers that are ours, in the order in which Keras saves them."""
        found = (value for _, value in sorted(vars(self._model).items()))
        return list({id(each): each for each in found if isinstance(each, Wrapper)}.values())

    def _whole(self) -> contextlib.AbstractContextManager[None]:
        use_consensus(self._model)
        optimizer = getattr(self._model, "optimizer", None)
        variables = [*self._model.weights, *(optimizer.variables if optimizer else ())]
        return self._strategy.whole(variables, "saving")
