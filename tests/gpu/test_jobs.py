"""Whole jobs on hosts with any number of GPUs."""

import json
import re

import keras
from absl.testing import parameterized

from tests.gpu import stand_in, support
from tests.support import commands, workers
from tests.support.workers import extra
from tests.trainer.support import rows
from tfdist.comm.transports import gpus

#: Trains beside plain Keras on the CPU, and reports on this worker's GPU.
PROGRAM = """
import json, os, sys
if visible := os.environ.get("VISIBLE_BY_RANK"):  # as a scheduler does for each task
    os.environ["CUDA_VISIBLE_DEVICES"] = json.loads(visible)[int(os.environ["PMI_RANK"])]
from tests.support.worker import load_tensorflow
load_tensorflow()
import tensorflow as tf, tfdist
from tests.gpu import stand_in
from tests.support import oracle
from tfdist.comm.transports import gpus

strategy = tfdist.DataParallelStrategy(sys.argv[1], timeout=120)
data = oracle.batched(oracle.table(9), 4)
with strategy.scope():
    model = oracle.compiled(oracle.network, lambda: tfdist.optimizers.Shard(oracle.sgd()))
oracle.fit("model.fit", model, data)
with tf.device("CPU:0"):
    oracle.fit("model.fit", ref := oracle.reference(), data)
error = max(abs(a - b).max() for a, b in zip(model.get_weights(), ref.get_weights()))
counts = stand_in.counts()
names = [gpus.name_of(device)[5:7] for device in tf.config.get_visible_devices("GPU")]
assert counts.bytes_reserved < 1 << 30, "no room for other workers or NCCL"
everyones = strategy.transport.all_gather_object("GPUs", "".join(names))
report = [strategy.transport.name, counts.nccl_calls > 0, everyones]
assert error < oracle.TOLERANCE, error
if strategy.is_chief:
    print("report", json.dumps(report))
"""

SHARING = r"tfdist: 2 workers share GPU 0000:00:00.0 of \S+, so gradients go through the host by "


class JobsTest(workers.TestCase):
    def launch(self, count, size, transport="auto", **env):
        """The transport, whether it used NCCL, and each worker's GPU."""
        (script := self.folder / "train.py").write_text(PROGRAM)
        env["PYTHONPATH"] = f"{stand_in.environment(count)['PYTHONPATH']}:{commands.ROOT}"
        done = support.python(count, "-m", "tfdist.launch", "-n", size, script, transport, env=env)
        return self.report(done), done.stderr

    def report(self, done):
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(re.search("report (.*)", done.stdout)[1])

    def test_three_workers_share_two_gpus(self):
        report, said = self.launch(2, 3)
        self.assertEqual(report, ["mpi", False, ["00", "01", "00"]])
        self.assertLen(re.findall(SHARING + "MPI", said), 1)

    def test_one_gpu_a_task(self):
        report, said = self.launch(3, 2, VISIBLE_BY_RANK='["2", "0"]')
        self.assertEqual(report, ["tensorflow", True, ["02", "00"]])
        self.assertNotIn("tfdist:", said)

    @workers.extra_test
    def test_the_visible_gpus_are_taken_in_their_order(self):
        report, _ = self.launch(4, 2, CUDA_VISIBLE_DEVICES="3,1")
        self.assertEqual(report, ["tensorflow", True, ["03", "01"]])

    @workers.extra_test
    def test_a_worker_without_a_gpu(self):
        report, said = self.launch(1, 2, VISIBLE_BY_RANK='["0", ""]')
        self.assertEqual(report, ["mpi", False, ["00", ""]])
        self.assertIn("rank 1 has no GPU", said)

    @parameterized.parameters([1, *extra(2)])
    def test_without_mpi(self, count):
        cluster = {"worker": commands.free_addresses(2)}

        def worker(index):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            env = stand_in.environment(count) | {"TF_CONFIG": config}
            return self.enter_context(commands.started("-c", PROGRAM, "auto", env=env))

        chief, other = map(commands.finish, [worker(0), worker(1)])
        self.assertEqual(other.returncode, 0, other.stderr)
        places = ["00"] * 2 if count == 1 else ["00", "01"]
        self.assertEqual(self.report(chief), ["tensorflow", count == 2, places])
        self.assertLen(re.findall(SHARING + "gRPC", chief.stderr), count == 1)

    @parameterized.parameters(2, 1, *extra(0))
    def test_the_demo(self, count):
        done = support.python(count, "-m", "tfdist.train", "--replicas", 2, cwd=self.folder)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertLen(re.findall(SHARING + "MPI", done.stderr), count == 1)
        (run,) = (self.folder / "logs").iterdir()
        self.assertGreaterEqual(float(rows(run / "validation.csv")[-1]["val_acc"]), 95)

    @parameterized.parameters(
        [
            (3, "--replicas 3 --shard-optimizer"),
            *extra((2, "--replicas 2 --compression fp16")),
            *extra((2, "--pipeline --shards 2 --pipeline-splits auto")),
        ]
    )
    @workers.extra_test
    def test_the_trainer_ends_where_it_does_on_cpus(self, count, layout):
        weights = []
        for name, more in (("gpus", ()), ("cpus", ("--cpu",))):
            line = f"{layout} --precision 32.32 --epochs 1 --seed 1 --logs-path {name}".split()
            done = support.python(count, "-m", "tfdist.train", *line, *more, cwd=self.folder)
            self.assertEqual(done.returncode, 0, done.stderr)
            weights.append(
                keras.saving.load_model(self.folder / name / "model.keras").get_weights()
            )
        self.assertAllClose(*weights, rtol=0, atol=1e-4)


class AssignmentTest(workers.TestCase):
    @parameterized.parameters(
        ("a0,a1 a0,a1 b0,b1", "a0 a1 b0", None),
        ("a0,a1 b0,b1 a0,a1 b0,b1", "a0 b0 a1 b1", None),
        ("a1 a1,a0", "a1 a0", None),
        ("a0,a1 a0,a1 a0,a1", "a0 a1 a0", "2 workers share GPU 0 of a"),
        ("a0 - -", "a0 - -", "rank 1 has no GPU"),
        ("- -", "- -", None),
    )
    def test_each_worker_takes_the_least_used_gpu_that_it_sees(self, visible, taken, obstacle):
        seen = [[gpus.Gpu(*gpu) for gpu in own.split(",") if gpu != "-"] for own in visible.split()]
        assignment = gpus.Assignment.of(seen)
        self.assertEqual(["".join(gpu or "-") for gpu in assignment.gpus], taken.split())
        self.assertEqual(assignment.obstacle, obstacle)
        self.assertEqual(assignment.suits_nccl, not obstacle and "-" not in taken)
