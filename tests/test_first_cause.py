"""E11: of all that goes wrong after a failure, the first cause is the one that is named."""

import ast
import contextlib
import sys
from pathlib import Path

from absl.testing import parameterized

from tests.support import commands, namespaces, workers
from tests.support.workers import extra
from tests.test_cluster import tf_config
from tests.test_failures import KILL, PROGRAM

LAUNCH = sys.executable, "-m", "tfdist.launch"
HYDRA = Path(sys.executable).with_name("mpiexec.hydra"), "-iface", "lo", "-hosts", "localhost"

WITH_TENSORFLOW = """
from tests.support.worker import load_tensorflow
load_tensorflow()
import os, signal, sys, tensorflow as tf, tfdist
"""

#: The statement in `sys.argv[1]` breaks something that only a background thread uses.
ASYNCHRONOUS = f"""{WITH_TENSORFLOW}
import threading
from tests.support import oracle
from tfdist.optimizers import easgd
from tfdist.comm.transports.mpi_progress import ProgressThread
def spoil(owner, name, thread):
    stock = getattr(owner, name)
    def method(*arguments):
        if strategy.is_chief and threading.current_thread().name == thread:
            raise OSError("no luck")
        return stock(*arguments)
    setattr(owner, name, method)
with (strategy := tfdist.DataParallelStrategy(timeout=60)).scope():
    plain = lambda: easgd.EASGD("sgd", alpha=0.3, period=1, mode="async")
    model = oracle.compiled(oracle.network, plain)
exec(sys.argv[1])
model.fit(oracle.batched(oracle.table(40), 4), verbose=0)
"""

#: In the middle of a run of sums, the rank in `sys.argv[1]` does what `sys.argv[2]` says.
SUMS = f"""{WITH_TENSORFLOW}
strategy = tfdist.DataParallelStrategy("tensorflow", timeout=60)
total = tf.function(tfdist.collectives.allreduce)
for step in range(10):
    if (step, strategy.rank) == (5, int(sys.argv[1])):
        exec(sys.argv[2])
    total(tf.ones(1000))
"""

#: Other programs fill shared memory while the job runs, and a worker then writes to a new page.
FILL = """
import mmap
with open("/dev/shm/mine", "wb+") as file:
    file.truncate(1 << 26)
    mmap.mmap(file.fileno(), 0).write(bytes(1 << 26))
"""


class E11Test(workers.TestCase):
    def script(self, program):
        (path := self.folder / "job.py").write_text(program)
        return path

    def launch(self, size, program, *arguments):
        words = *LAUNCH[1:], "-n", size, self.script(program), *arguments
        return commands.python(*words, env={"PYTHONPATH": commands.ROOT})

    def assertCause(self, done, cause):
        """It comes before any other of our lines and any traceback. TensorFlow logs as it likes."""
        self.assertNotEqual(done.returncode, 0, done.stderr)
        ours = [line for line in done.stderr.splitlines() if "tfdist:" in line or "Traceb" in line]
        self.assertNotEmpty(ours, done.stderr)
        self.assertRegex(ours[0], f"^tfdist: {cause}", done.stderr)

    @parameterized.parameters(
        ("easgd._Centre, 'handle'", "the asynchronous server's thread"),
        *extra(("ProgressThread, '_advance'", "MPI's progress thread")),
    )
    @workers.extra_test
    def test_an_exception_in_a_thread_of_the_transport(self, method, thread):
        done = self.launch(2, ASYNCHRONOUS, f"spoil({method}, {thread!r})")
        self.assertCause(done, f"rank 0 failed in {thread}: OSError: no luck")
        self.assertIn("Traceback", done.stderr)

    @parameterized.parameters(("in_graph", "sends"), *extra(("_silence", "checks")))
    def test_an_exception_in_a_thread_of_the_heartbeats(self, method, verb):
        done = self.launch(2, PROGRAM, "", f"world.monitor.{method} = None; time.sleep(60)")
        self.assertCause(done, f"rank 1 failed in the thread that {verb} heartbeats: TypeError")

    @workers.extra_test
    def test_an_exception_in_the_thread_that_sends_on_tensorflow(self):
        action = "among = strategy.transport; among._pass_on = None; among.isend([tf.ones(1)], 0)"
        done = self.launch(2, SUMS, 1, f"{action}; signal.sigtimedwait([], 60)")
        self.assertCause(done, "rank 1 failed in the thread that sends messages: TypeError")

    @workers.extra_test
    def test_a_message_that_never_comes_does_not_hold_up_the_exit(self):
        done = self.launch(2, SUMS, 0, "strategy.transport.irecv(1, 1)")
        self.assertEqual(done.returncode, 0, done.stderr)

    @workers.extra_test
    def test_a_message_that_nobody_receives_is_named(self):
        action = "among = strategy.transport; among.timeout = 3; among.isend([tf.ones(1)], 0)"
        done = self.launch(2, SUMS, 1, action)
        self.assertCause(done, "rank 1 failed in .* No answer to a message to rank 0")

    @workers.extra_test
    def test_a_wait_in_a_graph_ends_without_heartbeats_too(self):
        funneled = "import mpi4py; mpi4py.rc.thread_level = 'funneled'; import mpi4py.MPI"
        program = funneled + SUMS.replace("timeout=60", "timeout=20")
        done = self.launch(2, program, 1, "signal.sigtimedwait([], 100)")
        self.assertCause(done, r".*No answer to an all-reduce \(sum\) of 1,000 float32")

    def test_all_threads_are_started_in_the_way_that_reports_errors(self):
        package = commands.ROOT / "tfdist"
        starters = {
            path.relative_to(package).as_posix()
            for path in package.rglob("*.py")
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Call)
            and ast.unparse(node.func).rpartition(".")[2] in ("Thread", "Timer")
        }
        self.assertEqual(starters, {"runtime/control/heartbeat.py"})

    @workers.extra_test
    def test_rank_0_is_killed_under_the_launcher(self):
        done = self.launch(2, SUMS, 0, KILL)
        self.assertCause(done, "rank 0 was killed by signal 9")
        self.assertEqual(done.returncode, 137)

    @parameterized.parameters(
        (2, 0, KILL, "rank 0 has died"),
        *extra(
            (3, 2, KILL, "rank 2 has died"),
            (2, 0, "raise OSError('no luck')", "rank 0 failed: OSError: no luck"),
            (3, 1, "raise OSError('no luck')", "rank 1 (failed: OSError: no luck|has died)"),
        ),
    )
    @workers.extra_test
    def test_without_a_launcher_all_others_name_the_one_that_broke(self, size, rank, action, cause):
        cluster = {"worker": commands.free_addresses(size)}
        with contextlib.ExitStack() as stack:
            jobs = [
                stack.enter_context(
                    commands.started("-c", SUMS, rank, action, env=tf_config(cluster, index=index))
                )
                for index in range(size)
            ]
            for job in jobs[:rank] + jobs[rank + 1 :]:
                self.assertCause(commands.finish(job), cause)

    def run_with_shared_memory(self, size, launcher, program, *arguments):
        command = *launcher, "-n", 2, *[sys.executable] * (launcher != LAUNCH), self.script(program)
        env = {"PYTHONPATH": commands.ROOT, "UCX_TLS": "self,sm"}
        return namespaces.run_with_shared_memory(size, *command, *arguments, env=env)

    @parameterized.parameters((LAUNCH,), *extra((HYDRA,)))
    def test_no_shared_memory_for_mpi(self, launcher):
        done = self.run_with_shared_memory("2m", launcher, PROGRAM, "", "")
        self.assertCause(done, r"rank . failed: UsageError: /dev/shm is full: .* need 2.1 MiB")

    @workers.extra_test
    def test_shared_memory_that_is_just_enough(self):
        done = self.run_with_shared_memory("2200k", LAUNCH, PROGRAM, "", "")
        self.assertEqual((done.returncode, done.stderr), (0, ""))

    @workers.extra_test
    def test_no_shared_memory_for_sums(self):
        program = f"{WITH_TENSORFLOW}tfdist.collectives.allreduce(tf.ones(10**6))"
        done = self.run_with_shared_memory("3m", LAUNCH, program)
        self.assertCause(done, r"rank . failed: UsageError: /dev/shm is full: .* need 6.2 MiB")

    @parameterized.parameters(
        (LAUNCH, "rank 1 was killed by SIGBUS, because /dev/shm is full"),
        *extra((HYDRA, "rank 1 was killed, probably because /dev/shm is full")),
    )
    def test_shared_memory_runs_out_later(self, launcher, cause):
        self.assertCause(self.run_with_shared_memory("8m", launcher, PROGRAM, "", FILL), cause)

    @workers.extra_test
    def test_another_bus_error_is_not_blamed_on_shared_memory(self):
        late = "signal.signal(signal.SIGBUS, signal.SIG_DFL); signal.raise_signal(signal.SIGBUS)"
        done = self.run_with_shared_memory("64m", LAUNCH, PROGRAM, "", late)
        self.assertCause(done, "rank 1 was killed by signal 7")
