"""Finding the job: from the environment, and then for real under each kind of launcher."""

import contextlib
import json
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import tensorflow as tf
from absl.testing import parameterized

from tests.support import commands, workers
from tests.support.workers import extra
from tfdist import internals
from tfdist.cluster import Cluster, detect
from tfdist.errors import UsageError
from tfdist.transport.connect import claim_gpu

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


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        doors = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{door.getsockname()[1]}" for door in doors]


class DetectTest(workers.TestCase):
    @parameterized.parameters(
        ({}, Cluster()),
        ({"TF_CONFIG": " {} "}, Cluster()),
        ({"PMI_RANK": "2", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1"}, Cluster(2, 4, 1)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, Cluster(1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, Cluster()),  # a batch script, without srun
        (tf_config({"worker": ["a:1", "a:2"]}, index=1), Cluster(1, 2, 1, ("a:1", "a:2"))),
        (tf_config({"worker": ["a:1"], "chief": ["b:1"]}), Cluster(1, 2, 0, ("b:1", "a:1"))),
    )
    def test_environments(self, env, expected):
        self.assertEqual(detect(env), expected)

    def test_srun_without_mpi(self):
        env = {
            "SLURM_PROCID": "3",
            "SLURM_LOCALID": "1",
            "SLURM_STEP_NUM_TASKS": "6",
            "SLURM_STEP_NODELIST": "n[09-10,12],gpu",
            "SLURM_STEP_TASKS_PER_NODE": "2(x2),1(x2)",
            "SLURM_JOB_ID": "1",
        }
        hosts = ("n09:20016", "n09:20017", "n10:20016", "n10:20017", "n12:20016", "gpu:20016")
        self.assertEqual(detect(env), Cluster(3, 6, 1, hosts))
        self.assertEqual(detect({**env, "PMIX_RANK": "3"}), Cluster(3, 6, 1))

    @parameterized.parameters(
        ({"TF_CONFIG": "{'cluster': {}}"}, "not JSON"),
        ({"TF_CONFIG": "[]"}, 'no "cluster"'),
        ({"TF_CONFIG": '{"cluster": {"worker": ["a:1"]}}'}, '"task" needs'),
        (tf_config({"worker": "a:1"}), "a list of addresses"),
        (tf_config({"worker": ["a"]}), "'a' is not host:port"),
        (tf_config({"worker": ["a:1", "a:1"]}), "listed twice"),
        (tf_config({"worker": ["a:1"]}, index=1), "index is 1, with 1 worker"),
        (tf_config({"worker": ["a:1"], "ps": ["b:1"]}), "no use for \\['ps'\\]"),
    )
    def test_a_malformed_tf_config_is_refused_with_an_example(self, env, message):
        with self.assertRaisesRegex(
            UsageError, f"TF_CONFIG is malformed: .*{message}.*should read"
        ):
            detect(env)

    def test_each_worker_claims_its_own_gpu(self):
        self.enter_context(mock.patch.object(tf.config, "get_visible_devices", return_value="abc"))
        show = self.enter_context(mock.patch.object(tf.config, "set_visible_devices"))
        with mock.patch.object(internals, "has_started", return_value=False):
            claim_gpu(Cluster(5, 6, local_rank=2), exclusive=True)
            show.assert_called_once_with("c", "GPU")
            with self.assertRaisesRegex(UsageError, "one GPU for each worker"):
                claim_gpu(Cluster(3, 4, local_rank=3), exclusive=True)
        tf.constant(0)
        with self.assertRaisesRegex(UsageError, "Create the strategy first"):
            claim_gpu(Cluster(0, 2), exclusive=True)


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

    @parameterized.parameters(
        ("srun", "TF_CONFIG"), *extra(("srun", "srun"), ("TF_CONFIG", "TF_CONFIG"))
    )
    def test_srun_and_tf_config_with_a_chief(self, first, second):
        """Both describe the same addresses, so each worker can learn of the job in its own way."""
        step = {
            "SLURM_STEP_NUM_TASKS": "2",
            "SLURM_STEP_NODELIST": "127.0.0.1",
            "SLURM_JOB_ID": str(os.getpid()),  # cases that run side by side need their own ports
        }
        srun = [{**step, "SLURM_PROCID": str(rank)} for rank in range(2)]
        chief, worker = detect(srun[0]).addresses
        cluster = {"chief": [chief], "worker": [worker]}
        ways = {"srun": srun, "TF_CONFIG": [tf_config(cluster, kind) for kind in cluster]}
        self.assertTrainTogether([ways[first][0], ways[second][1]])

    @workers.extra_test
    def test_tf_config_without_a_chief_whose_second_worker_never_comes(self):
        done = commands.python("-c", TRAIN, 2, env=tf_config({"worker": free_addresses(2)}))
        self.assertNotEqual(done.returncode, 0)
        self.assertIn("did not all meet within 2 s", done.stderr)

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
