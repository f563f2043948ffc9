"""Training and evaluation of a model that is cut into pieces."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import buckets, functional
from tfdist.comm.scaling import sum_dtype
from tfdist.engine import Step, batches, traced
from tfdist.engine.aggregator import MetricAggregator, PendingWork
from tfdist.engine.batches import Batch
from tfdist.engine.normalizer import Backward
from tfdist.engine.step import in_line
from tfdist.engine.strategy import Strategy
from tfdist.engine.traced import TracedMicroBatch, View
from tfdist.errors import UsageError
from tfdist.internals import tracing
from tfdist.kernels import passes
from tfdist.micro_batch import MicroBatch
from tfdist.optimizers.gradients import Gradients, touched_rows
from tfdist.optimizers.reducer import GradientReducer
from tfdist.optimizers.sums import GradientSums
from tfdist.optimizers.wrapper import find, sequence_of
from tfdist.parallel.pipeline.passes import PartitionedModel, Pass
from tfdist.parallel.pipeline.schedules import BACKWARD, FORWARD
from tfdist.parallel.pipeline.subgraphs import Key, Subgraph
from tfdist.sharding import slicing
from tfdist.sharding.layout import layout_of
from tfdist.types import Gradient, Logs, Nest, Scalar

T = TypeVar("T")


class PipelineStep(Step):
    """To the rest of a step, all stages of a replica look like one worker.

    After the last micro-batch, the stages share what is small: metrics, moving statistics, seeds
    and the gradients' weight. Each then updates its own weights.
    """

    def __init__(self, partitioned: PartitionedModel, strategy: Strategy) -> None:
        super().__init__(partitioned.model, strategy)
        self._partitioned, self._plan = partitioned, partitioned.plan
        self._stages = strategy.stages
        self._sums = GradientSums()

    def _train_batch(self, batch: Batch) -> None:
        weights = self._model.trainable_weights
        gradients: list[Mapping[int, Gradient]] = []
        backwards: list[Backward] = []

        def step(execution: Pass, part: TracedMicroBatch, data: Nest) -> Logs:
            loss, logs = _forward(self._model, data, self._plan.micro_batches > 1)
            part.note_trained(weights)
            backwards[:] = [part.backward(loss)]
            if seeds := backwards[0].seeds:
                terms = [tf.reduce_sum(x * tf.stop_gradient(seed)) for x, seed in seeds]
                loss = tf.add_n([tf.cast(term, tf.float64) for term in terms])
            with execution.recording.piece(execution.recording.last):
                loss = tf.identity(loss)
            with part.paused():
                gradients[:] = execution.recording.differentiate(loss, weights)
                for piece, own in enumerate(gradients):
                    with execution.recording.piece(piece, BACKWARD):
                        gradients[piece] = _slices_of(own, weights)
            part.first_update = tracing.position(tf.no_op())
            return logs

        execution, part = self._record(step, self.training, batch)
        if not any(gradients):
            raise UsageError("No trainable weight has a gradient. Unfreeze a layer.")
        results: dict[Key, object] = {Key(FORWARD, execution.recording.last): backwards[0].weight}
        for piece, own in enumerate(gradients):
            results[execution.key_of_gradients(piece)] = (own, backwards[0].factor) if own else None
        trained = sorted(set().union(*gradients))
        held = {at: weights[at] for at in trained if not internals.is_absent(weights[at])}
        writers = [
            (variable, execution.writer(variable)) for variable in self.training.state.carried
        ]

        def perform(
            subgraph: Subgraph, index: tf.Tensor, compute: Callable[[], Any], totals: tf.Tensor
        ) -> tf.Tensor:
            if subgraph.key.kind != FORWARD:
                own, factor = compute() or ({}, None)
                for at, gradient in own.items():
                    self._sums.add(at, gradient, factor)
                return totals
            rows, piece = execution.rows(index), subgraph.key.piece
            used = [v for v, by in writers if by is not None and piece in execution.pieces_using(v)]
            self._buffers.begin(rows, used)
            weight = self._measured(execution, self.training, subgraph, rows, compute)
            mine = [[0.0 if weight is None else weight], self._buffers.collect()[1:]]
            return totals + tf.concat(mine, 0)

        self._open_sums(held)
        totals = execution.run(results, perform, tf.zeros([self._buffers.size]))
        (totals,) = self._share(execution, self.training, totals)
        rows = tf.cast(batch.rows, tf.float32)
        total = Gradients(
            list(held.values()),
            self._take_sums(held, gradients),
            tf.sign(rows),  # clears what stand-in rows may have left
            totals[0],
            tf.concat([[rows], totals[1:]], 0),
        )
        with MicroBatch(1.0, self._buffers, part.scaled).active():
            self._strategy.run(lambda: sequence_of(self._model.optimizer).start(total, True))

    def _test_batch(self, batch: Batch) -> None:
        step = in_line(self._model.test_step)
        execution, _ = self._record(lambda execution, part, data: step(data), self.testing, batch)

        def perform(
            subgraph: Subgraph, index: tf.Tensor, compute: Callable[[], None], state: tf.Tensor
        ) -> tf.Tensor:
            self._measured(execution, self.testing, subgraph, execution.rows(index), compute)
            return state

        execution.run({Key(FORWARD, 0): None}, perform, tf.constant(0))
        self._share(execution, self.testing)

    def _record(
        self,
        step: Callable[[Pass, TracedMicroBatch, Nest], Logs],
        aggregator: MetricAggregator,
        batch: Batch,
    ) -> tuple[Pass, TracedMicroBatch]:
        whole = self._split(aggregator, batch.rows, batch.total_rows)
        homes: list[tuple[tf.Variable, int]] = []

        def trace(
            view: View, twin: tf.Graph | None
        ) -> tuple[tuple[Pass, PendingWork], TracedMicroBatch]:
            execution = Pass(self._partitioned, batch)
            execution.recording.add_readers(homes)
            placed = len(homes)
            with self._strategy.within_stage(), execution.record() as data:
                index = execution.recording.index
                split = dataclasses.replace(
                    whole,
                    rows=tf.cast(execution.rows(index), tf.float32),
                    micro_batches=self._plan.micro_batches,
                    continues=tf.logical_or(whole.continues, index > 0),
                )

                def run(part: TracedMicroBatch, data: Nest) -> Logs:
                    with passes.fusing(self._model):
                        return self._strategy.run(step, args=(execution, part, data))

                pending, part = aggregator.trace(run, data, split, None, view, twin)
            pieces = {
                key: execution.pieces_using(v) for key, v in aggregator.state.deferred.items()
            }
            homes[:] = [
                (aggregator.state.deferred[key], min(own)) for key, own in pieces.items() if own
            ]
            aggregator.feedback.version += len(homes) > placed
            return (execution, pending), part

        (execution, pending), part = traced.trace_until_settled(
            trace, aggregator.feedback, batch.data
        )
        aggregator.select(pending)
        self._note_findings(part)
        return execution, part

    def _measured(
        self,
        execution: Pass,
        aggregator: MetricAggregator,
        subgraph: Subgraph,
        rows: Scalar,
        compute: Callable[[], T],
    ) -> T:
        used = [
            v for v in self.metrics.variables if subgraph.key.piece in execution.pieces_using(v)
        ]
        with aggregator.guarding(used, rows):
            return compute()

    def _share(
        self, execution: Pass, aggregator: MetricAggregator, *sums: tf.Tensor
    ) -> list[tf.Tensor]:
        """Gives all stages the state that one of them has changed, and adds up their `sums`."""
        if self._stages.size == 1:
            return list(sums)
        writers = [(v, execution.writer(v, is_metric=True)) for v in aggregator.variables]
        writers += [(variable, execution.writer(variable)) for variable in self._buffers.local]
        changed = [(variable, piece) for variable, piece in writers if piece is not None]
        values = [
            tf.convert_to_tensor(variable)
            if self._plan.stage_of(piece) == self._stages.rank
            else tf.zeros(variable.shape, variable.dtype)
            for variable, piece in changed
        ]
        with self._stages.uncounted():
            totals = buckets.fused(
                [*values, *sums], functools.partial(functional.allreduce, self._stages)
            )
        for (variable, _), total in zip(changed, totals, strict=False):
            variable.assign(total)
        return totals[len(changed) :]

    def _open_sums(self, held: Mapping[int, keras.Variable]) -> None:
        for at, weight in held.items():
            if at not in self._sums.totals:
                shape = layout_of(weight).slice_shape
                zeros = functools.partial(tf.zeros, shape, sum_dtype(weight.dtype))
                self._sums.totals[at] = graph.scratch(zeros)
        self._sums.clear(held)

    def _take_sums(
        self, held: Mapping[int, keras.Variable], gradients: Sequence[Mapping[int, Gradient]]
    ) -> list[Gradient]:
        """The gradients of the weights that are here. Stages that share a weight add theirs up."""
        optimizer, values = self._model.optimizer, []
        will_travel = self._strategy.replicas.size > 1 or bool(find(optimizer, GradientReducer))
        for at, weight in held.items():
            value, stages = self._sums.read(at), layout_of(weight).stages or ()
            if len(stages) > 1:
                sharers = self._stages.subgroup([self._stages.members[stage] for stage in stages])
                value = sharers.allreduce(value)
            is_sparse = all(isinstance(own[at], tf.IndexedSlices) for own in gradients if at in own)
            values.append(touched_rows(value) if is_sparse and will_travel else value)
        return values


def _slices_of(
    gradients: Mapping[int, Gradient], weights: Sequence[keras.Variable]
) -> dict[int, Gradient]:
    """The gradients for this worker's slices of the weights, by the weights' positions."""
    slices = {at: layout_of(weights[at]).sliced for at in gradients}
    others = [at for at in gradients if not slices[at]]
    whole = dict(zip(others, slicing.whole([gradients[at] for at in others]), strict=True))
    return {at: slicing.cut(slices[at], whole.get(at, each)) for at, each in gradients.items()}


def _forward(model: keras.Model, data: Nest, has_equal_rows: bool) -> tuple[tf.Tensor, Logs]:
    """Keras's `train_step` without the gradients: the scaled loss, and the logs."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    outputs = model(x, training=True)
    loss = internals.training_loss(model, x, y, outputs, sample_weight)
    rows = batches.count_rows([y, x] if has_equal_rows else x)  # spares the last stage an upload
    internals.loss_trackers(model)[0].update_state(loss, sample_weight=rows)
    logs = model.compute_metrics(x, y, outputs, sample_weight=sample_weight)
    return model.optimizer.scale_loss(loss), logs
