"""Keeps TensorFlow's start-up log out of the output of our commands."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

LEVEL = "TF_CPP_MIN_LOG_LEVEL"


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Hides TensorFlow's start-up log, unless the import fails or the user has set its level."""
    if LEVEL in os.environ:
        yield
        return
    os.environ[LEVEL] = "3"
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(stderr, held.read())
            raise
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
