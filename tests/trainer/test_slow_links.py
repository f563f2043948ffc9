"""The trainer's methods for slow links, and `python -m tfdist.compare`."""

import shlex
from unittest import mock

import keras
import numpy as np
from absl.testing import parameterized

import tfdist
from tests.support import workers
from tests.trainer.support import TestCase, parse, rows, shows, weights
from tfdist import compression, optimizers
from tfdist.data import Records
from tfdist.errors import UsageError
from tfdist.trainer import exchange, slices
from tfdist.trainer.commands import compare

SMALL = "--dataset digits --model mlp --seed 1 --batch-size 8 --warmup-epochs 0 --learning-rate 0.1"
MLP_BYTES = 4 * (64 * 100 + 100 * 30 + 30 * 10)


def compress(compressor):
    return lambda inner: optimizers.Compress(inner, compressor)


#: Flags, and the same in Python.
WRAPPED = {
    "--compression fp16": compress(compression.Float16()),
    "--compression bf16": compress(compression.BFloat16()),
    "--compression topk": compress(compression.TopK()),
    "--compression bisparse": compress(compression.BiSparse()),
    "--compression powersgd": compress(compression.PowerSGD()),
    "--compression powersgd --compression-rank 2 --compression-warmup 3": compress(
        compression.PowerSGD(2, dense_steps=3)
    ),
    "--compression topk --compression-ratio 0.5 --compression-warmup 3": compress(
        compression.TopK(0.5, warmup_steps=3)
    ),
    "--compression mpq --compression-momentum 0.5 --compression-min-size 7": compress(
        compression.MPQ(momentum=0.5, min_size=7)
    ),
    "--algorithm local_sgd --sync-period 3 --local-sgd-start 7": lambda inner: optimizers.LocalSGD(
        inner, 3, warmup_steps=7
    ),
    "--algorithm diloco": optimizers.DiLoCo,
    "--algorithm diloco --outer-rate 0.2 --outer-momentum 0.3": lambda inner: optimizers.DiLoCo(
        inner, 500, 0.2, 0.3
    ),
    "--algorithm easgd --easgd-alpha 0.2 --easgd-momentum 0.3 --easgd-mode async": lambda inner: (
        optimizers.EASGD(inner, 0.2, 5, momentum=0.3, mode="async")
    ),
    "--algorithm dane --local-steps 3 --dane-mu 0.2 --dane-step-size 0.4": lambda inner: (
        optimizers.DANE(inner, 3, 0.2, 0.4)
    ),
    "--algorithm admm --admm-rho 0.2": lambda inner: optimizers.ADMM(inner, 10, 0.2),
}


class OptionsTest(TestCase):
    @shows(*(w[2:].replace("-", "_") for line in WRAPPED for w in line.split() if w[:2] == "--"))
    @parameterized.parameters(*WRAPPED)
    def test_flags_make_the_wrapper(self, line):
        inner = keras.optimizers.SGD()
        ours, theirs = exchange.wrapped(inner, parse(line)), WRAPPED[line](inner)
        self.assertIs(type(ours), type(theirs))
        configs = [optimizer.get_config() | {"name": None} for optimizer in (ours, theirs)]
        self.assertEqual(*configs)

    @shows("group_mode", "group_compression", "global_period", "delay_compensation", "relay")
    def test_flags_make_the_hierarchy(self):
        def call(line):
            with mock.patch.object(tfdist, "HierarchicalStrategy", create=True) as made:
                exchange.hierarchy(parse(f"--replicas 4 --group-size 2 {line}"))
            return repr(made.call_args)

        self.assertEqual(
            call("--group-mode async --delay-compensation 0.04 --compression fp16"),
            "call(2, 'async', inside=None, between=Float16(), delay_compensation=0.04, "
            "relay=False)",
        )
        self.assertEqual(
            call("--group-mode periodic --global-period 3 --group-compression bf16 --relay"),
            "call(2, 'periodic', inside=BFloat16(), between=None, delay_compensation=0.0, "
            "relay=True, period=20, global_period=3)",
        )

    @parameterized.parameters(
        ("--compression topk --compression-ratio 1.5", "above 0 and up to 1"),
        ("--replicas 4 --group-size 3", "does not divide the 4 replicas"),
        ("--algorithm dane --compression fp16", "both own the exchange"),
        ("--algorithm easgd --replicas 2 --group-size 2", "both own the exchange"),
        ("--replicas 2 --data-slice-idx 0 2", "from 0 to 1"),
        ("--admm-rho 1", "--algorithm admm"),
    )
    def test_refused(self, line, message):
        with self.assertRaisesRegex(UsageError, message):
            parse(line)

    def test_what_the_library_refuses_is_one_message(self):
        error = self.command("train", "--algorithm easgd --easgd-alpha 1.5 --no-logs", 2)
        self.assertRegex(error, "^tfdist: EASGD cannot be stable")

    @shows("split_by_class", "data_slice_idx")
    def test_slices(self):
        def labels(line, replica, count=100):
            records = Records(np.zeros((count, 1, 1, 1), "uint8"), np.arange(count) % 10)
            share = slices.share_of(parse(f"--replicas 5 {line}"), records, replica, 5, 0)
            return share.records.take(np.arange(len(share.records))).labels

        for replica in range(5):
            self.assertAllEqual(
                labels("--split-by-class", replica), np.repeat([0, 1], 10) + 2 * replica
            )
        self.assertEqual(set(labels("--split-by-class --data-slice-idx 3 0 1 2 4", 0)), {6, 7})
        self.assertAllEqual(labels("--data-slice-idx 4 3 2 1 0", 1, 10), [6, 7])
        self.assertEqual(sum(len(labels("--split-by-class", i, 103)) for i in range(5)), 103)


class RunTest(TestCase):
    @workers.on(2)
    @workers.extra_test
    def test_workers_that_are_each_told_their_own_slice(self):
        def gathered(line):
            config = parse(f"--replicas 2 {line}")
            return slices.gathered(config, self.strategy).hierarchy.data_slice_idx

        self.assertEqual(gathered(f"--data-slice-idx {1 - self.rank}"), (1, 0))
        for line in ("--data-slice-idx 1", "--data-slice-idx 1" * self.rank):
            with self.assertRaisesRegex(UsageError, "Give each its own"):
                gathered(line)

    @shows("repeat_batch")
    @workers.extra_test
    @workers.on(2)
    def test_a_run_resumes_in_mid_round(self):
        line = f"{SMALL} --algorithm dane --local-steps 4 --repeat-batch --lr-schedule constant"
        whole = self.train(f"{line} --iterations 12 --no-validation", "whole")
        parts = self.train(f"{line} --iterations 6 --no-validation", "parts")
        self.everyones("the first part")
        self.command("train", f"--restore-path {parts} --iterations 12")
        if self.strategy.is_chief:
            self.assertAllEqual(weights(parts), weights(whole))
            last, other = (rows(run / "training.csv")[-1] for run in (parts, whole))
            self.assertEqual(last["bytes_sent"], other["bytes_sent"])
            self.assertAllClose(float(last["epoch"]), 3 * 16 / 1437, atol=1e-3)

    @shows("group_size")
    @workers.on(2)
    def test_costs_are_counted_and_compared(self):
        run = self.train(
            f"{SMALL} --group-size 1 --compression fp16 --iterations 40 --eval-every 20"
        )
        if not self.strategy.is_chief:
            return
        costs = rows(run / "costs.csv")
        sent = [2 * updates * (MLP_BYTES // 2 + 8) for updates in (20, 40)]
        self.assertEqual([int(row["bytes_between_groups"]) for row in costs], sent)
        self.assertEqual([row["bytes_inside_groups"] for row in costs], ["0", "0"])
        self.command("compare", f"{run} --output {self.folder} --target 1")
        accuracy = float(rows(run / "validation.csv")[-1]["val_acc"])
        self.assertRegex(
            self.output, rf"run +\| +{accuracy:.2f} .* 0\.0 \| +1\.6 \| +40 .* 0\.8 \|"
        )
        self.assertGreater((self.folder / "comparison.png").stat().st_size, 10_000)


class CompareTest(TestCase):
    @workers.extra_test
    def test_methods_run_from_one_start(self):
        def train(line):
            self.command("train", shlex.join(line))

        with mock.patch.object(compare, "_train", train):
            methods = "allreduce 'topk --compression-ratio 0.1'"
            common = SMALL.replace("--seed 1", "--iterations 3")
            self.command("compare", f"--methods {methods} --output {self.folder} -- {common}")
        first, second = sorted(path for path in self.folder.iterdir() if path.is_dir())
        self.assertAllEqual(weights(first, "ckpt-0"), weights(second, "ckpt-0"))
        self.assertNotAllClose(weights(first, "ckpt-3"), weights(second, "ckpt-3"))
        self.assertIn(
            "| topk --compression-ratio 0.1 |", (self.folder / "comparison.md").read_text()
        )

    @parameterized.parameters(
        ("", "Name run directories"),
        ("--methods fp8", "no method 'fp8'"),
        ("--methods allreduce 'dane --compression fp16'", "both own the exchange"),
        ("--methods 'dane --seed 1' 'admm --seed 2'", "Give one --seed"),
        ("--methods dane -- --no-validation", "with validation"),
        ("no/such/run", "no/such/run"),
    )
    def test_refused_before_any_training(self, line, message):
        self.assertIn(message, self.command("compare", f"--output {self.folder} {line}", 2))
