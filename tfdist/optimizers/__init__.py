"""Wrappers that nest, in any order, around any Keras optimizer.

Importing this module registers them with Keras, so that saved models which use them load.
"""

from tfdist.optimizers.accumulate import Accumulate
from tfdist.optimizers.loss_scale import LossScale

__all__ = ["Accumulate", "LossScale"]
