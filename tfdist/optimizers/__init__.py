"""Wrappers that nest, in any order, around any Keras optimizer; and `LARS`, which is one.

Importing this module registers them with Keras, so that saved models which use them load.
"""

from tfdist.optimizers.accumulate import Accumulate
from tfdist.optimizers.lars import LARS
from tfdist.optimizers.loss_scale import LossScale

__all__ = ["LARS", "Accumulate", "LossScale"]
