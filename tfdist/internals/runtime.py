"""TensorFlow's runtime: its devices, its coordination service and its profiler."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf
from tensorflow.compiler.xla.tsl.protobuf.coordination_config_pb2 import CoordinatedJob
from tensorflow.python.eager import context
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace


def has_started() -> bool:
    """Whether TensorFlow has created its devices, after which they cannot be configured."""
    return context.context()._context_handle is not None


@contextlib.contextmanager
def optimizing_briefly() -> Iterator[None]:
    """A function that is called in here gets one round of Grappler, without the rare passes."""
    runtime = context.context()
    before = runtime.function_call_options
    config = _brief(before.config_proto_serialized, bool(runtime.num_gpus()))
    runtime.function_call_options = context.FunctionCallOptions(before.executor_type, config)
    try:
        yield
    finally:
        runtime.function_call_options = before


@functools.cache
def _brief(serialized: bytes, has_gpus: bool) -> tf.compat.v1.ConfigProto:
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    options = config.graph_options.rewrite_options
    options.meta_optimizer_iterations = options.ONE
    options.loop_optimization = options.OFF
    if not has_gpus:
        options.layout_optimizer, options.memory_optimization = options.OFF, options.NO_MEM_OPT
    return config


def start_cluster(rank: int, addresses: Sequence[str], timeout: float) -> None:
    """Starts the server for collective ops, and waits for the other workers'.

    `MultiWorkerMirroredStrategy` does the same, but with health checks and limits of its own.
    """
    runtime, leader = context.context(), "/job:worker/replica:0/task:0"
    # The leader is not told an op's own hint, and knows a reduce-scatter only as NCCL's. Groups of
    # CPUs ignore this setting.
    runtime.configure_collective_ops(
        leader, use_nccl_communication=True, device_filters=(f"/job:worker/task:{rank}",)
    )
    runtime.configure_coordination_service(
        "standalone",
        leader,
        enable_health_check=False,
        cluster_register_timeout_in_ms=int(1000 * timeout),
        coordinated_jobs=[CoordinatedJob(name="worker", num_tasks=len(addresses))],
    )
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({"worker": list(addresses)}).as_cluster_def(),
        default_session_config=runtime.config,
        job_name="worker",
        task_index=rank,
        protocol="grpc",
    )
    runtime.enable_collective_ops(server)
    runtime.ensure_initialized()


def put_value(key: str, text: str) -> None:
    """Stores a value with the cluster's coordination service."""
    context.context().set_config_key_value(key, text)


def take_value(key: str, timeout_ms: int) -> str:
    """Waits for a stored value, and removes it."""
    text = context.context().get_config_key_value(key, timeout_ms)
    context.context().delete_config_key_value(key)
    return text


def profiled_events(recorded: bytes) -> Iterator[tuple[str, str, int, int]]:
    """The name, thread, start and end of each event in a profiler's file, as `time_ns`."""
    planes = XSpace.FromString(recorded).planes
    (zero,) = (
        stat.uint64_value
        for plane in planes
        for stat in plane.stats
        if plane.stat_metadata[stat.metadata_id].name == "profile_start_time"
    )
    for plane in planes:
        for line in plane.lines:
            thread = f"{plane.name} {line.name}"
            for event in line.events:
                start = zero + line.timestamp_ns + event.offset_ps // 1000
                name = plane.event_metadata[event.metadata_id].name
                yield name, thread, start, start + event.duration_ps // 1000
