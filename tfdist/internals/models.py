"""Keras models: their layers, graphs, losses and metrics, and the methods behind `fit`."""

import contextlib

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.losses import loss as loss_module
from keras.src.models.functional import Functional
from keras.src.trainers.compile_utils import CompileMetrics

from tfdist.overrides import override
from tfdist.types import Nest

#: The base classes of a model that have `fit` and `compile`. Keras 3.16 has renamed both.
Trainer, BaseTrainer = (
    next(base for base in keras.Model.__mro__ if method in vars(base))
    for method in ("make_train_function", "compile")
)

#: The method with which `fit` and `evaluate` turn the last batch's logs into the final ones.
FINAL_LOGS = "_get_metrics_result_or_logs"

#: The method that takes each added loss into the total.
ADDED_LOSS = "_aggregate_additional_loss"

#: The method with which `fit` and `evaluate` build a model from a batch of their input.
BUILD_FROM_INPUT = "_maybe_symbolic_build"

#: The module and the name of the function that reduces the values of every `keras.Loss`.
REDUCE_LOSS = (loss_module, "reduce_weighted_values")

#: The epoch at which `BackupAndRestore` has `fit` resume.
INITIAL_EPOCH = "_initial_epoch"

#: The method with which `ModelCheckpoint` and `BackupAndRestore` write.
SAVE_MODEL = "_save_model"

#: The attributes with which `ModelCheckpoint` counts towards a `save_freq` in batches.
BATCHES_SINCE_SAVE = ("_batches_seen_since_last_saving", "_last_batch_seen")

#: The name that Keras gives the state of each random generator.
SEED_STATE = "seed_generator_state"


def build(model: keras.Model, batch: Nest) -> None:
    """Creates the variables of a compiled model and of its metrics, if it can without running."""
    with override(model, "optimizer", None):
        try:
            model._symbolic_build(data_batch=batch)
        except Exception:
            if not model.run_eagerly:
                raise
            _build_eagerly(model, batch)


def _build_eagerly(model: keras.Model, batch: Nest) -> None:
    """Builds a model whose code needs values, as `.numpy()` does, on zeros and statelessly."""

    def zeros(spec: tf.TensorSpec | None) -> tf.Tensor | None:
        return spec if spec is None else tf.zeros([size or 1 for size in spec.shape], spec.dtype)

    x, y, weight = keras.utils.unpack_x_y_sample_weight(keras.tree.map_structure(zeros, batch))
    with keras.StatelessScope():
        outputs = model(x, training=False)
    for compiled in (model._compile_metrics, model._compile_loss):
        if compiled is not None and not compiled.built:
            compiled.build(y, outputs)
    # Some metrics make their variables when first used. A user's may refuse such rows.
    with contextlib.suppress(Exception), keras.StatelessScope():
        model.compute_metrics(x, y, outputs, weight)


def layers(model: keras.Model) -> list[keras.Layer]:
    """The model and all layers below it."""
    return model._flatten_layers()


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers directly below one."""
    return layer._flatten_layers(include_self=False, recursive=False)


def own_state(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's own random states, and those of its weights that were never trainable."""
    seeds = [generator.state for generator in layer._seed_generators]
    return [*layer._non_trainable_variables, *seeds]


def global_seed_state() -> keras.Variable | None:
    """The state of the generator behind unseeded `keras.random` calls, once it exists."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return None if generator is None else generator.state


def has_added_losses(model: keras.Model) -> bool:
    """Whether the latest call added a loss, other than those of weight regularizers."""
    return any(layer._get_own_losses() for layer in layers(model))


def clear_losses(model: keras.Model) -> None:
    """Forgets the losses that the latest call added."""
    model._clear_losses()


def graph_of(layer: keras.Operation) -> keras.Model | None:
    """The functional model that does all of a layer's work, if there is one."""
    if isinstance(layer, keras.Sequential) and type(layer).call is keras.Sequential.call:
        return layer._functional
    return layer if isinstance(layer, Functional) and type(layer).call is Functional.call else None


def training_loss(
    model: keras.Model, x: Nest, y: Nest, outputs: Nest, sample_weight: Nest
) -> tf.Tensor:
    """`compute_loss`, whether or not the model's own takes `training`."""
    return model._compute_loss(x, y, outputs, sample_weight, training=True)


def compiled_loss(model: keras.Model) -> keras.losses.Loss | None:
    """The object that computes all the losses that were given to `compile`."""
    return model._compile_loss


def loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """The metrics behind `loss` and each output's own loss in the logs."""
    return [model._loss_tracker, *(model._compile_loss.metrics if model._compile_loss else ())]


def submetrics(metric: keras.Metric) -> list[keras.Metric]:
    """The metrics inside a metric. Keras keeps those given to `compile` inside one."""
    return list(metric.metrics if isinstance(metric, CompileMetrics) else metric._metrics)


def is_compile_metrics(metric: keras.Metric) -> bool:
    return isinstance(metric, CompileMetrics)


def has_stock_moments(layer: keras.layers.BatchNormalization) -> bool:
    """Whether a batch norm takes its mean and variance as Keras's own does."""
    return type(layer)._moments is keras.layers.BatchNormalization._moments
