"""The strategy for any layout. The other strategies are choices of its arguments."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import keras

from tfdist import comm, internals, micro_batch
from tfdist.comm import buckets
from tfdist.comm.meeting import require_same
from tfdist.engine import Step
from tfdist.engine.batches import Batch
from tfdist.errors import require_count
from tfdist.optimizers.wrapper import wrappers
from tfdist.parallel import backward
from tfdist.parallel.data import WholeModel
from tfdist.parallel.fsdp import BackwardPass, Sharder
from tfdist.parallel.pipeline.pipeline import Pipeline, PipelineOptions
from tfdist.parallel.tensor.rules import Rules, UserRules
from tfdist.parallel.tensor.slicer import Slicer
from tfdist.runtime import cluster
from tfdist.runtime.launch import events
from tfdist.sharding import layout, variables
from tfdist.sharding.layout import Layout
from tfdist.sharding.mesh import Mesh
from tfdist.strategies import arrangement, summary
from tfdist.strategies.base import BaseStrategy
from tfdist.types import Nest, Variable

DEFAULT_MIN_SHARD_SIZE = 2**16

T = TypeVar("T")


class MeshStrategy(BaseStrategy):
    """Arranges the workers along the axes `data`, `fsdp`, `stages` and `tensor`.

    Each `tensor` consecutive workers compute the same layers on slices of their weights. `stages`
    such groups form one replica of the model, and the replicas share each batch. Each `fsdp`
    consecutive replicas store one copy of the model between them. The result is one device's.

    Without a launcher there is one worker, which holds everything and runs all pieces of a pipeline
    in turn.

    Args:
        fsdp: The replicas over which weights, gradients and optimizer state are sharded. -1 takes
            all of them.
        tensor: The workers over which attention heads, feed-forward units and the vocabulary are
            sliced. They exchange activations in every layer, so keep them on one host.
        rules: How to slice the weights of your own layers: a dict from a layer's class or name to
            `"auto"`, or to a dict from its weights' names to an axis or None. Or a
            `keras.distribution.LayoutMap`, which says how to store what is not sliced otherwise.
        min_shard_size: A weight with fewer elements stays whole under `fsdp` and `tensor`.
        stages: The stages of one replica. With 1, `splits` may have any length.
        micro_batches: Into how many runs of rows a replica's part of a batch is cut.
        schedule: `gpipe`, `1f1b`, `sequential`, `interleaved` or `zero_bubble`.
        splits: For each piece but the first, the layer that starts it. `None` balances the cost.
        chunks: The pieces on each stage. Several stages need `interleaved` for more than 1.
        recompute: Whether activations are dropped after the forward pass, and computed again in
            the backward pass. That saves memory and costs time.
        transport: `"mpi"`, `"tensorflow"`, or `"auto"`: TensorFlow's collectives where each
            worker has a GPU of its own or the job has no MPI, and MPI otherwise.
        bucket_bytes: Gradients are packed into messages of about this size.
        timeout: The longest wait for another worker, in seconds.

    Example:

        strategy = tfdist.MeshStrategy(stages=2, micro_batches=8)  # on 6 workers: 3 replicas
        with strategy.scope():
            model = build_model()
            model.compile(tfdist.optimizers.Shard(keras.optimizers.Adam()), loss)
        strategy.summary(model)
        model.fit(batches)

    Reference: Narayanan et al., 2021, "Efficient Large-Scale Language Model Training on GPU
    Clusters Using Megatron-LM".
    """

    def __init__(
        self,
        *,
        fsdp: int = 1,
        tensor: int = 1,
        stages: int = 1,
        micro_batches: int = 1,
        min_shard_size: int = DEFAULT_MIN_SHARD_SIZE,
        rules: UserRules | None = None,
        schedule: str = "1f1b",
        splits: Sequence[str] | None = None,
        chunks: int = 1,
        recompute: bool = False,
        transport: str = "auto",
        bucket_bytes: int = buckets.DEFAULT_BUCKET_BYTES,
        timeout: float = comm.DEFAULT_TIMEOUT,
    ) -> None:
        options = PipelineOptions(stages, micro_batches, schedule, splits, chunks, recompute)
        self.bucket_bytes = require_count("bucket_bytes", bucket_bytes)
        self.micro_batches = micro_batches
        sizes = arrangement.fitting(cluster.detect().size, fsdp, stages, tensor)
        require_count("min_shard_size", min_shard_size, 0)
        known = Rules(rules)
        world = comm.connect(transport, timeout)
        if sizes.fsdp * sizes.tensor > 1:
            sharding = f"fsdp={sizes.fsdp} {tensor=} {min_shard_size=} {bucket_bytes=}"
            require_same(world, "the options of sharding", [sharding])
        if options.is_pipeline:
            require_same(world, "the pipeline's options", [str(options)])
        super().__init__(Mesh.over(world, sizes.fsdp, sizes.stages, sizes.tensor, bucket_bytes))
        events.emit(remember={"multiple": max(1, fsdp) * stages * tensor})  # for an elastic job
        self._sharder = Sharder(self.mesh, min_shard_size) if self.mesh.has_shards else None
        self._slicer = Slicer(self, known)
        self._replica = (
            Pipeline(self, options) if options.is_pipeline else WholeModel(self, recompute)
        )

    def layout_of(self, variable: Variable) -> Layout:
        """Where a weight or an optimizer's variable is, and how much of it this worker has."""
        return layout.layout_of(variable)

    def summary(self, model: keras.Model) -> None:
        """Prints the mesh, the layout of each layer, and the bytes that a worker holds and sends.

        Only the chief prints, and the others need not call it. The model must be compiled.
        """
        partitioned = None
        if isinstance(self._replica, Pipeline) and self.mesh.stages.size > 1:
            partitioned = self._replica.partition(model)
        text = summary.describe(self.mesh, model, partitioned)
        if self.is_chief:
            print(text)

    def wrap(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        """The optimizer with which a model is compiled here. `compile` calls this by itself."""
        with self.entered():
            for wrapper in wrappers(optimizer):
                wrapper.join()
        return optimizer

    # The rest implements `engine.strategy.Strategy`.

    @property
    def traces_train_step(self) -> bool:
        return self._replica.traces_train_step

    def initialize(
        self,
        variable: keras.Variable,
        initializer: keras.Initializer,
        stock: Callable[[keras.Initializer], None],
    ) -> None:
        if self._sharder:
            stock(initializer)
            self._sharder.adopt(variable)
        elif self.mesh.stages.size > 1 and variables.can_defer(variable, initializer):
            internals.defer(variable, initializer)  # only its stages will compute it
        else:
            stock(initializer)

    def place(self, model: keras.Model, batch: Nest = None) -> None:
        if self._sharder:
            self._sharder.shard_the_rest(model)
        if not self._slicer.place(model, batch):
            return  # it takes a batch to trace the model
        self._replica.place(model, batch)
        if self._sharder:
            self._sharder.form_units(model)

    def call_in_replica(self, function: Callable[[], T]) -> T:
        call = functools.partial(super().call_in_replica, function)
        with self.within_stage() if self.mesh.tensor.size > 1 else contextlib.nullcontext():
            if micro_batch.current():  # a step arranges the rest by itself
                return call()
            if self.mesh.fsdp.size > 1:
                call = backward.rewriting([BackwardPass])(call)
            return self._replica.call(call)

    def step_of(self, model: keras.Model) -> Step:
        return self._replica.step_of(model)

    def predict_part(self, model: keras.Model, batch: Batch) -> Nest:
        return self._replica.predict_part(model, batch)
