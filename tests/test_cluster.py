"""Finding the job: from the environment, and then for real under each kind of launcher."""

import contextlib
import json
import socket
import sys
from concurrent import futures
from pathlib import Path
from unittest import mock

from absl.testing import parameterized

from tests.support import commands, workers
from tests.support.workers import extra
from tfdist.errors import MismatchError, UsageError, WorkerError
from tfdist.runtime.cluster import Launcher, detect, libmpi
from tfdist.runtime.control import rendezvous, startup

TRAIN = """
from tests.support.worker import load_tensorflow
load_tensorflow()
import sys, tfdist
strategy = tfdist.DataParallelStrategy(timeout=float(sys.argv[1]))
from tests.support import oracle
data = oracle.batched(oracle.table(9), 4)
with strategy.scope():
    model = oracle.compiled(oracle.network, oracle.sgd)
ref = oracle.reference()
for each in (model, ref):
    oracle.fit("model.fit", each, data)
oracle.TestCase().assertSameState(model, ref)
sys.stdout.write(f"{strategy.rank} {strategy.size} {strategy.transport.name}\\n")  # in one piece
"""

LEAVE_EARLY = """
from tests.support.worker import load_tensorflow
load_tensorflow()
import tensorflow as tf, tfdist
from tfdist.graph import plain_errors
if tfdist.DataParallelStrategy().is_chief:
    with plain_errors():
        tf.function(tfdist.collectives.barrier)()
"""


def tf_config(cluster, kind="worker", index=0):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


def variables(line="", **more):
    return dict(word.split("=") for word in line.split()) | {n: str(v) for n, v in more.items()}


def ranked(rank, size, port=29500, host="a", **more):
    return variables(RANK=rank, WORLD_SIZE=size, MASTER_ADDR=host, MASTER_PORT=port, **more)


# As the real launchers set them.
STEP = variables(
    "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=5 SLURM_LOCALID=1 SLURM_NODEID=0 SLURM_JOB_ID=7 "
    "SLURM_STEP_ID=2 SLURM_STEP_NODELIST=r[1-2]n09,gpu SLURM_STEP_TASKS_PER_NODE=2(x2),1"
)
LONE_STEP = variables("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1")
BATCH = variables("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0")
PMI2 = variables("PMI_RANK=3 PMI_SIZE=5 PMI_JOBID=7.2")
PMIX = variables("PMIX_RANK=3 PMIX_NAMESPACE=slurm.pmix.7.2")
HYDRA = variables("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2")
GFORKER = variables("PMI_RANK=2 PMI_SIZE=4 MPI_UNIVERSE_SIZE=-1")
OURS = GFORKER | variables("TFDIST_LAUNCHED=1 TFDIST_LOCAL_RANK=2 TFDIST_LOCAL_SIZE=4")
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=0 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=1 PMIX_RANK=1"
)
TORCHRUN = ranked(6, 8) | variables(
    "LOCAL_RANK=2 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True"
)
KUBEFLOW_2 = variables("PET_NODE_RANK=1 PET_NNODES=2 PET_MASTER_ADDR=a PET_MASTER_PORT=29500")
ALONE, PAIR = tf_config({"worker": ["a:1"]}), tf_config({"worker": ["a:1", "a:2"]}, index=1)


class DetectTest(workers.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(libmpi, "_has_wheel", return_value=True))
        self.open_mpi = self.enter_context(mock.patch.object(libmpi, "_find_open_mpi"))

    def test_environments(self):
        """Each row has the launcher, rank, size, local rank, local size, and `has_mpi`."""
        alone, step = ("NONE", 0, 1, 0, 1, False), ("SLURM", 3, 5, 1, 2)
        torchrun, open_mpi = ("TORCHRUN", 6, 8, 2, 4, False), ("OPEN_MPI", 1, 2, 0, 1, True)
        for env, expected in (
            ({}, alone),
            (BATCH, alone),
            ({"RANK": "16"}, alone),
            ({"TF_CONFIG": " {} "}, alone),
            ({"TF_CONFIG": '{"environment": "cloud"}'}, alone),
            ({"TF_CONFIG": '{"cluster": {}, "task": {"type": "master", "index": 0}}'}, alone),
            (PAIR, ("TF_CONFIG", 1, 2, 1, 2, False)),
            (HYDRA, ("MPICH", 2, 4, 0, 2, True)),
            (OPEN_MPI, open_mpi),
            (STEP, (*step, False)),
            (STEP | {"SLURM_NODEID": "2", "SLURM_LOCALID": "0"}, ("SLURM", 3, 5, 0, 1, False)),
            (STEP | PMI2, (*step, True)),
            (STEP | PMIX, (*step, True)),
            (TORCHRUN, torchrun),
            (ranked(1, 2), ("RANK", 1, 2, 0, None, False)),
            (ranked(1, 2, host="127.0.0.1"), ("RANK", 1, 2, 1, None, False)),
            (ranked(5, 8, LOCAL_RANK=1), ("RANK", 5, 8, 1, None, False)),
            (KUBEFLOW_2, ("RANK", 1, 2, 0, None, False)),
            # One launcher within another:
            (KUBEFLOW_2 | TORCHRUN, torchrun),
            (STEP | PMI2 | TORCHRUN, torchrun),
            (OPEN_MPI | TORCHRUN, torchrun),
            (STEP | PMI2 | OPEN_MPI, open_mpi),
            (STEP | PMI2 | GFORKER, ("MPICH", 2, 4, 2, 4, True)),
            (STEP | TORCHRUN | OURS, ("TFDIST", 2, 4, 2, 4, True)),
            (STEP | PMI2 | {"SLURM_STEP_ID": "3"}, (*step, False)),
            (STEP | PMIX | {"SLURM_STEP_ID": "3"}, (*step, False)),
            (STEP | {"RANK": "3", "WORLD_SIZE": "5"}, (*step, False)),
            (LONE_STEP | ranked(1, 2), ("RANK", 1, 2, 0, None, False)),
            (LONE_STEP | PAIR, ("TF_CONFIG", 1, 2, 1, 2, False)),
            (OPEN_MPI | PAIR, ("TF_CONFIG", 1, 2, 1, 2, False)),
            (STEP | tf_config({"worker": ["a:1"]}, "evaluator"), ("TF_CONFIG", *alone[1:])),
        ):
            with self.subTest(env=env):
                p = detect(env)
                found = p.launcher.name, p.rank, p.size, p.local_rank, p.local_size, p.has_mpi
                self.assertEqual((found, p.notice), (expected, ""))

    def test_variables_that_contradict_each_other(self):
        for env, launcher, notice in (
            (ALONE | HYDRA, Launcher.MPICH, "rank 2 of 4, but TF_CONFIG makes it rank 0 of 1"),
            (ALONE | STEP, Launcher.SLURM, "but TF_CONFIG makes it rank 0 of 1"),
            (ALONE | TORCHRUN, Launcher.TORCHRUN, "but TF_CONFIG makes it rank 0 of 1"),
            (ALONE | ranked(1, 2), Launcher.RANK, "but TF_CONFIG makes it rank 0 of 1"),
            (PAIR | HYDRA, Launcher.TF_CONFIG, "rank 1 of 2, but mpiexec makes it rank 2 of 4"),
            (PAIR | ranked(0, 2), Launcher.TF_CONFIG, "but RANK is 0 and WORLD_SIZE is 2"),
            (STEP | {"RANK": "0", "WORLD_SIZE": "5"}, Launcher.SLURM, "but RANK is 0"),
            (HYDRA | OPEN_MPI, Launcher.MPICH, "but Open MPI's mpiexec makes it rank 1 of 2"),
            ({"WORLD_SIZE": "2", "MASTER_ADDR": "a"}, Launcher.NONE, "RANK is not set"),
        ):
            with self.subTest(env=env):
                self.assertEqual(detect(env).launcher, launcher)
                self.assertIn(notice, detect(env).notice)

    def test_variables_that_describe_no_job(self):
        for env, message in (
            (ranked(2, 2), "RANK is 2 and WORLD_SIZE is 2, but ranks count from 0"),
            (ranked(-1, 2), "RANK is '-1', not a whole number"),
            (ranked(0, 2, LOCAL_RANK=1, LOCAL_WORLD_SIZE=1), "LOCAL_RANK is 1 and LOCAL_WORLD"),
            ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR must name the host of rank 0"),
            (ranked(0, 2, host="a:80"), "They are 'a:80' and '29500'"),
            (ranked(0, 2, port=70000), "MASTER_PORT a free port"),
        ):
            with self.subTest(env=env), self.assertRaisesRegex(UsageError, message):
                detect(env)

    @parameterized.parameters("chief", "master")
    def test_the_chief_of_tf_config_is_rank_0(self, name):
        cluster = {"worker": ["a:1"], name: ["b:1"], "ps": []}
        places = [detect(tf_config(cluster, kind)) for kind in (name, "worker")]
        self.assertEqual(
            [(p.rank, p.addresses) for p in places], [(0, ("b:1", "a:1")), (1, ("b:1", "a:1"))]
        )

    def test_a_step_meets_on_its_first_node_whatever_rank_is_there(self):
        first, other = (detect(STEP | {"SLURM_LOCALID": n}).rendezvous for n in "01")
        self.assertEqual((first.host, first.listens, other.listens), ("r1n09", True, False))
        self.assertEqual(first.port, other.port)
        self.assertNotEqual(first.port, detect(STEP | {"SLURM_STEP_ID": "3"}).rendezvous.port)

    def test_torchrun_keeps_its_port(self):
        self.assertEqual(detect(ranked(1, 2)).rendezvous.port, 29500)
        self.assertBetween(detect(TORCHRUN).rendezvous.port, 20000, 28999)
        restarted = TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": "1"}
        self.assertEqual(detect(restarted), detect(TORCHRUN))

    def test_pmix_without_open_mpis_library(self):
        self.open_mpi.return_value = None
        self.assertFalse(detect(STEP | PMIX).has_mpi)
        self.assertTrue(detect(STEP | PMIX | {"MPI4PY_LIBMPI": "libmpi.so.12"}).has_mpi)
        with (
            mock.patch.object(libmpi, "sys", modules={}),
            self.assertRaisesRegex(UsageError, "no libmpi.so.40 .* Set MPI4PY_LIBMPI"),
            libmpi.suited_to(detect(OPEN_MPI)),
        ):
            pass

    @parameterized.parameters(
        ({"TF_CONFIG": "{'cluster': {}}"}, "not JSON"),
        ({"TF_CONFIG": "[]"}, 'no "cluster"'),
        ({"TF_CONFIG": '{"cluster": {"worker": ["a:1"]}}'}, '"task" needs'),
        (tf_config({"worker": "a:1"}), "a list of addresses"),
        (tf_config({"worker": ["a"]}), "'a' is not host:port"),
        (tf_config({"worker": ["a:1", "a:1"]}), "listed twice"),
        (tf_config({"worker": ["a:1"]}, index=1), "index is 1, with 1 worker"),
        ({"TF_CONFIG": '{"worker": ["a:1"]}'}, 'no "cluster"'),
        (tf_config({}, index=1), "index is 1, with 0 worker"),
        (tf_config({"chief": ["a:1"], "master": ["b:1"]}, "chief"), "only one"),
        (tf_config({"worker": ["a:1"], "ps": ["b:1"]}), "no use for \\['ps'\\]"),
    )
    def test_a_malformed_tf_config_is_refused_with_an_example(self, env, message):
        with self.assertRaisesRegex(
            UsageError, f"TF_CONFIG is malformed: .*{message}.*should read"
        ):
            detect(env)


class RendezvousTest(workers.TestCase):
    """Threads stand in for the workers."""

    def setUp(self):
        super().setUp()
        self.port = int(commands.free_addresses(1)[0].partition(":")[2])
        self.pool = self.enter_context(futures.ThreadPoolExecutor(8))

    def arrive(self, rank, size, topic="a test", timeout=20, **more):
        place = detect(ranked(rank, size, self.port, "127.0.0.1", **more))
        return self.pool.submit(startup.all_gather, place, topic, {"rank": rank}, timeout)

    def connect(self):
        """A connection to rank 0, once that listens."""
        line = self.enter_context(socket.socket())
        commands.wait_until(lambda: line.connect_ex(("127.0.0.1", self.port)) == 0)
        return line

    def assertMeet(self, *calls):
        for call in calls:
            self.assertEqual(call.result(), [("127.0.0.1", {"rank": n}) for n in range(len(calls))])

    def test_workers_come_in_any_order_and_again(self):
        for order in ((2, 1, 0), (0, 2, 1)):
            self.assertMeet(*(self.arrive(rank, 3) for rank in order))

    def test_probes_and_other_jobs_are_passed_over(self):
        chief = self.arrive(0, 2)
        self.connect().close()
        for data in (b"GET / HTTP/1.0\r\n\r\n", b"[]\n", b'{"rank": 1}\n'):
            self.connect().sendall(data)
        with self.assertRaisesRegex(WorkerError, "could not join the job at 127.0.0.1"):
            self.arrive(1, 2, timeout=0.1, TORCHELASTIC_RUN_ID="other").result()
        self.assertMeet(chief, self.arrive(1, 2))

    def test_a_restarted_worker_takes_its_place_again(self):
        chief, job = self.arrive(0, 3), detect(ranked(0, 3, self.port)).rendezvous.job
        greeting = rendezvous.JoinRequest(job, "a test", 1, 3, None, "stale")
        with self.connect() as line:
            line.sendall(json.dumps(greeting._asdict()).encode() + b"\n")
        with self.connect() as line:
            line.sendall(
                json.dumps(greeting._replace(value={"rank": 1})._asdict()).encode() + b"\n"
            )
            last = self.arrive(2, 3)
            self.assertEqual([w.value for w in chief.result()], [{"rank": n} for n in range(3)])
        self.assertEqual(last.result(), chief.result())

    @parameterized.parameters(
        ([(1, 4)], WorkerError, r"Rank 2 \(and 1 more\) did not join the job within 1 s"),
        ([(1, 4), (1, 4)], UsageError, "Two workers have rank 1"),
        ([(1, 3)], UsageError, "told of 4 workers, but rank 1 of 3"),
        ([(1, 4, "lunch")], MismatchError, "waits for a test, but rank 1 for lunch"),
    )
    def test_all_hear_what_is_wrong(self, others, error, message):
        chief = self.arrive(0, 4, timeout=1 if error is WorkerError else 20)
        self.connect().close()
        for call in [chief, *(self.arrive(*other) for other in others)]:
            with self.assertRaisesRegex(error, message):
                call.result()

    def test_a_long_wait_is_explained(self):
        self.enter_context(mock.patch.object(rendezvous, "_SILENT_SECONDS", 0.05))
        say = self.enter_context(mock.patch.object(rendezvous, "say"))
        for rank, text in ((0, "1 of 2 workers are here"), (1, "Connection refused")):
            self.assertIsInstance(self.arrive(rank, 2, timeout=0.5).exception(), WorkerError)
            self.assertIn(text, say.call_args.args[0])
        self.assertEqual(say.call_count, 2)

    def test_a_port_in_use(self):
        self.enter_context(socket.create_server(("127.0.0.1", self.port)))
        with self.assertRaisesRegex(
            UsageError, f"cannot listen at 127.0.0.1:{self.port}: .*in use"
        ):
            self.arrive(0, 2).result()


class JoinTest(workers.TestCase):
    def assertTrainTogether(self, environments):
        with contextlib.ExitStack() as stack:
            jobs = [
                stack.enter_context(commands.started("-c", TRAIN, 90, env=e)) for e in environments
            ]
            for rank, done in enumerate(map(commands.finish, jobs)):
                self.assertEqual(
                    (done.returncode, done.stdout), (0, f"{rank} 2 tensorflow\n"), done.stderr
                )

    @parameterized.parameters(["RANK", *extra("TF_CONFIG")])
    @workers.extra_test
    def test_workers_that_only_have_variables(self, kind):
        first, second = commands.free_addresses(2)
        host, port = first.split(":")
        cluster = {"master": [first], "worker": [second]}
        ways = {
            "RANK": [ranked(rank, 2, port, host) for rank in range(2)],
            "TF_CONFIG": [tf_config(cluster, task) for task in cluster],
        }
        self.assertTrainTogether(ways[kind])

    @workers.extra_test
    def test_tf_config_without_a_chief_whose_second_worker_never_comes(self):
        done = commands.python(
            "-c", TRAIN, 2, env=tf_config({"worker": commands.free_addresses(2)})
        )
        self.assertNotEqual(done.returncode, 0)
        self.assertIn("Rank 1 did not join the job within 2 s", done.stderr)

    @workers.extra_test
    def test_mpiexec(self):
        mpiexec = Path(sys.executable).with_name("mpiexec.gforker")
        words = "-n", 2, sys.executable, "-c", TRAIN, 90
        done = commands.python(*words, executable=mpiexec, env={"UCX_TLS": "self,sm"})
        self.assertCountEqual(done.stdout.splitlines(), ["0 2 mpi", "1 2 mpi"], done.stderr)

    @workers.extra_test
    def test_a_worker_that_leaves_early_is_named(self):
        (script := self.folder / "leave.py").write_text(LEAVE_EARLY)
        done = commands.python(
            "-m", "tfdist.launch", "--nproc", 2, script, env={"PYTHONPATH": commands.ROOT}
        )
        self.assertEqual(done.returncode, 1)
        self.assertRegex(
            done.stderr, r"WorkerError: Rank 1 exited while others waited for an all-red"
        )
