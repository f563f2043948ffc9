"""Which weights may be sliced: those of Keras's own layers, and those that a user names."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, TypeAlias

import keras
from keras.distribution import LayoutMap

from tfdist import internals
from tfdist.errors import UsageError

Rule: TypeAlias = Literal["auto"] | Mapping[str, int | None]
UserRules: TypeAlias = Mapping[type[keras.Layer] | str, Rule] | LayoutMap

#: Keras's attention layers and KerasHub's are made of these.
_KNOWN = keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding

_FORM = (
    "`rules` is a dict from a layer's class or name to \"auto\", or to a dict from its weights' "
    'names to an axis or None, as in `{MyLayer: {"kernel": 1}}`'
)


@dataclasses.dataclass
class Wishes:
    """What the rules say of one model's weights, by their `id`.

    Attributes:
        free: Those for which the graph decides.
        given: The axes of those that are sliced in any case.
        stored: The axes along which to store those that the graph leaves whole.
    """

    free: set[int] = dataclasses.field(default_factory=set)
    given: dict[int, int] = dataclasses.field(default_factory=dict)
    stored: dict[int, int] = dataclasses.field(default_factory=dict)

    def settle(self, key: int, axis: int | None) -> None:
        """Gives a weight an axis, or with None keeps it whole, whatever was wished before."""
        self.free.discard(key)
        self.given.pop(key, None)
        self.stored.pop(key, None)
        if axis is not None:
            self.given[key] = axis


class Rules:
    """The `rules` argument of `MeshStrategy`."""

    def __init__(self, rules: UserRules | None) -> None:
        self._map = rules if isinstance(rules, LayoutMap) else None
        self._rules = {} if rules is None or self._map is not None else rules
        if not isinstance(self._rules, Mapping):
            raise UsageError(f"{_FORM}, not {rules!r}.")
        for key, rule in self._rules.items():
            is_key = isinstance(key, str) or (
                isinstance(key, type) and issubclass(key, keras.Layer)
            )
            axes = rule.values() if isinstance(rule, Mapping) else [None if rule == "auto" else ""]
            if not is_key or not all(axis is None or type(axis) is int for axis in axes):
                raise UsageError(f"{_FORM}, but it has `{key!r}: {rule!r}`.")

    def for_model(self, model: keras.Model) -> Wishes:
        wishes, layers = Wishes(), internals.layers(model)
        wishes.free = {
            id(w) for layer in layers if isinstance(layer, _KNOWN) for w in layer.weights
        }
        for key, rule in self._rules.items():
            named = [
                x for x in layers if (x.name == key if isinstance(key, str) else isinstance(x, key))
            ]
            if not named:
                names = ", ".join([layer.name for layer in layers[1:] if layer.weights][:20])
                raise UsageError(
                    f"The rule for {getattr(key, '__name__', key)!r} names no layer of model "
                    f"{model.name!r}. Remove it, or give a layer's class or its name: {names}."
                )
            for layer in named:
                _apply(wishes, layer, rule)
        if self._map is not None:
            wishes.stored = _stored(self._map, model)
        return wishes


def _apply(wishes: Wishes, layer: keras.Layer, rule: Rule) -> None:
    if not isinstance(rule, Mapping):
        wishes.free.update(map(id, layer.weights))
        return
    weights = {weight.name: weight for weight in reversed(layer.weights)}
    weights |= {k: v for k, v in vars(layer).items() if isinstance(v, keras.Variable)}
    for name, axis in rule.items():
        if name not in weights:
            raise UsageError(
                f"A rule names the weight {name!r}, but layer {layer.name!r} has only "
                f"{', '.join(sorted(weights)) or 'none'}."
            )
        rank = len(weights[name].shape)
        if axis is not None and not -rank <= axis < rank:
            raise UsageError(
                f"A rule slices {weights[name].path!r} along axis {axis}, but its shape is "
                f"{tuple(weights[name].shape)}."
            )
        wishes.settle(id(weights[name]), axis if axis is None else axis % rank)


def _stored(layouts: LayoutMap, model: keras.Model) -> dict[int, int]:
    """The last axis of the map's device mesh stands for `tensor`, as in Keras's examples."""
    found = {id(weight): (weight, layouts[weight.path]) for weight in model.weights}
    if len(layouts) and not any(layout for _, layout in found.values()):
        raise UsageError(
            f"No key of the LayoutMap matches a weight of model {model.name!r}, such as "
            f"{model.weights[0].path!r}."
        )
    name = layouts.device_mesh.axis_names[-1] if layouts.device_mesh else "model"
    return {
        key: layout.axes.index(name)
        for key, (weight, layout) in found.items()
        if layout and name in layout.axes[: len(weight.shape)]
    }
