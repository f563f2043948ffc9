"""Chooses a transport and joins the job. A process joins once, however many strategies it makes."""

import tensorflow as tf

from tfdist import cluster
from tfdist.errors import UsageError, require_positive
from tfdist.transport.base import Transport

DEFAULT_TIMEOUT = 600.0

_NAMES = ("auto", "mpi")
_connected: dict[str, Transport] = {}


def connect(name: str = "auto", timeout: float = DEFAULT_TIMEOUT) -> Transport:
    """The transport among all workers of this job. The latest `timeout` holds for all its users."""
    if name not in _NAMES:
        raise UsageError(f"`transport` must be one of {', '.join(_NAMES)}, not {name!r}.")
    timeout = require_positive("timeout", timeout)
    place = cluster.detect()
    if place.size == 1:
        return Transport(0, 1, timeout, None)
    if "mpi" not in _connected:
        from tfdist.transport.mpi import MpiTransport
        from tfdist.transport.mpi_world import World

        _connected["mpi"] = MpiTransport(World(place, timeout), timeout)
    _connected["mpi"].timeout = timeout
    return _connected["mpi"]


def current() -> Transport:
    """The transport of the strategy in whose scope the caller is, or else the job's."""
    transport = getattr(tf.distribute.get_strategy(), "transport", None)
    return transport or next(iter(_connected.values()), None) or connect()
