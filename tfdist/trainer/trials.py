"""Runs that train nothing: `--dry-run` and `--dataset-benchmark`."""

import math
import time

import keras
import tensorflow as tf

from tfdist import graph, planner
from tfdist.data import Description
from tfdist.errors import UsageError
from tfdist.flags import Config
from tfdist.trainer import dataset, network, pretrained, update
from tfdist.trainer.job import Job
from tfdist.trainer.layout import Layout
from tfdist.trainer.plan import Plan
from tfdist.trainer.reports import Reporters, opening, stages, summary
from tfdist.trainer.reports.console import Console
from tfdist.trainer.reports.run_directory import RunDirectory
from tfdist.trainer.schedules import LearningRate

_BATCHES = 512


def dry_run(config: Config, plan: Plan, command_line: str) -> None:
    """Builds the model and prints the summary. It writes nothing into a run to be resumed."""
    config = pretrained.sized(config)
    images = dataset.describe(config)
    model = network.build(config, images)
    config = network.with_input_settled(config, images, model)
    layout = Layout(config)
    layout.check(model)
    with Reporters() as reporters:
        reporters.add(Console(plan))
        run = None if config.logs.no_logs else opening.place(config)
        if run and not config.sources.restore_path:
            directory = RunDirectory(
                run, summary.arguments(config, plan, model, config.training.seed)
            )
            reporters.add(directory)
            directory.log(f"{command_line}\n{summary.variables(model)}")
        reporters.log(summary.settings(config, images, plan, model, run))
        stages.report(layout, model, reporters, None if config.sources.restore_path else run)
        if config.size > 1:
            reporters.log(_layouts(config, plan, images))


def _layouts(config: Config, plan: Plan, images: Description) -> str:
    """The table of `tfdist.plan`, for this run's workers and its global batch."""

    def build() -> keras.Model:
        model, rate = network.build(config, images), LearningRate(config.schedule, plan)
        model.compile(update.build(config, plan, rate, images.kind == "imagenet", 0))
        return model

    rows = config.workers.replicas * config.training.batch_size * Layout(config).micro_batches
    pictures = tf.TensorSpec([rows, *network.input_shape(config, images)])
    size = config.workers.min_shard_size
    try:
        layouts = planner.plan(build, (pictures,), workers=config.size, min_shard_size=size)
    except UsageError as error:
        return f"There is no table of layouts. {error}"
    return f"{layouts}\nThe axes are --fsdp, --shards for stages, and --tensor-parallel."


@graph.plain_errors()
def benchmark_input(job: Job) -> None:
    """Prints the speed of the training input, added up over the replicas."""
    batches = iter(job.training().source)
    count = -(-_BATCHES // job.layout.micro_batches)
    rounds = math.ceil(job.config.training.epochs or 1)

    @tf.function(autograph=False)
    def pull(count: tf.Tensor) -> None:
        graph.loop(lambda n: n < count, lambda n: (batches.get_next(), (n + 1,))[1], 0)

    pull(tf.constant(1))
    start = time.perf_counter()
    for _ in range(rounds):
        pull(tf.constant(count))
    images = rounds * count * job.layout.micro_batches * job.config.training.batch_size
    speeds = job.strategy.transport.all_gather_object(
        "the timing", images / (time.perf_counter() - start)
    )
    if job.strategy.is_chief:
        total = sum(speeds) / len(speeds) * job.config.workers.replicas
        Console(job.plan).log(
            f"The input gives {total:,.0f} images a second: the mean over {rounds} x {_BATCHES} "
            "micro-batches on each replica, added up."
        )
