"""The engines that move bytes between workers, behind one interface."""

from tfdist.transport.base import Transport
from tfdist.transport.connect import DEFAULT_TIMEOUT, connect, current

__all__ = ["DEFAULT_TIMEOUT", "Transport", "connect", "current"]
