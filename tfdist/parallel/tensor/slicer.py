"""Gives the weights of a model their slices, once its forward pass can be traced."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Mapping

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.attributes import held_by
from tfdist.comm import ProcessGroup
from tfdist.engine.strategy import Strategy
from tfdist.graph import stored
from tfdist.parallel import examples
from tfdist.parallel.tensor.program import Program
from tfdist.parallel.tensor.regions import Regions
from tfdist.parallel.tensor.rules import Rules, Wishes
from tfdist.sharding import shards, slots
from tfdist.sharding.layout import layout_of
from tfdist.sharding.slicing import Sliced
from tfdist.types import Nest

#: On a weight whose slices are final: whether its layer computes on them.
_IS_IN_REGION = "_tfdist_is_in_region"


class Slicer:
    """A weight keeps the slices that it gets here. One that comes later, as LoRA's, fits in."""

    def __init__(self, strategy: Strategy, rules: Rules) -> None:
        self._strategy, self._group, self._rules = strategy, strategy.mesh.tensor, rules

    def place(self, model: keras.Model, batch: Nest = None) -> bool:
        """Returns whether it could. It always can with a `batch`. This is collective."""
        if self._group.size == 1:
            return True
        for store in () if model.compiled else shards.stores_of(model.weights):
            if store.is_updated:  # by a loop of the user's own, whose graph and state must stay
                vars(store.variable).setdefault(_IS_IN_REGION, False)
        if model.built and all(_IS_IN_REGION in vars(weight) for weight in model.weights):
            return True
        inputs = examples.specs_of(keras.utils.unpack_x_y_sample_weight(batch)[0])
        if batch is None and not model.built:
            return False
        with self._strategy.entered():
            regions = self._strategy.run(lambda: _regions_of(model, inputs))
        if batch is None and not regions:
            return False
        fresh = [weight for weight in model.weights if _IS_IN_REGION not in vars(weight)]
        wishes = self._rules.for_model(model)
        for weight in model.weights:
            if not (shards.store_of(weight) and _IS_IN_REGION not in vars(weight)):
                sliced = layout_of(weight).sliced
                wishes.settle(id(weight), sliced.axis if sliced else None)
        chosen = choose(regions, model.weights, wishes, self._group)
        # The workers' first batches may differ in length, and then so do their choices.
        mine = [
            (found and found[0][1:3], bool(found and found[1]))
            for found in map(chosen.get, map(id, fresh))
        ]
        chiefs = self._strategy.transport.all_gather_object("the slices of a model", mine)[0]
        state = [v for each in held_by(model, keras.Optimizer) for v in each.variables]
        for group in (self._strategy.mesh.fsdp, self._group):  # a gather would mix their values
            shards.require_same_writes(group, shards.stores_of([*fresh, *state]), "slicing")
        for weight, (cut, is_in_region) in zip(fresh, chiefs, strict=True):
            if held := shards.store_of(weight):
                shards.reslice(held, cut and Sliced(self._group, cut[0], tuple(cut[1])))
            vars(weight)[_IS_IN_REGION] = is_in_region
        for variable in state:
            slots.follow(variable)
        return True


def is_in_region(weight: keras.Variable) -> bool:
    """Whether a worker computes on its slice of a weight, and not on the whole."""
    return vars(weight).get(_IS_IN_REGION, False)


def choose(
    regions: Iterable[Regions],
    weights: Collection[keras.Variable],
    wishes: Wishes,
    group: ProcessGroup,
) -> dict[int, tuple[Sliced, bool]]:
    """By `id`, the slices of each weight that has any, and whether they are those of a region."""
    chosen: dict[int, tuple[Sliced, bool]] = {}
    for weight in weights:
        axis = (wishes.stored | wishes.given).get(id(weight))
        if axis is not None and (length := weight.shape[axis]) >= group.size:
            chosen[id(weight)] = Sliced.evenly(group, axis, length, length), False
    for each in regions:
        chosen |= {k: (v, True) for k, v in each.choose(group, wishes.free, wishes.given).items()}
    return chosen


def reads_in(graph: tf.Graph, weights: Iterable[keras.Variable]) -> Mapping[tf.Operation, int]:
    """The `id` of the weight that each op reads. Call it under `examples.tracing`."""
    uses = ((op, w) for w in weights for op in graph.capture(stored(w).handle).consumers())
    return {op: id(weight) for op, weight in uses if op.type == "ReadVariableOp"}


def _regions_of(model: keras.Model, inputs: Nest = None) -> list[Regions]:
    """Those of the model's forward pass or, if it has none as a GAN has not, of its parts'."""
    candidates = [specs for specs in (inputs, examples.declared_by(model)) if specs is not None]
    variants = (variant for specs in candidates for variant in examples.variants(specs))
    for specs, training in itertools.product(variants, (True, False)):
        with contextlib.suppress(Exception), examples.tracing(model) as graph:
            outputs = model(examples.placeholders(specs), training=training)
            results = list(filter(tf.is_symbolic_tensor, tf.nest.flatten(outputs, True)))
            reads = reads_in(graph, model.weights)
            break
    else:
        parts = internals.sublayers(model) if inputs is not None else ()
        return [
            each for part in parts if isinstance(part, keras.Model) for each in _regions_of(part)
        ]
    return [Regions(Program([], results), reads)]
