"""`tf.distribute` strategies with one process for each replica, or for each of its stages."""

from tfdist.strategies.data_parallel import DataParallelStrategy
from tfdist.strategies.hierarchical import HierarchicalStrategy
from tfdist.strategies.pipeline import PipelineStrategy

__all__ = ["DataParallelStrategy", "HierarchicalStrategy", "PipelineStrategy"]
