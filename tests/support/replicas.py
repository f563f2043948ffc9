"""The oracle for inexact methods: one plain Keras model for each replica, and a few lines of NumPy.

A method takes the replicas and the number of the update, and makes that update.
"""

import numpy as np
import tensorflow as tf


class Replicas:
    """`common` and `memory` are for the methods. `rows` holds each replica's rows of an update.

    `slices` says how the `tensor` axis cuts each weight, and `fsdp` makes `shards` of each slice.
    """

    def __init__(self, models, slices, shards):
        self.models, self.slices, self.shards, self.rows = models, slices, shards, None
        self.common = self.weights()[0]
        self.memory = np.zeros_like(self.weights())

    def weights(self):
        return np.array([_flat(model.trainable_weights) for model in self.models])

    def assign(self, weights):
        for model, flat in zip(
            self.models, np.broadcast_to(weights, self.memory.shape), strict=True
        ):
            for variable, value in zip(model.trainable_weights, self.shaped(flat), strict=True):
                variable.assign(value)

    def shaped(self, flat):
        shapes = [weight.shape for weight in self.models[0].trainable_weights]
        parts = np.split(flat, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        return [p.reshape(s).astype("float32") for p, s in zip(parts, shapes, strict=True)]

    def pieces(self):
        """The places in the flat weights of what one worker has of one weight."""
        weights = self.shaped(np.arange(self.common.size))
        for places, sliced in zip(weights, self.slices, strict=True):
            for part in np.split(places, sliced.edges[1:-1], sliced.axis) if sliced else [places]:
                yield from np.array_split(part.ravel().astype(int), self.shards)

    def gradients(self):
        found = []
        for model, (x, y) in zip(self.models, self.rows, strict=True):
            with tf.GradientTape() as tape:
                loss = model.compute_loss(x, y, model(x, training=True))
            found.append(_flat(tape.gradient(loss, model.trainable_weights)))
        return np.array(found)

    def apply(self, gradients):
        for model, flat in zip(
            self.models, np.broadcast_to(gradients, self.memory.shape), strict=True
        ):
            model.optimizer.apply(
                list(map(tf.constant, self.shaped(flat))), model.trainable_weights
            )


def _flat(tensors):
    return np.concatenate([np.ravel(tf.convert_to_tensor(x)) for x in tensors]).astype("float64")


def exact(run, update):
    run.apply(run.gradients().mean(0))


def top_half(run, update):
    run.memory += run.gradients()
    sent = np.zeros_like(run.memory)
    for residuals, message in zip(run.memory, sent, strict=True):
        for piece in run.pieces():
            largest = piece[np.argsort(-np.abs(residuals[piece]))[: max(1, len(piece) // 2)]]
            message[largest], residuals[largest] = residuals[largest], 0
    run.apply(sent.mean(0))


def local_sgd(run, update):
    """With a period of 2, like the following."""
    run.apply(run.gradients())
    if update % 2:
        run.assign(run.weights().mean(0))


def diloco(run, update, rate=0.7, momentum=0.9):
    run.apply(run.gradients())
    if update % 2:
        change = run.common - run.weights().mean(0)
        run.memory = momentum * run.memory + change
        run.common = run.common - rate * (change + momentum * run.memory[0])
        run.assign(run.common)


def easgd(run, update, alpha=0.2):
    gradients = run.gradients()
    if update % 2 == 0:
        pulls = alpha * (run.weights() - run.common)
        run.common = run.common + pulls.sum(0)
        run.assign(run.weights() - pulls)
    run.apply(gradients)


def dane(run, update, mu=0.1):
    gradients = run.gradients()
    if update % 2 == 0:
        run.common, run.memory = run.weights()[0], gradients.mean(0) - gradients
    run.apply(gradients + run.memory + mu * (run.weights() - run.common))
    if update % 2:
        run.assign(run.weights().mean(0))


def admm(run, update, rho=0.5):
    run.apply(run.gradients() + rho * (run.weights() - run.common + run.memory))
    if update % 2:
        run.common = (run.weights() + run.memory).mean(0)
        run.memory += run.weights() - run.common


def consensus(run, method):
    return run.shaped(run.common if method in (easgd, admm) else run.weights().mean(0))
