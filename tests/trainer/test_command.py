"""The trainer as a process of its own."""

import os
import pty
import re
import select
import shutil
import signal

import numpy as np
from absl.testing import parameterized

from tests.support import commands, files, workers
from tests.trainer.support import TestCase, rows


class CommandTest(TestCase):
    @parameterized.parameters(
        ("--batch-size 0", "--batch-size takes"),
        *workers.extra(
            ("--dataset mnist --data-dir nowhere", "'nowhere' does not exist"),
            ("--data-dir mnist-cut", "train-images-idx3-ubyte.gz is truncated"),
            ("--logs-path taken", "holds the results of another run"),
            ("--data-dir mnist-uneven", "has 360 images, but"),
            ("--log-dir taken/log.txt/more", "log.txt is not a folder"),
        ),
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

    @workers.extra_test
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

    @workers.extra_test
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
