"""How a replica computes if it is a pipeline."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfdist import internals
from tfdist.engine import Step
from tfdist.engine.batches import Batch
from tfdist.engine.strategy import Strategy
from tfdist.errors import MismatchError, UsageError, require_count
from tfdist.optimizers.wrapper import Wrapper
from tfdist.parallel.pipeline import pieces, predicting, schedules, step
from tfdist.parallel.pipeline.network import UntraceableError, network_of
from tfdist.parallel.pipeline.passes import PartitionedModel, Plan
from tfdist.parallel.pipeline.spans import Site
from tfdist.sharding import slots, state, variables
from tfdist.types import Nest

T = TypeVar("T")


@dataclasses.dataclass
class PipelineOptions:
    """The arguments of `PipelineStrategy`. They are checked without a job."""

    stages: int
    micro_batches: int
    schedule: str
    splits: Sequence[str] | None
    chunks: int
    recompute: bool

    def __post_init__(self) -> None:
        schedules.make(self.schedule, self.stages, self.micro_batches, self.chunks)
        pieces.check_splits(self.pieces, self.splits)
        self.splits = None if self.splits is None else tuple(self.splits)
        self.recompute = bool(self.recompute)

    @property
    def pieces(self) -> int:
        count = require_count("stages", self.stages) * self.chunks
        return len(self.splits) + 1 if count == 1 and self.splits else count

    @property
    def is_pipeline(self) -> bool:
        return self.pieces * self.micro_batches > 1


class Pipeline:
    """Cuts each model into pieces, places their variables, and runs them by a schedule."""

    traces_train_step = False

    def __init__(self, strategy: Strategy, options: PipelineOptions) -> None:
        self._strategy, self._mesh = strategy, strategy.mesh
        stages, count, micro_batches = strategy.mesh.stages, options.pieces, options.micro_batches
        actions = schedules.make(options.schedule, stages.size, micro_batches, count // stages.size)
        schedules.validate(actions)
        self._plan = Plan(
            stages,
            self._mesh.tensor,
            actions,
            count,
            options.splits,
            micro_batches,
            options.recompute,
        )
        self._owners = weakref.WeakKeyDictionary[keras.Model, dict[Site, int]]()

    def place(self, model: keras.Model, batch: Nest = None) -> None:
        try:
            partitioned = self.partition(model, batch)
        except UntraceableError:
            if batch is not None:
                raise
            return  # its weights stay deferred until the first batch
        if self._mesh.stages.size == 1:
            return
        if not partitioned.is_placed:
            self._adopt_the_chiefs_cut(model)
            partitioned = self.partition(model)
        variables.place_weights(self._mesh, partitioned.holders())
        vars(model)["call"] = _calling_with_all_weights(model)
        if optimizer := getattr(model, "optimizer", None):
            self._place_slots(optimizer)
            vars(optimizer)["save_own_variables"] = functools.partial(self._save, optimizer)

    def call(self, function: Callable[[], T]) -> T:
        return function()

    def step_of(self, model: keras.Model) -> Step:
        return step.PipelineStep(self.partition(model), self._strategy)

    def predict_part(self, model: keras.Model, batch: Batch) -> Nest:
        return predicting.predict(self.partition(model), self._strategy, batch)

    def partition(self, model: keras.Model, batch: Nest = None) -> PartitionedModel:
        """Cuts a model, without communication. It is traced only the first time."""
        self._require_supported(model)
        inputs, _, _ = keras.utils.unpack_x_y_sample_weight(batch)
        with self._strategy.entered(), self._strategy.within_stage():
            network = self._strategy.run(lambda: network_of(model, inputs))
        # Placed weights cannot move, so a model keeps its cut when LoRA changes its costs.
        sites = [call.site for call in network.calls]
        if model not in self._owners or list(self._owners[model]) != sites:
            owners = pieces.assign(network.calls, self._plan.pieces, self._plan.splits)
            self._owners[model] = dict(zip(sites, owners, strict=True))
        return PartitionedModel(model, self._plan, network, self._owners[model])

    def _require_supported(self, model: keras.Model) -> None:
        if type(model).train_step is not keras.Model.train_step:
            raise UsageError(
                f"A pipeline takes the gradients itself, so it cannot run the `train_step` of "
                f"{type(model).__name__}. Override `compute_loss` or `compute_metrics` instead."
            )
        if model.run_eagerly:
            raise UsageError(
                "A pipeline cuts the traced graph of a model, so it cannot run eagerly. Remove "
                "`run_eagerly`, or debug the model without the strategy."
            )
        for layer in internals.layers(model) if self._plan.micro_batches > 1 else ():
            if getattr(layer, "stateful", False):
                raise UsageError(
                    f"Layer {layer.name!r} keeps a state for each row, which micro-batches would "
                    "pass on to each other. Use one micro-batch, or `stateful=False`."
                )

    def _adopt_the_chiefs_cut(self, model: keras.Model) -> None:
        """The workers' first batches may differ in length, and then so do their costs."""
        owners = self._owners[model]
        everyone = self._mesh.world.all_gather_object("the cut of a model", list(owners.values()))
        if len(set(counts := list(map(len, everyone)))) > 1:
            raise MismatchError(
                f"Model {model.name!r} makes {counts} calls of layers and ops on the workers, so "
                "they cannot cut it alike. Its `call` must do the same on all of them."
            )
        self._owners[model] = dict(zip(owners, everyone[0], strict=True))

    def _place_slots(self, optimizer: keras.Optimizer) -> None:
        for plain in slots.plain_optimizers(optimizer):
            variables.place_slots(self._mesh, plain)
        for variable in optimizer.variables:  # a wrapper may have been built before the placement
            slots.follow(variable)

    def _save(self, optimizer: keras.Optimizer, store: MutableMapping[str, np.ndarray]) -> None:
        """Keras's optimizers read their variables one by one. A wrapper gathers its own."""
        self._place_slots(optimizer)
        with state.readable(
            [] if isinstance(optimizer, Wrapper) else optimizer.variables, "saving"
        ):
            type(optimizer).save_own_variables(optimizer, store)


def _calling_with_all_weights(model: keras.Model) -> Callable[..., Nest]:
    """The model's `call`. An eager one runs on each stage, which fetches the weights in turn."""
    stock = type(model).call.__get__(model, type(model))

    @functools.wraps(stock)
    def call(*args: object, **kwargs: object) -> Nest:
        with state.readable(model.weights if tf.executing_eagerly() else (), "calling the model"):
            return stock(*args, **kwargs)

    return call
