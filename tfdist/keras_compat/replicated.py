"""The state that all workers hold alike, and the checksum that shows when they do not."""

from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import ProcessGroup
from tfdist.comm.meeting import meet
from tfdist.engine.step import local_methods, optimizers_of
from tfdist.errors import MismatchError
from tfdist.internals import sharded
from tfdist.notices import Notices
from tfdist.optimizers.wrapper import local_variables
from tfdist.sharding.digests import checksum, fingerprint
from tfdist.sharding.layout import layout_of
from tfdist.sharding.mesh import Mesh
from tfdist.sharding.shards import require_same_writes, store_of, stores_of
from tfdist.types import Variable

#: A difference up to this share of a variable's largest element is taken for rounding. Two kinds
#: of processor compute one update differently, and their errors add up over an epoch.
_ROUNDING = 1e-4

_NOT_HELD = 0

Digest = Callable[[tf.Tensor], tf.Tensor]


def weights(model: keras.Model) -> list[keras.Variable]:
    """All but the states of stateful RNNs, which belong to a worker's rows."""
    stateful = [layer for layer in internals.layers(model) if getattr(layer, "stateful", False)]
    own = {id(variable) for layer in stateful for variable in internals.own_state(layer)}
    return [weight for weight in model.weights if id(weight) not in own]


def optimizer_state(model: keras.Model) -> list[keras.Variable]:
    """The variables of the model's optimizers, less those that each worker has for itself."""
    optimizers = [each for optimizer in optimizers_of(model) for each in _with_parts(optimizer)]
    own = {id(variable) for each in optimizers for variable in local_variables(each)}
    shared = [v for each in optimizers for v in each.variables if id(v) not in own]
    rates = [internals.rate_source(each) for each in optimizers if not _parts(each)]
    found = [*(rate for rate in rates if isinstance(rate, keras.Variable)), *shared]
    return list({id(variable): variable for variable in found}.values())


def _parts(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The plain optimizer inside a wrapper, or the optimizers of a `MultiOptimizer`."""
    if inner := getattr(optimizer, "inner_optimizer", None):
        return [inner]
    return list(getattr(optimizer, "optimizers", ()))


def _with_parts(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    yield optimizer
    for part in _parts(optimizer):
        yield from _with_parts(part)


def fingerprints(values: Sequence[Variable | tf.Tensor], digest: Digest | None = None) -> tf.Tensor:
    """A positive int64 for each value's bits."""
    if tf.executing_eagerly() and not digest:
        return tf.constant([checksum(tf.convert_to_tensor(value)) for value in values], tf.int64)
    digests = [(digest or fingerprint)(tf.convert_to_tensor(value)) for value in values]
    numbers = tf.concat([tf.zeros([0], tf.int64), *digests], 0)
    return tf.bitwise.bitwise_or(tf.bitwise.bitwise_and(numbers, tf.int64.max), 1)


def _sum_of_words(value: tf.Tensor) -> tf.Tensor:
    """Unlike `fingerprint` it has GPU kernels, but it misses numbers that only change places."""
    if value.dtype in graph.ON_HOST or value.dtype == tf.bool:
        return fingerprint(value)
    data = tf.reshape(tf.bitcast(value, tf.uint8), [-1])
    edge = data.shape[0] // 8 * 8
    words = tf.bitcast(tf.reshape(data[:edge], [edge // 8, 8]), tf.int64)
    total = tf.reduce_sum(words) + tf.reduce_sum(tf.cast(data[edge:], tf.int64))
    return 2 * total[None]  # the last bit will be set


class Checksum:
    """Compares one model's replicated state between the workers. Its methods are collective.

    Their argument `at_consensus` matters where each worker trains weights of its own. It says
    that the model holds the consensus, without which its weights are not compared.
    """

    def __init__(self, model: keras.Model, mesh: Mesh) -> None:
        self._model, self._mesh, self._job = model, mesh, mesh.world
        self._notices = Notices()

    def differs(self, at_consensus: bool) -> tf.Tensor:
        """Whether `require_equal` is worth calling. This is cheap, and works inside a graph.

        It leaves out the optimizer's slots, since a difference in them reaches the weights.
        """
        if self._job.size == 1:
            return tf.constant(False)
        scalars = [v for v in optimizer_state(self._model) if not len(v.shape)]
        digest = _sum_of_words if self._job.keeps_on_device else None
        # A shard's digest shows an assignment on some workers only.
        weights = [s.digest if (s := store_of(v)) else v for v in self._weights(at_consensus)]
        mine = self._held_fingerprints([*weights, *scalars], digest)
        with self._job.uncounted():
            table = tf.reshape(self._job.allgather(mine), [self._job.size, tf.size(mine)])
        return tf.reduce_any(_differing(table))

    def require_equal(
        self, when: str, at_consensus: bool, group: ProcessGroup | None = None
    ) -> None:
        """Raises, naming the first variable that differs, unless the difference can be mended.

        That is one of rounding, or one in a weight that is not trained. The first worker's value
        then goes to the others, with a warning.
        """
        group = group or self._job
        if group.size == 1:
            return
        state, weights = optimizer_state(self._model), self._weights(at_consensus)
        self._compare(group, when, [v for v in weights if not layout_of(v).sharded], state)
        stores = stores_of(weights)
        slots = stores_of(v for each in optimizers_of(self._model) for v in each.variables)
        for axis in (self._mesh.fsdp, self._mesh.tensor):
            if (stores or slots) and set(axis.members) <= set(group.members):
                require_same_writes(axis, stores + slots, when)
        unsliced = [store for store in stores if not store.sliced]
        for axis, alike in ((self._mesh.data, stores), (self._mesh.tensor, unsliced)):
            if alike and group is self._job and axis.size > 1:
                with sharded.showing_shards():
                    self._compare(axis, when, [store.variable for store in alike], [])

    def _compare(
        self,
        group: ProcessGroup,
        when: str,
        weights: list[keras.Variable],
        state: list[keras.Variable],
    ) -> None:
        variables = [*weights, *state]
        rows = meet(group, when, self._held_fingerprints(variables).numpy().tolist())
        if len(set(counts := [len(row) for row in rows])) > 1:
            raise MismatchError(
                f"The workers have {counts} variables at {when}. Build, compile and freeze the "
                "model in the same way on every worker."
            )
        table, trained = np.array(rows, np.int64), set(map(id, state))
        for number, index in enumerate(np.flatnonzero(_differing(table))):
            variable, root = variables[index], int(np.argmax(table[:, index] != _NOT_HELD))
            value, gaps = self._against(group, root, variable)
            other = int(
                np.argmax((table[:, index] != _NOT_HELD) & (table[root] != table)[:, index])
            )
            subject = (
                f"Variable {variable.path!r} differs between ranks {group.members[root]} and "
                f"{group.members[other]} at {when}"
            )
            if max(gaps) <= _rounding(value):
                cause = "by no more than rounding does on different kinds of processor"
            elif variable.trainable or id(variable) in trained:
                raise MismatchError(
                    f"{subject}, by {gaps[other]:.3g}. Some workers have changed it and others "
                    "have not. Give every worker the same callbacks, and call `set_weights`, "
                    "`load_weights` and `assign` on all of them."
                )
            else:
                cause = "so it was changed outside a training step. Change it alike on all workers"
            if number == 0:
                self._notices.warn(f"{subject}, {cause}. All go on with the first rank's value.")
            if layout_of(variable).is_on_this_stage:
                variable.assign(value)

    def _weights(self, at_consensus: bool) -> list[keras.Variable]:
        return weights(self._model) if at_consensus or not local_methods(self._model) else []

    def _held_fingerprints(
        self, variables: Sequence[Variable], digest: Digest | None = None
    ) -> tf.Tensor:
        held = [layout_of(variable).is_on_this_stage for variable in variables]
        values = [graph.stored(v) for v, holds in zip(variables, held, strict=True) if holds]
        found = fingerprints(values, digest)
        if all(held):
            return found
        places = np.cumsum(held) * held
        return tf.gather(tf.concat([[_NOT_HELD], found], 0), places)

    def _against(
        self, group: ProcessGroup, root: int, variable: keras.Variable
    ) -> tuple[tf.Tensor, list[float]]:
        """The root's value, and how far from it each worker's is."""
        holds = layout_of(variable).is_on_this_stage
        mine = tf.convert_to_tensor(variable) if holds else tf.zeros(variable.shape, variable.dtype)
        with group.uncounted():
            value = group.broadcast(mine, root)
        ours, theirs = (np.nan_to_num(tf.cast(x, tf.float64), nan=1e300) for x in (mine, value))
        with np.errstate(over="ignore"):
            gap = float(np.max(np.abs(ours - theirs), initial=0)) if holds else 0.0
        return value, meet(group, "the comparison of a variable", gap)


def _differing(table: tf.Tensor | np.ndarray) -> tf.Tensor:
    """For each variable, whether the workers that hold it differ. `table` has a row for each."""
    return tf.reduce_any((table != _NOT_HELD) & tf.not_equal(table, tf.reduce_max(table, 0)), 0)


def _rounding(value: tf.Tensor) -> float:
    if not value.dtype.is_floating:
        return 0.0
    share = max(_ROUNDING, 2.0**-6 if value.dtype.size < 4 else 0)  # a few of a half's last places
    numbers = np.abs(tf.cast(value, tf.float64))
    return share * float(np.max(numbers, initial=0, where=np.isfinite(numbers)))
