"""The command line, and the arithmetic that follows from it."""

import math
import shlex

from absl.testing import parameterized

from tests.support import commands, workers
from tfdist import flags
from tfdist.errors import UsageError
from tfdist.flags import helptext
from tfdist.flags.config import OPTIONS
from tfdist.trainer.plan import Plan
from tfdist.trainer.schedules import LearningRate


def parse(line):
    return flags.parse(shlex.split(line))


class ParserTest(workers.TestCase):
    @parameterized.parameters(
        ("--batch-size 8", "--batch_size=8", "-batch_size 8", "--batch-size 4 --batch-size=8"),
        (
            "--no-validation",
            "--novalidation",
            "--no_validation",
            "--validation=false",
            "--validation 0",
        ),
        ("--no-logs", "--no_logs=true", "--nologs", "--logs=false"),
        ("--optimiser adam --abs-learning-rate 0.01", "--optimizer ADAM --learning-rate 1e-2"),
        ("--BN-decay 0.5 --dataset fashion_mnist", "--bn_decay .5 --dataset Fashion-MNIST"),
        ("--base-learning-rate-exponent -9", "--base_learning_rate_exponent=-9.0"),
    )
    def test_spellings(self, first, *others):
        self.assertNotEqual(parse(first).values(), parse("").values())
        for other in others:
            self.assertEqual(parse(other), parse(first), other)

    @parameterized.parameters(
        ("--bach-size 8", "no flag --bach-size. Did you mean --batch-size?"),
        ("--zzz", "no flag --zzz. --help lists"),
        ("--batch-size 0", "--batch-size takes a whole number from 1 .*not '0'"),
        ("--batch-size 1.5", "whole number"),
        ("--batch-size", "needs a value"),
        ("--batch-size --epochs 1", "needs a value"),
        ("--epochs nan", "a number above 0"),
        ("--loss-scaling 0.5", "at least 1, or dynamic"),
        ("--model vgg", "one of resnet, lenet"),
        ("--model resnet --model-size 9", "one of 8, 11"),
        ("--model lenet --model-size 8", "only with --model resnet"),
        ("--lr-schedule cosine --learning-rate-decay 0.5", "only with --lr-schedule stepped"),
        ("--learning-rate-schedule 0.5,2", "each a number from 0 to 1"),
        ("--name-suffix ../x", "without a slash"),
        ("--no-validation maybe", "true or false"),
        ("--data-dir pictures", "Add --dataset"),
        ("--epochs 1 2", "'2' follows no flag"),
        ("--flagfile missing", "Cannot read the flag file 'missing'"),
    )
    def test_errors(self, line, message):
        with self.assertRaisesRegex(UsageError, message):
            parse(line)

    def test_a_flag_without_effect_gets_a_notice(self):
        self.assertEqual(
            parse("--dataset digits --log-freq 5").notices,
            ("--log-freq has no effect: it applies only with --iterations.",),
        )

    @parameterized.parameters(
        "--batch_size=8\n--name_suffix=my run\n",
        "\ufeff# mine\r\n--batch-size 8  # small\r\n\r\n  --name-suffix 'my run' \r\n",
        '--batch-size 8 \\\n  --name-suffix="my run"',
        "// one line\n--batch_size=8 --name_suffix='my run'",
        "--batch_size = 8\n--name_suffix = my run # a comment",
    )
    def test_flag_files(self, text):
        for encoding in ("utf-8", "utf-16"):
            content = text.lstrip("\ufeff") if encoding == "utf-16" else text
            (self.folder / "flags").write_bytes(content.encode(encoding))
            got = flags.parse(["--flagfile", str(self.folder / "flags")])
            self.assertEqual(got, parse("--batch-size 8 --name-suffix 'my run'"))

    def test_a_flag_file_that_names_itself(self):
        (path := self.folder / "flags").write_text(f"--flagfile={self.folder}/flags")
        with self.assertRaisesRegex(UsageError, "nest more than 8 deep"):
            flags.parse([f"--flagfile={path}"])

    @parameterized.parameters(("--help", 0), ("--helpfull", 0), ("--replicas=2 --epohcs=1", 2))
    def test_answers_come_without_tensorflow(self, line, status):
        done = commands.python("-X", "importtime", "-m", "tfdist.train", *line.split())
        self.assertEqual(done.returncode, status)
        self.assertNotRegex(done.stderr, r"\| +(tensorflow|keras)|Traceback")
        for name in OPTIONS if status == 0 else ():
            self.assertIn(f"--{name.replace('_', '-')}", done.stdout)

    def test_the_reference_in_the_docs_is_current(self):
        page = (commands.ROOT / "docs/flags.md").read_text()
        self.assertEqual(page.strip(), helptext.as_markdown(), "run `make docs`")


class PlanTest(workers.TestCase):
    def test_arithmetic(self):
        line = "--dataset mnist --replicas 2 --gradient-accumulation-count 2 --epochs 2.5"
        plan = Plan.of(parse(f"{line} --batches-per-step 10 --warmup-epochs 0.5"), 60_000)
        self.assertEqual(plan, Plan(60_000, 128, 468, 1171, 234, 2.0, 29, 9, 468))
        plan = Plan.of(parse("--iterations 10 --batch-size 100 --learning-rate 0.5"), 1000)
        self.assertEqual(plan, Plan(1000, 100, 10, 10, 50, 0.5, 500, 500, 10))

    @parameterized.parameters(
        ("--epochs 0.001", "less than one global"), ("--batch-size 1001", "more than the 1,000")
    )
    def test_a_run_that_cannot_be(self, line, message):
        with self.assertRaisesRegex(UsageError, message):
            Plan.of(parse(line), 1000)

    @parameterized.parameters(
        ("constant", lambda t: 1),
        ("cosine", lambda t: (1 + math.cos(math.pi * t / 100)) / 2),
        ("stepped", lambda t: 0.1 ** ((t > 50) + (t > 75))),
        (
            "stepped --learning-rate-decay 0.5 --learning-rate-schedule 0.07,0.29",
            lambda t: 0.5 ** ((t > 7) + (t > 29)),
        ),
    )
    def test_schedules(self, schedule, decay):
        config = parse(
            "--batch-size 10 --epochs 10 --warmup-epochs 1.25 --learning-rate 2 "
            f"--lr-schedule {schedule}"
        )
        rate = LearningRate(config.schedule, Plan.of(config, 100))
        self.assertAllClose(
            [rate(t) for t in range(100)], [2 * decay(t) * min(t / 12, 1) for t in range(100)]
        )
