"""`python -m tfdist.train`, from its flags to its files."""

import contextlib
import csv
import io
import json
import os
import pty
import re
import select
import shlex
import shutil
import signal

import keras
import numpy as np
from absl.testing import parameterized
from tensorflow.python.framework.config import disable_op_determinism

from tests.support import commands, files, workers
from tfdist import data, flags
from tfdist.trainer import command, optimisers

FILES = [
    "arguments.json",
    "history.png",
    "log.txt",
    "model.keras",
    "training.csv",
    "validation.csv",
]


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def weights(run):
    return np.concatenate(
        [w.ravel() for w in keras.models.load_model(run / "model.keras").get_weights()]
    )


class TestCase(workers.TestCase):
    def train(self, line, name="run"):
        """Runs the trainer in this process, which has TensorFlow loaded already."""
        run = self.folder / name
        try:
            with contextlib.redirect_stdout(io.StringIO()) as self.output:
                self.assertEqual(command.main([*shlex.split(line), "--logs-path", str(run)]), 0)
        finally:
            keras.config.set_dtype_policy("float32")
            disable_op_determinism()
        return run


class RunTest(TestCase):
    def test_the_run_directory(self):
        run = self.train(
            "--model mlp --iterations 45 --log-freq 10 --eval-every 20 --batches-per-step 5 "
            "--gradient-accumulation-count 2 --lr-schedule constant --warmup-epochs 1 "
            "--optimiser momentum --learning-rate 0.1 --loss-scaling 256"
        )
        self.assertCountEqual(os.listdir(run), FILES)
        arguments = json.loads((run / "arguments.json").read_text())
        self.assertDictContainsSubset(
            {
                "total_batch_size": 64,
                "trainable_parameters": 9700,
                "precision": "32.32",
                "format_version": 1,
            },
            arguments,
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
        validation, held_out = rows(run / "validation.csv"), data.load("digits").validation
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
        for line in self.output.getvalue().splitlines():
            self.assertIn(line, log)
        self.assertRegex(
            log, r"step: 18, iteration: 45, epoch: 2.00, lr: 0.1, loss: \d.\d{3}, top-1 accuracy: "
        )
        self.assertStartsWith((run / "history.png").read_bytes(), b"\x89PNG")

    def test_same_answer_on_any_layout(self):
        files.write_idx_set(self.folder / "mnist")
        line = (
            f"--data-dir {self.folder}/mnist --seed 0 --model lenet --optimiser momentum "
            "--warmup-epochs 0 --iterations 20 --no-validation"
        )
        one = weights(self.train(f"{line} --learning-rate 0.02 --batch-size 48", "one"))
        half = weights(self.train(f"{line} --learning-rate 0.01 --batch-size 48", "half"))
        self.assertGreater(np.abs(one - half).max(), 1e-2)
        for name, layout in {
            "three": "--replicas 3 --batch-size 16 --transport tensorflow",
            "two": "--replicas 2 --batch-size 8 --gradient-accumulation-count 3",
        }.items():
            words = shlex.split(
                f"{line} --learning-rate 0.02 {layout} --logs-path {self.folder / name}"
            )
            done = commands.python("-m", "tfdist.train", *words)
            self.assertEqual((done.returncode, done.stderr), (0, ""))
            self.assertLess(np.abs(weights(self.folder / name) - one).max(), 1e-4)

    @parameterized.parameters(
        "--model resnet --model-size 8 --precision 16.32 --loss-scaling dynamic --optimiser adamw",
        "--model bn_mlp --precision bf16.32 --loss mse --optimiser adam",
    )
    @workers.on(2)
    def test_half_precision_learns_on_two_workers(self, line):
        run = self.train(
            f"{line} --epochs 3 --warmup-epochs 0 --lr-schedule cosine "
            "--learning-rate 0.01 --BN-decay 0.5 --seed 1"
        )
        if self.strategy.is_chief:
            self.assertGreater(float(rows(run / "validation.csv")[-1]["val_acc"]), 85)
            self.assertIn(
                "float16", keras.models.load_model(run / "model.keras").layers[-2].compute_dtype
            )
            self.assertGreater(int(rows(run / "training.csv")[-1]["bytes_sent"]), 0)

    @parameterized.parameters("SGD", "momentum", "adam", "adamw")
    def test_update_rules(self, name):
        config = flags.parse(shlex.split(f"--optimiser {name} --weight-decay 0.1 --loss-scaling 1"))
        optimizer = optimisers.build(
            config, keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
        )
        variable, w, m, v = keras.Variable([1.0, -2.0]), np.array([1.0, -2.0]), 0, 0
        for t, gradient in enumerate(np.array([[0.5, 1], [-1, 2], [0.25, 0]], "float32"), start=1):
            optimizer.apply([gradient], [variable])
            rate, g = 0.5**t, gradient + (0 if name == "adamw" else 0.1 * w)
            if name.startswith("adam"):
                m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
                step = m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.999**t)) + (name == "adamw") * 0.1 * w
            else:
                step = m = (name == "momentum") * 0.9 * m + g
            w = w - rate * step
        self.assertAllClose(variable.numpy(), w, atol=1e-4)

    def test_runs_get_names_of_their_own_and_no_logs_writes_nothing(self):
        line = "--model mlp --iterations 1 --gradient-accumulation-count 3 --no-validation"
        with contextlib.chdir(self.folder), contextlib.redirect_stdout(io.StringIO()):
            command.main(shlex.split(f"{line} --no-logs"))
            self.assertEmpty(os.listdir())
            for _ in range(2):
                command.main(shlex.split(f"{line} --log-dir 'my runs' --name-suffix '$x [b]'"))
        runs = list((self.folder / "my runs").iterdir())
        self.assertLen(runs, 2)
        for run in runs:
            self.assertRegex(run.name, r"^mlp_bs32x3a_32\.32_\$x \[b\]_v[\d.]+_[A-Z0-9]{3}$")
            self.assertEmpty(rows(run / "validation.csv"))


class CommandTest(TestCase):
    @parameterized.parameters(
        ("--batch-size 0", "--batch-size takes"),
        ("--dataset mnist --data-dir nowhere", "'nowhere' does not exist"),
        ("--data-dir mnist-cut", "train-images-idx3-ubyte.gz is truncated"),
        ("--data-dir mnist-uneven", "has 360 images, but"),
        ("--logs-path taken", "holds the results of another run"),
        ("--log-dir taken/log.txt/more", "log.txt is not a folder"),
    )
    def test_bad_input_is_reported_once(self, line, message):
        cut = (
            files.write_idx_set(self.folder / "mnist-cut", packed=True)
            / "train-images-idx3-ubyte.gz"
        )
        cut.write_bytes(cut.read_bytes()[:1000])
        uneven = files.write_idx_set(self.folder / "mnist-uneven")
        (uneven / "t10k-labels-idx1-ubyte").write_bytes(files.idx(np.zeros(9)))
        (self.folder / "taken").mkdir()
        (self.folder / "taken/log.txt").write_text("mine")
        before = sorted(self.folder.rglob("*"))
        done = commands.python(
            "-m", "tfdist.train", "--replicas", 2, *line.split(), cwd=self.folder
        )
        self.assertEqual((done.returncode, len(done.stderr.splitlines())), (2, 1), done.stderr)
        self.assertIn(message, done.stderr)
        self.assertEqual(sorted(self.folder.rglob("*")), before)
        self.assertEqual((self.folder / "taken/log.txt").read_text(), "mine")

    def test_divergence_ends_the_run_with_its_likely_causes(self):
        with (
            contextlib.redirect_stderr(io.StringIO()) as errors,
            contextlib.redirect_stdout(io.StringIO()),
        ):
            status = command.main(
                shlex.split("--model mlp --learning-rate 1e30 --no-logs --no-validation")
            )
        self.assertEqual(status, 1)
        self.assertRegex(errors.getvalue(), "^tfdist: 100 updates in a row .* learning rate .*\n$")

    def test_the_live_display_and_ctrl_c(self):
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        words = "-m", "tfdist.train", "--replicas", 2, "--epochs", 9000, "--no-logs"
        with commands.started(*words, stdout=theirs, env={"TERM": "xterm"}) as job:
            os.close(theirs)
            screen = ""
            while not re.search(r"images/s", screen):
                self.assertTrue(select.select([ours], [], [], 120)[0], screen)
                screen += os.read(ours, 4096).decode(errors="replace")
            family = commands.descendants(job.pid)
            job.send_signal(signal.SIGINT)
            done = commands.finish(job)
        self.assertRegex(screen, r"epoch \d+\.\d of 9000")
        self.assertNotIn("iteration:", screen)
        self.assertEqual((done.returncode, done.stderr), (130, "tfdist: stopped by SIGINT.\n"))
        self.assertFalse(any(map(commands.is_running, family)))

    def test_the_demo_from_a_wheel_beside_the_users_own_modules(self):
        source, site = self.folder / "source", self.folder / "site"
        shutil.copytree(
            commands.ROOT,
            source,
            symlinks=True,
            ignore=shutil.ignore_patterns(".*", "logs", "*.egg-info"),
        )
        built = commands.python("-m", "build", "--no-isolation", cwd=source)  # through the sdist
        self.assertEqual(built.returncode, 0, built.stderr)
        install = "-m", "pip", "install", "--no-deps", "--no-index", "--target", site
        commands.python(*install, *source.glob("dist/*.whl")).check_returncode()
        self.assertEqual([path.name for path in site.iterdir() if "-" not in path.name], ["tfdist"])

        (home := self.folder / "home").mkdir()
        for name in ("models.py", "flags.py"):
            (home / name).write_text("raise SystemExit('not ours')")
        options = {"cwd": home, "env": {"PYTHONPATH": str(site)}}
        where = commands.python("-c", "import tfdist.flags as f; print(f.__file__)", **options)
        self.assertStartsWith(where.stdout, str(site))
        done = commands.python("-m", "tfdist.train", "--replicas", 2, **options)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        self.assertIn("embedded digits", done.stdout)
        (run,) = (home / "logs").iterdir()
        self.assertGreaterEqual(float(rows(run / "validation.csv")[-1]["val_acc"]), 95)
