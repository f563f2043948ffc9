"""Whole runs on one worker."""

import contextlib
import os
import re
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.support import commands, files, workers
from tests.trainer.offline_wandb import OFFLINE, sent
from tests.trainer.support import TestCase, arguments, parse, rows, shows
from tfdist import data
from tfdist.trainer.reports import naming

FILES = (
    ".lock arguments.json checkpoint ckpt-0.npz ckpt-25.npz ckpt-45.npz class_names.json "
    "costs.csv history.png log.txt model.keras training.csv validation.csv"
)

OWN_MODEL = """
import keras

def build(shape, classes):
    first = keras.Input(shape), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()
    return keras.Sequential([*first, keras.layers.Dense(classes, "softmax")])
"""


class RunTest(TestCase):
    @shows("logs_path", "loss_scaling")
    @workers.extra_test
    def test_the_run_directory(self):
        self.no_plot.stop()
        run = self.train(
            "--model mlp --iterations 45 --log-freq 10 --eval-every 20 --batches-per-step 5 "
            "--gradient-accumulation-count 2 --lr-schedule constant --warmup-epochs 1 "
            "--optimiser momentum --learning-rate 0.1 --loss-scaling 256"
        )
        (events,) = run.glob("events.out.tfevents.*")
        self.assertCountEqual(os.listdir(run), [*FILES.split(), events.name])
        self.assertDictContainsSubset(
            {
                "total_batch_size": 64,
                "trainable_parameters": 9700,
                "precision": "32.32",
                "format_version": 1,
            },
            arguments(run),
        )
        self.assertStartsWith(
            (run / "training.csv").read_text(),
            "step,iteration,epoch,lr,loss_batch,loss_avg,train_acc_batch,train_acc_avg,it_time,"
            "img_per_sec,total_time,loss_scale,skipped_steps,bytes_sent\n2,5,",
        )
        training = rows(run / "training.csv")
        self.assertEqual([int(row["iteration"]) for row in training], [5, 10, 20, 30, 40, 45])
        self.assertAllClose(
            [float(row["lr"]) for row in training[:4]], np.array([4, 9, 19, 22]) / 220
        )
        self.assertAllClose(
            float(training[1]["loss_avg"]), np.mean([float(r["loss_batch"]) for r in training[:2]])
        )
        self.assertEqual({row["loss_scale"] for row in training}, {"256"})

        self.assertStartsWith(
            (run / "validation.csv").read_text(),
            "name,iteration,epoch,val_acc,val_time,val_size,img_per_sec,latency,val_top5,val_loss\n",
        )
        validation, held_out = rows(run / "validation.csv"), data.load("digits", None).validation
        self.assertEqual(
            [(r["iteration"], r["val_size"]) for r in validation],
            [(n, "360") for n in ("20", "40", "45")],
        )
        logits = keras.models.load_model(run / "model.keras")(held_out.images).numpy()
        places = (logits > logits[range(360), held_out.labels][:, None]).sum(axis=1)
        loss = keras.losses.sparse_categorical_crossentropy(
            held_out.labels, logits, from_logits=True
        )
        self.assertAllClose(
            [float(validation[-1][key]) for key in ("val_acc", "val_top5", "val_loss")],
            [100 * np.mean(places < 1), 100 * np.mean(places < 5), np.mean(loss)],
            atol=1e-4,
        )
        log = (run / "log.txt").read_text()
        for line in self.output.splitlines():
            self.assertIn(line, log)
        self.assertRegex(
            log, r"step: 18, iteration: 45, epoch: 2.00, lr: 0.1, loss: \d.\d{3}, top-1 accuracy: "
        )
        self.assertStartsWith((run / "history.png").read_bytes(), b"\x89PNG")

        scalars = [
            (event.step, value.simple_value)
            for event in tf.compat.v1.train.summary_iterator(str(events))
            for value in event.summary.value
            if value.tag == "validation/val_acc"
        ]
        self.assertAllClose(
            scalars, [(int(r["iteration"]), float(r["val_acc"])) for r in validation]
        )

    @workers.extra_test
    @shows("data_dir")
    def test_a_folder_of_pictures_and_the_documented_way_to_label_one(self):
        pictures = files.write_folder(self.folder / "my pictures")
        line = f"--data-dir '{pictures}' --train-with-valid-preprocessing --optimiser adam"
        line += " --learning-rate 0.01 --warmup-epochs 0 --iterations 150 --ckpts-per-epoch 0"
        (self.folder / "mine.py").write_text(OWN_MODEL)
        with contextlib.chdir(self.folder), mock.patch.object(sys, "path", sys.path[:]):
            self.train(f"{line} --model mine:build --eval-every 150", "RUN")
            self.assertGreater(float(rows(self.folder / "RUN/validation.csv")[-1]["val_acc"]), 80)
            self.train(f"{line} --model RUN/model.keras --iterations 1 --learning-rate 0", "again")
        before, after = (
            rows(self.folder / name / "validation.csv")[-1] for name in ("RUN", "again")
        )
        self.assertEqual(before["val_loss"], after["val_loss"])

        (code,) = re.findall(
            r"^```py\n(.*?)^```", (commands.ROOT / "docs/trainer.md").read_text(), re.M | re.S
        )
        picture = min(pictures.glob("train/*/*"))
        picture.rename(self.folder / "picture.png")
        done = commands.python("-c", code, cwd=self.folder)
        self.assertEqual(done.stdout.strip(), picture.parent.name, done.stderr)

    @shows("wandb", "wandb_project", "no_logs", "prefetch_depth")
    def test_without_logs_only_weights_and_biases_keeps_anything(self):
        line = (
            "--model mlp --iterations 3 --log-freq 1 --weight-avg-N 1 --no-logs --prefetch-depth 2"
        )
        home = {"HOME": str(self.folder / "wandb")}
        with (
            contextlib.chdir(self.folder),
            mock.patch.dict(os.environ, OFFLINE | home),
            mock.patch.object(
                tf.data.Dataset, "prefetch", autospec=True, side_effect=tf.data.Dataset.prefetch
            ) as prefetch,
        ):
            self.command("train", f"{line} --wandb --wandb-project ours")
        self.assertEqual(os.listdir(self.folder), ["wandb"])
        self.assertIn("validation weight_avg_N_1", self.output)
        self.assertIn(2, [call.args[1] for call in prefetch.call_args_list])
        run, entries = sent(self.folder)
        self.assertEqual((run.project, [e["iteration"] for e in entries]), ("ours", [1, 2, 3]))
        self.assertIn("total_batch_size", [item.key for item in run.config.update])

    @parameterized.parameters(("wandb", "wandb"), ("mlperf_logging", "mlperf-logging"))
    def test_a_missing_extra_stops_training_but_no_dry_run(self, module, package):
        with mock.patch.dict(sys.modules, {module: None}):
            self.assertIn(f"`pip install {package}`", self.command("train", f"--{module}", 2))
            self.train(f"--{module} --dry-run")

    @shows("compile_only", "log_dir", "name_suffix")
    def test_a_dry_run_for_several_workers_shows_their_layouts(self):
        line = "--model mlp --tensor-parallel 2 --min-shard-size 0 --dry-run --no-logs"
        self.assertRegex(self.command("train", line), r"(?s)Layout +Memory.*MeshStrategy\(tensor=2")

    @workers.extra_test
    def test_compiling_trains_nothing_and_runs_get_names_of_their_own(self):
        line = (
            f"--model mlp --log-dir '{self.folder}/my runs' --name-suffix '$x [b]' --no-validation"
        )
        self.command("train", f"{line} --dry-run")
        self.assertRegex(self.command("train", f"{line} --compile-only"), r"Compiled in \S+ s.\n$")
        runs = list((self.folder / "my runs").iterdir())
        self.assertLen(runs, 2)
        for run in runs:
            self.assertRegex(run.name, r"^mlp_bs32_32\.32_\$x \[b\]_v[\d.]+_[A-Z0-9]{3}$")
            self.assertEmpty(rows(run / "training.csv") + list(run.glob("ckpt*")))
            self.command("train", f"--dry-run --logs-path '{run}'")

    @parameterized.parameters(
        ("--replicas 2 --gradient-accumulation-count 3", "RN20_bs32x2rx3a_BN_16.16"),
        (
            "--model resnext --group-norm --pipeline --no-stochastic-rounding",
            "RNX11_bs8x1p_GN16_16.16_noSR",
        ),
        (
            "--model efficientnet --replicas 2 --gradient-accumulation-count 3",
            "EfficientNet-CIFAR_bs8x3ax2r_GN4",
        ),
    )
    def test_names(self, line, expected):
        name = naming.run_name(parse(f"--dataset cifar-10 --precision 16.16 {line}"))
        self.assertStartsWith(name, f"{expected}_v")

    @shows("dataset_benchmark")
    def test_the_input_benchmark_trains_nothing(self):
        run = self.train(
            "--dataset cifar-10 --generated-data --model mlp --batch-size 2 "
            "--epochs 2 --dataset-benchmark"
        )
        self.assertRegex(self.output, r"^The input gives [\d,]+ images a second: .* 2 x 512 ")
        self.assertFalse(run.exists())

    @shows("fp_exceptions")
    @parameterized.parameters(
        ("", "100 updates in a row .* learning rate"), ("--fp-exceptions", "Update [23] had inf")
    )
    def test_divergence_ends_the_run_with_its_likely_causes(self, more, message):
        line = (
            f"--model mlp --learning-rate 1e30 --warmup-epochs 0 --no-logs --no-validation {more}"
        )
        self.assertRegex(self.command("train", line, 1), f"^tfdist: {message}.*\n$")
