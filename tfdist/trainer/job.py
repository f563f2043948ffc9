"""One worker's part of a run: its strategy, its compiled model and its data."""

import functools
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import keras
import tensorflow as tf

from tfdist import files, graph, models
from tfdist.data import ImageSet
from tfdist.engine.dataset import DistributedDataset
from tfdist.errors import UsageError
from tfdist.flags import Config
from tfdist.flags.option import spelt
from tfdist.keras_compat import agreement
from tfdist.sharding import shards
from tfdist.trainer import dataset, feed, network, objective, pretrained, slices, update
from tfdist.trainer.layout import Layout
from tfdist.trainer.plan import Plan
from tfdist.trainer.schedules import LearningRate
from tfdist.types import Nest

T = TypeVar("T")

#: Options that may differ between workers.
_OF_ONE_WORKER = (
    "config_path",
    "data_dir",
    "data_slice_idx",
    "init_path",
    "log_dir",
    "logs_path",
    "restore_path",
    "pipeline_num_parallel",
    "prefetch_depth",
    "no_dataset_cache",
)


class Phase(NamedTuple):
    """A stretch of the run with an optimizer of its own.

    Attributes:
        is_frozen: Whether only the head trains.
        earlier_updates: How many were applied before it.
    """

    is_frozen: bool = False
    earlier_updates: int = 0


class Job:
    """A worker's strategy, model and data. Creating it is collective.

    Attributes:
        seed: The seed of the examples' order and augmentation, and of stochastic rounding.
        model: The network behind its preprocessing, compiled.
        phase: The phase that the model is compiled for.
    """

    def __init__(self, config: Config, images: ImageSet, plan: Plan, seed: int | None) -> None:
        self.config, self.images, self.plan = config, images, plan
        self.layout, description = Layout(config), images.description
        if self.layout.problem:
            self.layout.check(network.build(config, description))
        self.strategy = self.layout.strategy()
        _check_replicas(config, self.strategy.replicas.size)
        agreement.require_same(
            self.strategy.transport, "the options", _shared_facts(config, images)
        )
        pretrained.download(config, description, self.strategy.transport)
        config = slices.gathered(pretrained.sized(config), self.strategy)
        if description.kind == "imagenet" and config.data.image_size != self.config.data.image_size:
            images = self.images = dataset.load(config)
            description = images.description
        self.seed = self.from_chief("the seed", secrets.randbits(31) if seed is None else seed)
        if config.training.seed is not None:
            keras.utils.set_random_seed(config.training.seed)
            tf.config.experimental.enable_op_determinism()
        self.rate = LearningRate(config.schedule, plan)
        sample = feed.sample_of(images)[0] if config.data.synthetic_data else None
        with self.strategy.scope():
            self.network = network.build(config, description)
            self.layout.check(self.network)
            self.config = network.with_input_settled(config, description, self.network)
            if config.model.sync_batch_norm:
                network.synchronize_batch_norm(self.network)
            self.feed = feed.Feed(self.config, description, self.network)
            self.objective = objective.Objective(
                config, description.classes, models.gives_probabilities(self.network)
            )
            self.model = self.feed.trained_model(sample)
        self.phase = Phase()
        self._unfreeze: Callable[[], None] = lambda: None
        self._compile()

    def enter(self, phase: Phase) -> None:
        """Freezes or unfreezes the base. A new optimizer continues the rate's schedule."""
        if phase != self.phase:
            self._unfreeze()
            if phase.is_frozen:
                self._unfreeze = models.freeze_base(self.network)
            self.phase = phase
            self._compile()

    @property
    def applied_updates(self) -> int:
        return self.phase.earlier_updates + int(self.model.optimizer.iterations)

    def _compile(self) -> None:
        rate = LearningRate(self.config.schedule, self.plan, self.phase.earlier_updates)
        is_large = self.images.description.kind == "imagenet"
        with self.strategy.scope():
            self.model.compile(
                update.build(self.config, self.plan, rate, is_large, self.seed),
                self.objective,
                metrics=self.objective.metrics(),
                jit_compile=False,
            )

    def from_chief(self, topic: str, value: T) -> T:
        """Broadcasts the chief's JSON `value`. `topic` names it in errors."""
        return self.strategy.transport.all_gather_object(topic, value)[0]

    def training(self, iteration: int = 0) -> DistributedDataset:
        """The batches from that update on."""
        count, uses = (
            self.config.training.gradient_accumulation_count,
            self.plan.iterations_per_batch,
        )

        def mine(place: tf.distribute.InputContext) -> tf.data.Dataset:
            replica, replicas = place.input_pipeline_id, place.num_input_pipelines
            share = slices.share_of(self.config, self.images.train, replica, replicas, self.seed)
            done, used = divmod(iteration, uses)
            batches = self.feed.training(self.images, share, done * count, self.objective.shares)
            if uses > 1:
                batches = _repeated(batches, count, uses).skip(used * count)
            if self.layout.micro_batches > 1:
                batches = batches.batch(self.layout.micro_batches, drop_remainder=True).map(_joined)
            return self._ahead(batches)

        return self.strategy.distribute_datasets_from_function(mine)

    @functools.cached_property
    def validation(self) -> DistributedDataset:
        def mine(place: tf.distribute.InputContext) -> tf.data.Dataset:
            size = self.config.training.batch_size * self.layout.micro_batches
            batches = self._ahead(self.feed.validation(self.images, place, size))
            if self.config.training.latency:
                return batches.map(lambda inputs, labels: (inputs, objective.with_stamp(labels)))
            return batches

        return self.strategy.distribute_datasets_from_function(mine)

    def export(self, path: Path | None) -> None:
        """Saves the model as a plain Keras model, on the workers that give a path. Collective."""
        weights = self.model.get_weights()
        if path:
            with tf.device("CPU:0"):
                plain = network.build(self.config, self.images.description)
                plain.set_weights(weights)
                model = feed.Feed(self.config, self.images.description, plain).exported_model()
            with files.writing(path), files.replacing(path) as draft:
                model.save(draft)

    def score(self) -> tuple[dict[str, float], float]:
        """The model's logs on the held-out examples, and the seconds that they took."""
        self.model.steps_per_execution = self.config.training.batches_per_step
        start = time.perf_counter()
        logs = self.model.evaluate(self.validation, verbose=0, return_dict=True)
        return logs, time.perf_counter() - start

    @graph.plain_errors()
    def time_inference(self) -> float:
        """The seconds until every worker has run the forward pass over its held-out examples."""
        batches = self.validation.source
        with shards.resident(self.model.weights):
            self._forward(batches.take(1))
            self.from_chief("the start of the timing", None)
            start = time.perf_counter()
            self._forward(batches)
        self.from_chief("the end of the timing", None)
        return time.perf_counter() - start

    @tf.function(autograph=False)
    def _forward(self, batches: tf.data.Dataset) -> tf.Tensor:
        total, source = tf.constant(0.0), iter(batches)

        def turn(
            batch: tf.experimental.Optional, total: tf.Tensor
        ) -> tuple[tf.experimental.Optional, tf.Tensor]:
            outputs = self.model(batch.get_value()[0], training=False)
            return source.get_next_as_optional(), total + tf.reduce_sum(
                tf.cast(outputs, tf.float32)
            )

        return graph.loop(lambda b, _: b.has_value(), turn, source.get_next_as_optional(), total)[1]

    def _ahead(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        depth = self.config.data.prefetch_depth
        return batches.prefetch(depth) if depth else batches


def _check_replicas(config: Config, count: int) -> None:
    least, rows = config.workers.min_replicas, config.workers.replicas * config.training.batch_size
    if least and not least <= count <= rows:
        raise UsageError(
            f"The launcher started {count} replicas, but this run takes {least} (--min-replicas) "
            f"to {rows} (one for each row). Change the launcher's --min-nproc or --nproc."
        )


def _shared_facts(config: Config, images: ImageSet) -> list[str]:
    """What the workers must agree on."""
    own = {*_OF_ONE_WORKER, *vars(config.device)}
    options = [f"{spelt(n)} {value}" for n, value in config.values().items() if n not in own]
    return [
        *options,
        f"{len(images.train):,} training images",
        f"{images.description.classes} classes",
    ]


def _repeated(batches: tf.data.Dataset, count: int, uses: int) -> tf.data.Dataset:
    """Repeats each block of `count` micro-batches `uses` times."""
    runs = batches.batch(count, drop_remainder=True)
    again = runs.flat_map(lambda *run: tf.data.Dataset.from_tensor_slices(run).repeat(uses))
    return again.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))


def _joined(*batch: Nest) -> Nest:
    """A stack of micro-batches as one batch."""
    return tf.nest.map_structure(
        lambda x: tf.reshape(x, [x.shape[0] * x.shape[1], *x.shape[2:]]), batch
    )
