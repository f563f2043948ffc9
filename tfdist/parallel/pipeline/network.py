"""Traces a Keras model into a list of calls, with their costs and the weights that they use.

The trace never runs, and gives no weight a value.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.errors import UsageError
from tfdist.graph import stored
from tfdist.internals import tracing
from tfdist.parallel import costs, examples
from tfdist.parallel.pipeline import spans
from tfdist.parallel.pipeline.spans import Site, Span
from tfdist.parallel.pipeline.subgraphs import Ref, has_effect, is_stateful, tensors_in
from tfdist.types import Nest

_ATTRIBUTE = "_tfdist_network"

#: The multiply-adds that take as long as writing one activation.
_COST_OF_ELEMENT = 16


class UntraceableError(UsageError):
    """A model's input is not known, or its `call` fails on it."""


class Value(NamedTuple):
    """A tensor that one call passes to others.

    Attributes:
        source: The position of that call. The model's inputs are negative.
        name: Its name in the trace.
        size: Its elements, for one row.
    """

    source: int
    name: str
    size: int


@dataclasses.dataclass(frozen=True)
class Call:
    """One use of a layer, or the ops between two.

    Attributes:
        layer: The name of the layer, if it is one.
        names: The names by which a split can start here: its own, and those of nested models.
        cost: An estimate of its time, in multiply-adds.
        weights: The weights that its ops use.
        changed: The `id` of each variable that it writes, such as a random state.
    """

    site: Site
    layer: str | None
    names: tuple[str, ...]
    inputs: frozenset[Value]
    cost: int
    weights: tuple[keras.Variable, ...]
    changed: frozenset[int]

    @functools.cached_property
    def sources(self) -> frozenset[int]:
        return frozenset(value.source for value in self.inputs)


class Network:
    """The calls of a model of any kind, in the order in which it makes them.

    Args:
        model: Its layers that are not built yet get built.
        candidates: Specs of its input. The first on which it can be traced is used.

    Attributes:
        calls: The calls of training. A weight that none of them uses is listed with its layer.
        inference: The calls of inference, if those of training leave some weights unaccounted for.
    """

    def __init__(self, model: keras.Model, candidates: Sequence[Nest]) -> None:
        self.inputs, calls = _first_trace(model, candidates)
        used = {id(weight) for call in calls for weight in call.weights}
        layers = {id(layer): layer for layer in internals.layers(model)}

        def with_unused(call: Call) -> Call:
            own = layers[call.site.layer].weights if call.site.kind == "whole" else ()
            unused = (weight for weight in own if id(weight) not in used)
            return dataclasses.replace(call, weights=(*call.weights, *unused))

        self.calls = list(map(with_unused, calls))
        self.inference: list[Call] = []
        listed = {id(weight) for call in self.calls for weight in call.weights}
        if set(map(id, model.weights)) - listed or not all(x.built for x in layers.values()):
            _, self.inference = _first_trace(model, [self.inputs], modes=[False, True])
        self.structure = _structure(model)


def network_of(model: keras.Model, inputs: Nest = None) -> Network:
    """The model's network. It is traced once, and again if its layers or weights have changed."""
    known: Network | None = vars(model).get(_ATTRIBUTE)
    if known and known.structure == _structure(model):
        return known
    candidates = examples.specs_of(inputs), known and known.inputs, examples.declared_by(model)
    network = Network(model, [specs for specs in candidates if specs is not None])
    vars(model)[_ATTRIBUTE] = network
    return network


def crossing(calls: Sequence[Call], stages: Sequence[int], stage: int) -> int:
    """The elements that a stage sends for one row: its outputs, and the gradients of its inputs.

    Args:
        stages: The stage of each call.
    """
    links = {
        (value, stages[user])
        for user, call in enumerate(calls)
        for value in call.inputs
        if value.source >= 0 and stages[value.source] != stages[user]
    }
    return sum(value.size for value, to in links if stage in (stages[value.source], to))


def _structure(model: keras.Model) -> list[object]:
    """A value that changes when a layer is added or built, or a weight is added, as by LoRA."""
    return [*((id(x), x.built) for x in internals.layers(model)), *map(id, model.weights)]


def _first_trace(
    model: keras.Model, candidates: Sequence[Nest], modes: Sequence[bool] = (True, False)
) -> tuple[Nest, list[Call]]:
    """The first candidate that can be traced, and its calls. `modes` are values of `training`."""
    subject = f"Model {model.name!r} ({type(model).__name__}) cannot be cut"
    if not candidates:
        raise UntraceableError(
            f"{subject} before its input is known. Build it with `model(keras.Input(shape))`, call "
            "`fit`, `evaluate` or `predict` first, or give `partition` a batch as `inputs`."
        )
    errors: dict[int, Exception] = {}
    for (index, candidate), training in itertools.product(enumerate(candidates), modes):
        for specs in examples.variants(candidate):
            try:
                return candidate, _trace(model, specs, training)
            except Exception as error:
                errors[index] = error
    raise UntraceableError(
        f"{subject}, because its `call` cannot be traced on {candidates[0]}. It must take the "
        f"inputs of a batch, and work inside a `tf.function`. It raised: {errors[0]}"
    ) from errors[0]


def _trace(model: keras.Model, specs: Nest, training: bool) -> list[Call]:
    before = _structure(model)
    traced: list[tuple[Span, list[tf.Operation]]] = []

    @contextlib.contextmanager
    def noting(span: Span) -> Iterator[None]:
        count = graph.num_operations()
        yield
        traced.append((span, internals.ops_since(graph, count)))

    with examples.tracing(model) as graph:
        inputs = examples.placeholders(specs)
        with spans.watching(model, noting):
            model(inputs, training=training)
        if _structure(model) != before:  # building makes calls of its own
            return _trace(model, specs, training)
        state = [*model.variables, *model.metrics_variables, internals.global_seed_state()]
        variables = {graph.capture(stored(v).handle).ref(): v for v in state if v is not None}
    weights = set(map(id, model.weights))
    return list(_calls(traced, inputs, variables, weights, examples.rows_of(specs)))


def _calls(
    traced: Sequence[tuple[Span, list[tf.Operation]]],
    inputs: Nest,
    variables: Mapping[Ref, keras.Variable],
    weights: Collection[int],
    rows: int,
) -> Iterator[Call]:
    """Turns spans into calls. Ops between layers that depend on the batch alone are no call."""

    def made_by(source: int, tensors: Sequence[tf.Tensor]) -> dict[Ref, Value]:
        return {x.ref(): Value(source, x.name, costs.elements(x.shape) // rows) for x in tensors}

    values: dict[Ref, Value] = {}
    for index, tensor in enumerate(tensors_in(inputs)):
        values |= made_by(-1 - index, [tensor])
    position = 0
    names: list[str] = []
    for span, all_ops in traced:
        ops = [op for op in all_ops if op.type not in ("Const", "Placeholder")]
        names += [span.name] if span.name and span.site.call == 1 else []
        outputs, made = tensors_in(span.outputs), [x for op in ops for x in op.outputs]
        taken = dict.fromkeys(x.ref() for x in (*(x for op in ops for x in op.inputs), *outputs))
        given = frozenset(values[ref] for ref in taken if ref in values)
        if span.site.kind != "whole":
            if not any(map(is_stateful, ops)) and all(value.source < 0 for value in given):
                values |= made_by(min((value.source for value in given), default=-1), made)
                continue
            inside = set(ops)
            outputs = [x for x in made if not inside.issuperset(x.consumers())]
        size = sum(costs.elements(x.shape) for x in outputs)
        used = (variables[ref] for ref in taken if ref in variables)
        written = (x.ref() for op in filter(has_effect, ops) for x in _written_by(op))
        yield Call(
            span.site,
            span.name,
            tuple(names),
            given,
            _COST_OF_ELEMENT * size + costs.multiply_adds(ops),
            tuple(variable for variable in used if id(variable) in weights),
            frozenset(id(variables[ref]) for ref in written if ref in variables),
        )
        values |= made_by(position, [*made, *outputs])  # a layer may return its input
        position, names = position + 1, []


def _written_by(op: tf.Operation) -> list[tf.Tensor]:
    return [x for x in op.inputs if x.dtype == tf.resource and tracing.writes_to(op, x)]
