"""Wrappers that nest, in any order, around any Keras optimizer; and `LARS`, which is one.

Importing this module registers them with Keras, so that saved models which use them load.
"""

from tfdist.optimizers import hierarchy  # noqa: F401
from tfdist.optimizers.accumulate import Accumulate
from tfdist.optimizers.admm import ADMM
from tfdist.optimizers.averaging import DiLoCo, LocalSGD
from tfdist.optimizers.compress import Compress
from tfdist.optimizers.dane import DANE
from tfdist.optimizers.easgd import EASGD
from tfdist.optimizers.lars import LARS
from tfdist.optimizers.loss_scale import LossScale
from tfdist.optimizers.shard import Shard

__all__ = [
    "ADMM",
    "DANE",
    "EASGD",
    "LARS",
    "Accumulate",
    "Compress",
    "DiLoCo",
    "LocalSGD",
    "LossScale",
    "Shard",
]
