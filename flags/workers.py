"""How many workers train, how the model is spread over them, and how they talk."""

import dataclasses

from tfdist.flags.option import (
    NON_NEGATIVE,
    POSITIVE,
    SWITCH,
    TEXT,
    When,
    choice,
    list_of,
    only_if,
    option,
    whole,
)


@dataclasses.dataclass(frozen=True)
class Workers:
    """Workers"""

    replicas: int = option(
        whole(1),
        1,
        "The data-parallel copies of the model. The trainer starts this many workers on this "
        "host for each shard and slice. Under a launcher, its size decides.",
    )
    min_replicas: int | None = option(
        whole(1),
        None,
        "Makes the run elastic: it goes on with as few as this many replicas, or with more than "
        "--replicas, and its global batch stays that of --replicas.",
    )
    distributed: bool = option(
        SWITCH,
        False,
        "Insists on the cluster in TF_CONFIG. OMPI_COMM_WORLD_RANK replaces its task index.",
    )
    transport: str = option(
        choice("auto", "mpi", "tensorflow"),
        "auto",
        "What carries the gradients. auto is tensorflow where each worker has its own GPU or the "
        "job has no MPI, and else mpi.",
    )
    max_cross_replica_buffer_size: int = option(
        whole(1, 2**40), 10485760, "Gradients are packed into messages of about this many bytes."
    )
    shard_optimizer: bool = option(
        SWITCH,
        False,
        "Each replica keeps and updates only its share of the optimizer's state (ZeRO-1). It "
        "changes no result.",
        aliases=("shard_optimiser",),
    )
    fsdp: int = option(
        whole(1),
        1,
        "This many consecutive replicas keep one copy of the weights, gradients and optimizer "
        "state between them. It changes no result.",
    )
    tensor_parallel: int = option(
        whole(1),
        1,
        "This many consecutive workers compute each stage together, on slices of its dense layers "
        "and attention heads. It changes no result.",
    )
    min_shard_size: int = option(
        whole(0),
        65536,
        "A weight with fewer elements stays whole.",
        when=When(
            "with --fsdp or --tensor-parallel", lambda v: v["fsdp"] * v["tensor_parallel"] > 1
        ),
    )
    timeout: float = option(
        POSITIVE,
        600.0,
        "A worker that gives no sign of life ends the job within this many seconds.",
    )
    max_restarts: int = option(
        whole(0),
        0,
        "How often the job may start again from its latest checkpoint, after a failure.",
    )
    syncs_per_epoch: int = option(
        whole(0), 0, "This many times an epoch, the chief sends all variables to the others."
    )
    epochs_per_sync: float = option(NON_NEGATIVE, 0.0, "The same, once in this many epochs.")


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Pipelining and recomputation"""

    shards: int = option(whole(1), 1, "The stages of one replica, each on a worker of its own.")
    pipeline: bool = option(
        SWITCH,
        False,
        "Cuts the model at --pipeline-splits, and sends each update's micro-batches through the "
        "pieces. The update is that of plain accumulation.",
    )
    pipeline_splits: tuple[str, ...] = option(
        list_of(TEXT),
        (),
        "The units that start a piece, in network order, or auto to balance the pieces by cost. "
        "Several need --pipeline.",
        when=When(
            "with --pipeline or --enable-recomputation",
            lambda v: v["pipeline"] or v["enable_recomputation"],
        ),
    )
    pipeline_schedule: str = option(
        choice(
            "Grouped",
            "Interleaved",
            "Sequential",
            "gpipe",
            "1f1b",
            "virtual_stages",
            "zero_bubble",
        ),
        "Interleaved",
        "The order of the work. Grouped is gpipe, and Interleaved is 1f1b. virtual_stages gives "
        "each shard several pieces: two with automatic splits.",
        when=only_if("pipeline"),
    )
    enable_recomputation: bool = option(
        SWITCH,
        False,
        "Keeps only the input of each piece or, without --pipeline-splits, of each block or run of "
        "layers. The backward pass computes the rest again. It changes no result.",
    )
