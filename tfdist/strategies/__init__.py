"""`tf.distribute` strategies with one process for each replica."""

from tfdist.strategies.data_parallel import DataParallelStrategy

__all__ = ["DataParallelStrategy"]
