"""Whole runs on several workers."""

from unittest import mock

import keras
import numpy as np
from absl.testing import parameterized
from mlperf_logging.compliance_checker import mlp_parser

import tfdist
from tests.support import files, workers
from tests.trainer.support import TestCase, rows, shows, weights

SAME = (
    "--seed 0 --model lenet --optimiser momentum --warmup-epochs 0 --iterations 20 "
    "--no-validation --learning-rate 0.02"
)
FEW = "--iterations 2 --batch-size 2 --warmup-epochs 0 --learning-rate 0.001 --no-validation"


def dropping(shape, classes):
    layers = keras.layers.Flatten(), keras.layers.Dropout(0.5), keras.layers.Dense(classes)
    return keras.Sequential([keras.Input(shape), *layers])


class WorkersTest(TestCase):
    def written(self, write, name, **options):
        if self.strategy.is_chief:
            write(self.folder / name, **options)
        self.everyones("written")
        return self.folder / name

    @shows("seed")
    @workers.on_each(
        (2, "--batch-size 8 --gradient-accumulation-count 3 --eight-bit-io"),
        *workers.extra((3, "--batch-size 16")),
    )
    @workers.extra_test
    def test_same_answer_on_any_layout(self, layout):
        line = f"{SAME} --data-dir {self.written(files.write_cifar, 'cifar')}"
        run = self.train(f"{line} {layout}")
        if self.strategy.is_chief:
            one = weights(self.alone(f"{line} --batch-size 48"))
            self.assertLess(np.abs(weights(run) - one).max(), 1e-4)
            self.assertGreater(np.abs(weights(run, "ckpt-0") - one).max(), 1e-2)

    @shows("transport", "timeout", "max_cross_replica_buffer_size")
    def test_the_link_is_as_the_flags_say(self):
        with mock.patch.object(
            tfdist, "DataParallelStrategy", side_effect=KeyboardInterrupt, create=True
        ) as made:
            line = "--transport tensorflow --timeout 9 --max-cross-replica-buffer-size 99 --no-logs"
            self.command("train", line, 130)
        made.assert_called_once_with(
            transport="tensorflow", bucket_bytes=99, timeout=9, recompute=False
        )

    @parameterized.parameters(
        [
            "--model resnet --model-size 8 --precision 16.32 --loss-scaling dynamic --BN-span 2",
            *workers.extra(
                "--model bn_mlp --precision 16.16 --gradient-accumulation-count 2 --batch-size 16",
                "--model bn_mlp --precision bf16.32 --loss mse",
            ),
        ]
    )
    @workers.on(2)
    @workers.extra_test
    def test_half_precision_learns(self, line):
        run = self.train(
            f"{line} --optimiser adamw --epochs 3 --warmup-epochs 0 --lr-schedule cosine "
            "--learning-rate 0.01 --BN-decay 0.5 --seed 1 --ckpts-per-epoch 0"
        )
        if self.strategy.is_chief:
            self.assertGreater(float(rows(run / "validation.csv")[-1]["val_acc"]), 85)
            network = keras.models.load_model(run / "model.keras").layers[-1]
            self.assertIn("float16", network.layers[3].compute_dtype)
            self.assertEqual(network.weights[0].dtype == "float16", "16.16" in line)

    @parameterized.parameters(
        [
            "--model squeezenet",
            *workers.extra(
                "--model resnext --convolution-groups 2 --group-norm --groups 2",
                "--model efficientnet --depth-coefficient 0.01 --width-coefficient 0.1 --no-se "
                "--expand-ratio 1 --proxy-norm --optimiser LARS",
            ),
        ]
    )
    @workers.on(2)
    @workers.extra_test
    def test_each_family_trains(self, line):
        run = self.train(f"{line} {FEW} --dataset cifar-10 --synthetic-data")
        if self.strategy.is_chief:
            (row,) = rows(run / "training.csv")
            self.assertEqual(row["skipped_steps"], "0")
            self.assertBetween(float(row["loss_batch"]), 0.01, 100)
            self.assertNotAllEqual(weights(run, "ckpt-2"), weights(run, "ckpt-0"))

    @workers.extra_test
    @shows("mlperf_logging", "mlperf_organisation", "mlperf_platform")
    @workers.on(2)
    def test_lars_on_imagenet_records_with_the_log_of_mlperf(self):
        records = self.written(files.write_imagenet, "imagenet", train=8, validation=3)
        run = self.train(
            f"--config mk2_resnet50_mlperf_pod16_lars --data-dir {records} --no-pipeline "
            "--no-enable-recomputation --model-size 10 --image-size 72 --batch-size 2 "
            "--gradient-accumulation-count 1 --epochs 2 --warmup-epochs 1 --ckpts-per-epoch 0 "
            "--seed 5 --mlperf-organisation us --mlperf-platform here"
        )
        if not self.strategy.is_chief:
            return
        lines, failures = mlp_parser.parse_file(run / "result_5.txt", "1.1.0")
        self.assertEmpty(failures)
        keys, values = (
            [line.key for line in lines],
            {line.key: line.value["value"] for line in lines},
        )
        self.assertEqual(keys[:2], ["cache_clear", "init_start"])
        self.assertEqual(
            keys[keys.index("weights_initialization") + 1 :],
            f"init_stop run_start block_start {'epoch_start epoch_stop ' * 2} block_stop "
            f"block_start {'eval_start eval_stop eval_accuracy ' * 2} block_stop run_stop".split(),
        )
        expected = {
            "submission_org": "us",
            "submission_platform": "here",
            "global_batch_size": 4,
            "model_bn_span": 4,
            "eval_samples": 3,
            "opt_name": "lars",
            "lars_opt_base_learning_rate": 7.3,
            "lars_opt_end_learning_rate": 1e-4,
            "lars_opt_learning_rate_decay_steps": 2,
        }
        self.assertDictContainsSubset(expected, values)
        self.assertEqual(lines[-1].value["metadata"]["status"], "aborted")

    @shows("ckpt_all_instances", "log_all_instances", "identical_replica_seeding")
    @workers.on(2)
    @workers.extra_test
    def test_files_of_every_worker_syncs_and_shared_noise(self):
        """All rows are the same image, so two replicas with one dropout mask are as one replica."""
        line = f"--model {__name__}:dropping --dataset digits --generated-data --seed 1"
        line += " --batch-size 300 --learning-rate 0.1 --warmup-epochs 0 --no-validation"
        line += " --log-freq 1 --iterations 4"
        more = "--ckpt-all-instances --log-all-instances --identical-replica-seeding"
        run = self.train(f"{line} {more} --syncs-per-epoch 1")
        self.everyones("done")
        if self.strategy.is_chief:
            one = weights(self.alone(line))
            self.assertAllClose(weights(run), one, atol=1e-6)
            self.assertAllEqual(weights(run / "rank-1", "ckpt-4"), weights(run))
            self.assertLen(rows(run / "rank-1/training.csv"), 4)
            sent = np.diff([0] + [int(row["bytes_sent"]) for row in rows(run / "training.csv")])
            self.assertGreater(sent[2] - sent[1], 3 * one.size)
