"""The trainer's pipelines and recomputation."""

from unittest import mock

import numpy as np
from absl.testing import parameterized

import tfdist
from tests.support import workers
from tests.trainer.support import TestCase, parse, rows, shows, weights
from tfdist.trainer.layout import Layout

SAME = "--seed 1 --warmup-epochs 0 --optimiser momentum --learning-rate 0.05 --batch-size 8"


class PipelinesTest(TestCase):
    @shows("shards", "pipeline", "pipeline_splits")
    @workers.on(2)
    @workers.extra_test
    def test_two_stages_end_where_plain_accumulation_does(self):
        line = f"{SAME} --model resnet --model-size 8 --group-norm --groups 4 --iterations 6"
        line += " --gradient-accumulation-count 3 --no-validation"
        run = self.train(f"{line} --shards 2 --pipeline --pipeline-splits b2/0/relu")
        if self.strategy.is_chief:
            self.assertRegex(self.output, r"(?s)expected bubble \d+ %.*stage 1: b2_0_relu to fc1, ")
            self.assertStartsWith((run / "schedule.png").read_bytes(), b"\x89PNG")
            plain = weights(self.alone(line))
            self.assertLess(np.abs(weights(run) - plain).max(), 1e-4)
            self.assertGreater(np.abs(weights(run, "ckpt-0") - plain).max(), 1e-2)

    @workers.extra_test
    @workers.on(4)
    def test_replicas_of_a_pipeline_in_groups_with_a_sharded_optimizer(self):
        line = f"{SAME} --model mlp --iterations 4 --gradient-accumulation-count 2 --no-validation"
        layout = "--replicas 2 --shards 2 --pipeline --pipeline-splits auto --batch-size 4"
        run = self.train(f"{line} {layout} --group-size 2 --shard-optimizer")
        if self.strategy.is_chief:
            self.assertLess(np.abs(weights(run) - weights(self.alone(line))).max(), 1e-5)

    @workers.extra_test
    @workers.on(2)
    def test_every_stage_keeps_whole_checkpoints_that_the_commands_read(self):
        stages = "--shards 2 --pipeline --pipeline-splits auto"
        run = self.train(f"{SAME} --iterations 3 {stages} --ckpt-all-instances")
        if self.strategy.is_chief:
            self.assertAllEqual(weights(run / "rank-1", "ckpt-3"), weights(run))
            self.command("average", f"--restore-path {run} --mode mean --filename {run}/mean")
            ends = weights(run, "ckpt-0"), weights(run, "ckpt-3")
            self.assertAllClose(weights(run, "mean"), np.mean(ends, 0))
            self.alone(f"{SAME} --iterations 1 --init-path {run}", "next")
            self.assertAllEqual(weights(run.with_name("next"), "ckpt-0"), weights(run))

    @workers.extra_test
    @workers.on(2)
    def test_a_pipeline_resumes_on_one_worker_with_recomputation(self):
        """With dropout, batch norm and mixing, so that every kind of state must carry over."""
        line = f"{SAME} --mixup-alpha 1 --gradient-accumulation-count 45 --epochs 2"
        run = self.train(
            f"{line} --shards 2 --pipeline --pipeline-splits auto --pipeline-schedule zero_bubble"
        )
        if self.strategy.is_chief:
            expected, scores = weights(run), rows(run / "validation.csv")
            for name in ("ckpt-7.npz", "model.keras"):
                (run / name).unlink()
            self.alone(
                f"--restore-path {run} --shards 1 --no-pipeline --enable-recomputation", "run"
            )
            self.assertIn("ckpt-3.npz", self.output)
            self.assertLess(np.abs(weights(run) - expected).max(), 1e-4)
            self.assertNear(
                float(rows(run / "validation.csv")[-1]["val_loss"]),
                float(scores[-1]["val_loss"]),
                1e-4,
            )

    @shows("pipeline_schedule", "enable_recomputation")
    @parameterized.parameters(
        ("--shards 2 --pipeline-splits a/b", (2, 4, "1f1b", ["a_b"], 1), False),
        (
            "--shards 2 --pipeline-splits auto --pipeline-schedule GROUPED",
            (2, 4, "gpipe", None, 1),
            False,
        ),
        (
            "--shards 2 --pipeline-splits auto --pipeline-schedule virtual_stages",
            (2, 4, "interleaved", None, 2),
            False,
        ),
        (
            "--pipeline-splits a b --pipeline-schedule Sequential",
            (1, 4, "sequential", ["a", "b"], 3),
            False,
        ),
        (
            "--no-pipeline --enable-recomputation --pipeline-splits a",
            (1, 1, "sequential", ["a"], 2),
            True,
        ),
    )
    def test_what_the_library_is_asked_for(self, line, expected, recompute):
        with mock.patch.object(tfdist, "PipelineStrategy", create=True) as made:
            Layout(parse(f"--pipeline --gradient-accumulation-count 4 {line}")).strategy()
        self.assertEqual(
            (made.call_args.args, made.call_args.kwargs["recompute"]), (expected, recompute)
        )

    @parameterized.parameters(
        ("", "DataParallelStrategy"),
        ("--algorithm local_sgd", "DataParallelStrategy"),
        ("--group-size 2", "HierarchicalStrategy"),
    )
    def test_recomputation_needs_no_pipeline(self, line, name):
        with mock.patch.object(tfdist, name, create=True) as made:
            Layout(parse(f"--replicas 2 --enable-recomputation {line}")).strategy()
        self.assertTrue(made.call_args.kwargs["recompute"])

    @parameterized.parameters(
        ("--shards 3 --pipeline-splits relu1", "takes 2 --pipeline-splits, not 1"),
        ("--pipeline-splits relu9", "No piece can start at relu9"),
        ("--pipeline-splits relu2 relu1", "in network order"),
    )
    def test_wrong_splits_are_told_the_right_ones(self, line, message):
        error = self.command("train", f"--pipeline {line} --dry-run --no-logs", 2)
        self.assertRegex(error, f"{message}.* dense1 norm1 relu1 ")
