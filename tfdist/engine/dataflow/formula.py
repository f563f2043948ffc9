"""Recomputes tensors of a step from the statistics of the global batch."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfdist import internals
from tfdist.engine import batches
from tfdist.engine.dataflow import polynomials
from tfdist.engine.dataflow.analysis import Dataflow
from tfdist.engine.dataflow.kinds import Extent, Partial, Replicated
from tfdist.engine.dataflow.polynomials import ROWS, Monomial, Reduction, Statistic
from tfdist.internals import tracing
from tfdist.sharding import gathering

NEUTRAL = {"sum": 0.0, "max": -float("inf"), "min": float("inf")}


class Key(NamedTuple):
    """Names an input of a formula. One without a reduction is the same in all parts."""

    name: str
    reduction: Reduction | None = None


Values = Mapping[Key, tf.Tensor]

ROWS_KEY = Key(ROWS.name, "sum")


def key_of(statistic: Statistic) -> Key:
    return Key(statistic.name, statistic.reduction)


class Formula:
    """The subgraph between a step's reductions over the rows and some of its results.

    `measure` gives a part's values of the subgraph's inputs. `evaluate` replays the ops on any
    values, such as the sums over all parts, and may do so in another graph.

    Args:
        targets: The results.
        assignments: Ops that `evaluate` replays for their side effects, in program order.
        is_live: Selects the variable reads that `evaluate` replays. The others keep the value that
            the step read.

    Attributes:
        doubts: The reasons, if any, why the results differ from the global batch's.
    """

    def __init__(
        self,
        flow: Dataflow,
        targets: Sequence[tf.Tensor],
        assignments: Sequence[tf.Operation] = (),
        is_live: Callable[[tf.Operation], bool] = lambda op: False,
    ) -> None:
        self._flow, self._targets, self._is_live = flow, list(targets), is_live
        self._repeats: dict[int, bool] = {}
        self._statistics: dict[Statistic, None] = {ROWS: None}
        self._leaves: dict[int, Partial] = {}
        self._aliases: dict[int, tf.Tensor] = {}
        self._gathered: dict[int, gathering.Wanted] = {}  # live reads of sharded variables
        self._given: list[tf.Tensor] = []
        self._function: Callable[..., list[tf.Tensor]] | None = None
        self.doubts: dict[str, None] = {}
        roots = [*targets, *(x for op in assignments for x in op.inputs)]
        self._order = list(internals.inputs_first(roots, self._visit, lambda _: False))
        self._assignments = list(assignments)
        # The step's graph may be rewritten before `evaluate` is called.
        self._inputs = {op: op.inputs for op in (*(x.op for x in self._order), *assignments)}

    @property
    def is_live(self) -> bool:
        """Whether `evaluate` reads a variable."""
        return bool(self._gathered) or any(self._is_live(tensor.op) for tensor in self._order)

    @property
    def takes_inputs(self) -> bool:
        """Whether `evaluate` needs anything from a part."""
        return bool(self._leaves or self._given or self._assignments)

    @property
    def trained(self) -> list[tf.Tensor]:
        """The step's tensors through which the results depend on trainable variables."""
        tensors = [s.tensor for s in self._statistics if s.is_trained and s.tensor is not None]
        return tensors + [tensor for tensor in self._given if self._flow[tensor].is_trained]

    def measure(
        self, rows: tf.Tensor, proxies: Mapping[int, tf.Tensor] | None = None
    ) -> dict[Key, tf.Tensor]:
        """The inputs on a part with `rows` rows. `proxies` replace tensors, by `id`.

        Statistics are float64. An empty part gives each reduction's neutral element.
        """
        proxies, rows = proxies or {}, tf.cast(rows, tf.float64)
        has_stand_in = self._flow.batch is not None  # which an empty part computes on
        computed = (
            tf.cast(batches.count_rows(self._flow.batch), rows.dtype) if has_stand_in else rows
        )

        @functools.cache
        def own(statistic: Statistic) -> tf.Tensor:
            if statistic.tensor is None:
                return computed
            if statistic.axis is not None:
                return tf.cast(tf.shape(statistic.tensor)[statistic.axis], tf.float64)
            value = tf.cast(proxies.get(id(statistic.tensor), statistic.tensor), tf.float64)
            return _scaled(value, polynomials.inverse(statistic.scale), own)

        values = {Key(tensor.name): proxies.get(id(tensor), tensor) for tensor in self._given}
        for tensor in self._order:
            if (leaf := self._leaves.get(id(tensor))) and leaf.extents:
                shape = tf.shape(tensor.op.inputs[0]) if tensor.op.type == "Size" else tensor
                sizes = tf.unstack(tf.reshape(tf.cast(shape, tf.float64), [len(leaf.extents)]))
                units = [_unit(s, e, computed) for s, e in zip(sizes, leaf.extents, strict=True)]
                values[Key(tensor.name)] = tf.stack(units)
        for statistic in self._statistics:
            neutral = tf.constant(NEUTRAL[statistic.reduction or "sum"], tf.float64)
            values[key_of(statistic)] = tf.where(rows > 0, own(statistic), neutral)
        return values

    def evaluate(self, values: Values, nonzero: Collection[Statistic] = ()) -> list[tf.Tensor]:
        """Computes the targets. The functions of statistics in `nonzero` give 1 instead of 0."""
        if tf.executing_eagerly():
            keys, tensors = list(values), list(values.values())
            if self._function is None:
                self._function = tf.function(
                    lambda *given: self.evaluate(dict(zip(keys, given, strict=True))),
                    autograph=False,
                ).get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in tensors))
            return self._function(*tensors)
        made: dict[int, tf.Tensor] = {}
        copies: dict[tf.Operation, tf.Operation] = {}
        guarded = {self._flow.algebra.key(s.tensor) for s in nonzero if s.reduction is None}

        def whole(statistic: Statistic) -> tf.Tensor:
            if statistic.reduction is None:
                return tf.cast(made[id(statistic.tensor)], tf.float64)
            return values[key_of(statistic)]

        def repeat(op: tf.Operation) -> tf.Operation:
            if op not in copies:
                copies[op] = internals.copy_op(op, [made[id(x)] for x in self._inputs[op]])
            return copies[op]

        steps: list[tf.Tensor | tf.Operation] = [*self._order, *self._assignments]
        if self._assignments:
            steps.sort(key=lambda step: tracing.position(getattr(step, "op", step)))
        for step in steps:
            if isinstance(step, tf.Operation):
                repeat(step)
                continue
            if step.dtype == tf.resource:
                value = self._flow.variables.outside(step)
            elif leaf := self._leaves.get(id(step)):
                value = _from_statistics(step, leaf, values, whole)
            elif wanted := self._gathered.get(id(step)):
                value = wanted.store.read(wanted.dtype)
            elif Key(step.name) in values:
                value = values[Key(step.name)]
            elif id(step) in self._aliases:
                value = made[id(self._aliases[id(step)])]
                value = tf.stop_gradient(value) if step.op.type == "ReadVariableOp" else value
            else:
                value = repeat(step.op).outputs[step.value_index]
            if guarded and step.dtype != tf.resource and self._flow.algebra.key(step) in guarded:
                value = tf.where(value == 0, tf.ones_like(value), value)
            made[id(step)] = value
        return [made[id(target)] for target in self._targets]

    def _visit(self, tensor: tf.Tensor) -> Sequence[tf.Tensor]:
        """Classifies a tensor as an input or an inner node, and returns its dependencies."""
        kind = self._flow[tensor]
        if tensor.dtype == tf.resource:
            return ()
        if self._is_live(tensor.op):
            return tensor.op.inputs
        if (wanted := gathering.read_behind(tensor)) and self._follows_live_read(tensor):
            self._gathered[id(tensor)] = wanted
            return ()
        if isinstance(kind, Replicated):
            if kind.is_constant or self._follows_live_read(tensor):
                return self._repeated(tensor)
            self._given.append(tensor)
            return ()
        is_read = internals.is_stateful(tensor.op) and self._flow.alias(tensor) is None
        is_leaf = isinstance(kind, Partial) and (kind.statistic or kind.extents)
        if isinstance(kind, Partial) and not is_leaf and not is_read:
            return self._repeated(tensor)
        if kind.doubt:
            self.doubts[kind.doubt] = None
        leaf = kind if isinstance(kind, Partial) and is_leaf else self._flow.as_mean(tensor)
        self._leaves[id(tensor)] = leaf
        lengths = [extent.length for extent in leaf.extents or () if extent]
        return [x for s in [*lengths, *filter(None, [leaf.statistic])] for x in self._take(s)]

    def _repeated(self, tensor: tf.Tensor) -> Sequence[tf.Tensor]:
        if (alias := self._flow.alias(tensor)) is not None:
            self._aliases[id(tensor)] = alias
        return self._flow.inputs(tensor)

    def _take(self, statistic: Statistic) -> list[tf.Tensor]:
        """Makes a statistic an input. Returns the functions of statistics that it is scaled by."""
        if statistic.reduction is None:
            return [statistic.tensor]
        self._statistics[statistic] = None
        return [
            x for other, _ in polynomials.all_factors(statistic.scale) for x in self._take(other)
        ]

    def _follows_live_read(self, tensor: tf.Tensor) -> bool:
        def inputs(x: tf.Tensor) -> Sequence[tf.Tensor]:
            if self._is_live(x.op) or self._flow.is_declared(x):
                return ()
            return [y for y in self._flow.inputs(x) if isinstance(self._flow[y], Replicated)]

        for x in internals.inputs_first([tensor], inputs, lambda x: id(x) in self._repeats):
            self._repeats[id(x)] = self._is_live(x.op) or any(
                self._repeats[id(y)] for y in inputs(x)
            )
        return self._repeats[id(tensor)]


def _scaled(
    value: tf.Tensor, scale: Monomial, value_of: Callable[[Statistic], tf.Tensor]
) -> tf.Tensor:
    """`value * scale`, which is 0 where a count in it is 0, even if the mean of nothing was NaN."""
    for statistic, exponent in polynomials.all_factors(scale):
        operation = tf.math.multiply_no_nan if exponent > 0 else tf.math.divide_no_nan
        value = operation(value, value_of(statistic) ** abs(exponent))
    return value


def _unit(size: tf.Tensor, extent: Extent | None, rows: tf.Tensor) -> tf.Tensor:
    """The constant in an element of a shape."""
    if extent is None:
        return size
    return (size - extent.extra) / rows**extent.power if extent.length is ROWS else size**0


def _from_statistics(
    tensor: tf.Tensor, leaf: Partial, values: Values, whole: Callable[[Statistic], tf.Tensor]
) -> tf.Tensor:
    if leaf.statistic:
        value = _scaled(whole(leaf.statistic), leaf.statistic.scale, whole)
    else:
        extents = leaf.extents or ()
        sizes = [
            unit if extent is None else unit * whole(extent.length) ** extent.power + extent.extra
            for unit, extent in zip(tf.unstack(values[Key(tensor.name)]), extents, strict=True)
        ]
        is_product = tensor.op.type == "Size"
        value = tf.reduce_prod(sizes) if is_product else tf.reshape(tf.stack(sizes), tensor.shape)
    return tf.cast(value if tensor.dtype.is_floating else tf.round(value), tensor.dtype)
