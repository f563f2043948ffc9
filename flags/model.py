"""Which network to train, and in which number format."""

import dataclasses

from tfdist.flags.option import FRACTION, Computed, choice, only_with, option

RESNET_SIZES = (8, 11, 14, 20, 29, 32, 38, 44, 47, 56, 65, 110)


@dataclasses.dataclass(frozen=True)
class Model:
    """Model"""

    model: str = option(
        choice("resnet", "lenet", "mlp", "bn_mlp"),
        Computed(
            "bn_mlp on digits, else resnet",
            lambda v: "bn_mlp" if v["dataset"] == "digits" else "resnet",
        ),
        "The network. It adapts to the shape and the classes of the data.",
    )
    model_size: str = option(
        choice(*map(str, RESNET_SIZES)),
        "20",
        "The depth. 56 is the network of basic blocks.",
        when=only_with("model", "resnet"),
    )
    BN_decay: float = option(
        FRACTION,
        0.97,
        "How much of batch norm's moving statistics is kept at each update.",
        when=only_with("model", "resnet", "bn_mlp"),
    )
    precision: str | None = option(
        choice("32.32", "16.32", "bf16.32"),
        None,
        "The format of the arithmetic, then that of the weights. Unset, it is 32.32 on a CPU and "
        "16.32 on a GPU.",
    )
