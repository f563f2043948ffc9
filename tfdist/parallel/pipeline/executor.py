"""Runs one stage's actions: a loop over a table, so the graph is the same size for any schedule."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import keras
import tensorflow as tf

from tfdist import graph, internals
from tfdist.comm import ProcessGroup
from tfdist.kernels import passes
from tfdist.parallel.pipeline import program
from tfdist.parallel.pipeline.recording import Recording
from tfdist.parallel.pipeline.schedules import Schedule
from tfdist.parallel.pipeline.stash import Stash
from tfdist.parallel.pipeline.subgraphs import Channel, Key, Ref, Subgraph, tensors_in

S = TypeVar("S")

#: Wraps one action. It takes the subgraph, the micro-batch's index, a function that runs the
#: subgraph and returns its `results`, and the loop's state. It returns the next state.
Perform: TypeAlias = Callable[[Subgraph, tf.Tensor, Callable[[], Any], S], S]


class Executor:
    """Runs all micro-batches of a batch through this stage's subgraphs.

    Between CPUs a subgraph sends its outputs with `isend`, and they move in the background. NCCL's
    sends block, so between GPUs it puts them into the stash, and a separate instruction moves them
    to the other stage's stash.

    Args:
        recording: The traced step.
        subgraphs: The parts of that step, for all group.
        group: The stages of this replica.
        count: The number of micro-batches. Actions on later ones are skipped.
        model: Its `jit_compile` says how each subgraph is computed.
    """

    def __init__(
        self,
        recording: Recording,
        subgraphs: Mapping[Key, Subgraph],
        group: ProcessGroup,
        count: tf.Tensor,
        model: keras.Model,
    ) -> None:
        self._recording = recording
        self._subgraphs = subgraphs
        self._group = group
        self._count = count
        self._model = model
        self._stash = Stash()

    def run(self, schedule: Schedule, perform: Perform[S], state: S) -> S:
        """Returns the last state."""
        internals.keep_alive(self._recording.graph)
        lower = program.with_transfers if self._group.keeps_on_device else program.actions
        instructions = lower(schedule, self._subgraphs, self._group.rank)
        works = list({id(work): work for work, _ in instructions}.values())
        branch_of = {id(work): index for index, work in enumerate(works)}
        with graph.on_cpu():
            table = tf.constant([(branch_of[id(work)], index) for work, index in instructions])
            table = tf.gather(table, tf.where(table[:, 1] < self._count)[:, 0])
        own = [work for work in works if isinstance(work, Subgraph)]
        stashed = [c for s in own for c in s.outgoing if self._background_peer(c.target) is None]
        for channel in (channel for subgraph in own for channel in subgraph.incoming):
            if (peer := self._background_peer(channel.source)) is not None:
                self._group.irecv(self._count, peer, channel.number)
            elif channel not in stashed:
                stashed.append(channel)

        def run_row(row: tf.Tensor, state: S) -> tuple[tf.Tensor, S]:
            branch, index = tf.unstack(table[row])
            branches = [
                functools.partial(self._act, work, index, perform, state)
                if isinstance(work, Subgraph)
                else functools.partial(self._transfer, work, index, state)
                for work in works
            ]
            return row + 1, tf.switch_case(branch, branches)

        def loop() -> tuple[tf.Tensor, S]:
            end, last = graph.loop(lambda row, _: row < tf.shape(table)[0], run_row, 0, state)
            return end, last

        return self._stash.using(stashed, loop)[1]

    def _act(self, subgraph: Subgraph, index: tf.Tensor, perform: Perform[S], state: S) -> S:
        values = {self._recording.index.ref(): index}
        for channel in subgraph.incoming:
            if (peer := self._background_peer(channel.source)) is not None:
                taken = self._group.recv(channel.specs, peer, channel.number)
            else:
                taken = self._stash.take(channel, index)
            values.update(zip((x.ref() for x in channel.tensors), taken, strict=True))

        def compute() -> object:
            made = self._replay(subgraph, values)
            for channel in subgraph.outgoing:
                tensors = [made[x.ref()] for x in channel.tensors]
                if (peer := self._background_peer(channel.target)) is not None:
                    self._group.isend(tensors, peer, channel.number)
                else:
                    self._stash.put(channel, index, tensors)
            return tf.nest.map_structure(
                lambda x: made[x.ref()] if tf.is_symbolic_tensor(x) else x,
                subgraph.results,
                expand_composites=True,
            )

        return perform(subgraph, index, compute, state)

    def _transfer(self, channel: Channel, index: tf.Tensor, state: S) -> S:
        group = self._group
        source, target = (key.piece % group.size for key in (channel.source, channel.target))
        if source == group.rank:
            group.send_on_device(self._stash.take(channel, index), channel.specs, target)
        else:
            self._stash.put(channel, index, group.recv_on_device(channel.specs, source))
        return state

    def _replay(self, subgraph: Subgraph, given: dict[Ref, tf.Tensor]) -> dict[Ref, tf.Tensor]:
        wanted = tensors_in([subgraph.results, [channel.tensors for channel in subgraph.outgoing]])

        def replay() -> list[tf.Tensor]:
            values = self._recording.captured() | given
            subgraph.replay(values)
            return [values[x.ref()] for x in wanted]

        results = passes.run(self._model, replay)
        return dict(zip((x.ref() for x in wanted), results, strict=True))

    def _background_peer(self, key: Key) -> int | None:
        """The other stage at this end of a channel, or None if the channel uses the stash."""
        stage = key.piece % self._group.size
        return None if stage == self._group.rank or self._group.keeps_on_device else stage
