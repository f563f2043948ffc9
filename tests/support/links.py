"""Makes the workers of one host exchange as they would over a network."""

import contextlib
from unittest import mock

from tfdist.comm import overlap


@contextlib.contextmanager
def as_across_hosts(*groups):
    """Each tensor is a bucket of its own, and none goes through shared memory."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(overlap, "_SMALLEST_BYTES", 1))
        for group in groups:
            stack.enter_context(
                mock.patch.multiple(group, create=True, _reducer=None, overlaps=True)
            )
        yield
