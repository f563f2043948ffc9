"""The base class of the methods under which each worker has weights of its own."""

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import keras
import tensorflow as tf

from tfdist import graph, internals, micro_batch
from tfdist.comm import ProcessGroup, packing
from tfdist.comm.scaling import sum_dtype
from tfdist.compression.wire import Wire
from tfdist.errors import UsageError
from tfdist.graph import stored
from tfdist.internals import sharded
from tfdist.optimizers import storage
from tfdist.optimizers.gradients import Gradients
from tfdist.optimizers.reducer import GradientReducer
from tfdist.optimizers.update import Proceed
from tfdist.optimizers.wrapper import for_conditions, increment
from tfdist.sharding import mesh
from tfdist.sharding.layout import held, layout_of
from tfdist.types import Scalar, Variable

#: Added to each worker's rows, so that a mean over workers that have had none is a plain mean.
_NO_ROWS = 1e-10

#: Variables or tensors. The functions below pass over variables that are on other stages.
Values: TypeAlias = Sequence[Variable | tf.Tensor]

T = TypeVar("T")


class LocalMethod(GradientReducer):
    """Lets the workers drift apart, and gives the model their consensus whenever it is read.

    The model's variables hold either this worker's weights (`use_local`) or the consensus
    (`use_consensus`), while the wrapper keeps the former. Training loops switch by themselves. If
    the consensus has been changed in between, as by `set_weights`, all start again from that.

    A subclass writes `step`.

    Attributes:
        clock: This worker's updates, a variable. It counts skipped ones too, so that all workers
            come to an exchange together.
    """

    keeps_workers_apart = True

    #: Whether the workers wait for each other only in `use_consensus`.
    is_asynchronous = False

    #: Whether several replicas, its `cohort`, make each update together.
    UPDATES_IN_GROUPS = False

    def __init__(self, inner: keras.Optimizer | str, name: str | None, **options: object) -> None:
        super().__init__(inner, name, **options)
        if self.use_ema:
            raise UsageError(
                f"Under {type(self).__name__} each worker would keep another moving average of the "
                "weights, none of them the consensus. Remove `use_ema`."
            )
        self.clock = self.add_counter("clock")
        self._rows = self.add_own("rows", 0, "float32")  # that this worker's weights stand for
        self._digest = self.add_own("digest", 0, "int64")  # of the consensus that was handed out
        with for_conditions():
            is_local = graph.scratch(False)
        self.keep_untracked(
            _statistics=[],
            _is_local=is_local,
            _own_statistics=graph.scratch(lambda: tf.zeros([0], tf.float64), shape=[None]),
        )

    def use_local(self) -> None:
        """Gives the variables this worker's weights. A loop of your own calls it before a step."""
        if self.built:
            graph.when(~self._is_local, self._resume)

    def use_consensus(self) -> None:
        """Gives the variables the consensus. This is collective, unless they hold it already."""
        if self.built:
            graph.when(self._is_local.read_value(), self._pause)

    def track(self, statistics: Sequence[keras.Variable]) -> None:
        """Names the moving statistics that belong to the consensus. `fit` does that by itself."""
        for variable in statistics:
            if variable.aggregation == "sum":
                raise UsageError(
                    f"{type(self).__name__} averages the workers' non-trainable variables, but "
                    f'{variable.path!r} has `aggregation="sum"`. Make it a metric.'
                )
        self.keep_untracked(_statistics=list(statistics))

    # What a subclass supplies.

    def step(self, gradients: Gradients, proceed: Proceed) -> None:
        """One update of this worker, and any exchange. `clock` counts the updates before it."""
        raise NotImplementedError

    def restart(self) -> None:
        """Takes the variables' values, which are the same everywhere, for the common model."""

    def consensus(self) -> list[tf.Tensor]:
        """The weights to evaluate and save, then the statistics. By default, the workers' means."""
        return self.mean(self.model_variables)

    def open(self) -> None:
        """Local work begins."""

    def close(self) -> None:
        """Local work ends, on every worker."""

    @property
    def cohort(self) -> ProcessGroup:
        """The workers that share each of this worker's updates."""
        return self.mesh.fsdp

    # What a subclass may use.

    @property
    def trained(self) -> list[keras.Variable]:
        """The weights that the optimizer updates on this stage."""
        return held(internals.known_variables(self))

    @property
    def model_variables(self) -> list[keras.Variable]:
        return [*self.trained, *self._statistics]

    @property
    def rows(self) -> tf.Tensor:
        """This worker's weight in a mean."""
        return self._rows.value + _NO_ROWS

    def mean(self, values: Values, weight: Scalar | None = None) -> list[tf.Tensor]:
        """Means over all workers, in one all-reduce. Each counts by its rows, or by `weight`."""
        weight = self.rows if weight is None else weight
        wire = Wire(self.group, self.mesh.bucket_bytes, weight, tf.zeros([0]))
        return wire.send(wide(values))[0] if values else []

    def update(self, gradients: Gradients, proceed: Proceed) -> None:
        """Proceeds, unless there are no rows, on which momentum and decay would still act."""
        graph.when(gradients.weight != 0, lambda: proceed(gradients))

    def slots_for(self, gradients: Gradients, slots: Sequence[T]) -> list[T]:
        """Of one slot for each trained variable, those of the variables that have a gradient."""
        by_weight = dict(zip((id(stored(v)) for v in self.trained), held(slots), strict=True))
        return [by_weight[id(stored(variable))] for variable in gradients.variables]

    # The machinery.

    def join(self) -> None:
        if self.is_asynchronous and (here := mesh.current()) and here.has_shards:
            raise UsageError(
                f"An asynchronous {type(self).__name__} cannot work under `fsdp` or `tensor`: the "
                "shards of one replica would reach their servers in different orders. Use a "
                "synchronous mode."
            )
        super().join()

    def build_state(self, variables: list[keras.Variable]) -> None:
        self._own_weights = self.add_slots("own", variables, own=True)

    def exchange(self, gradients: Gradients, proceed: Proceed) -> None:
        shared = [v for v in internals.known_variables(self) if len(layout_of(v).stages or ()) > 1]
        if shared and self.is_asynchronous and self.cohort.size < self.group.size:
            raise UsageError(
                f"Several stages share the weight {shared[0].path!r}. In an asynchronous mode each "
                "stage hears from the other replicas in its own order, so their copies would drift "
                "apart. Use a synchronous mode, or `splits` that keep the weight on one stage."
            )
        if micro_batch.current() is None:
            graph.when(~self._is_local, self._resume_late)
        self.step(gradients, proceed)
        increment(self.clock)

    def stage_update(self, gradients: Gradients, proceed: Proceed) -> None:
        self._rows.assign_add(gradients.weight)
        proceed(gradients)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        self.use_consensus()

    @sharded.showing_shards()
    def _resume(self) -> None:
        def restore() -> None:
            assign(self.trained, self._own_weights)
            assign(self._statistics, unflatten(self._own_statistics, self._statistics))

        graph.when(self._fingerprint() == self._digest.value, restore, self.restart)
        self._is_local.assign(True)
        self.open()

    def _resume_late(self) -> None:
        before = self._fingerprint()
        self._resume()
        error = UsageError(
            "These gradients were taken at the consensus, not at this worker's own weights. In a "
            "loop of your own, call `optimizer.use_local()` before each forward pass."
        )
        graph.require(self._fingerprint() == before, error)

    @sharded.showing_shards()
    def _pause(self) -> None:
        self.require_everyone("reading or replacing the weights")
        self.close()
        assign(self._own_weights, self.trained)
        self._own_statistics.assign(flatten(self._statistics, tf.float64))
        with self.group.uncounted():
            assign(self.model_variables, self.consensus())
        self._digest.assign(self._fingerprint())
        self._is_local.assign(False)

    def _fingerprint(self) -> tf.Tensor:
        """A checksum of the whole model, the same on all stages and shards however it is cut."""
        axes, variables = self.mesh.model_axes, self.model_variables
        if all(group.size == 1 for group in axes):
            return _hashed(variables)
        counted = [v for v in variables if self.mesh.counts(layout_of(v))]
        short = [tf.bitwise.right_shift(_hashed([v]), 20) for v in counted]  # none may overflow
        total = tf.add_n([tf.zeros([], tf.int64), *short])
        for group in axes:
            with group.uncounted():
                total = group.allreduce(total)
        return total

    @property
    def arrangement(self) -> list[int]:
        fsdp, stages, tensor = (axis.size for axis in self.mesh.model_axes)  # for the checksum
        shards = [fsdp] if self.mesh.has_shards else [0] * (stages > 1)
        return super().arrangement + shards + [tensor] * (tensor > 1)

    def before_saving(self) -> bool:
        self.use_consensus()
        return super().before_saving()

    def import_state(self, state: storage.Saved) -> None:
        if self._is_local:
            self.close()
            self._is_local.assign(False)
        super().import_state(state)

    def export_own(self) -> storage.Section:
        return {"statistics": self._own_statistics.numpy(), **super().export_own()}

    def import_own(self, state: storage.Saved) -> None:
        self._own_statistics.assign(state.pop("statistics"))
        super().import_own(state)


def _hashed(variables: Sequence[keras.Variable]) -> tf.Tensor:
    data = packing.pack_bytes([tf.convert_to_tensor(variable) for variable in variables])
    return tf.bitcast(tf.fingerprint(data[None]), tf.int64)[0]


def wide(values: Values) -> list[tf.Tensor]:
    """Variables or tensors, in at least float32."""
    return [tf.cast(tf.convert_to_tensor(value), sum_dtype(value.dtype)) for value in held(values)]


def assign(variables: Sequence[keras.Variable], values: Values) -> None:
    for variable, value in zip(held(variables), held(values), strict=True):
        variable.assign(tf.cast(tf.convert_to_tensor(value), variable.dtype))


def minus(these: Values, those: Values) -> list[tf.Tensor]:
    return [a - b for a, b in zip(wide(these), wide(those), strict=True)]


def move(
    variables: Sequence[keras.Variable], changes: Sequence[tf.Tensor], factor: float = 1.0
) -> None:
    """Adds `factor` times its change to each variable."""
    pairs = zip(wide(variables), changes, strict=True)
    assign(variables, [value + factor * tf.cast(change, value.dtype) for value, change in pairs])


def flatten(values: Values, dtype: tf.DType) -> tf.Tensor:
    return packing.pack([tf.zeros([0], dtype), *(tf.cast(value, dtype) for value in wide(values))])


def unflatten(flat: tf.Tensor | tf.Variable, like: Values) -> list[tf.Tensor]:
    return packing.unpack(tf.convert_to_tensor(flat), wide(like)) if held(like) else []
