"""Compressors that send every element."""

import keras
import tensorflow as tf

from tfdist.compression.base import Compressor


class Dense(Compressor):
    """Sends tensors as they are. A subclass may choose a narrower dtype."""

    def compresses(self, shape: tf.TensorShape) -> bool:
        return False


@keras.saving.register_keras_serializable("tfdist")
class Float16(Dense):
    """Sends float16, which is half the bytes.

    A worker divides by its batch size before the cast, and sums are taken in float32. A cast errs
    by at most 2**-11 for magnitudes from 2**-14 to 65504. Below 2**-25 it gives 0, and from 65520
    it gives inf, which `LossScale` takes for an overflow.
    """

    def narrow(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, tf.float16)


@keras.saving.register_keras_serializable("tfdist")
class BFloat16(Dense):
    """As `Float16`, but with the range of float32 and an error of at most 2**-8."""

    def narrow(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, tf.bfloat16)
