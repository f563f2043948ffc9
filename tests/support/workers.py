"""Runs test methods on real worker processes, which stay up from one test to the next.

class SomeTest(workers.TestCase):
    @workers.on(2, 3)
    def test_something(self):
        ...  # runs on every worker of a job of 2, then of a job of 3; see self.strategy

    @workers.on(2, *workers.extra(3))
    def test_something_else(self):
        ...  # runs on a job of 3 only in `make test-all`

"""

import contextlib
import functools
import gc
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import unittest
from multiprocessing import connection
from pathlib import Path
from unittest import mock

import psutil
import tensorflow as tf
from absl.testing import parameterized
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import random_seed

import tfdist
from tests.gpu import stand_in
from tests.support.commands import ROOT
from tfdist.comm.transports import backoff

#: Under `pytest --fsdp` the workers' own strategy shards every weight.
IS_SHARDED = bool(os.environ.get("TESTS_FSDP"))

_TEST_SECONDS = 240
_SPARE_GIB = 6  # for the tests that start jobs of their own meanwhile
_pools = {}
_here = {}  # in a worker: its strategy, and the folder that the test's workers share
# Every random op that keeps a state in its kernel asks for a seed.
_asked_for_seed = random_seed.get_seed = mock.Mock(wraps=random_seed.get_seed)


@contextlib.contextmanager
def keeping_kernels():
    """Setting a seed drops all cached kernels, to restart the random ones. Often there are none."""
    if _asked_for_seed.called:
        _asked_for_seed.reset_mock()
        yield
    else:
        with mock.patch.object(pywrap_tfe, "TFE_ContextClearCaches"):
            yield


class TestCase(tf.test.TestCase, parameterized.TestCase):
    test_session = None  # a helper of the base class, which pytest would take for a test

    def setUp(self):
        with keeping_kernels():
            super().setUp()

    @property
    def strategy(self):
        return _here["strategy"]

    @property
    def rank(self):
        return self.strategy.rank

    @property
    def size(self):
        return self.strategy.size

    @functools.cached_property
    def folder(self):
        """An empty folder, the same on all workers."""
        return Path(_here.get("folder") or self.enter_context(tempfile.TemporaryDirectory()))

    def timeout(self, seconds):
        return mock.patch.object(self.strategy.transport, "timeout", seconds)

    def everyones(self, value):
        return self.strategy.transport.all_gather_object("a test's comparison", value)

    def assertSameOnAllWorkers(self, *values):
        mine = [repr(v.tolist() if hasattr(v, "tolist") else v) for v in tf.nest.flatten(values)]
        for theirs in self.everyones(mine):
            self.assertEqual(theirs, mine)


def extra(*cases):
    """Sizes, transports or parameters that only `pytest --whole-matrix` runs."""
    return cases if os.environ.get("TESTS_WHOLE_MATRIX") else ()


def extra_test(test):
    """A whole test that only `pytest --whole-matrix` runs, and `pytest --fsdp`."""
    test.__test__ = bool(extra(test)) or IS_SHARDED
    return test


def replicated_only(reason):
    """A test that `pytest --fsdp` skips, since its rule does not hold for sharded weights."""
    return unittest.skipIf(IS_SHARDED, reason)


def on(*sizes, transports=("mpi",)):
    """With the transport "nccl", each worker has a stand-in GPU; see tests/gpu."""

    def decorate(test):
        @functools.wraps(test)
        def run(self, *args, **kwargs):
            if _here:
                return test(self, *args, **kwargs)
            for size in sizes:
                if size == 1:  # this process is a job of one
                    with mock.patch.dict(_here, strategy=tfdist.DataParallelStrategy()):
                        test(self, *args, **kwargs)
                    continue
                for transport in transports:
                    _run_on(size, transport, self)

        run.uses_pools = True
        return run

    return decorate


def on_each(*cases, transports=("mpi",)):
    """Parameterizes a test. Each case is a number of workers, followed by the test's arguments."""

    def decorate(test):
        @functools.wraps(test)
        def run(self, size, *args):
            on(size, transports=transports)(test)(self, *args)

        run.uses_pools = True
        return parameterized.parameters(list(cases))(run)

    return decorate


def in_turn(*cases):
    """Parameterizes a test, whose cases run on two workers and on three in turn."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return on_each(*((2 + index % 2, *row) for index, row in enumerate(rows)))


def _run_on(size, transport, case):
    key, module = (size, transport), type(case).__module__
    pool = _pools.pop(key, None)
    _make_room(0 if pool else size)
    _pools[key] = pool or _Pool(size, transport)
    failure = "interrupted"
    try:
        with tempfile.TemporaryDirectory() as folder:
            order = module, type(case).__name__, case._testMethodName, folder
            failure = _pools[key].run(order)
    finally:
        if failure:  # the other workers may be waiting in a collective
            _pools.pop(key).close()
    if failure:
        case.fail(f"With {size} workers on {transport}: {failure}")


def _make_room(new_workers):
    """Closes the pools that were used longest ago. A worker takes a GiB, and grows as it traces."""
    while _pools and psutil.virtual_memory().available < (new_workers + _SPARE_GIB) * 2**30:
        _pools.pop(next(iter(_pools))).close()


def close_all():
    while _pools:
        _pools.popitem()[1].close()


class _Pool:
    def __init__(self, size, transport):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        address = f"{self._folder.name}/socket"
        launch = [sys.executable, "-m", "tfdist.launch", "--nproc", str(size)]
        gpus = stand_in.environment(size) if transport == "nccl" else {}
        with socket.socket(socket.AF_UNIX) as door, self._log.open("w") as log:
            door.bind(address)
            door.listen(size)
            door.settimeout(_TEST_SECONDS)
            self._job = subprocess.Popen(
                [*launch, "-m", "tests.support.worker", address, "auto" if gpus else transport],
                cwd=ROOT,
                env=os.environ | gpus,
                stdout=log,
                stderr=log,
            )
            self._lines = [connection.Connection(door.accept()[0].detach()) for _ in range(size)]

    def run(self, order):
        """The first failure, or None."""
        already_logged = self._log.stat().st_size
        waiting, deadline = list(self._lines), time.monotonic() + _TEST_SECONDS
        try:
            for line in self._lines:
                line.send_bytes(json.dumps(order).encode())
            while waiting:
                ready = connection.wait(waiting, deadline - time.monotonic())
                if not ready:
                    raise TimeoutError(f"no answer in {_TEST_SECONDS} s")
                for line in ready:
                    waiting.remove(line)
                    if failure := line.recv_bytes().decode():
                        return failure
        except (EOFError, OSError) as error:
            return f"{error!r}\n{self._log.read_text()[already_logged:][-4000:]}"

    def close(self):
        self._job.terminate()
        self._job.wait(60)
        self._folder.cleanup()


def spare_the_collector():
    """Tracing makes many objects, and each full collection would walk all of TensorFlow's too."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)


def serve(address, transport):
    line = connection.Client(address)
    options = {"fsdp": -1, "min_shard_size": 0} if IS_SHARDED else {}
    kind = tfdist.MeshStrategy if IS_SHARDED else tfdist.DataParallelStrategy
    _here["strategy"] = kind(transport=transport, timeout=120, **options)
    spare_the_collector()
    backoff._SPIN_SECONDS = 0.002  # a worker that waits leaves its core to those that still trace
    with contextlib.suppress(EOFError):
        while True:
            module, kind, method, _here["folder"] = json.loads(line.recv_bytes())
            result = unittest.TestResult()
            getattr(importlib.import_module(module), kind)(method).run(result)
            problems = [text for _, text in result.errors + result.failures + result.skipped]
            rank = _here["strategy"].rank
            line.send_bytes("".join(f"rank {rank}: {text}" for text in problems).encode())
    os._exit(0)
