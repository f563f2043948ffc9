"""Without a pipeline: each worker runs all layers of the model on its rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.engine import Step
from tfdist.engine.batches import Batch
from tfdist.engine.strategy import Strategy
from tfdist.kernels import passes
from tfdist.parallel import backward, fsdp
from tfdist.parallel.recompute import Recomputation
from tfdist.parallel.tensor import partition
from tfdist.sharding import slicing
from tfdist.types import ConcreteFunction, Nest

T = TypeVar("T")


class WholeModel:
    """How a replica computes if it is one stage. `Pipeline` has the same methods."""

    traces_train_step = True

    def __init__(self, strategy: Strategy, recompute: bool) -> None:
        self._strategy, self._recompute = strategy, recompute

    def place(self, model: keras.Model, batch: Nest = None) -> None:
        """Every variable stays on this stage."""

    def call(self, function: Callable[[], T]) -> T:
        """Calls a function that is no step of ours: a user's for `strategy.run`, or prediction."""
        return partition.run(self._strategy.mesh.tensor, function)

    def step_of(self, model: keras.Model) -> Step:
        kind = _SlicedStep if self._strategy.mesh.tensor.size > 1 else _RewritingStep
        return kind(model, self._strategy, self._recompute)

    def predict_part(self, model: keras.Model, batch: Batch) -> Nest:
        def predict() -> Nest:
            with passes.fusing(model):
                return self._strategy.run(model.predict_step, args=(batch.filled,))

        if tf.executing_eagerly():
            return predict()
        return passes.run(model, lambda: self.call(predict))


class _RewritingStep(Step):
    """A step whose backward passes recompute activations, gather weights again, or do neither."""

    def __init__(self, model: keras.Model, strategy: Strategy, recompute: bool) -> None:
        super().__init__(model, strategy)
        self._recompute = recompute

    def train(self, batch: Batch) -> None:
        rewriters: list[backward.Rewriter] = []
        with contextlib.ExitStack() as stack:
            if self._recompute:
                recomputation = Recomputation(self._model)
                stack.enter_context(recomputation.watching())
                rewriters.append(recomputation.rewrite)
            if self._strategy.mesh.fsdp.size > 1:
                rewriters.append(fsdp.BackwardPass)
            if self._strategy.mesh.has_shards:
                fsdp.release_compiler_memory(self._strategy.mesh.fsdp)
            if rewriters:
                stack.enter_context(backward.rewriting(rewriters))
            super().train(batch)


class _SlicedStep(_RewritingStep):
    """A step that is traced and analysed as on whole weights, and then partitioned."""

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        slicing.declare_partitioned()
        yield

    def _lowered(self, traced: ConcreteFunction) -> ConcreteFunction:
        def replay() -> None:
            with passes.rewriting(self._model):
                partition.call(self._strategy.mesh.tensor, traced)

        return internals.traced(replay)
