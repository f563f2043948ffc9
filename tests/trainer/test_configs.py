"""Configuration files, and the configurations that come with the package."""

from unittest import mock

import keras
from absl.testing import parameterized

from tests.support import workers
from tests.trainer.support import TestCase, arguments, parse, shows
from tfdist.errors import UsageError
from tfdist.trainer import network, trials
from tfdist.trainer.reports import stages

GLOBAL_BATCHES = {
    "fashion_mnist_resnet8": 128,
    "mk2_resnet8_test": 32,
    "mk2_resnet50_mlperf_pod16": 2304,
    "mk2_resnet50_mlperf_pod16_bs20": 1920,
    "mk2_resnet50_mlperf_pod64_bs20": 2560,
    "mk2_resnet50_mlperf_pod128_bs20": 2048,
    "mk2_resnet50_mlperf_pod16_lars": 1920,
    "mk2_resnet50_mlperf_pod64_lars": 2560,
    "mk2_resnet50_mlperf_pod128_lars": 3584,
    "mk2_resnet50_base": 4,
    "mk2_resnet50_gn_16ipus": 1024,
    "mk2_resnet50_gn_64ipus": 1024,
    "mk2_resnet50_bn_16ipus": 16384,
    "mk2_resnet50_bn_64ipus": 16384,
    "mk2_resnet50_bn_128ipus": 16384,
    "mk1_resnet50_16ipus": 1024,
    "mk2_resnext101_16ipus": 768,
    "mk2_efficientnet_b4_g1_16ipus": 768,
    "mk2_efficientnet_b4_g1_64ipus": 768,
    "mk2_efficientnet_b4_g16_16ipus": 800,
    "mk2_efficientnet_b4_g16_64ipus": 640,
    "mk2_efficientnet_b4_g16_64ipus_LARS": 3040,
    "easgd_mlp": 240,
    "consensus_allreduce": 10000,
    "consensus_dane": 10000,
    "consensus_admm": 10000,
    "hierarchy_lenet": 128,
}

CLEAN = """\
parent: &parent
  dataset: cifar-10
  weight_decay: 0.0001
  precision: "16.16"
  batch_size: 4
  batch_norm: true
  weight_avg_N: [1, 2]
mine:
  <<: *parent
  batch_size: 8
  BN_decay: 0.5
  validation: false
  seed: 0
"""
MEANING = (
    "--dataset cifar-10 --weight-decay 1e-4 --precision 16.16 --batch-size 8 --BN-decay 0.5 "
    "--weight-avg-N 1 2 --no-validation --seed 0"
)


class ConfigurationTest(TestCase):
    def parse(self, text, more="--config mine", encoding="utf-8"):
        (self.folder / "my.yml").write_bytes(text.encode(encoding))
        config = parse(f"--config-path {self.folder}/my.yml {more}")
        return config.values() | {"config": None, "config_path": None}

    @shows("config", "config_path")
    @parameterized.parameters(
        ("", ""),
        ("parent:", "\ufeffparent:"),
        ("\n", "\r\n"),
        ("\n", "  # why\n\n"),
        ("0.0001", "1e-4"),
        ('"16.16"', "16.16"),
        ("batch_size", "Batch-Size"),
        ("BN_decay", "bn-decay"),
        ("[1, 2]", "\n    - '1'\n    - 2"),
        ("[1, 2]", "1 2"),
        ("validation: false", "no_validation: yes"),
        ("seed: 0", "seed: 0\n  epochs:"),
        ("<<: *parent", "<<: [*parent, {weight_decay: 1}]"),
        ("parent: &", "---\nparent: &"),
    )
    def test_files_as_people_write_them(self, old, new):
        self.assertEqual(self.parse(CLEAN.replace(old, new)), parse(MEANING).values())

    def test_utf16_and_a_lone_configuration(self):
        self.assertEqual(self.parse("one: {batch_size: 8}", "", "utf-16")["batch_size"], 8)

    @parameterized.parameters(
        ("--validation", "validation", True),
        ("--group-norm", "batch_norm", False),
        ("--no-batch-norm", "group_norm", True),
        ("--weight-avg-N", "weight_avg_N", ()),
        ("--model lenet", "model_size", None),
    )
    def test_the_command_line_wins(self, line, name, value):
        self.assertEqual(self.parse(CLEAN, f"--config mine {line}")[name], value)

    def test_precedence_between_different_options(self):
        config = parse(
            "--config mk2_resnet50_mlperf_pod16 --iterations 7 "
            "--base-learning-rate-exponent 0 --ckpts-per-epoch 2"
        )
        self.assertEqual((config.training.epochs, config.schedule.abs_learning_rate), (44, 4.588))
        self.assertEqual(config.checkpoints.epochs_per_ckpt, 0)

    @parameterized.parameters(
        ("BN_decay", "BN_dekay", "Line 11 .* no option BN_dekay. Did you mean BN_decay?"),
        ("seed: 0", "Batch-size: 2", "Line 13 .* Batch-size is set twice"),
        ("mine:", "parent:", "Line 8 .* parent is defined twice"),
        ("cifar-10", "cifar-11", "Line 2 .* dataset takes one of"),
        ("seed: 0", "seed: [0]", "Line 13 .* A single value"),
        ("seed: 0", "seed: !!python/object/apply:os.getpid []", "The tag .* is not allowed"),
        ("  seed", "\tseed", "Line 13 .* not tabs"),
        ("*parent", "*nobody", "Line 9 .* undefined alias"),
        ("mine:\n  <<: *parent", "mine: &me\n  <<: *me", "in a circle"),
        ("mine:", "nine:", "no configuration 'mine'. Did you mean nine?"),
        ("parent: &", "epochs: 3\nparent: &", "Line 1 .* Indent it under a name"),
        ("[1, 2]", "[" * 5000, "nests too deeply"),
        ("[1, 2]", f"[{'1,' * 1001}]", "up to 1,000 items"),
        ("seed: 0", "#" * (1 << 20), "larger than the limit"),
        (CLEAN, "", "must map names"),
    )
    def test_bad_files_are_named(self, old, new, message):
        with self.assertRaisesRegex(UsageError, message) as caught:
            self.parse(CLEAN.replace(old, new))
        self.assertIn("my.yml", str(caught.exception))

    def test_aliases_are_not_expanded(self):
        lines = [f"c{n}: &c{n} {{<<: [{f'*c{n - 1},' * 9}]}}" for n in range(1, 40)]
        text = "\n".join(["c0: &c0 {seed: 3}", *lines])
        self.assertEqual(self.parse(text, "--config c39")["seed"], 3)


class BundledTest(TestCase):
    @shows("dry_run")
    @workers.extra_test
    def test_dry_runs(self):
        """Configurations of one network share it, to save the time of building it again."""
        built, build = {}, network.build

        def shared(config, images):
            key = config.model.model, config.model.model_size, config.model.group_dim
            if key not in built:
                with keras.StatelessScope(initialize_variables=False):
                    built[key] = build(config, images)
            return built[key]

        self.enter_context(mock.patch.object(network, "build", shared))
        self.enter_context(mock.patch.object(stages, "_draw"))
        self.enter_context(mock.patch.object(trials, "_layouts", return_value=""))
        for name in GLOBAL_BATCHES:
            run = self.train(f"--config {name} --dry-run", name)
            self.assertEqual(arguments(run)["total_batch_size"], GLOBAL_BATCHES[name])
            self.assertIn(f"Global batch:  {GLOBAL_BATCHES[name]} =", self.output)
            pieces = len(arguments(run)["pipeline_splits"]) + 1
            if pieces > 1:
                self.assertEqual(self.output.count("% of the cost"), pieces)

    def test_a_parent_has_no_splits_and_is_told_the_units(self):
        line = "--config mk2_efficientnet_b4_16ipus_base --model-size cifar --dry-run --no-logs"
        self.assertRegex(self.command("train", line, 2), "needs --pipeline-splits.* block1a/b ")
