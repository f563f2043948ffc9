"""Saves an adopted model so that the file is whole, whichever workers write it."""

import contextlib
import os
from pathlib import Path
from typing import Any

import keras

from tfdist import files
from tfdist.optimizers import storage
from tfdist.optimizers.wrapper import Wrapper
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
            if isinstance(optimizer := getattr(self._model, "optimizer", None), Wrapper):
                storage.export(optimizer)

    def _whole(self) -> contextlib.AbstractContextManager[None]:
        use_consensus(self._model)
        optimizer = getattr(self._model, "optimizer", None)
        variables = [*self._model.weights, *(optimizer.variables if optimizer else ())]
        return self._strategy.whole(variables, "saving")
