"""`python -m tfdist.check` passes on the stand-in, and fails if any collective is wrong."""

import os
from unittest import mock

from tests.gpu import support
from tests.support import workers
from tfdist.check import bandwidth, collectives
from tfdist.comm.transports.nccl import NcclProcessGroup
from tfdist.comm.transports.tensorflow import TensorFlowProcessGroup


class CheckTest(workers.TestCase):
    def failing(self, *names):
        checks = collectives.CHECKS | {"bandwidth": bandwidth.measure}
        findings = {name: checks[name](self.strategy.transport) for name in names}
        return [name for name in names if not all(self.everyones(findings[name].is_right))]

    @support.on(2, *workers.extra(3))
    def test_tensorflows_own_all_to_all_is_caught(self):
        with mock.patch.object(NcclProcessGroup, "_swap_rows", TensorFlowProcessGroup._swap_rows):
            names = "allreduce", "reduce_scatter", "alltoall"
            self.assertEqual(self.failing(*names, "broadcast"), list(names))

    @support.on_each(
        (2, "ncclAllReduce", "allreduce", "bandwidth"),
        (2, "ncclReduceScatter", "reduce_scatter"),
        (2, "ncclAllGather", "allgather", "sparse allreduce"),
        (2, "ncclBroadcast", "broadcast", "alltoall", "messages"),
    )
    def test_one_wrong_bit_is_caught(self, function, *names):
        with mock.patch.dict(os.environ, STAND_IN_SABOTAGE=function):
            self.assertEqual(self.failing(*names), list(names))

    def test_the_command_starts_a_worker_for_each_gpu(self):
        gpus = 3 if workers.extra(3) else 2
        done = support.python(gpus, "-m", "tfdist.check")
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertStartsWith(done.stdout, f"{gpus} workers, joined by NCCL.")
        self.assertRegex(done.stdout, r"rank 1: .*Stand-in GPU at 0000:01:00.0")
        self.assertRegex(done.stdout, r"ok +pipeline of \d stages: 2 updates equal one device's")
        self.assertEndsWith(done.stdout, "All checks passed.\n")

    @workers.extra_test
    def test_the_command_fails_on_a_wrong_collective(self):
        done = support.python(2, "-m", "tfdist.check", env={"STAND_IN_SABOTAGE": "ncclAllGather"})
        self.assertEqual(done.returncode, 1, done.stdout + done.stderr)
        self.assertRegex(done.stdout, "FAILED +allgather, on rank 1: wrong in float32")
        self.assertRegex(done.stdout, "\nFailed: .*allgather")
        self.assertNotIn("Traceback", done.stderr)
