"""The command line, flag files and computed defaults."""

import contextlib

from absl.testing import parameterized

from tests.support import commands, files, workers
from tests.trainer.support import parse
from tfdist import flags
from tfdist.errors import UsageError
from tfdist.flags import helptext
from tfdist.flags.config import OPTIONS


class ParserTest(workers.TestCase):
    def test_pictures_in_the_working_folder_count_only_if_it_is_named(self):
        with contextlib.chdir(files.write_folder(self.folder / "pictures")):
            self.assertEqual(parse("").data.dataset, "digits")
            self.assertEqual(parse("--data-dir .").data.dataset, "folder")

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
        ("--gradient-accumulation-count 2", "--gradient-acc 2"),
        (
            "--weight-avg-N 1 2 --seed 0",
            "--weight_avg_N=1,2 --seed 0",
            "--weight-avg-n 1, 2 --seed 0",
        ),
        ("--log-all-instances", "--log-all-instances true --ckpt-all-instances false"),
        ("--model efficientnet --model-size 4", "--model EfficientNet --model-size b4"),
        ("--dataset cifar-10 --eight-bit-io", "--dataset CIFAR10 --eight-bit"),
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
        ("--model vgg", "one of resnet, resnext"),
        ("--model resnet --model-size 9", "one of 8, 11"),
        ("--dataset imagenet --model-size 20", "on large images, .* one of 10, 14, 18"),
        ("--lars 1", "the start of several flags: --lars-eeta"),
        ("--use-relu", "only with --model efficientnet"),
        ("--generated-data", "Add --dataset"),
        ("--model resnet --batch-norm --group-norm", "contradict"),
        ("--ckpts-per-epoch 2 --epochs-per-ckpt 2", "contradict"),
        ("--syncs-per-epoch 2 --epochs-per-sync 2", "contradict"),
        ("--ckpts-per-epoch 0 --weight-avg-N 1", "needs checkpoints"),
        ("--mixup-alpha 1 --batch-size 1", "Raise --batch-size"),
        ("--BN-span 3 --replicas 3", "power of 2"),
        ("--BN-span 4 --replicas 2", "divides the replicas"),
        ("--shards 2", "needs --pipeline"),
        ("--pipeline-splits a b", "need --pipeline"),
        ("--available-memory-proportion 0.1 0.2", "takes one, or with --pipeline"),
        ("--dataset cifar-10 --image-size 64", "32"),
        ("--restore-path nowhere", "not a run directory: it does not exist"),
        ("--model lenet --model-size 8", "only with --model resnet"),
        ("--lr-schedule cosine --learning-rate-decay 0.5", "only with --lr-schedule stepped"),
        ("--learning-rate-schedule 0.5,2", "each a number from 0 to 1"),
        ("--name-suffix ../x", "without a slash"),
        ("--no-validation maybe", "true or false"),
        ("--data-dir pictures", "does not exist"),
        ("--data-dir /dev/null", "Add --dataset"),
        ("--data-dir ~no-such-user", "does not exist"),
        ("--restore-path ~no-such-user", "does not exist"),
        ("--flagfile ~no-such-user", "Cannot read"),
        (f"--data-dir {'x' * 300}", "is too long"),
        (f"--restore-path {'x/' * 3000}", "is too long"),
        ("--saturate-on-overflow --loss-scaling dynamic", "finds its level by overflowing"),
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
        ("imagenet", "resnet", "18", 4, 100, -8, 1e-4, 32, 0, False),
        ("imagenet", "resnet --optimiser momentum", "18", 4, 100, -11, 1e-4, 32, 0, False),
        ("imagenet", "resnet --optimiser LARS", "18", 4, 100, -8, 0, 32, 0, False),
        ("imagenet", "resnext", "14", 1, 100, -8, 1e-4, 32, 0, True),
        ("imagenet", "efficientnet", "B0", 4, 350, -7, 1e-5, 4, 0.1, True),
        ("imagenet", "efficientnet --optimiser momentum", "B0", 4, 350, -10, 1e-5, 4, 0.1, True),
        ("imagenet", "efficientnet --optimiser RMSprop", "B0", 4, 350, -14, 1e-5, 4, 0.1, True),
        ("imagenet", "squeezenet", None, 2, 100, -8, 1e-4, None, 0, False),
        ("cifar-10", "resnet --optimiser LARS", "20", 32, 160, -6, 0, None, 0, False),
        ("cifar-10", "resnet --group-norm", "20", 32, 160, -6, 1e-6, 16, 0, False),
        ("cifar-100", "resnext", "11", 8, 160, -6, 1e-6, None, 0, False),
        ("cifar-10", "efficientnet", "cifar", 8, 300, -6, 1e-6, 4, 0, False),
        ("cifar-10", "squeezenet", None, 128, 160, -10, 1e-6, None, 0, False),
    )
    def test_computed_defaults(self, dataset, model, *expected):
        values = parse(f"--dataset {dataset} --model {model}").values()
        values["groups"] = values["groups"] if values["group_norm"] else None
        names = "model_size batch_size epochs base_learning_rate_exponent weight_decay groups"
        names += " label_smoothing stable_norm"
        self.assertEqual([values[name] for name in names.split()], list(expected))

    @parameterized.parameters(("imagenet", "B4", 380), ("cifar-10", "B4", 32))
    def test_efficientnet_sets_the_size_of_large_images_only(self, dataset, size, side):
        config = parse(f"--dataset {dataset} --model efficientnet --model-size {size}")
        self.assertEqual(config.data.image_size, side)

    def test_zero_is_a_value(self):
        names = "base_learning_rate_exponent", "lars_weight_decay", "label_smoothing", "seed"
        line = " ".join(f"--{name} 0" for name in names)
        values = parse(f"--dataset imagenet --model efficientnet --optimiser LARS {line}").values()
        self.assertEqual([values[name] for name in names], [0, 0, 0, 0])

    @parameterized.parameters(
        ("--dataset cifar-10", "--fused-preprocessing"),
        ("--dataset imagenet --eight-bit-io", "--hostside-norm"),
        ("--dataset cifar-10 --generated-data", "--mixup-alpha 1"),
        ("--dataset cifar-10 --synthetic-data", "--latency"),
        ("--dataset mnist", "--train-with-valid-preprocessing"),
        ("--dataset mnist --model lenet", "--stable-norm"),
        ("--dataset mnist --no-logs", "--keep-ckpts 2"),
    )
    def test_an_option_that_another_cancels(self, line, cancelled):
        config = parse(f"{line} {cancelled}")
        self.assertEqual(config.values(), parse(line).values())
        self.assertStartsWith(config.notices[0], f"{cancelled.split()[0]} has no effect")

    def test_evaluation_says_what_it_has_no_use_for(self):
        config, _ = flags.parse_evaluate(["--dataset=mnist", "--epochs=3", "--optimiser=adam"])
        self.assertEqual([line.split()[0] for line in config.notices], ["--epochs", "--optimiser"])
        with self.assertRaisesRegex(UsageError, "--dry-run is only for tfdist.train"):
            flags.parse_evaluate(["--dry-run"])

    def test_a_launcher_decides_the_replicas(self):
        line = ["--replicas", "5", "--shards", "2", "--pipeline", "--dataset", "digits"]
        config = flags.parse(line, launched=6)
        self.assertEqual((config.workers.replicas, len(config.notices)), (3, 1))
        with self.assertRaisesRegex(UsageError, "3 workers, which is no multiple of --shards 2"):
            flags.parse(line, launched=3)

    def test_help_by_topic(self):
        with self.assertRaises(flags.HelpRequested) as caught:
            parse("--help lars")
        self.assertIn("--lars-eeta\n      The trust coefficient.", str(caught.exception))
        self.assertNotIn("--batch-size", str(caught.exception))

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

    @parameterized.parameters(
        ("--help", 0), *workers.extra(("--helpfull", 0), ("--replicas=2 --epohcs=1", 2))
    )
    def test_answers_come_without_tensorflow(self, line, status):
        done = commands.python("-X", "importtime", "-m", "tfdist.train", *line.split())
        self.assertEqual(done.returncode, status)
        self.assertNotRegex(done.stderr, r"\| +(tensorflow|keras)|Traceback")
        for name in OPTIONS if status == 0 else ():
            self.assertIn(f"--{name.replace('_', '-')}", done.stdout)

    def test_the_reference_in_the_docs_is_current(self):
        page = (commands.ROOT / "docs/flags.md").read_text()
        self.assertEqual(page.strip(), helptext.as_markdown(), "run `make docs`")
