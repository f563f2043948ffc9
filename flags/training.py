"""The batch, and the length of the run."""

import dataclasses

from tfdist.flags.option import POSITIVE, SWITCH, Computed, Values, When, option, whole


def _epochs(values: Values) -> float | None:
    if values["iterations"] is not None:
        return None
    return 30.0 if values["dataset"] == "digits" else 160.0


@dataclasses.dataclass(frozen=True)
class Training:
    """Batch, run length and validation"""

    batch_size: int = option(
        whole(1),
        32,
        "The examples in one forward and backward pass of one replica. The global batch is this "
        "times --gradient-accumulation-count times --replicas.",
    )
    gradient_accumulation_count: int = option(
        whole(1), 1, "The micro-batches that each replica adds up for one update."
    )
    epochs: float | None = option(
        POSITIVE,
        Computed("30 on digits, else 160; unset with --iterations", _epochs),
        "The length of the run in passes over the training set. Fractions are allowed.",
    )
    iterations: int | None = option(
        whole(1), None, "The length of the run in updates. It wins over --epochs."
    )
    seed: int | None = option(
        whole(0, 2**32 - 1),
        None,
        "Fixes the initial weights, the order of the examples and dropout, and asks for "
        "deterministic kernels. The order is the same on any layout.",
    )
    validation: bool = option(SWITCH, True, "Scores the held-out examples during the run.")
    eval_every: int | None = option(
        whole(1),
        None,
        "The updates between validations. Unset, there is one each epoch. There is always one "
        "at the end.",
        when=When("with --validation", lambda v: v["validation"]),
    )
    batches_per_step: int = option(
        whole(1), 1000, "The most updates in one call of the graph, adjusted to fit the logging."
    )
