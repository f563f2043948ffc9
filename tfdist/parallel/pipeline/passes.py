"""Runs one batch through a pipeline: splits it into micro-batches, records one, executes all."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import keras
import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import ProcessGroup
from tfdist.engine import batches
from tfdist.engine.batches import Batch
from tfdist.errors import UsageError
from tfdist.parallel.pipeline import schedules, sliced, spans, subgraphs
from tfdist.parallel.pipeline.executor import Executor, Perform
from tfdist.parallel.pipeline.network import Network
from tfdist.parallel.pipeline.recording import Recording
from tfdist.parallel.pipeline.schedules import BACKWARD, FORWARD, WEIGHTS, Schedule
from tfdist.parallel.pipeline.spans import Site, Span
from tfdist.parallel.pipeline.subgraphs import Key
from tfdist.sharding import shards, slicing
from tfdist.sharding.layout import layout_of
from tfdist.types import Count, Nest, Variable

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Plan:
    """A strategy's pipeline settings, which do not depend on the model.

    Attributes:
        stages: The process group of this replica's stages.
        tensor: That of the workers that share this stage.
        pieces: The number of consecutive chunks of layers. A stage runs one or more.
    """

    stages: ProcessGroup
    tensor: ProcessGroup
    schedule: Schedule
    pieces: int
    splits: Sequence[str] | None
    micro_batches: int
    recompute: bool

    def stage_of(self, piece: int) -> int:
        return piece % self.stages.size

    def recomputed(self) -> set[int]:
        """The pieces to recompute. It saves nothing if backward directly follows forward."""
        return {
            action.piece
            for actions in (self.schedule if self.recompute else ())
            for action, following in itertools.pairwise(actions)
            if action.kind == FORWARD and following != action._replace(kind=BACKWARD)
        }


class PartitionedModel:
    """A model whose layers are assigned to the pieces of a plan.

    Attributes:
        owners: The piece of each of the network's calls, by its site.
        weights: Each weight that may be trained, with the pieces that use it. One that only a
            loss uses is in the last piece. Buffers, such as moving statistics and random seeds, are
            small, and are kept on all stages.
    """

    def __init__(
        self, model: keras.Model, plan: Plan, network: Network, owners: Mapping[Site, int]
    ) -> None:
        self.model, self.plan, self.network, self.owners = model, plan, network, owners
        users: dict[int, set[int]] = {}
        for call in network.calls:
            for weight in call.weights:
                users.setdefault(id(weight), set()).add(owners[call.site])
        piece, of_training = 0, set(users)
        for call in network.inference:
            piece = owners.get(call.site, piece)
            for key in set(map(id, call.weights)) - of_training:
                if call.site in owners or key not in users:  # else it is read where it is
                    users.setdefault(key, set()).add(piece)
        state = {id(v) for layer in internals.layers(model) for v in internals.own_state(layer)}
        self.weights = [
            (weight, sorted(users.get(id(weight), [plan.pieces - 1])))
            for weight in model.weights
            if id(weight) not in state
        ]

    @property
    def is_placed(self) -> bool:
        return all(layout_of(weight).stages for weight, _ in self.weights)

    def holders(self) -> list[tuple[keras.Variable, tuple[int, ...]]]:
        """Each weight, with the stages that store it."""
        return [(w, tuple(sorted(set(map(self.plan.stage_of, own))))) for w, own in self.weights]


class Pass:
    """One execution of the pipeline, on one replica's part of a batch."""

    def __init__(self, partitioned: PartitionedModel, batch: Batch) -> None:
        self._partitioned, self._plan, self._batch = partitioned, partitioned.plan, batch
        self._filled_rows = batches.count_rows(batch.filled)
        self._filled = graph.uploaded(batch.filled)  # once, and only what this stage uses
        most_rows = graph.pinned(tf.cast(batch.total_rows, tf.int32))  # the same on all workers
        self._count = tf.clip_by_value(most_rows, 1, partitioned.plan.micro_batches)
        if partitioned.plan.micro_batches > 1:
            batches.require_equal_rows(batch.filled)
        self.recording = Recording(
            partitioned.plan.pieces, [(w, own[0]) for w, own in partitioned.weights]
        )

    def rows(self, index: tf.Tensor) -> Count:
        """The rows of a micro-batch. The first ones are a row longer, and the last may be empty."""
        each, extra = self._divide(self._batch.rows)
        return each if isinstance(extra, int) and not extra else each + graph.flag(index < extra)

    def _divide(self, rows: Count) -> tuple[Count, Count]:
        return rows // self._plan.micro_batches, rows % self._plan.micro_batches

    @contextlib.contextmanager
    def record(self) -> Iterator[Nest]:
        """Records the model's ops on the micro-batch that it yields, which is never empty."""
        recording, owners = self.recording, self._partitioned.owners

        def around(span: Span) -> contextlib.AbstractContextManager[None]:
            if span.site not in owners:  # such as a call that only inference makes
                return contextlib.nullcontext()
            label = recording.piece if span.site.kind == "whole" else recording.between_layers
            return label(owners[span.site])

        with recording.open(), spans.watching(self._partitioned.model, around):
            if self._plan.tensor.size > 1:
                slicing.declare_partitioned()
            yield self._micro_batch(recording.index)

    def _micro_batch(self, index: tf.Tensor) -> Nest:
        filled = self._filled
        if self._plan.micro_batches == 1:  # its tensors may differ in length, as a graph's do
            return filled
        each, extra = self._divide(self._filled_rows)
        start = index * each + tf.minimum(index, extra)
        is_even = isinstance(extra, int) and not extra
        return batches.rows_or_first(filled, start, each if is_even else self.rows(index))

    def pieces_using(self, variable: Variable) -> set[int]:
        return self._pieces_of(self.recording.users(variable))

    def _pieces_of(self, ops: Sequence[tf.Operation]) -> set[int]:
        return {owner.piece for op in ops if (owner := self.recording.assignment[op])}

    def writer(self, variable: Variable, is_metric: bool = False) -> int | None:
        """The piece whose forward pass may change a variable, if there is one.

        The last piece reads every metric for the logs, but those reads never run.
        """
        writes = [op for op in self.recording.users(variable) if subgraphs.has_effect(op)]
        if not writes:
            return None
        users = self._pieces_of(writes) if is_metric else self.pieces_using(variable)
        if len(set(map(self._plan.stage_of, users))) > 1:
            raise UsageError(
                f"{writes[0].name!r} changes variable {variable.name!r} in the forward pass, but "
                f"pieces {sorted(users)} use it on different stages. Give each use a layer of its "
                "own, or split elsewhere."
            )
        return min(users)

    def run(self, results: Mapping[Key, object], perform: Perform, state: T) -> T:
        """Executes the recording, with its backward passes if `results` asks for any of them."""
        plan, recording = self._plan, self.recording
        self._require_weights_in_place()
        self._require_separate_seeds()
        kinds = {key.kind for key in results}
        order = [Key(FORWARD, piece) for piece in range(plan.pieces)]
        if kinds != {FORWARD}:
            later = [BACKWARD, WEIGHTS] if WEIGHTS in kinds else [BACKWARD]
            order += [Key(kind, piece) for piece in range(plan.pieces)[::-1] for kind in later]
        whole = self._partitioned.model.weights
        if plan.tensor.size > 1:
            recording, results, whole = sliced.partitioned(recording, results, whole, plan.tensor)
        if WEIGHTS in kinds:
            subgraphs.defer_weight_gradients(recording.assignment, recording.passed_back)
        parts = subgraphs.partition(
            recording.assignment, results, order, plan.stages.size, plan.recomputed()
        )
        executor = Executor(recording, parts, plan.stages, self._count, self._partitioned.model)
        # Gathering for each micro-batch would multiply the traffic, so a stage does it once.
        with shards.resident(whole):
            return executor.run(plan.schedule, perform, state)

    def key_of_gradients(self, piece: int) -> Key:
        return Key(WEIGHTS if schedules.splits_backward(self._plan.schedule) else BACKWARD, piece)

    def _require_weights_in_place(self) -> None:
        for weight, _ in self._partitioned.weights:
            stages = layout_of(weight).stages or range(self._plan.stages.size)
            for op in self.recording.users(weight):
                if (owner := self.recording.assignment[op]) and self._plan.stage_of(
                    owner.piece
                ) not in stages:
                    raise UsageError(
                        f"{op.name!r} in piece {owner.piece} uses weight {weight.path!r}, which is "
                        "on another stage. A weight is on the stages that use it in the model's "
                        "`call` in training. Use it there too, or split elsewhere."
                    )

    def _require_separate_seeds(self) -> None:
        state = internals.global_seed_state()
        users = self.pieces_using(state) if state is not None else set()
        if len(set(map(self._plan.stage_of, users))) > 1:
            raise UsageError(
                f"Pieces {sorted(users)} call `keras.random` without a `seed`, so their stages "
                "would draw the same numbers. Give each layer a `keras.random.SeedGenerator`."
            )
