"""The trainer's networks, as functional Keras models that take raw pixels and give logits.

Importing this module registers their layers, so that a run's `model.keras` loads in safe mode.
"""

from tfdist.models.resnet import resnet
from tfdist.models.small import bn_mlp, lenet, mlp

__all__ = ["bn_mlp", "lenet", "mlp", "resnet"]
