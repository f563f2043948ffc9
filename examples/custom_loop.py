"""A training loop of your own, as the `tf.distribute` guide teaches it.

python -m tfdist.launch --nproc 2 examples/custom_loop.py
"""

import keras
import tensorflow as tf

import tfdist
from tfdist.data import Records, load
from tfdist.optimizers import LossScale

GLOBAL_BATCH = 64

strategy = tfdist.DataParallelStrategy()
keras.utils.set_random_seed(0)
digits = load("digits")

with strategy.scope():
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    )
    optimizer = LossScale(keras.optimizers.Adam(0.01))
    accuracy = keras.metrics.SparseCategoricalAccuracy()


def parts(records: Records) -> tf.distribute.DistributedDataset:
    pixels = records.images.reshape(-1, 64).astype("float32") / digits.white
    rows = tf.data.Dataset.from_tensor_slices((pixels, records.labels)).shuffle(len(records))
    return strategy.experimental_distribute_dataset(rows.batch(GLOBAL_BATCH))


def learn(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True))
        loss = tf.nn.compute_average_loss(losses, global_batch_size=GLOBAL_BATCH)
        scaled = optimizer.scale_loss(loss)
    # `apply` sums the gradients over the workers.
    optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
    return loss


@tf.function
def train_step(part: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
    return strategy.reduce("SUM", strategy.run(learn, args=part), axis=None)


train, validation = parts(digits.train), parts(digits.validation)
for epoch in range(8):
    losses = [train_step(part) for part in train]
    if strategy.is_chief:
        print(f"epoch {epoch + 1}: loss {tf.reduce_mean(losses):.3f}")

for x, y in validation:
    accuracy.update_state(y, model(x))
# A metric holds this worker's rows alone, so all workers reduce it together.
overall = tfdist.collectives.allreduce_metric(accuracy)
if strategy.is_chief:
    print(f"accuracy: {overall:.3f}")
