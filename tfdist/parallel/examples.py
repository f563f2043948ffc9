"""Chooses the inputs on which a model is traced for cutting or slicing. They hold no data."""

import contextlib
import warnings
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.parallel.costs import ASSUMED_LENGTH
from tfdist.types import Nest

#: The rows of a trace. With one, a `squeeze` could remove the batch's axis.
_ROWS = 2


def specs_of(inputs: Nest) -> Nest:
    """The specs of arrays, tensors, Keras's symbolic tensors, or specs."""

    def spec(x: object) -> tf.TypeSpec | None:
        if x is None or isinstance(x, tf.OptionalSpec | tf.experimental.Optional):
            return None  # Keras passes a missing input through `tf.data` as an empty optional
        if not isinstance(x, keras.KerasTensor):
            return x if isinstance(x, tf.TypeSpec) else tf.type_spec_from_value(x)
        if x.ragged:
            splits = x.row_splits_dtype or tf.int64
            return tf.RaggedTensorSpec(x.shape, x.dtype, x.ragged_rank, splits)
        return (tf.SparseTensorSpec if x.sparse else tf.TensorSpec)(x.shape, x.dtype)

    return tf.nest.map_structure(spec, inputs)


def declared_by(model: keras.Model) -> Nest:
    """The specs of a model's `keras.Input`s, or of the shapes that it was built on, or None."""
    if graph := internals.graph_of(model):
        return specs_of(graph.input)
    shapes = (model.get_build_config() or {}).get("input_shape")
    with contextlib.suppress(TypeError, ValueError):  # a user's `build` may take anything
        # Keras does not keep their dtypes, and assumes floats too when it loads a model.
        return shapes and specs_of(keras.tree.map_shape_structure(keras.KerasTensor, shapes))
    return None


def variants(specs: Nest) -> Iterator[Nest]:
    """The shapes to try, best first. Known lengths give exact costs, but may not suit the model."""

    def resized(length: int | None) -> Nest:
        def resize(spec: tf.TensorSpec | None) -> tf.TensorSpec | None:
            if spec is None or not spec.shape.rank:
                return spec
            return tf.TensorSpec([_ROWS, *(n or length for n in spec.shape[1:])], spec.dtype)

        return tf.nest.map_structure(resize, specs)

    if all(isinstance(spec, tf.TensorSpec | None) for spec in tf.nest.flatten(specs)):
        yield resized(ASSUMED_LENGTH)
        if resized(None) != resized(ASSUMED_LENGTH):
            yield resized(None)
    yield specs


def placeholders(specs: Nest) -> Nest:
    def placeholder(spec: tf.TensorSpec | None) -> tf.Tensor | None:
        return spec and tf.compat.v1.placeholder(spec.dtype, spec.shape)

    return tf.nest.map_structure(placeholder, specs, expand_composites=True)


@contextlib.contextmanager
def tracing(model: keras.Model) -> Iterator[tf.Graph]:
    """A new graph that never runs, in which the model may be called. No weight gets a value."""
    graph = internals.FuncGraph("network")
    with (
        internals.with_handles(model.variables),
        graph.as_default(),
        internals.tracing_only(),
        warnings.catch_warnings(action="ignore"),  # the step's own trace gives the same warnings
    ):
        try:
            yield graph
        finally:
            internals.clear_losses(model)


def rows_of(specs: Nest) -> int:
    shapes = [spec.shape for spec in tf.nest.flatten(specs) if spec and spec.shape.rank]
    return (shapes[0][0] if shapes else None) or ASSUMED_LENGTH
