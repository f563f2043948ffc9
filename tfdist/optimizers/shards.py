"""One replica's shard of a model's variables, as the plain optimizer sees it."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import ProcessGroup, buckets, overlap, shards, work
from tfdist.comm.meeting import meet, require_everyone
from tfdist.comm.work import Work
from tfdist.errors import UsageError
from tfdist.graph import stored
from tfdist.internals import tracing
from tfdist.optimizers import ownership
from tfdist.sharding import slots
from tfdist.sharding.layout import Sharded, layout_of, set_layout
from tfdist.types import Condition, Scalar

#: The slices of new weights that travel at once. More would share the link, and the first be late.
_ON_THE_WAY = 4

_Joining = Work[list[tf.Tensor]]


class Arrival(NamedTuple):
    """The op that waits for one slice of the new weights, and the handles of its variables."""

    wait: tf.Operation
    handles: list[tf.Tensor]


class Shards:
    """Every variable has a stand-in here, so an optimizer's state is in one order on all workers.

    A variable that this worker owns whole stands for itself. One that it owns a run of has a flat
    stand-in, which has a value only during an update. The other stand-ins have no elements.

    Attributes:
        runs: For each variable, the flat elements that each worker owns.
        defers: Whether an update leaves its all-gather to `receive` or `catch_up`. Until then the
            variables are out of date, and the stand-ins have their new values.
        has_deferred: Whether any graph has been traced so.
    """

    defers = has_deferred = False

    def __init__(
        self,
        variables: list[keras.Variable],
        divisible: list[bool],
        group: ProcessGroup,
        bucket_bytes: int,
    ) -> None:
        self.variables, self.group, self._bucket_bytes = variables, group, bucket_bytes
        self._sizes = [
            layout_of(variable).local_size for variable in variables
        ]  # 0 on other stages
        here = [index for index, size in enumerate(self._sizes) if size]
        dtypes = [tf.as_dtype(variables[index].dtype) for index in here]
        items = [
            (dtype, dtype.size * self._sizes[i]) for dtype, i in zip(dtypes, here, strict=True)
        ]
        if all(divisible):
            assign = overlap.assign if group.overlaps else buckets.assign
            places = assign(items, bucket_bytes)
        else:  # the shares are even only over the whole model
            places = buckets.assign([(dtype, 0) for dtype in dtypes], 1)
        self._slices = [[here[place] for place in each] for each in places]
        self.runs = ownership.partition(self._sizes, divisible, group.size)
        if all(divisible) and group.overlaps:  # each slice is padded to its longest share
            for indices in self._slices:
                sizes = [self._sizes[index] for index in indices]
                even = ownership.partition(sizes, [True] * len(sizes), group.size)
                for index, runs in zip(indices, even, strict=True):
                    self.runs[index] = runs
        self.stand_ins = [self._stand_in(index) for index in range(len(variables))]
        self._release(range(len(variables)))
        self._is_behind = graph.counter(0, tf.int64)

    @property
    def is_behind(self) -> bool:
        return bool(self._is_behind.numpy())

    def mine(self, index: int) -> range:
        return self.runs[index][self.group.rank]

    def is_split(self, index: int) -> bool:
        return sum(map(bool, self.runs[index])) > 1

    def mark_slots(self, state: Sequence[keras.Variable]) -> None:
        """Gives each slot that was made from a stand-in the runs of that variable."""
        for slot, index in self._by_weight(state):
            self._mark(slot, tuple(self.variables[index].shape), self.runs[index])

    def mark_untied(self, optimizers: Sequence[keras.Optimizer]) -> None:
        """Gives layouts to the variables that were not made from a stand-in. This is collective."""
        for optimizer in optimizers:
            slots.tie_by_tracing(optimizer)
        state = [v for each in optimizers for v in each.variables if not layout_of(v).sharded]
        indices = {id(slot): index for slot, index in self._by_weight(state)}
        everyones = meet(self.group, "the building of Shard", [list(v.shape) for v in state])
        for slot, *shapes in zip(state, *everyones, strict=True):
            index, sizes = indices.get(id(slot)), list(map(math.prod, shapes))
            runs = self.runs[index] if index is not None else []
            is_split = index is not None and self.is_split(index) and slot.shape.rank > 0
            is_uneven = len(set(sizes)) > 1
            if index is not None and is_split and sizes == list(map(len, runs)):
                self._mark(slot, tuple(self.variables[index].shape), runs)
            elif is_split or (not runs and is_uneven and sum(map(bool, sizes)) > 1):
                raise UsageError(
                    f"Shard cannot tell how the optimizer's {slot.path!r} is split, so it could "
                    "not save it. Make it with `add_variable_from_reference`."
                )
            elif runs or is_uneven:  # the weight's first owner has all of it
                owner = next((rank for rank, has in enumerate(runs or sizes) if has), 0)
                whole = [range(sizes[owner] * (rank == owner)) for rank in range(len(sizes))]
                self._mark(slot, tuple(shapes[owner]), whole)

    def _by_weight(self, state: Sequence[keras.Variable]) -> list[tuple[keras.Variable, int]]:
        """The slots among `state`, each with its variable's index."""
        indices = {id(stored(variable)): index for index, variable in enumerate(self.variables)}
        weights = [id(slots.weight_of(slot)) for slot in state]
        return [(slot, indices[w]) for slot, w in zip(state, weights, strict=True) if w in indices]

    def _mark(self, slot: keras.Variable, shape: tuple[int, ...], runs: Sequence[range]) -> None:
        sharded = Sharded(self.group, tuple(runs))
        set_layout(slot, dataclasses.replace(layout_of(slot), shape=shape, sharded=sharded))

    def sum(
        self, terms: dict[int, tf.Tensor], factor: Scalar, is_due: Condition = True
    ) -> Work[dict[int, tf.Tensor]]:
        """From terms for whole variables, by index, to the sums for this worker's stand-ins."""

        def start(indices: list[int]) -> Work[dict[int, tf.Tensor]]:
            flat = [tf.reshape(terms[index], [self._sizes[index]]) for index in indices]
            runs = [self.runs[index] for index in indices]
            return shards.sum_runs(self.group, flat, runs, factor, self._bucket_bytes).then(
                lambda sums: {
                    index: tf.reshape(total, self.stand_ins[index].shape)
                    for index, total in zip(indices, sums, strict=True)
                    if self.mine(index)
                }
            )

        # The backward pass gives the last variables' gradients first.
        slices = [[index for index in each if index in terms] for each in reversed(self._slices)]
        if overlap.is_possible(self.group):
            return overlap.in_turn(terms, list(filter(None, slices)), start, is_due)
        return work.merged([start(indices) for indices in slices if indices])

    def cut(self, wholes: dict[int, tf.Tensor]) -> dict[int, tf.Tensor]:
        """From tensors for whole variables, by index, to those for this worker's stand-ins."""
        runs = {index: run for index in wholes if (run := self.mine(index))}
        return {
            i: tf.reshape(
                tf.reshape(wholes[i], [-1])[run.start : run.stop], self.stand_ins[i].shape
            )
            for i, run in runs.items()
        }

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Afterwards, the variables have the values that all workers gave their stand-ins."""
        for index in self._pieces(range(len(self.variables))):
            run, flat = self.mine(index), tf.reshape(self.variables[index], [-1])
            internals.replace_value(self.stand_ins[index], flat[run.start : run.stop])
        yield
        if self.defers:
            self.has_deferred = True
            self._is_behind.assign(1, read_value=False)
        else:
            for indices in self._slices:
                self._assign(indices, self._join(indices))

    def receive(self) -> list[Arrival]:
        """Starts the all-gathers that an update has deferred, if any, and waits for each."""
        is_due, arrivals = self._is_behind > 0, []
        starts = (work.start_if(is_due, functools.partial(self._join, s)) for s in self._slices)
        owner, on_the_way = tf.compat.v1.get_default_graph(), collections.deque[_Joining]()
        for indices in self._slices:
            on_the_way.extend(itertools.islice(starts, _ON_THE_WAY - len(on_the_way)))
            started = on_the_way.popleft()
            before = owner.num_operations()
            graph.when(is_due, functools.partial(self._assign, indices, started))
            handles = [owner.capture(self.variables[index].handle) for index in indices]
            waits = filter(tracing.branches, internals.ops_since(owner, before))
            arrivals += [Arrival(wait, handles) for wait in waits]  # none, if it has no effect
        self._is_behind.assign(0, read_value=False)
        return arrivals

    def catch_up(self) -> None:
        """Makes the all-gathers that an update has deferred, if any."""

        def gather() -> None:
            if tf.executing_eagerly():
                require_everyone(self.group, "reading the weights", "An update is under way")
            for indices in self._slices:
                self._assign(indices, self._join(indices))
            self._is_behind.assign(0, read_value=False)

        if self.has_deferred:
            graph.when(self._is_behind > 0, gather)

    def _join(self, indices: list[int]) -> _Joining:
        mine = [tf.reshape(self.stand_ins[index], [len(self.mine(index))]) for index in indices]
        runs = [self.runs[index] for index in indices]
        return shards.join(self.group, mine, runs, self._bucket_bytes)

    def _assign(self, indices: list[int], joining: _Joining) -> None:
        for index, flat in zip(indices, joining.wait(), strict=True):
            if (variable := self.variables[index]) is not self.stand_ins[index]:
                if not (self.group.shares_memory or self.is_split(index)):
                    flat = tf.raw_ops.DeepCopy(x=flat)  # a slice would keep its whole message
                variable.assign(tf.reshape(flat, variable.shape))
        self._release(indices)

    def _pieces(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if self.mine(index) and self.is_split(index)]

    def _release(self, indices: Iterable[int]) -> None:
        for index in self._pieces(indices):
            piece = self.stand_ins[index]
            internals.replace_value(piece, tf.zeros([0], piece.dtype))

    def _stand_in(self, index: int) -> keras.Variable:
        variable, count = self.variables[index], len(self.mine(index))
        if count == self._sizes[index]:
            return variable
        shape = (count,) if count else (0,) * max(1, len(variable.shape))
        with tf.init_scope():
            stand_in = keras.Variable(
                tf.zeros(shape, variable.dtype),
                dtype=tf.as_dtype(variable.dtype).name,
                aggregation="only_first_replica",  # so that the workers need not agree on it
            )
        internals.name_after(stand_in, variable)
        slots.tie(stand_in, variable)
        return stand_in
