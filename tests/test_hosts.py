"""Jobs on several hosts, for which network namespaces stand in."""

import codecs
import json
import os
import signal
import time

from absl.testing import parameterized

from tests.support import commands, namespaces, workers
from tfdist.errors import UsageError
from tfdist.runtime.launch import hosts

TRAIN_UNTIL_CUT = """
from tests.support.worker import load_tensorflow
load_tensorflow()
import os, sys, tfdist
strategies = [tfdist.DataParallelStrategy(name, timeout=200) for name in sys.argv[1:]]
from tests.support import oracle
data, ref = oracle.batched(oracle.table(9), 4), oracle.reference()
oracle.fit("model.fit", ref, data)
for strategy in strategies:
    with strategy.scope():
        model = oracle.reference()
    oracle.fit("model.fit", model, data)
    oracle.TestCase().assertSameState(model, ref)
with strategy.scope():
    tfdist.collectives.barrier()
    strategy.transport.set_timeout(5)
    print(os.getpid())
    while True:
        tfdist.collectives.barrier()
"""

ECHO = """
import json, os, sys, time
from tfdist.runtime import cluster
from tfdist.runtime.control import mpi
place = cluster.detect()
ranks = mpi.join(place, 60).all_gather_object("the ranks", place.rank, range(place.size), 60)
print(json.dumps([os.getpid(), ranks, os.getcwd(), os.environ["MINE"], sys.argv[2:]]))
time.sleep(int(sys.argv[1]))
"""


CHIEF_GOES_ON = """
import os, time
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
MPI.COMM_WORLD.Barrier()
MPI.Finalize()
print([rank, os.getpid()])
time.sleep(1 if rank else 3)
"""

# Rank 2 leaves last, and the chief is slow to answer it.
LEAVE_LATE = """
import sys, time
from tfdist.runtime import cluster
from tfdist.runtime.control import mpi
world = mpi.join(cluster.detect(), 60)
post = world.post
if world.rank == 0:
    world.post = lambda *message: (time.sleep(0.2), post(*message))
time.sleep(2 * (world.rank == 2))
if sys.argv[1] == "itself":
    world.mpi.Finalize()
"""


class ListTest(workers.TestCase):
    @parameterized.parameters(
        ("a,b", None, "ab"),
        ("a, B,", 4, "aabb"),
        ("a:3,b", 5, "aaabb"),
        ("a:1,b:2,a:1", 4, "aabb"),
    )
    def test_ranks(self, text, count, expected):
        self.assertEqual(hosts.spread(hosts.from_option(text), count), list(expected))

    def test_a_file_as_users_save_it(self):
        text = "# rack 1\r\na slots=2  # fast\r\n\r\n\tb:1\r\nc\r\nc"
        for data in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")):
            (path := self.folder / "hosts").write_bytes(data)
            self.assertEqual(hosts.spread(hosts.from_file(str(path)), None), list("aabcc"))

    @parameterized.parameters("-oProxyCommand=x", "a;b", "a b", "me@a", "a:0", "a:x", ",", "a:999")
    def test_what_is_no_list_of_hosts(self, text):
        with self.assertRaisesRegex(UsageError, "Write HOST|is empty|up to 256"):
            hosts.spread(hosts.from_option(text), None)


class HostsTest(workers.TestCase):
    def setUp(self):
        super().setUp()
        self.hosts = self.enter_context(namespaces.hosts(3, self.folder))

    def launch(self, program, *arguments, size=3):
        (script := self.folder / "a script.py").write_text(program)
        return self.hosts.launch(
            "--nproc", size, script, *arguments, env={"PYTHONPATH": commands.ROOT, "MINE": "a $b"}
        )

    def first_lines(self, job, size=3):
        lines = [job.stdout.readline() for _ in range(size)]
        self.assertNotIn("", lines, "" if all(lines) else commands.finish(job).stderr)
        return [json.loads(line[4:]) for line in lines]

    def test_arguments_arrive_unchanged(self):
        arguments = ["a b", ":", "$HOME;", "-n", "9", "", "é'\"", "`true`\n*", "x" * 70_000]
        with self.launch(ECHO, 0, *arguments) as job:
            done = commands.finish(job)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        self.assertEqual(
            [json.loads(line[4:])[1:] for line in done.stdout.splitlines()],
            [[[0, 1, 2], str(commands.ROOT), "a $b", arguments]] * 3,
        )

    def test_workers_that_end_while_mpiexec_is_held_up_do_not_end_the_rest(self):
        with self.launch(CHIEF_GOES_ON, size=6) as job:
            pids = [pid for rank, pid in self.first_lines(job, 6) if rank]
            mpiexec, *family = commands.descendants(job.pid)
            os.kill(mpiexec, signal.SIGSTOP)
            commands.wait_until(lambda: not any(map(commands.is_running, pids)))
            time.sleep(0.5)  # for their agents to report
            os.kill(mpiexec, signal.SIGCONT)
            done = commands.finish(job)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        commands.wait_until(lambda: not any(map(commands.is_running, family)), seconds=10)

    @parameterized.parameters(["at exit", *workers.extra("itself")])
    def test_no_worker_closes_its_links_while_another_still_talks(self, finalizes):
        with self.launch(LEAVE_LATE, finalizes) as job:
            done = commands.finish(job)
        self.assertEqual((done.returncode, done.stderr), (0, ""))

    @parameterized.parameters(signal.SIGTERM, signal.SIGKILL)
    def test_no_worker_outlives_the_launcher(self, number):
        with self.launch(ECHO, 200) as job:
            pids = [line[0] for line in self.first_lines(job)] + commands.descendants(job.pid)
            job.send_signal(number)
            commands.finish(job)
        commands.wait_until(lambda: not any(map(commands.is_running, pids)), seconds=20)

    @parameterized.parameters(["tensorflow mpi", *workers.extra("tensorflow")])
    @workers.extra_test
    def test_the_weights_of_one_device_until_a_link_is_cut(self, transports):
        with self.launch(TRAIN_UNTIL_CUT, *transports.split()) as job:
            pids, family = self.first_lines(job), commands.descendants(job.pid)
            self.hosts.cut(2)
            done = commands.finish(job)
        self.assertEqual(done.returncode, 1)
        self.assertIn("tfdist: rank 2 has given rank 0 no sign of life", done.stderr)
        commands.wait_until(lambda: not any(map(commands.is_running, pids)), seconds=10)
        commands.wait_until(lambda: not any(map(commands.is_running, family)), seconds=20)
