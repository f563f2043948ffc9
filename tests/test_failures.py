"""E5 and E6: how a job ends when a worker breaks or disagrees, and when it starts again."""

import contextlib
import sys
from pathlib import Path

import keras
import tensorflow as tf
from absl.testing import parameterized

from tests.guarantees.test_resuming import LAYOUTS
from tests.support import commands, oracle, workers
from tests.support.workers import extra
from tests.test_cluster import tf_config
from tfdist import collectives, errors
from tfdist.errors import MismatchError

#: Workers without TensorFlow, which start in no time. The last one does what `sys.argv[1]` says.
PROGRAM = """
import os, signal, sys, time
from tfdist.runtime import cluster
from tfdist.runtime.control import mpi
from tfdist.errors import UsageError
from tfdist.runtime.launch import events
place, (early, late) = cluster.detect(), sys.argv[1:]
os.write(1, b"%d\\n" % os.getpid())  # in one piece
is_odd_one = place.rank == place.size - 1
is_odd_one and exec(early)
world = mpi.join(place, 3)
world.all_gather_object("the start", None, range(place.size), 3)
is_odd_one and exec(late)
world.all_gather_object("the end", None, range(place.size), 3)
"""

ON_TENSORFLOW = """
from tests.support.worker import load_tensorflow
load_tensorflow()
import os, signal, sys, time, tensorflow as tf, tfdist
strategy = tfdist.DataParallelStrategy(timeout=60)
tfdist.collectives.barrier()
strategy.transport.set_timeout(4)
size = 3
if strategy.rank == int(sys.argv[1]):
    exec(sys.argv[2])
tf.function(tfdist.collectives.allreduce)(tf.ones(size))
"""

#: Rank 1 does what `sys.argv[2]` says, in the middle of training.
IN_TRAINING = """
from tests.support.worker import load_tensorflow
load_tensorflow()
import os, signal, sys, tfdist
from tests.guarantees.test_resuming import LAYOUTS, At, data
from tests.support import oracle
make, optimizer = LAYOUTS[sys.argv[1]]
with (strategy := make()).scope():
    model = oracle.compiled(oracle.network, optimizer)
def act():
    strategy.transport.set_timeout(4)
    print(os.getpid(), flush=True)
    strategy.rank and exec(sys.argv[2])
tfdist.fit(model, data(), steps=1000, steps_per_call=2, callbacks=[At(2, act)])
"""

KILL, FREEZE = (f"os.kill(os.getpid(), signal.{name})" for name in ("SIGKILL", "SIGSTOP"))


class E5Test(workers.TestCase):
    def run_job(self, early="", late="", *options, mpiexec=None):
        (script := self.folder / "job.py").write_text(PROGRAM)
        env = {"PYTHONPATH": commands.ROOT, "UCX_TLS": "self,sm"}
        if mpiexec:
            words = "-n", 3, sys.executable, script, early, late
            done = commands.python(
                *words, executable=Path(sys.executable).with_name(mpiexec), env=env
            )
        else:
            done = commands.python(
                "-m", "tfdist.launch", "-n", 3, *options, script, early, late, env=env
            )
        pids = [line.split()[-1] for line in done.stdout.splitlines() if line[-1:].isdigit()]
        commands.wait_until(lambda: not any(map(commands.is_running, pids)), seconds=10)
        return done

    @parameterized.parameters(
        ("", "raise OSError('no luck')", "rank 2 failed: OSError: no luck"),
        *extra(
            ("", KILL, "rank 2 was killed by signal 9"),
            ("", FREEZE, "rank 2 has given rank 0 no sign of life"),
            ("time.sleep(200)", "", "rank 2 did not join the job within 3 s"),
            ("sys.exit()", "", "rank 2 exited without joining the job"),
            (
                "",
                "world.all_gather_object('another place', 0, range(3), 3)",
                "rank 0 failed: WorkerError: Rank 2 did not come to the end within 3 s. "
                "Rank 0 waits for the end, but rank 2 waits for another place.",
            ),
        ),
    )
    def test_the_rank_and_the_cause_come_first(self, early, late, cause):
        done = self.run_job(early, late)
        self.assertNotEqual(done.returncode, 0)
        self.assertStartsWith(done.stderr, f"tfdist: {cause}")

    def test_the_cause_of_an_error_in_a_graph_comes_first(self):
        with self.assertRaises(tf.errors.OpError) as caught:
            tf.function(lambda i: tf.gather([1.0], i))(tf.constant(7))
        self.assertRegex(errors.summary(caught.exception), r"^InvalidArgumentError: indices.* 7 is")

    @parameterized.parameters(
        ("", "raise OSError('no luck')", "rank 2 failed: OSError: no luck"),
        *extra(
            ("", KILL, "rank 2 was killed"),
            ("", FREEZE, "rank 2 has given rank 0 no sign of life"),
            ("time.sleep(200)", "", "Not all of the MPI workers started within 3 s"),
        ),
    )
    def test_under_a_foreign_launcher(self, early, late, cause):
        done = self.run_job(early, late, mpiexec="mpiexec.gforker")
        self.assertIn(f"tfdist: {cause}", done.stderr)

    @parameterized.parameters(
        ("stages", FREEZE, "rank 1 has given rank 0 no sign of life"),
        *extra(
            ("local", KILL, "rank 1 was killed by signal 9"),
            ("stages", KILL, "rank 1 was killed by signal 9"),
            ("local", FREEZE, "rank 1 has given rank 0 no sign of life"),
            ("replicas", "raise OSError('no luck')", "rank 1 failed: OSError: no luck"),
        ),
    )
    @workers.extra_test
    def test_in_the_middle_of_training(self, layout, action, cause):
        (script := self.folder / "job.py").write_text(IN_TRAINING)
        words = "-m", "tfdist.launch", "-n", 2, script, layout, action
        done = commands.python(*words, env={"PYTHONPATH": commands.ROOT})
        self.assertNotEqual(done.returncode, 0)
        self.assertIn(f"tfdist: {cause}", done.stderr)
        self.assertNotEmpty(pids := [line.split()[-1] for line in done.stdout.splitlines()])
        commands.wait_until(lambda: not any(map(commands.is_running, pids)), seconds=10)

    @parameterized.parameters(
        ("time.sleep(6)", None),
        ("import atexit; atexit.register(time.sleep, 6)", "mpiexec.gforker"),  # the others are done
    )
    @workers.extra_test
    def test_a_slow_worker_is_no_failure(self, late, mpiexec):
        done = self.run_job(late=late, mpiexec=mpiexec)
        self.assertEqual((done.returncode, done.stderr), (0, ""))

    @parameterized.parameters(
        ("", f"events.recall('once') or (events.emit(remember={{'once': 1}}), {KILL})", 0, 2),
        ("", "raise UsageError('bad input')", 1, 1),
        ("import a_missing_module", "", 1, 1),
        *extra(("", "raise OSError", 1, 3), ("", "sys.exit(2)", 2, 1)),
    )
    @workers.extra_test
    def test_only_what_may_pass_is_tried_again(self, early, late, status, starts):
        done = self.run_job(early, late, "--max-restarts", 2)
        self.assertEqual(
            (done.returncode, done.stderr.count("starting again")), (status, starts - 1)
        )

    @parameterized.parameters(
        (
            1,
            "size = 4",
            r"waits for an all-reduce \(sum\) of [34] float32, but rank . waits for an",
        ),
        *extra(
            (0, FREEZE, "rank 0 has given rank 1 no sign of life"),
            (1, FREEZE, "rank 1 has given rank 0 no sign of life"),
            (1, "raise OSError('no luck')", "rank 1 failed: OSError: no luck"),
            (0, "time.sleep(9)", None),
        ),
    )
    @workers.extra_test
    def test_on_the_tensorflow_transport_without_a_launcher(self, odd_one, action, cause):
        cluster = {"worker": commands.free_addresses(2)}
        with contextlib.ExitStack() as stack:
            jobs = [
                stack.enter_context(
                    commands.started(
                        "-c", ON_TENSORFLOW, odd_one, action, env=tf_config(cluster, index=i)
                    )
                )
                for i in range(2)
            ]
            done = commands.finish(jobs[1 - odd_one])
        self.assertEqual(done.returncode, 1 if cause else 0, done.stderr)
        if cause:
            self.assertRegex(done.stderr, f"(?i)tfdist: .*({cause})")


class E6Test(workers.TestCase):
    @workers.on(2)
    def test_calls_that_differ_never_give_a_wrong_sum(self):
        cases = (
            (
                lambda: collectives.allreduce(tf.ones(4), "max"),
                r"an all-reduce \(max\) of 4 float32",
            ),
            (lambda: collectives.allreduce(tf.ones(4, tf.int32)), r".* of 4 int32"),
        )
        for other, difference in cases:
            with self.assertRaisesRegex(
                MismatchError,
                rf"Rank 0 makes an all-reduce \(sum\) of 4 float32 where rank 1 makes {difference}",
            ):
                other() if self.rank else collectives.allreduce(tf.ones(4))

    @workers.on(2)
    def test_optimizers_that_differ(self):
        with self.strategy.scope():
            model = oracle.compiled(
                oracle.network, lambda: keras.optimizers.SGD(momentum=self.rank / 2)
            )
        with self.assertRaisesRegex(
            MismatchError, r"SGD\(momentum=0.0\), but rank 1 has SGD\(momentum=0.5"
        ):
            model.fit(oracle.batched(oracle.table(4), 4), verbose=0)

    @workers.on_each(*((2, layout) for layout in LAYOUTS))
    def test_models_that_differ(self, layout):
        strategy, optimizer = LAYOUTS[layout]
        with (
            self.assertRaisesRegex(MismatchError, r"\(8, 4\).*, but rank 1 has .*\(8, 5\)"),
            strategy().scope(),
        ):
            model = oracle.compiled(
                lambda: oracle.network(keras.layers.Dense(4 + self.rank)), optimizer
            )
            model.fit(oracle.batched(oracle.table(4), 4), verbose=0)
