"""Assembles a run from its configuration, and trains it."""

import dataclasses
import secrets
from typing import Any

import keras
import tensorflow as tf

import tfdist
from tfdist import models
from tfdist.data import ImageSet, streams
from tfdist.flags import Config
from tfdist.trainer import optimisers, summary
from tfdist.trainer.console import Console
from tfdist.trainer.plan import Plan
from tfdist.trainer.progress import Progress
from tfdist.trainer.rows import Reporter
from tfdist.trainer.run_directory import RunDirectory
from tfdist.trainer.schedules import LearningRate

_POLICIES = {"32.32": "float32", "16.32": "mixed_float16", "bf16.32": "mixed_bfloat16"}


def train(config: Config, images: ImageSet, plan: Plan, command_line: str) -> None:
    workers, training = config.workers, config.training
    strategy = tfdist.DataParallelStrategy(
        workers.transport, workers.max_cross_replica_buffer_size, workers.timeout
    )
    config = _with_precision(config)
    seed = _seed(strategy, training.seed)
    rate = LearningRate(config.schedule, plan)
    with strategy.scope():
        model = _model(config, images)
        model.compile(
            optimisers.build(config, rate),
            _loss(config, images.classes),
            metrics=[
                keras.metrics.SparseCategoricalAccuracy("top1"),
                keras.metrics.SparseTopKCategoricalAccuracy(min(5, images.classes), "top5"),
            ],
        )

    def distributed(stream: Any, records: Any, *more: Any) -> Any:
        mine = stream(records, training.batch_size, *more, strategy.rank, strategy.size)
        return strategy.distribute_datasets_from_function(lambda _: mine)

    batches = distributed(streams.training, images.train, seed)
    held_out = distributed(streams.validation, images.validation) if training.validation else None

    def fit(reporters: list[Reporter]) -> Progress:
        progress = Progress(strategy, config, plan, rate, reporters)
        tfdist.fit(
            model,
            batches,
            steps=plan.total_iterations,
            validation_data=held_out,
            eval_every=plan.iterations_per_validation,
            steps_per_call=plan.iterations_per_call,
            callbacks=[progress],
        )
        return progress

    if not strategy.is_chief:
        fit([])
        return
    directory = None
    if not config.logs.no_logs:
        directory = RunDirectory(config, summary.arguments(config, plan, model))
        directory.log(f"{command_line}\n{summary.variables(model)}")
    folder = directory.path if directory else None
    with Console(plan) as console:
        reporters: list[Reporter] = [console, directory] if directory else [console]
        for reporter in reporters:
            reporter.log(summary.settings(config, images, plan, model, folder))
        progress = fit(reporters)
        if directory:
            # The same layers without our optimizer and loss, which loading would need to import.
            directory.write_results(keras.Model(model.input, model.output, name=model.name))
        progress.say(summary.outcome(progress.last_training, progress.last_validation, folder))


def _with_precision(config: Config) -> Config:
    precision = config.model.precision or (
        "16.32" if tf.config.list_logical_devices("GPU") else "32.32"
    )
    keras.config.set_dtype_policy(_POLICIES[precision])
    return dataclasses.replace(config, model=dataclasses.replace(config.model, precision=precision))


def _seed(strategy: Any, seed: int | None) -> int:
    """The seed of the order of the examples, which all workers must share."""
    if seed is None:
        with strategy.scope():
            return int(tfdist.collectives.broadcast(secrets.randbits(31)))
    keras.utils.set_random_seed(seed)
    tf.config.experimental.enable_op_determinism()
    return seed


def _model(config: Config, images: ImageSet) -> keras.Model:
    options = config.model
    extras: dict[str, dict[str, Any]] = {
        "resnet": {"size": int(options.model_size), "bn_decay": options.BN_decay},
        "bn_mlp": {"bn_decay": options.BN_decay},
    }
    build = getattr(models, options.model)
    return build(
        images.image_shape, images.classes, white=images.white, **extras.get(options.model, {})
    )


def _loss(config: Config, classes: int) -> Any:
    def squared_error(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        targets = tf.one_hot(tf.cast(labels, tf.int32), classes)
        return tf.reduce_mean(tf.square(outputs - targets), axis=-1)

    if config.optimiser.loss == "mse":
        return squared_error
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
