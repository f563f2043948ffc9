"""A collective that goes on while the worker computes."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import tensorflow as tf

from tfdist import graph
from tfdist.types import Condition

T = TypeVar("T")
U = TypeVar("U")


@dataclasses.dataclass(frozen=True)
class Work(Generic[T]):
    """Every member waits for it once, in the graph that started it.

    Attributes:
        started: The collective is running once this is computed.
        handles: All the tensors that `finish` uses, so that they can leave a branch.
        finish: Takes the handles, and waits for the result.
    """

    started: tf.Tensor
    handles: list[tf.Tensor]
    finish: Callable[[Sequence[tf.Tensor]], T]

    def wait(self) -> T:
        return self.finish(self.handles)

    def then(self, convert: Callable[[T], U]) -> "Work[U]":
        """The same work with another result. `convert` may use no tensor but its argument."""
        return Work(self.started, self.handles, lambda handles: convert(self.finish(handles)))


def of_ops(started: tf.Tensor, results: Sequence[tf.Tensor]) -> Work[list[tf.Tensor]]:
    """For ops that block, or that TensorFlow runs in the background by itself."""
    shapes = [result.shape for result in results]
    return Work(started, list(results), lambda given: list(map(_with_shape, given, shapes)))


def together(works: Sequence[Work[T]]) -> Work[list[T]]:
    """One work for several, which were started in this order."""
    edges = list(itertools.accumulate((len(work.handles) for work in works), initial=0))

    def finish(handles: Sequence[tf.Tensor]) -> list[T]:
        places = zip(works, itertools.pairwise(edges), strict=True)
        return [work.finish(handles[start:stop]) for work, (start, stop) in places]

    started = works[0].started if works else tf.constant(True)
    return Work(started, [handle for work in works for handle in work.handles], finish)


def merged(works: Sequence[Work[dict[int, T]]]) -> Work[dict[int, T]]:
    return together(works).then(lambda parts: {k: v for each in parts for k, v in each.items()})


def start_if(is_due: Condition, start: Callable[[], Work[T]]) -> Work[T]:
    """Starts the work in a branch. Wait for it only in another, with the same condition."""
    if is_due is True:
        return start()
    works: list[Work[T]] = []

    def begin() -> list[tf.Tensor]:
        graph.mark_lockstep()
        works.append(start())
        with tf.control_dependencies([works[0].started]):
            return [tf.constant(1), *works[0].handles]

    def skip() -> list[tf.Tensor]:
        return [tf.constant(0), *(tf.zeros([0] * x.shape.rank, x.dtype) for x in works[0].handles)]

    started, *handles = tf.nest.flatten(tf.cond(graph.pinned(is_due), begin, skip))
    return Work(started, handles, works[0].finish)


def _with_shape(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    return tensor if tensor.shape == shape else tf.ensure_shape(tensor, shape)
