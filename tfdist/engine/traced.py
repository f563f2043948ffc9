"""The micro-batch of a traced step, whose graph is analysed to weight its gradients exactly."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeVar

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.comm.scaling import times
from tfdist.engine import batches
from tfdist.engine.dataflow import Dataflow, ops, polynomials, variables
from tfdist.engine.dataflow.kinds import Kind, Opaque, Partial, Replicated, Rows
from tfdist.engine.normalizer import Backward, LossNormalizer
from tfdist.engine.split import MORE_WORKERS, Split
from tfdist.engine.totals import Totals
from tfdist.engine.watched import Differentiate, WatchedMicroBatch, cast_like
from tfdist.graph import is_variable
from tfdist.internals import tracing
from tfdist.micro_batch import BufferDeltas, Weighted
from tfdist.overrides import override
from tfdist.types import Gradient, Leaf, Nest, Variable

#: The static batch size that a trace sees: unknown, twice the real one, or the real one.
View = Literal["open", "doubled", "given"]

T = TypeVar("T")


@dataclasses.dataclass
class TraceFeedback:
    """Facts that a trace found too late to act on. The step is retraced with them.

    Attributes:
        used_tapes: The indices of the `tape.gradient` calls whose results the step uses for more
            than an update.
        needs_new_weights: Whether the step uses its weights after it has updated them.
        version: Incremented for each new fact, including those that are stored elsewhere.
    """

    used_tapes: set[int] = dataclasses.field(default_factory=set)
    needs_new_weights: bool = False
    version: int = 0


def trace_until_settled(
    trace: Callable[[View, tf.Graph | None], tuple[T, "TracedMicroBatch"]],
    feedback: TraceFeedback,
    data: Nest,
) -> tuple[T, "TracedMicroBatch"]:
    """Calls `trace`, which starts a new graph each time, until `feedback` stops changing.

    A static batch size is hidden from the model, or its losses would divide by a constant that
    looks like any other. If the model needs the size, it is also traced on twice the rows: the
    constants that differ in that `twin` graph are those that depend on the batch size.
    """
    view: View = "open"
    twin = None
    while True:
        version = feedback.version
        try:
            result = trace(view, twin)
        except Exception:
            if view != "open" or not isinstance(batches.count_rows(data), int):
                raise
            view = "given"
            with contextlib.suppress(Exception):  # without a twin, the user is warned
                twin = trace("doubled", None)[1].flow.graph
        else:
            if feedback.version == version:
                return result


class TracedMicroBatch(WatchedMicroBatch):
    """Analyses the losses that a step differentiates, and how it uses their gradients.

    Attributes:
        first_update: The position in the graph at which the buffer deltas were collected, if any.
    """

    def __init__(
        self,
        model: keras.Model,
        split: Split,
        deltas: BufferDeltas | None,
        flow: Dataflow,
        feedback: TraceFeedback,
        running: Totals,
    ) -> None:
        super().__init__(model, split, deltas)
        self.flow = flow
        self.first_update: int | None = None
        self._feedback = feedback
        self._normalizer = LossNormalizer(flow, split, running)
        self._hidden: list[tuple[tf.Tensor, tf.Tensor]] = []
        self._lacks_rows = False
        self._tapes = 0
        self._local: dict[int, tuple[int, Gradient, Gradient, Backward]] = {}

    def take(self, data: Nest, view: View) -> Nest:
        """Declares the batch to the dataflow analysis, and returns it in the given `view`."""

        def copy(tensor: tf.Tensor) -> tf.Tensor:
            tensor = tf.identity(tensor)
            if self.split.is_whole:
                self.flow.declare(tensor, Opaque())
            return tensor

        def take(leaf: Leaf | None) -> Leaf | None:
            if not isinstance(leaf, (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)):
                return leaf
            leaf = tf.nest.map_structure(copy, leaf, expand_composites=True)
            if self.split.is_whole or leaf.shape.rank == 0:
                return leaf
            if (
                isinstance(leaf, tf.Tensor)
                and leaf.shape[:1].is_fully_defined()
                and view != "given"
            ):
                shape = [2 * leaf.shape[0] if view == "doubled" else None, *leaf.shape[1:]]
                given = tf.raw_ops.PlaceholderWithDefault(input=leaf, shape=None)
                given.set_shape(shape)
                self._hidden += [(given, leaf)] * (view == "open")
                leaf = given
            self.flow.declare_rows(leaf)
            return leaf

        self._data = tf.nest.map_structure(take, data)
        return self._data

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def by_rows(
            stock: Callable[..., None], value: tf.Tensor, sample_weight: tf.Tensor | None = None
        ) -> None:
            stock(value, sample_weight=batches.count_rows(self._data))

        with contextlib.ExitStack() as stack:
            # Keras weighs each output's loss by the rows only if their number is fixed.
            for tracker in internals.loss_trackers(self.model)[1:]:
                update = functools.partial(by_rows, tracker.update_state)
                stack.enter_context(override(tracker, "update_state", update))
            if self._hidden:
                stack.enter_context(override(tf.TensorShape, "__getitem__", self._noting_rows()))
            with super().watching(), tracing.inlining_functions(self.flow.graph):
                yield

    def _noting_rows(self) -> Callable[[tf.TensorShape, int | slice], object]:
        """`TensorShape.__getitem__`, which notes when the user's code gets None for `shape[0]`."""
        stock = tf.TensorShape.__getitem__

        def item(shape: tf.TensorShape, key: int | slice) -> object:
            size = stock(shape, key)
            if size is None and key == 0 and ops.is_users(sys._getframe(1).f_code.co_filename):
                self._lacks_rows = True
            return size

        return item

    def finish(self) -> None:
        """Ends the trace. Nothing may be read from the graph afterwards."""
        if self._lacks_rows:  # None can pass unnoticed, as in `x[:None]`
            raise LookupError("The step asks for the number of rows.")
        for number, handed, _, _ in self._local.values():
            if getattr(handed, "values", handed).consumers():
                self._mark_used(number)
        for hidden, tensor in self._hidden:  # TensorFlow's optimizer may know the shapes
            tracing.reroute(hidden, tensor)

    def backward(self, loss: tf.Tensor, by_rows: bool = False) -> Backward:
        """Plans the backward pass of a scalar loss, and warns if it cannot be exact."""
        backward = self._normalizer.backward(loss, by_rows)
        for cause, remedy in backward.doubts:
            self.warn(cause, remedy)
        self.needs_even_window |= backward.needs_even_window
        self.factor = backward.factor
        return backward

    def gradient(
        self, stock: Differentiate, target: Nest, sources: Nest, output_gradients: Nest
    ) -> Nest:
        number, self._tapes = self._tapes, self._tapes + 1
        targets = [tf.convert_to_tensor(each) for each in tf.nest.flatten(target)]
        given = [None] * len(targets) if output_gradients is None else output_gradients
        scaled = [
            each if seed is None else each * tf.cast(tf.stop_gradient(seed), each.dtype)
            for each, seed in zip(targets, tf.nest.flatten(given), strict=True)
        ]
        sums = [each if each.shape.rank == 0 else tf.reduce_sum(each) for each in scaled]
        loss = sums[0] if len(sums) == 1 else tf.add_n([tf.cast(s, tf.float32) for s in sums])
        kind, flat = self.flow[loss], tf.nest.flatten(sources)
        has_rows = [not is_variable(s) and not isinstance(self._kind(s), Replicated) for s in flat]
        is_sum = isinstance(kind, Partial) and polynomials.is_additive(kind.terms)
        if (
            not isinstance(kind, Partial)
            and tf.compat.v1.get_default_graph() is not self.flow.graph
        ):
            return stock(target, sources, output_gradients)  # as for one row, in `vectorized_map`
        is_own = (all(has_rows) and (is_sum or isinstance(kind, Replicated))) or (
            isinstance(kind, Replicated)
            and not any(map(is_variable, flat))
            and not any(map(self.flow.is_declared, self._ancestors(loss)))
        )
        if is_own:  # the gradient is per row, or does not depend on the rows
            return self._declared(stock(target, sources, output_gradients), sources)
        if (
            self.split.window > 1
            and self.optimizers
            and any(variables.follows_update(x.op) for x in self._ancestors(loss))
        ):
            self.warn(
                f"the loss at {ops.describe(loss.op)} uses weights that the step has just updated, "
                "and accumulation delays that update",
                MORE_WORKERS,
            )

        is_used = number in self._feedback.used_tapes or any(has_rows)
        backward = self.backward(loss, by_rows=is_used)
        if backward.seeds:
            starts = _on_the_tape(backward.seeds, list(zip(sums, scaled, targets, strict=True)))
            target, output_gradients = map(list, zip(*starts, strict=True))
        with override(self, "applies_gradients", not is_used):
            found = stock(target, flat, output_gradients)
        if is_used:
            found = self._of_whole_batch(found, has_rows, loss)
            return self._declared(tf.nest.pack_sequence_as(sources, found), sources)
        return tf.nest.pack_sequence_as(
            sources, [self._traceable_copy(g, number, backward) for g in found]
        )

    def weigh(self, values: Sequence[Gradient], variables: Sequence[keras.Variable]) -> Weighted:
        self.note_trained(variables)
        known = [self._local[id(value)] for value in values if id(value) in self._local]
        if len(known) == len(values) and len({number for number, *_ in known}) == 1:
            backward = known[0][3]
            return Weighted([value for _, _, value, _ in known], backward.factor, backward.weight)
        for number, *_ in known:
            self._mark_used(number)
        if self.split.is_whole:
            return super().weigh(values, variables)
        kinds = [self._kind(value) for value in values]
        is_whole = all(isinstance(kind, Replicated) and not kind.is_noisy for kind in kinds)
        for variable, kind in zip(variables, kinds, strict=True):
            is_mean = isinstance(kind, Partial) and polynomials.is_mean(kind.terms)
            if isinstance(kind, Replicated) and kind.is_noisy:
                cause = "has random noise, and the workers' draws are averaged"
                remedy = "Give all workers one draw, with `tfdist.collectives.broadcast`."
            elif not isinstance(kind, Replicated) and (kind.doubt or not is_mean):
                cause = "does not come from a `tf.GradientTape`, and is taken for a mean over rows"
                remedy = "Differentiate the batch's loss with a tape."
            else:
                continue
            self.warn(f"the gradient of {_name(variable)} {cause}", remedy)
            break
        is_exchanged = is_whole and self.split.group.size == self.split.replicas
        return super().weigh(values, variables)._replace(is_exchanged=is_exchanged)

    @contextlib.contextmanager
    def updating(self, optimizer: keras.Optimizer) -> Iterator[None]:
        if tf.compat.v1.get_default_graph() is not self.flow.graph:  # it may never run
            self.deltas = None
        if self.deltas:
            self.first_update = tracing.position(tf.no_op())
        with super().updating(optimizer), variables.updating():
            yield

    def note_collective(self, result: tf.Tensor, members: Sequence[int]) -> None:
        if self._is_paused:
            return
        if self.flow.is_in_batch_norm(result.op):
            self.flow.declare(result, Opaque(is_trained=True))
            self.flow.declare(result, self.flow.as_mean(result))
        elif set(members) >= set(self.split.group.members):
            self.flow.declare(result, Replicated(is_trained=result.dtype.is_floating))
            if self.split.is_sequential:
                cause = f"the collective {ops.describe(result.op)} sees one micro-batch"
                self.warn(cause, MORE_WORKERS)

    def _ancestors(self, tensor: tf.Tensor) -> Iterator[tf.Tensor]:
        return internals.inputs_first([tensor], self.flow.inputs, lambda _: False)

    def _kind(self, value: Gradient) -> Kind:
        return self.flow[value.values if isinstance(value, tf.IndexedSlices) else value]

    def _traceable_copy(
        self, value: Gradient | None, number: int, backward: Backward
    ) -> Gradient | None:
        """A copy of a local gradient. If the copy gets consumers, the step uses the gradient."""
        if value is None:
            return None
        handed = _copy(value)
        self._local[id(handed)] = number, handed, value, backward
        return handed

    def _mark_used(self, number: int) -> None:
        if number not in self._feedback.used_tapes:
            self._feedback.used_tapes.add(number)
            self._feedback.version += 1

    def _of_whole_batch(
        self, found: list[Gradient | None], has_rows: list[bool], loss: tf.Tensor
    ) -> list[Gradient | None]:
        """One device's gradients: all-reduced for variables, and rescaled for per-row sources."""
        split, shared = self.split, [g for g, rows in zip(found, has_rows, strict=True) if not rows]
        if shared and split.is_sequential:
            self.warn(
                f"the step uses the gradient of {ops.describe(loss.op)} other than to apply it, "
                "and sees that of one micro-batch",
                "Clip through the optimizer's arguments. " + MORE_WORKERS,
            )
        self.needs_even_window |= any(has_rows)
        whole = iter(self.exchanged(shared, split.rows) if shared else ())
        share = split.rows / (split.window * split.batch_rows)
        return [
            cast_like(None if value is None else times(value, share), value)
            if rows
            else next(whole)
            for value, rows in zip(found, has_rows, strict=True)
        ]

    def _declared(self, gradients: Nest, sources: Nest) -> Nest:
        """Copies of gradients, each declared to have the kind of its source."""

        def declare(value: Gradient | None, source: tf.Tensor | Variable) -> Gradient | None:
            if value is None:
                return None
            value = _copy(value)
            kind = Replicated() if is_variable(source) else self._kind(source)
            if isinstance(kind, Rows):
                kind = Rows(axis=kind.axis, length=kind.length)
            elif not isinstance(kind, Replicated):
                kind = Opaque(doubt=kind.doubt)
            for tensor in tf.nest.flatten(value, expand_composites=True):
                if tensor is not None:
                    self.flow.declare(tensor, dataclasses.replace(kind, is_trained=True))
            return value

        pairs = zip(tf.nest.flatten(gradients), tf.nest.flatten(sources), strict=True)
        return tf.nest.pack_sequence_as(sources, [declare(*pair) for pair in pairs])


def _on_the_tape(
    seeds: list[tuple[tf.Tensor, tf.Tensor]], sums: list[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Backpropagates seeds through the ops that summed the targets, which the tape did not see."""
    starts = []
    for tensor, seed in seeds:
        target = next((each for *made, each in sums if any(tensor is x for x in made)), tensor)
        if target is not tensor:
            (seed,) = tf.gradients(tensor, target, seed, stop_gradients=target)
        starts.append((target, seed))
    return starts


def _copy(value: Gradient) -> Gradient:
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(
            tf.identity(value.values), tf.identity(value.indices), value.dense_shape
        )
    return tf.identity(value)


def _name(variable: Variable) -> str:
    return repr(getattr(variable, "path", variable.name))
