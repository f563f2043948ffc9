"""Decides where in a graph sharded variables are gathered, and for how long they are kept.

A read gathers the variable's whole unit. A graph's reads share the latest two gathers, and each
gather waits until the one before the last has been used. So a worker holds about two units: the one
that it computes with, and the one that is on its way.

A read inside a branch or a loop is moved in front of it. All workers then make the same collectives
whatever their rows, which may send them down different branches.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import overlap
from tfdist.errors import UsageError
from tfdist.internals import sharded, tracing
from tfdist.types import Gradient

if TYPE_CHECKING:
    from tfdist.sharding.shards import ShardStore

#: The units that are whole at one time.
WINDOW = 2

_GATHERER, _MOVED_OUT = "_tfdist_gatherer", "_tfdist_moved_out"


class Wanted(NamedTuple):
    """A variable in one dtype."""

    store: "ShardStore"
    dtype: tf.DType


@dataclasses.dataclass(eq=False)
class _Gather:
    values: dict[Wanted, tf.Tensor]
    position: int


class Gatherer:
    """The gathers of one graph.

    Attributes:
        reads: Each read so far, with the gathered tensor behind it.
        on_gradient: Takes the gradient of a read from a tape, and returns what the tape goes on
            with.
    """

    def __init__(self, owner: tf.Graph) -> None:
        self._graph = owner
        self._window: list[_Gather] = []
        self._gathered: dict[int, tuple[Wanted, _Gather]] = {}
        self._sources: dict[int, frozenset[int] | None] = {}
        self._copies: dict[int, tf.Tensor] = {}
        self.reads: list[tuple[tf.Operation, tf.Tensor]] = []
        self.on_gradient: Callable[[ShardStore, Gradient], Gradient | None] = _in_own_dtype

    @classmethod
    def of(cls, owner: tf.Graph) -> "Gatherer":
        if not hasattr(owner, _GATHERER):
            setattr(owner, _GATHERER, cls(owner))
        return getattr(owner, _GATHERER)

    def read(self, wanted: Wanted) -> tf.Tensor:
        if (value := self._at_hand(wanted)) is None:
            mates = [Wanted(s, sharded.compute_dtype(s.variable)) for s in wanted.store.unit]
            # A read in another dtype than the layers', such as a regularizer's, is its own matter.
            value = self._gather(mates if wanted in mates else [wanted])[wanted]
        read = wanted.store.stored.linked(value, lambda dy: self.on_gradient(wanted.store, dy))
        self.reads.append((read.op, value))
        return read

    def behind(self, gathered: tf.Tensor) -> Wanted | None:
        return self._gathered[id(gathered)][0] if id(gathered) in self._gathered else None

    def again(self, tensors: Iterable[tf.Tensor]) -> dict[int, tf.Tensor]:
        """Gathers the values of gathered tensors anew, as one unit. The result goes by `id`."""
        wanted = {id(x): self._gathered[id(x)][0] for x in tensors if self._is_current(id(x))}
        values = self._gather(list(dict.fromkeys(wanted.values()))) if wanted else {}
        return {key: values[each] for key, each in wanted.items()}

    def renewed(self, tensor: tf.Tensor) -> tf.Tensor:
        """A tensor with the same value that keeps no gather from before the window in memory.

        That is `tensor` itself, unless it is a weight, or a cast or transpose or the like of one.
        """
        if not any(map(self._is_dropped, self._sources_of(tensor) or ())):
            return tensor
        known = self._copies.get(id(tensor))
        if known is not None and not any(map(self._is_dropped, self._sources_of(known) or ())):
            return known
        if id(tensor) not in self._gathered:
            inputs = [self.renewed(x) for x in tensor.op.inputs]
            copy = internals.copy_op(tensor.op, inputs).outputs[tensor.value_index]
        elif (copy := self._at_hand((found := self._gathered[id(tensor)])[0])) is None:
            copy = self._gather(self._read_of(found[1]))[found[0]]
        self._copies[id(tensor)] = copy
        return copy

    def _read_of(self, gather: _Gather) -> list[Wanted]:
        """What was gathered and then read. A graph may use only some of a unit."""
        return [wanted for wanted, value in gather.values.items() if value.consumers()] or list(
            gather.values
        )

    def _at_hand(self, wanted: Wanted) -> tf.Tensor | None:
        values = (gather.values.get(wanted) for gather in reversed(self._window))
        return next((x for x in values if x is not None and self._is_current(id(x))), None)

    def _gather(self, wanted: Sequence[Wanted]) -> dict[Wanted, tf.Tensor]:
        dropped, self._window = self._window[: 1 - WINDOW], self._window[1 - WINDOW :]
        store = wanted[0].store
        with tf.name_scope("gather"), sharded.without_taping():
            with tf.control_dependencies(self._users_of(dropped)):
                gate = tf.no_op()
            with tf.control_dependencies([gate]):
                work = store.start_gather(wanted)
            computing = self._window if overlap.is_possible(store.group) else []
            for earlier in computing:
                overlap.start_before(work, self._users_of([earlier]), earlier.position)
            with tf.control_dependencies(self._users_of(computing)):  # the wait blocks its thread
                values = work.wait()
        gather = _Gather(dict(zip(wanted, values, strict=True)), tracing.position(gate))
        for each, value in gather.values.items():
            self._gathered[id(value)] = each, gather
            self._sources[id(value)] = frozenset([id(value)])
        self._window.append(gather)
        return gather.values

    def _users_of(self, gathers: Iterable[_Gather]) -> list[tf.Operation]:
        return [op for gather in gathers for x in gather.values.values() for op in self._users(x)]

    def _users(self, weight: tf.Tensor) -> Iterator[tf.Operation]:
        """The ops that bring a weight together with activations, or reduce it to a number."""
        for op in weight.consumers():
            if derived := [x for x in op.outputs if self._sources_of(x)]:
                yield from (user for tensor in derived for user in self._users(tensor))
            elif op.type not in internals.SHAPES:
                yield op

    def _is_dropped(self, key: int) -> bool:
        return self._gathered[key][1] not in self._window and self._is_current(key)

    def _is_current(self, key: int) -> bool:
        """Whether a gather would still give the value of this gathered tensor."""
        wanted, gather = self._gathered[key]
        return all(
            tracing.position(op) < gather.position for op in _writers(self._graph, wanted[0])
        )

    def _sources_of(self, tensor: tf.Tensor) -> frozenset[int] | None:
        """The `id` of each gathered tensor behind one that depends on weights alone. Else None."""
        known = self._sources
        for each in internals.inputs_first([tensor], _repeatable_inputs, lambda x: id(x) in known):
            found = [known[id(x)] for x in _repeatable_inputs(each)]
            if each.op.type in ("Const", "ReadVariableOp"):
                known[id(each)] = frozenset()
            elif not found or None in found:
                known[id(each)] = None
            elif each.shape.rank == 0 or each.op.type in internals.SHAPES:
                known[id(each)] = None if any(found) else frozenset()  # cheaper to keep
            else:
                known[id(each)] = frozenset().union(*filter(None, found))
        return known[id(tensor)]


def read(store: "ShardStore", dtype: tf.DType) -> tf.Tensor:
    """The whole value of a variable, in the graph that is being traced."""
    home = tf.compat.v1.get_default_graph()
    for inner in _own_control_flow():
        if _writers(inner, store):
            break
        setattr(inner, _MOVED_OUT, {store, *getattr(inner, _MOVED_OUT, ())})
        home = inner.outer_graph
    with home.as_default():
        return Gatherer.of(home).read(Wanted(store, dtype))


def read_behind(tensor: tf.Tensor) -> Wanted | None:
    """What was read, if `tensor` is the result of a read."""
    is_read = tensor.op.type == "IdentityN" and hasattr(tensor.graph, _GATHERER)
    return Gatherer.of(tensor.graph).behind(tensor.op.inputs[0]) if is_read else None


def require_writable(stores: Iterable["ShardStore"]) -> None:
    """Refuses to change a variable in a loop that reads what was gathered before it."""
    inner = tf.compat.v1.get_default_graph()
    while hasattr(inner, "outer_graph"):
        moved = getattr(inner, _MOVED_OUT, ()) if tracing.is_loop(inner) else ()
        for store in (store for store in stores if store in moved):
            raise UsageError(
                f"A `tf.while_loop` reads and changes {store.variable.path!r}, which is sharded "
                "and so is gathered once, before the loop. Loop in Python instead, or loop around "
                "`strategy.run`."
            )
        inner = inner.outer_graph


def _own_control_flow() -> Iterator[tf.Graph]:
    """The branches and loops around the caller that the workers may not take alike."""
    inner = tf.compat.v1.get_default_graph()
    while getattr(inner, "is_control_flow_graph", False) and not graph.is_in_lockstep(inner):
        yield inner
        inner = inner.outer_graph


def _writers(owner: tf.Graph, store: "ShardStore") -> list[tf.Operation]:
    handle = owner.capture(store.shard.handle)
    return [op for op in handle.consumers() if tracing.writes_to(op, handle)]


def _repeatable_inputs(tensor: tf.Tensor) -> Sequence[tf.Tensor]:
    return tensor.op.inputs if internals.is_repeatable(tensor.op) else ()


def _in_own_dtype(store: "ShardStore", gradient: Gradient) -> Gradient:
    return tf.cast(gradient, store.stored.dtype)
