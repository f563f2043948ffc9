"""The text of `strategy.summary`. It is computed from layouts and shapes, without communication."""

from collections.abc import Iterable, Iterator, Sequence

import keras
import tensorflow as tf

from tfdist import internals
from tfdist.comm.scaling import sum_dtype
from tfdist.errors import UsageError
from tfdist.optimizers.wrapper import wrappers
from tfdist.parallel.pipeline.network import crossing
from tfdist.parallel.pipeline.passes import PartitionedModel
from tfdist.parallel.tensor import slicer
from tfdist.sharding.layout import Layout, layout_of
from tfdist.sharding.mesh import Mesh


def describe(mesh: Mesh, model: keras.Model, partitioned: PartitionedModel | None) -> str:
    if not model.weights and not model.built:
        raise UsageError(
            f"Model {model.name!r} has no weights yet. Build it, or call it on a batch, first."
        )
    stages = [_stage(mesh, model, partitioned, stage) for stage in range(mesh.stages.size)]
    heads = ["Stage", "Weights", "Optimizer state", "Gradients sent"]
    heads += ["Weights sent"] * (mesh.fsdp.size > 1) + ["Activations sent"] * bool(partitioned)
    return "\n\n".join(
        [
            _axes(mesh),
            table(("Layer", "Weights", "Layout"), _layers(model, mesh)),
            table(heads, stages),
            " ".join(_notes(mesh, model, partitioned)),
        ]
    )


def _axes(mesh: Mesh) -> str:
    data, workers = f"data={mesh.data.size}", mesh.world.size
    if mesh.hierarchy:
        data += f" in groups of {mesh.hierarchy.group.size}"
    if mesh.fsdp.size > 1:
        data += f" x fsdp={mesh.fsdp.size}"
    inner = f"stages={mesh.stages.size}" + f" x tensor={mesh.tensor.size}" * (mesh.tensor.size > 1)
    return f"Mesh: {data} x {inner}, {workers} worker{'s' * (workers > 1)}"


def _layers(model: keras.Model, mesh: Mesh) -> Iterator[tuple[str, ...]]:
    for layer in internals.layers(model):
        inner = {id(w) for each in internals.layers(layer)[1:] for w in each.weights}
        if own := [weight for weight in layer.weights if id(weight) not in inner]:
            kinds = list(dict.fromkeys(layout_of(weight).describe() for weight in own))
            if mesh.tensor.size > 1 and not any(map(slicer.is_in_region, own)):
                kinds.append("computes on whole weights")
            yield layer.name, f"{sum(layout_of(w).size for w in own):,}", "; ".join(kinds)


def _stage(
    mesh: Mesh, model: keras.Model, partitioned: PartitionedModel | None, stage: int
) -> tuple[str, ...]:
    """What one worker of `stage` holds and sends."""

    def on_stage(variables: Iterable[keras.Variable]) -> list[tuple[Layout, tf.DType]]:
        found = [(layout_of(variable), tf.as_dtype(variable.dtype)) for variable in variables]
        return [(each, dtype) for each, dtype in found if stage in (each.stages or (stage,))]

    def held(variables: Iterable[keras.Variable]) -> float:
        return sum(each.size * dtype.size / _parts(each) for each, dtype in on_stage(variables))

    optimizer, shards = getattr(model, "optimizer", None), mesh.fsdp.size
    # A ring sends all but a worker's own part: twice for an all-reduce, and else once.
    inside, between = (1 - 1 / group.size for group in (mesh.fsdp, mesh.data))
    gradients = sum(
        each.size
        * sum_dtype(dtype).size
        * (inside * (1 if each.sharded else 2) / _slices(each) + 2 * between / _parts(each))
        for each, dtype in on_stage(model.trainable_weights)
    )
    row = [
        str(stage),
        size(held(model.weights)),
        size(held(optimizer.variables)) if optimizer and optimizer.built else "not built yet",
        size(gradients),
    ]
    if shards > 1:
        width = tf.as_dtype(model.compute_dtype).size
        sharded = [(each, dtype) for each, dtype in on_stage(model.weights) if each.sharded]
        once = sum(each.size / _slices(each) * dtype.size for each, dtype in sharded)
        twice = sum(2 * x.size / _slices(x) * min(dtype.size, width) for x, dtype in sharded)
        row.append(size(inside * (once if partitioned else twice)))
    return (*row, size(_activations(partitioned, stage))) if partitioned else tuple(row)


def _slices(layout: Layout) -> float:
    """The whole over the largest slice."""
    return layout.sliced.length / max(layout.sliced.lengths) if layout.sliced else 1


def _parts(layout: Layout) -> float:
    return _slices(layout) * (layout.sharded.group.size if layout.sharded else 1)


def _activations(partitioned: PartitionedModel, stage: int) -> int:
    """The bytes for one row: outputs that other stages use, and the gradients of inputs."""
    calls = partitioned.network.calls
    stages = [partitioned.plan.stage_of(partitioned.owners[call.site]) for call in calls]
    return tf.as_dtype(partitioned.model.compute_dtype).size * crossing(calls, stages, stage)


def _notes(mesh: Mesh, model: keras.Model, partitioned: PartitionedModel | None) -> Iterator[str]:
    yield "These are one worker's bytes: gradients for an update"
    yield "and activations for a row." if partitioned else "with dense weights."
    if partitioned and not partitioned.is_placed:
        yield "The weights go to their stages at `compile`, or else at the first batch."
    chain = wrappers(getattr(model, "optimizer", None))
    for wrapper in (each for each in chain if each.claims("stage_exchange")):
        yield f"{type(wrapper).__name__} changes what is sent; `strategy.bytes_sent` measures that."
    if mesh.tensor.size > 1:
        yield "The `tensor` axis also exchanges activations; `tfdist.plan` counts those."
    if mesh.hierarchy:
        yield "A group's first worker sends more than this, and the others less."


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1024
    return f"{count:,.1f} GiB"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
