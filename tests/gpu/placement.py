"""Where TensorFlow has put the ops of the graphs that it ran."""

import contextlib
from typing import NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context


class Placed(NamedTuple):
    op: str
    device: str
    has_floats: bool


@contextlib.contextmanager
def recording(fewest_ops=0):
    """Gives a list that afterwards has the ops of each function that first ran in here.

    An eager op is a function too. `fewest_ops` leaves those out.
    """
    placed = []
    context.enable_graph_collection()  # `enable_run_metadata` cannot be undone
    try:
        yield placed
        placed += [
            Placed(node.op, node.device.split(":")[-2], _has_floats(node))
            for function in context.export_run_metadata().function_graphs
            for graph in function.partition_graphs
            for node in graph.node
            if node.device and len(graph.node) >= fewest_ops
        ]
    finally:
        context.disable_graph_collection()


def _has_floats(node):
    kinds = [value.type for value in node.attr.values() if value.HasField("type")]
    return any(tf.as_dtype(kind).is_floating for kind in kinds)
