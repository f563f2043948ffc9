"""Builds a model without its weights, and traces its passes on one batch."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.errors import UsageError, summary
from tfdist.graph import stored
from tfdist.keras_compat import tasks
from tfdist.kernels import passes
from tfdist.overrides import override
from tfdist.parallel import examples
from tfdist.parallel.pipeline.network import Call, network_of
from tfdist.parallel.tensor import slicer
from tfdist.parallel.tensor.program import Program
from tfdist.parallel.tensor.regions import Regions
from tfdist.parallel.units import Units
from tfdist.types import Gradient, Nest


class Trace:
    """One training step of `build()`. Weights go by their `id`.

    Attributes:
        rows: Those of the global batch.
        program: The ops of both passes.
        forward: Those of the forward pass and the loss.
        reads: The weight that each op reads.
        gradients: Of each weight that has one.
        slots: The bytes of the optimizer's state, for each byte of trainable weights.
    """

    def __init__(self, build: Callable[[], keras.Model], batch: object) -> None:
        with _without_values():
            self.model = model = build()
            if not isinstance(model, keras.Model) or not getattr(model, "optimizer", None):
                raise UsageError(f"`build` must return a compiled Keras model, not {model!r}.")
            specs = _specs(model, batch)
            self._inputs, self.rows = (
                keras.utils.unpack_x_y_sample_weight(specs)[0],
                examples.rows_of(specs),
            )
            try:
                self._trace(specs)
            except Exception as error:
                raise UsageError(
                    f"Model {model.name!r} cannot be planned, because its `call` and its loss "
                    f"cannot be traced on {specs}. Give a batch as `fit` gets it. It raised "
                    f"{summary(error)}"
                ) from error
            with internals.tracing_only():
                if not model.optimizer.built:
                    model.optimizer.build(model.trainable_variables)
        state = sum(map(bytes_of, model.optimizer.variables))
        self.slots = state / max(1, sum(map(bytes_of, model.trainable_weights)))

    def _trace(self, specs: Nest) -> None:
        model = self.model
        internals.build(model, specs)
        with examples.tracing(model) as graph, passes.fusing(model):
            x, y, weights = keras.utils.unpack_x_y_sample_weight(examples.placeholders(specs))
            outputs = model(x, training=True)
            self._outputs = list(filter(tf.is_symbolic_tensor, tf.nest.flatten(outputs, True)))
            if internals.compiled_loss(model) is None:  # its own `train_step` has one
                loss = tf.add_n([tf.reduce_sum(tf.cast(x, tf.float32)) for x in self._outputs])
            else:
                loss = internals.training_loss(model, x, y, outputs, weights)
            self.forward = set(graph.get_operations())
            trained = model.trainable_weights
            found = tf.gradients(loss, [graph.capture(stored(w).handle) for w in trained])
            self.reads = slicer.reads_in(graph, model.weights)
        self.gradients: dict[int, Gradient] = {
            id(weight): each
            for weight, each in zip(trained, found, strict=True)
            if each is not None
        }
        self.program = Program([], [loss, *map(values_of, self.gradients.values())])

    @functools.cached_property
    def regions(self) -> Regions:
        return Regions(Program([], self._outputs), self.reads)

    @functools.cached_property
    def kept_share(self) -> float:
        """Of the saved activations, what recomputation keeps: one unit's, and all units' ends."""
        units, layers = Units(self.model), internals.layers(self.model)
        if blocks := sum(map(units.is_block, layers)):
            return min(1, 1 / blocks + 1 / 16)
        return min(1, 2 / math.sqrt(len(layers)))

    @functools.cached_property
    def calls(self) -> list[Call]:
        """Where a pipeline may cut the model. There are none if it has a step of its own."""
        is_stock = type(self.model).train_step is keras.Model.train_step
        return network_of(self.model, self._inputs).calls if is_stock else []


def values_of(gradient: Gradient) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def bytes_of(variable: keras.Variable) -> int:
    return math.prod(variable.shape) * tf.as_dtype(variable.dtype).size


@contextlib.contextmanager
def _without_values() -> Iterator[None]:
    stock = getattr(keras.Variable, internals.INITIALIZE)

    def initialize(variable: keras.Variable, initializer: keras.Initializer) -> None:
        if not variable.shape or variable.name == internals.SEED_STATE:
            return stock(variable, initializer)
        internals.Unallocated.initialize(variable)

    with override(keras.Variable, internals.INITIALIZE, initialize):
        yield


def _specs(model: keras.Model, batch: object) -> Nest:
    """Those of a batch as the step gets it, with all lengths known."""
    if isinstance(batch, tf.data.Dataset):
        batch = next(iter(batch), None)
    leaves = tf.nest.flatten(batch)
    if tasks.is_task(model) and not any(isinstance(x, tf.TypeSpec) for x in leaves):
        batch = model.preprocess_samples(*(batch if isinstance(batch, tuple) else [batch]))

    def spec(leaf: object) -> tf.TensorSpec | None:
        shape, dtype = getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)
        if leaf is not None and (not shape or None in tuple(shape)):
            raise UsageError(
                "`batch` is one global batch, such as `(x[:32], y[:32])`, or a dataset of them, or "
                f"`tf.TensorSpec`s with every length. It has {type(leaf).__name__} of shape "
                f"{shape}."
            )
        is_double = dtype == "float64" and keras.config.floatx() != "float64"
        return None if leaf is None else tf.TensorSpec(shape, "float32" if is_double else dtype)

    if batch is None:
        raise UsageError("`batch` is empty. Give one global batch, such as `(x[:32], y[:32])`.")
    return tf.nest.map_structure(spec, batch)
