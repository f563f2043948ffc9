"""Type aliases that several layers share."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

#: Keras's variables, or the TensorFlow variables that hold their values.
Variable: TypeAlias = keras.Variable | tf.Variable

#: A dense gradient, or some rows of one.
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices

#: A number that is a tensor unless it is known while tracing.
Scalar: TypeAlias = tf.Tensor | float

#: Likewise, a condition.
Condition: TypeAlias = tf.Tensor | bool

#: Likewise, an integer, such as a number of rows.
Count: TypeAlias = tf.Tensor | int

#: One tensor of a batch, or of a model's outputs.
Leaf: TypeAlias = tf.Tensor | tf.RaggedTensor | tf.SparseTensor

#: What `tf.nest` takes apart: a batch, a model's outputs, or their specs.
Nest: TypeAlias = Leaf | tf.TypeSpec | Sequence["Nest"] | Mapping[str, "Nest"] | None

#: What a step reports, and a callback receives.
Logs: TypeAlias = dict[str, tf.Tensor | float]

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
