"""`--shard-optimizer`, `--fsdp`, `--tensor-parallel` and `--profile`."""

import json
from unittest import mock

from absl.testing import parameterized

from tests.support import workers
from tests.trainer.support import TestCase, flat, parse, shows
from tfdist.checkpoint import file
from tfdist.errors import UsageError
from tfdist.optimizers import Shard
from tfdist.sharding import shards
from tfdist.trainer import exchange

SMALL = "--dataset digits --model mlp --seed 1 --warmup-epochs 0 --no-validation --log-freq 4"


class ShardTest(TestCase):
    @shows("shard_optimizer")
    @workers.on_each((2, "adamw --learning-rate 0.001"), *workers.extra((3, "LARS")))
    @workers.extra_test
    def test_the_run_of_one_worker_with_its_checkpoints(self, optimiser):
        line = f"{SMALL} --optimiser {optimiser} --iterations 4"
        run = self.train(f"{line} --batch-size {24 // self.size} --shard-optimizer")
        if self.rank == 0:
            alone = self.alone(f"{line} --batch-size 24")
            ours, theirs = (file.read(path / "ckpt-4.npz") for path in (run, alone))
            self.assertAllClose(flat(ours.weights), flat(theirs.weights), atol=1e-5)
            self.assertAllClose(ours.state, theirs.state, atol=1e-5)
            self.assertIsInstance(exchange.wrapped("sgd", parse("--shard-optimizer")), Shard)

    @parameterized.parameters("--algorithm diloco", "--group-mode periodic --group-size 2")
    def test_local_updates_are_refused(self, other):
        with self.assertRaisesRegex(UsageError, f"Remove it, or {other.split()[0]}"):
            parse(f"--replicas 2 --shard-optimizer {other}")


class FullyShardedTest(TestCase):
    @shows("fsdp", "min_shard_size", "tensor_parallel")
    @workers.on_each(
        (2, "adamw --learning-rate 0.001", "--fsdp 2 --batch-size 12"),
        (2, "momentum", "--tensor-parallel 2 --batch-size 24"),
        *workers.extra(
            (3, "LARS", "--fsdp 3 --batch-size 8"),
            (4, "LARS", "--tensor-parallel 2 --fsdp 2 --batch-size 12"),
        ),
    )
    @workers.extra_test
    def test_the_run_of_one_worker_with_its_checkpoints(self, optimiser, layout):
        line = f"{SMALL} --optimiser {optimiser} --iterations 4"
        with mock.patch.object(shards, "shard", wraps=shards.shard) as shard:
            run = self.train(f"{line} {layout} --min-shard-size 1000")
        shapes = {tuple(call.args[0].shape) for call in shard.call_args_list}
        self.assertEqual(shapes, {(64, 100), (100, 30)})
        if self.rank == 0:
            alone = self.alone(f"{line} --batch-size 24")
            ours, theirs = (file.read(path / "ckpt-4.npz") for path in (run, alone))
            self.assertAllClose(flat(ours.weights), flat(theirs.weights), atol=1e-5)
            self.assertAllClose(ours.state, theirs.state, atol=1e-5)

    @parameterized.parameters(
        ("--fsdp 3", "does not divide the 4 replicas"),
        ("--fsdp 2 --group-size 2", "both form groups"),
        ("--tensor-parallel 2 --group-size 2", "no tensor axis"),
        ("--fsdp 2 --saturate-on-overflow", "could clamp"),
    )
    def test_refusals(self, words, message):
        with self.assertRaisesRegex(UsageError, message):
            parse(f"--replicas 4 {words}")


class ProfileTest(TestCase):
    @shows("profile")
    def test_the_table_and_the_trace(self):
        run = self.train(f"{SMALL} --iterations 40 --profile")
        self.assertRegex((run / "log.txt").read_text(), r"over 20 updates:\n.*waiting.*\n +0 ")
        events = json.loads((run / "trace.json").read_text())["traceEvents"]
        self.assertLen([event for event in events if event["name"] == "input"], 20)
