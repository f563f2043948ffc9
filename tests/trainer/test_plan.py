"""The arithmetic of a run, and its learning rate."""

import math

from absl.testing import parameterized

from tests.trainer.support import TestCase, parse, shows
from tfdist.errors import UsageError
from tfdist.trainer.plan import Plan
from tfdist.trainer.schedules import LearningRate


def polynomial(end, power):
    return lambda t: t / 12 if t <= 12 else (1 - end) * (1 - (t - 12) / 88) ** power + end


def warm(decay, length=12):
    return lambda t: decay(t) * min(t / length, 1)


class PlanTest(TestCase):
    def test_arithmetic(self):
        line = "--dataset mnist --replicas 2 --gradient-accumulation-count 2 --epochs 2.5"
        plan = Plan.of(parse(f"{line} --batches-per-step 10 --warmup-epochs 0.5"), 60_000)
        self.assertEqual(
            plan, Plan(60_000, 128, 468, 1171, 2.5, 234, 2, 29, 9, 468, 468, 0, 0, None)
        )
        plan = Plan.of(parse("--iterations 10 --batch-size 100 --learning-rate 0.5"), 1000)
        self.assertEqual(plan, Plan(1000, 100, 10, 10, 1, 50, 0.5, 500, 500, 10, 10, 0, 0, None))

    def test_periods_are_at_least_one_update(self):
        line = "--batch-size 50 --logs-per-epoch 16 --ckpts-per-epoch 9 --epochs-per-sync 0.01"
        plan = Plan.of(parse(line), 100)
        periods = plan.iterations_per_log, plan.iterations_per_checkpoint, plan.iterations_per_sync
        self.assertEqual(periods, (1, 1, 1))

    @parameterized.parameters(
        ("", [10, 20, 30, 40, 50, 63]),
        ("--ckpts-per-epoch 0", []),
        ("--ckpts-per-epoch 2 --ckpt-epochs-offset 5", [50, 55, 60, 63]),
        ("--epochs-per-ckpt 2 --ckpt-epochs-offset 1", [10, 30, 50, 63]),
    )
    def test_checkpoints(self, line, expected):
        plan = Plan.of(parse(f"--batch-size 10 --epochs 6 {line}"), 105)
        self.assertEqual([t for t in range(1, 64) if plan.saves(t - 1, t)], expected)

    @parameterized.parameters(
        ("--epochs 0.001", "less than one global"),
        ("--warmup-epochs 1e308", "up to 2,147,483,647 updates"),
        ("--epochs 1e9", "up to 2,147,483,647 updates"),
        ("--batch-size 1001", "more than the 1,000"),
        ("--optimiser RMSprop --rmsprop-base-decay-exp -2", "give --rmsprop-decay"),
    )
    def test_a_run_that_cannot_be(self, line, message):
        with self.assertRaisesRegex(UsageError, message):
            Plan.of(parse(line), 1000)

    @parameterized.parameters(
        ("--epochs 6", "^$"),
        ("--epochs 5", "^The warm-up of 5 epochs takes the whole run"),
        ("--ckpts-per-epoch 4", "^A checkpoint .* 100 updates, not 25"),
        ("--epochs-per-ckpt 1 --iterations 900 --log-freq 200 --no-validation", "^A checkpoint"),
        ("--syncs-per-epoch 4", "^A sync .* 100 updates, not 25"),
        ("--ckpts-per-epoch 4 --batches-per-step 25", "^$"),
    )
    def test_notices(self, line, pattern):
        config = parse(f"--batch-size 10 {line}")
        self.assertRegex(" ".join(Plan.of(config, 1000).notices(config)), pattern)

    @shows("lr_schedule", "learning_rate_decay", "learning_rate_schedule", "lr_decay_rate")
    @shows("lr_drops", "poly_lr_decay_power", "poly_lr_end_ratio", "abs_end_learning_rate")
    @parameterized.parameters(
        ("constant", warm(lambda t: 1)),
        ("cosine", warm(lambda t: (1 + math.cos(math.pi * t / 100)) / 2)),
        ("stepped", warm(lambda t: 0.1 ** ((t > 50) + (t > 75)))),
        (
            "stepped --learning-rate-decay 0.5 --learning-rate-schedule 0.07,0.29",
            warm(lambda t: 0.5 ** ((t > 7) + (t > 29))),
        ),
        ("exponential", warm(lambda t: 0.97 ** (t * 146 // 100), 12.5)),
        (
            "exponential --lr-decay-rate 0.5 --lr-drops 3",
            warm(lambda t: 0.5 ** (t * 3 // 100), 12.5),
        ),
        ("polynomial_decay_lr --poly-lr-end-ratio 0.1", polynomial(0.1, 2)),
        (
            "polynomial_decay_lr --abs-end-learning-rate 1 --poly-lr-decay-power 0.5",
            polynomial(0.5, 0.5),
        ),
    )
    def test_schedules(self, schedule, share):
        config = parse(
            "--batch-size 10 --epochs 10 --warmup-epochs 1.25 --learning-rate 2 "
            f"--lr-schedule {schedule}"
        )
        rate = LearningRate(config.schedule, Plan.of(config, 100))
        steps = range(99, -1, -1)  # in any order, as after a resume
        self.assertAllClose([rate(t) for t in steps], [2 * share(t) for t in steps])
