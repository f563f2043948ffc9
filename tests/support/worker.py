"""The program of a worker that runs tests, and a quick start for any process of the tests."""

import gc
import importlib
import sys

_UNUSED = ("scipy", "matplotlib")  # Keras loads them if it can, for audio files and galleries


def load_tensorflow():
    """Imports TensorFlow and Keras in about two thirds of the usual time."""
    hidden = [name for name in _UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))
    gc.disable()
    importlib.import_module("tensorflow")
    importlib.import_module("keras")
    gc.freeze()
    gc.enable()
    for name in hidden:
        del sys.modules[name]


if __name__ == "__main__":
    load_tensorflow()
    from tests.support import workers

    workers.serve(*sys.argv[1:])
