"""How many workers train, and how they talk."""

import dataclasses

from tfdist.flags.option import POSITIVE, choice, option, whole


@dataclasses.dataclass(frozen=True)
class Workers:
    """Workers"""

    replicas: int = option(
        whole(1),
        1,
        "The data-parallel workers to start on this host. Under a launcher, its size decides.",
    )
    transport: str = option(
        choice("auto", "mpi", "tensorflow"),
        "auto",
        "What carries the gradients. auto is tensorflow on GPUs and under TF_CONFIG, and else mpi.",
    )
    max_cross_replica_buffer_size: int = option(
        whole(1, 2**40), 10485760, "Gradients are packed into messages of about this many bytes."
    )
    timeout: float = option(POSITIVE, 600.0, "The longest wait for another worker, in seconds.")
