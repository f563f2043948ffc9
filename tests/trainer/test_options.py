"""Every option changes something, or is one of those that are accepted with a notice."""

import functools
import importlib
import pkgutil
import re

import keras
from absl.testing import parameterized

from tests import trainer
from tests.support import workers
from tests.trainer.support import SHOWN, TestCase, parse
from tfdist.flags import commands
from tfdist.flags.config import OPTIONS
from tfdist.flags.model import DEPTHS, EFFICIENTNET_SIDES
from tfdist.flags.option import options_of
from tfdist.models.efficientnet import SIZES
from tfdist.models.resnet import BASIC, BOTTLENECK
from tfdist.trainer import dataset, network
from tfdist.trainer.plan import Plan

NOTICES = (
    "--gather-conv-output",
    "--enable-conv-dithering",
    "--internal-exchange-optimisation-target memory",
    "--num-io-tiles 32",
    "--max-reduce-many-buffer-size 216",
    "--scheduling-algorithm clustering",
)


@functools.cache
def plan(line):
    config = parse(line)
    return Plan.of(config, dataset.describe(config).train_size)


@functools.cache
def layers(line):
    config = parse(f"--precision 32.32 {line}")
    with keras.StatelessScope(initialize_variables=False):  # no weights are needed
        model = network.build(config, dataset.describe(config))
    configs = [layer.get_config() | {"name": None} for layer in model.layers]
    return re.sub(r"'shared_object_id': \d+", "", repr(configs)), [
        v.trainable for v in model.weights
    ]


RESNET = "--model resnet --model-size 8"
RESNEXT = "--model resnext --convolution-groups 2"
EFFICIENTNET = "--model efficientnet --depth-coefficient 0.01 --no-se --expand-ratio 1"

#: What is looked at, the options that it starts from, and options that must each change it.
EFFECTS = (
    (plan, "--dataset mnist", "--batch-size 8, --gradient-accumulation-count 2, --replicas 2"),
    (plan, "--dataset mnist", "--epochs 3, --iterations 3, --eval-every 3, --validation false"),
    (plan, "--dataset mnist", "--batches-per-step 3, --logs-per-epoch 3, --dataset cifar-10"),
    (plan, "--dataset mnist", "--abs-learning-rate 3, --base-learning-rate-exponent 3"),
    (plan, "--dataset mnist", "--warmup-epochs 3, --syncs-per-epoch 3, --epochs-per-sync 3"),
    (plan, "--dataset mnist", "--ckpts-per-epoch 3, --epochs-per-ckpt 3, --ckpt-epochs-offset 3"),
    (plan, "--iterations 9", "--log-freq 3"),
    (plan, "--dataset imagenet", "--dataset-percentage-to-use 50"),
    (layers, "--model mlp", "--model lenet, --precision 16.16, --variable-filter fc1"),
    (
        layers,
        f"{RESNET} --replicas 2",
        "--model-size 11, --group-norm, --BN-decay 0.5, --BN-span 2",
    ),
    (layers, f"{RESNET} --no-batch-norm", "--batch-norm, --groups 2, --stable-norm"),
    (layers, RESNEXT, "--group-dim 2, --convolution-groups 4, --widenet"),
    (layers, "--model squeezenet --dataset cifar-10", "--use-bypass"),
    (layers, EFFICIENTNET, "--width-coefficient 1, --depth-coefficient 0.3, --depth-divisor 4"),
    (layers, EFFICIENTNET, "--expand-ratio 2, --top-width 0, --no-se false, --use-relu"),
    (layers, EFFICIENTNET, "--dropout-rate 0.1, --norm-epsilon 0.1, --proxy-norm"),
    (layers, f"{EFFICIENTNET} --depth-coefficient 0.3", "--block-survival-prob 0.5"),
    (layers, f"{EFFICIENTNET} --proxy-norm", "--proxy-epsilon 0.1, --no-proxy-recompute"),
)


def name_of(words):
    return words.split()[0].removeprefix("--").replace("-", "_")


class OptionsTest(TestCase):
    @parameterized.parameters(*EFFECTS)
    @workers.extra_test
    def test_an_option_changes_what_it_should(self, observe, start, changes):
        for change in changes.split(", "):
            self.assertNotEqual(observe(f"{start} {change}"), observe(start), change)

    def test_looking_twice_shows_no_change(self):
        self.assertEqual(layers(f"{EFFICIENTNET} --seed 1"), layers(EFFICIENTNET))

    @parameterized.parameters(*NOTICES)
    def test_an_option_for_ipus_gets_a_notice(self, words):
        notice = f"{words.split()[0]} has no effect: it applies only on Graphcore's IPUs."
        self.assertEqual(parse(f"--dataset digits {words}").notices, (notice,))

    def test_no_option_is_left_out(self):
        for module in pkgutil.iter_modules(trainer.__path__):
            importlib.import_module(f"{trainer.__name__}.{module.name}")
        changes = [change for *_, changes in EFFECTS for change in changes.split(", ")]
        topics = commands.Evaluate, commands.Average, commands.Upload
        options = {*OPTIONS, *(name for topic in topics for name in options_of(topic))}
        self.assertEqual(SHOWN | set(map(name_of, (*changes, *NOTICES))), options)

    def test_the_flags_offer_every_size(self):
        for large, variant in enumerate(("cifar", "imagenet")):
            self.assertCountEqual(DEPTHS["resnet"][large], {*BASIC[variant], *BOTTLENECK[variant]})
            self.assertCountEqual(DEPTHS["resnext"][large], BOTTLENECK[variant])
        self.assertCountEqual(EFFICIENTNET_SIDES, SIZES)
