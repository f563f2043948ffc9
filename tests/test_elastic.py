"""Rules J1-J3, on this host and between network namespaces."""

import re
import shutil
import signal
from pathlib import Path

import numpy as np
from absl.testing import parameterized

from tests.support import commands, elastic, namespaces, oracle, workers
from tests.support.workers import extra
from tfdist import files
from tfdist.checkpoint import file
from tfdist.errors import UsageError


class TestCase(oracle.TestCase):
    def setUp(self):
        super().setUp()
        self.job = elastic.Job(self.folder)

    def hosts(self, count):
        """The launcher has one of its own."""
        self.net = self.enter_context(namespaces.hosts(count + 1, self.folder))
        for address in self.net.addresses:
            self.addCleanup(self.net.switch_off, address)
        return self.net.addresses[1:]

    def launch(self, *words):
        discovery = "--host-discovery", self.job.program
        started = self.net.launch(*words, hosts=discovery, **self.job.options)
        self.job.launcher = self.enter_context(started)
        return self.job.launcher

    def assertEndsAsUndisturbed(self, launcher):
        (self.folder / "hurry").touch()
        self.assertEqual(launcher.wait(200), 0, self.job.output[-3000:])
        self.assertSame(
            list(np.load(self.folder / "weights.npz").values()), elastic.fit(elastic.build())
        )
        self.assertTrue((self.folder / f"run/ckpt-{5 * elastic.EPOCHS}.npz").exists())
        self.assertNotIn("Traceback", self.job.output)


class HostsTest(TestCase):
    @parameterized.parameters([-1, *extra(1)])
    @workers.extra_test
    def test_j1_j2_the_chiefs_host_is_lost_with_its_disk_and_then_two_come(self, fsdp):
        job, (a, b, c, d) = self.job, self.hosts(4)
        job.list(a, f"{b}:2", f"{c} slots=1")
        launcher = self.launch("--min-nproc", 2, *job.worker(fsdp))
        job.trains_on(4)
        job.has_snapshots(3)
        self.net.switch_off(a)
        shutil.rmtree(self.folder / "run")
        job.wait_for(f"{a} is lost")
        self.assertGreater(job.trains_on(3), 3)
        self.net.switch_on(a)
        job.list(a, f"{b}:2", c, f"{d}:2")
        job.trains_on(6)
        job.list(f"{b}:2", c, f"{d}:2")  # which do not divide the batch
        job.trains_on(5, updates=2)
        self.assertEndsAsUndisturbed(launcher)
        commands.wait_until(lambda: not any(map(self.net.processes, (a, b, c, d))))

    @workers.extra_test
    def test_j2_the_chief_freezes_another_is_lost_during_a_change_and_all_are_replaced(self):
        job, (a, b, c, d) = self.job, self.hosts(4)
        job.list(a, b, c)
        launcher = self.launch(*job.worker(-1))
        job.has_snapshots(3)
        self.net.switch_off(a, signal.SIGSTOP)  # which keeps the chief's lock
        job.trains_on(2)
        job.list(c)
        job.wait_for("the hosts have changed")
        self.net.switch_off(b)
        self.assertGreater(job.trains_on(1), 1)
        job.list(d)
        job.wait_for(f"starting 1 worker on {d}")
        self.assertGreater(job.trains_on(1), 2)
        self.assertEndsAsUndisturbed(launcher)

    @workers.extra_test
    def test_j3_the_last_snapshot_is_saved_when_too_few_survive(self):
        job, (a, b) = self.job, self.hosts(2)
        job.list(a, b)
        launcher = self.launch("--min-nproc", 2, "--elastic-timeout", 20, *job.worker(-1))
        job.has_snapshots(3)
        self.net.switch_off(a)
        shutil.rmtree(self.folder / "run")
        job.wait_for(f"the latest state is now among the checkpoints, as {b} sees them")
        self.assertEqual(launcher.wait(30), 1)
        job.list(b)
        launcher = self.launch(*job.worker())
        self.assertGreater(job.trains_on(1), 3)
        self.assertEndsAsUndisturbed(launcher)

    @workers.extra_test
    def test_j3_a_newcomer_that_fails_does_not_cost_the_job_its_only_state(self):
        job, (a, b) = self.job, self.hosts(2)
        (self.folder / "no-link").touch()
        job.list(a)
        launcher = self.launch(*job.worker())
        job.has_snapshots(3)
        job.list(a, b)
        job.wait_for(f"{b} has failed 2 times in a row, and is set aside")
        self.assertGreater(job.trains_on(1), 3)
        (self.folder / "hurry").touch()
        self.assertEqual(launcher.wait(200), 0, job.output[-3000:])

    @workers.extra_test
    def test_j3_a_host_that_fails_is_set_aside_and_too_few_are_a_wait_and_then_an_error(self):
        job, (a, b, c) = self.job, self.hosts(3)
        (self.folder / f"{b}.broken").touch()
        job.list(a, b, c)
        launcher = self.launch("--min-nproc", 2, "--elastic-timeout", 30, *job.worker())
        job.wait_for(f"{b} has failed 2 times in a row, and is set aside")
        job.trains_on(2)
        job.list(a, b)
        saved = job.wait_for(r"saved after (\d+) updates")[1]
        job.wait_for(rf"fewer than 2 workers \(set aside: {b}\). It waits for up to 30 s")
        self.assertEqual(launcher.wait(90), 1)
        self.assertEqual(
            file.verified(self.folder / f"run/ckpt-{saved}.npz").checkpoint.iteration, int(saved)
        )


class LockTest(oracle.TestCase):
    def test_only_another_attempt_of_the_same_job_takes_the_lock_over(self):
        with files.holding(self.folder, "job:0"):
            for other in (None, "job:0", "other:1"):
                with self.assertRaisesRegex(UsageError, "Another job"):
                    self.enter_context(files.holding(self.folder, other))
            self.enter_context(files.holding(self.folder, "job:1"))
        with self.assertRaisesRegex(UsageError, "Another job"):
            self.enter_context(files.holding(self.folder))


class OneHostTest(TestCase):
    def launch(self, *words):
        started = commands.started("-m", "tfdist.launch", *words, **self.job.options)
        self.job.launcher = self.enter_context(started)
        return self.job.launcher

    def test_slots_come_and_go_and_a_bad_answer_changes_nothing(self):
        job = self.job
        job.list("\ufefflocalhost:2  # ours\r")
        launcher = self.launch("--host-discovery", job.program, *job.worker())
        job.trains_on(2)
        job.list("<html>")
        job.wait_for("hosts stay as they are. Line 1 of its output has '<html>'")
        (self.folder / "hosts").unlink()
        job.wait_for("hosts stay as they are. .* exited with status 1")
        job.list("localhost")
        saved = int(job.wait_for(r"saved after (\d+) updates")[1])
        self.assertEqual(job.trains_on(1), saved + 1)
        processes = commands.descendants(launcher.pid)
        lines = "".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in processes[:1])
        memory = Path(re.findall(r"/dev/shm/tfdist-\w+", lines)[0])
        self.assertEndsAsUndisturbed(launcher)
        self.assertFalse(memory.exists())
        self.assertLen(re.findall("starting", job.output), 2)
        commands.wait_until(lambda: not any(map(commands.is_running, processes)))

    @parameterized.parameters(
        ("--nproc 2 --min-nproc 3", "more than the 2 workers"),
        ("--nproc 2 --min-nproc 0", "at least 1"),
        ("--min-nproc 1", "give --nproc"),
        ("--host-discovery nothing", "no program 'nothing'"),
        ("--nproc 2 --elastic-timeout 5", "needs --min-nproc"),
        ("--nproc 2 --min-nproc 1 --max-restarts 1", "restarts by itself"),
    )
    def test_bad_options(self, line, message):
        done = commands.python("-m", "tfdist.launch", *line.split(), "-m", "this")
        self.assertEqual(done.returncode, 2)
        self.assertIn(message, done.stderr)
        self.assertNotIn("Traceback", done.stderr)

    @workers.extra_test
    def test_the_trainer_keeps_its_global_batch_and_loses_its_run_directory(self):
        job, run = self.job, self.folder / "run"
        line = "--model mlp --seed 1 --warmup-epochs 0 --no-validation --learning-rate 0.002"
        line += " --lr-schedule constant --log-freq 10 --epochs-per-ckpt 100"
        train = "-m", "tfdist.train", *line.split()
        for name, updates in (("run", 10), ("alone", 900)):
            more = "--logs-path", self.folder / name, "--batch-size", 20, "--iterations", updates
            commands.python(*train, *more).check_returncode()
        job.list("localhost:3")
        own = "--replicas 2 --min-replicas 1 --batch-size 10 --fsdp 2 --min-shard-size 0"
        resume = *train, "--restore-path", run, "--iterations", 900, *own.split()
        launcher = self.launch("--host-discovery", job.program, *resume)
        job.has_snapshots(11)
        job.list("localhost:2")
        job.wait_for("starting 2 workers")
        shutil.rmtree(run)
        self.assertEqual(launcher.wait(200), 0, job.output[-3000:])
        self.assertRegex(job.output, "Resuming from /dev/shm/")
        ours, theirs = (file.read(self.folder / name / "ckpt-900.npz") for name in ("run", "alone"))
        self.assertAllClose(ours.weights, theirs.weights, atol=1e-5)
