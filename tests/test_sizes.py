"""E13: size is no limit. Large messages travel in chunks, which the quick tests make tiny."""

import contextlib
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import commands, oracle, workers
from tests.support.oracle import batched, network, reference, sgd, table
from tfdist.callbacks import Checkpoint
from tfdist.comm import chunks
from tfdist.optimizers import Shard
from tfdist.runtime import cgroups

LIMIT = 192


class _Strict:
    """A communicator that refuses what an MPI without large counts does, at a lower limit."""

    def __init__(self, comm):
        self._comm = comm

    def __getattr__(self, name):
        def call(*arguments):
            for array in tf.nest.flatten(arguments):
                assert getattr(array, "nbytes", 0) <= LIMIT, f"{name} of {array.nbytes} bytes"
            return getattr(self._comm, name)(*arguments)

        return call


def _strictly(run):
    """The same for TensorFlow's ops. Each row of bytes has up to one word of padding."""

    def checked(op, tensor, *arguments, **options):
        size = (tensor.shape.num_elements() or 0) * tensor.dtype.size
        assert size <= LIMIT + 3 * 8, f"{op.__name__} of {size} bytes"
        return run(op, tensor, *arguments, **options)

    return checked


class ChunksTest(oracle.TestCase):
    @contextlib.contextmanager
    def small_limit(self):
        transport = self.strategy.transport
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            enter(mock.patch.object(chunks, "MAX_BYTES", LIMIT))
            if transport.name == "mpi":  # as across hosts: shared memory has its own chunks
                strict = _Strict(transport._comm)
                enter(mock.patch.multiple(transport, _comm=strict, _reducer=None, overlaps=True))
                enter(mock.patch.object(transport._progress, "_comm", strict))
            else:
                enter(mock.patch.object(transport, "_run", _strictly(transport._run)))
            yield transport

    @workers.on(3, transports=("mpi", "tensorflow"))
    def test_e13_every_operation_at_sizes_around_the_limit(self):
        random, rank = np.random.default_rng(0), self.rank
        left, right = (rank - 1) % self.size, (rank + 1) % self.size

        def operations(mine, some, sizes):
            transport.isend([mine, some], right)
            transport.isend([some], right)
            transport.irecv(2, left)
            return (
                transport.allreduce(mine, "max"),
                transport.iallreduce(mine).wait(),
                transport.reduce_scatter(tf.reshape(mine, [count])),
                transport.broadcast(mine, 1),
                transport.allgather(mine),
                transport.allgather(some, sizes),
                transport.gather(mine),
                transport.alltoall(mine),
                *transport.recv([tf.TensorSpec([None])] * 2, left),
                *transport.recv([tf.TensorSpec([None])], left),
            )

        for count in (51, 96, *workers.extra(15, 48, 333)):
            values = random.integers(1000, size=(self.size, count)).astype("float32")
            sizes = random.permutation([0, count // 2, count])
            some = [value[:size] for value, size in zip(values, sizes, strict=True)]
            pieces = values.reshape(self.size, self.size, -1)[:, rank]
            expected = (
                *(values.max(0), values.sum(0), pieces.sum(0), values[1], values.ravel()),
                *(np.concatenate(some), values.ravel() * (rank == 0), pieces.ravel()),
                *(values[left], some[left], some[left]),
            )
            runs = [operations]
            if count == 96 and self.strategy.transport.name == "mpi":
                vector = tf.TensorSpec([None])  # so only MPI's own cut is left
                runs.append(tf.function(operations, [vector, vector, tf.TensorSpec([3], tf.int64)]))
            for run in runs:
                with self.small_limit() as transport:
                    results = run(*map(tf.constant, (values[rank], some[rank], sizes)))
                for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
                    self.assertAllEqual(result, wanted, f"operation {index} on {count} elements")

    @workers.on(2, transports=("mpi", *workers.extra("tensorflow")))
    @workers.extra_test
    def test_e13_weights_above_the_limit_train_and_resume_as_on_one_device(self):
        def build():
            return network(keras.layers.Dense(8, "tanh"))  # its kernel has 256 bytes

        data, ref = batched(table(8), 4), reference(build)
        oracle.fit("model.fit", ref, data, epochs=2)
        for index, optimizer in enumerate((sgd, *workers.extra(lambda: Shard(sgd())))):
            for epochs in (1, 2):
                with self.small_limit():
                    model = self.distributed(build, optimizer)
                    callbacks = [Checkpoint(self.folder / str(index))]
                    oracle.fit("model.fit", model, data, epochs=epochs, callbacks=callbacks)
            self.assertSame(model.get_weights(), ref.get_weights())


@pytest.mark.timeout(1800)
@pytest.mark.xdist_group("large")
class LargeWeightTest(workers.TestCase):
    """Two workers hold up to three copies each of a weight of 2.2 GB."""

    BYTES, MEMORY = 2_200_000_000, 17e9

    def setUp(self):
        super().setUp()
        free = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
        if min(1024 * int(free[1]), cgroups.memory_limit()) < self.MEMORY:
            self.skipTest("It needs 17 GB of free memory.")

    def launcher(self, name):
        if name != "open mpi":
            return (sys.executable, "-m", "tfdist.launch", "-n", 2), {}
        if not (mpiexec := shutil.which("mpiexec.openmpi")):
            self.skipTest("It needs Debian's openmpi-bin.")
        settings = {"btl": "self,vader", "pml": "ob1", "oob_tcp_if_include": "lo"}
        env = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
        env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        env |= {"MPI4PY_LIBMPI": "libmpi.so.40"}
        return (mpiexec, "--oversubscribe", "--bind-to", "none", "-n", 2, sys.executable), env

    @workers.extra_test
    def test_e13_on_mpich(self):
        self.check("mpich", "mpi")

    @workers.extra_test
    def test_e13_on_open_mpi(self):
        self.check("open mpi", "mpi")

    @workers.extra_test
    def test_e13_on_tensorflow(self):
        self.check("mpich", "tensorflow")

    def check(self, launcher, transport):
        (program, *words), env = self.launcher(launcher)
        words += "-m", "tests.support.large_weight", self.BYTES, transport, self.folder
        env["TF_ENABLE_ONEDNN_OPTS"] = "0"  # its allocator never gives memory back
        for parts, checks in (("train_and_save", 6), ("shard", 2), ("send gather", 3)):
            with commands.started(*words, *parts.split(), executable=program, env=env) as job:
                stdout, stderr = job.communicate(timeout=600)
            print(stdout)
            self.assertEqual((job.returncode, stdout.count(" is right.")), (0, checks), stderr)
