"""The launcher, with real processes that do not load TensorFlow."""

import ast
import json
import os
import signal
import socket
from pathlib import Path

from absl.testing import parameterized

from tests.support import commands, workers
from tfdist.runtime.launch import cores
from tfdist.runtime.process import ChildProcess

JOIN = """
import json, os, signal, subprocess, sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
world.Barrier()
from tfdist.runtime.launch import segments
segments.unlink_own()  # as tfdist does: these workers are going to be killed
rank = world.rank
"""

WAIT = """
helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
world.Barrier()
print("ready")
time.sleep(200)
"""


class LaunchTest(workers.TestCase):
    def launch(self, body, *arguments, size=2):
        script = self.folder / "a script.py"
        script.write_text(JOIN + body)
        return commands.started("-m", "tfdist.launch", "--nproc", size, script, *arguments)

    def test_workers_get_their_arguments_cores_and_tags(self):
        arguments = ["a b", ":", "$HOME;", "--nproc", "9", "-m", "", "é'\""]
        body = (
            "threads = os.environ['TF_NUM_INTRAOP_THREADS']\n"
            "cores = sorted(os.sched_getaffinity(0))\n"
            "print(json.dumps([world.allreduce(rank), sys.argv[1:], cores, threads]))\n"
            "print('no newline', end='', file=sys.stderr)"
        )
        with self.launch(body, *arguments) as job:
            done = commands.finish(job)
        self.assertEqual(done.returncode, 0, done.stderr)
        cpus, threads = cores.plan(cores.available(), 2)
        for rank, line in enumerate(sorted(done.stdout.splitlines())):
            expected = [1, arguments, cpus[rank], str(threads)]
            self.assertEqual(line, f"[{rank}] {json.dumps(expected)}")
        self.assertCountEqual(done.stderr.splitlines(), ["[0] no newline", "[1] no newline"])

    def test_the_tests_do_not_pass_on_ignored_or_blocked_signals(self):
        child = "import signal as s; print(*map(s.getsignal, (1, 3, 15, 17)), s.getsignal(2) == 1)"
        child += "; print(*s.pthread_sigmask(s.SIG_BLOCK, []))"
        tests = (
            "import signal, subprocess, sys, tests.conftest\n"
            "signal.raise_signal(signal.SIGHUP)\n"
            f"subprocess.run([sys.executable, '-c', {child!r}], timeout=60)"
        )

        def as_in_the_background():
            for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGCHLD"):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])

        done = commands.python("-c", tests, preexec_fn=as_in_the_background)
        self.assertEqual((done.returncode, done.stdout), (0, "0 0 0 0 False\n\n"), done.stderr)

    def test_a_module(self):
        done = commands.python(
            "-m", "tfdist.launch", "--nproc", 3, "-m", "mpi4py.bench", "helloworld"
        )
        self.assertEqual((done.returncode, done.stdout.count("of 3 on")), (0, 3))

    @parameterized.parameters(
        ("os._exit(7)", 7, "rank 1 exited with status 7"),
        *workers.extra(
            ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was killed by signal 9"),
            ("world.Abort(3)", None, "tfdist: rank"),
        ),
    )
    def test_a_failing_worker_ends_the_job(self, failure, status, message):
        with self.launch(
            f"print(os.getpid())\nworld.Barrier()\nif rank: {failure}\ntime.sleep(200)"
        ) as job:
            done = commands.finish(job)
        self.assertNotEqual(done.returncode, 0)
        self.assertIn(status, (None, done.returncode))
        self.assertIn(message, done.stderr)
        pids = [line.split()[1] for line in done.stdout.splitlines()]
        self.assertLen(pids, 2)
        commands.wait_until(lambda: not any(map(commands.is_running, pids)), seconds=10)

    def test_last_words_arrive_once_if_mpi_ends_the_job_before_they_are_read(self):
        body = (
            "if rank:\n"
            "    os.kill(os.getppid(), signal.SIGSTOP)\n"
            "    print('last words')\n"
            "    os.kill(os.getppid(), signal.SIGINT)  # as mpiexec does\n"
            "    os.kill(os.getppid(), signal.SIGCONT)\n"
            "time.sleep(200)"
        )
        with self.launch(body) as job:
            done = commands.finish(job)
        self.assertEqual((done.returncode, done.stdout), (1, "[1] last words\n"))
        self.assertIn("rank 1 was ended by MPI", done.stderr)

    @parameterized.parameters([signal.SIGINT, *workers.extra(signal.SIGTERM, signal.SIGKILL)])
    def test_no_port_is_open_and_no_process_is_left(self, number):
        with self.launch(WAIT) as job:
            self.assertEqual([job.stdout.readline()[4:] for _ in range(2)], ["ready\n"] * 2)
            family = commands.descendants(job.pid)
            self.assertLen(family, 7)  # mpiexec, and for each rank an agent, a worker and its child
            self.assertEmpty(
                [line for pid in (job.pid, *family) for line in commands.network_sockets(pid)]
            )
            job.send_signal(number)
            done = commands.finish(job)
        commands.wait_until(lambda: not any(map(commands.is_running, family)), seconds=10)
        self.assertEqual(done.returncode, -9 if number == signal.SIGKILL else 128 + number)
        self.assertNotIn("Traceback", done.stderr)

    def test_a_second_ctrl_c_kills_workers_that_take_long_to_save(self):
        body = (
            "from tfdist.runtime.launch import events\n"
            "signal.signal(signal.SIGTERM, lambda *_: os.write(1, b'saving\\n'))\n"
            f"events.emit(saves=True)\n{WAIT}"
        )
        with self.launch(body) as job:
            for expected in ("ready\n", "saving\n"):
                self.assertEqual([job.stdout.readline()[4:] for _ in range(2)], [expected] * 2)
                job.send_signal(signal.SIGINT)
            done = commands.finish(job)
        self.assertEqual(done.returncode, 130)
        self.assertIn("Press Ctrl-C again", done.stderr)

    def test_the_check_for_ports_can_see_one(self):
        with socket.create_server(("127.0.0.1", 0)):
            self.assertNotEmpty(commands.network_sockets(os.getpid()))

    @workers.on(2)
    def test_a_worker_has_no_port_and_no_file_in_shared_memory(self):
        self.assertEmpty(commands.network_sockets(os.getpid()))
        mapped = [
            line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/" in line
        ]
        self.assertNotEmpty(mapped)
        self.assertEmpty([line for line in mapped if not line.endswith("(deleted)")])

    @parameterized.parameters(
        (["--nproc", "0", "setup.py"], "1 to 256 workers"),
        (["setup.py"], "give --nproc, --hosts"),
        (["--hosts", "a:2,b:2", "--nproc", "3", "setup.py"], "does not fit the hosts"),
        (["--hosts", "a", "--interface", "nil0", "setup.py"], "no interface 'nil0', only lo"),
        (["--hosts", "a", "--rsh", "nil", "setup.py"], "no program 'nil'"),
        (["--nproc", "2"], "name the script"),
        (["--nproc", "2", "missing.py"], "no script 'missing.py'"),
    )
    def test_bad_arguments(self, arguments, message):
        done = commands.python("-X", "importtime", "-m", "tfdist.launch", *arguments)
        self.assertEqual(done.returncode, 2)
        self.assertIn(message, done.stderr)
        self.assertNotRegex(done.stderr, "Traceback|tensorflow")

    def test_a_kill_before_the_names_are_dropped_leaves_no_shared_memory(self):
        (script := self.folder / "early.py").write_text(
            "import os, signal\nfrom mpi4py import MPI\n"
            "print(*{row.split()[-1] for row in open('/proc/self/maps') if 'shm/mpich' in row})\n"
            "MPI.COMM_WORLD.Barrier()\nos.kill(os.getpid(), signal.SIGKILL)"
        )
        words = commands.python("-m", "tfdist.launch", "-n", 2, script).stdout.split()
        names = [word for word in words if word.startswith("/dev/shm/")]
        self.assertNotEmpty(names)
        self.assertEmpty(list(filter(os.path.exists, names)))


class ChildProcessTest(workers.TestCase):
    def test_no_other_module_starts_a_process_to_supervise(self):
        package = commands.ROOT / "tfdist"
        starters = {
            path.relative_to(package).as_posix()
            for path in package.rglob("*.py")
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("Popen", ".fork"))
        }
        forks_without_exec = "runtime/elastic/spares.py"
        self.assertEqual(starters, {"runtime/process.py", forks_without_exec})

    @parameterized.parameters(True, False)
    def test_stop_kills_only_after_the_grace_period(self, new_session):
        quick = ChildProcess(["sh", "-c", "sleep 0.1; exit 3"], new_session=new_session)
        quick.stop(60)
        slow = ChildProcess(["sleep", "60"], new_session=new_session)
        slow.stop(0.05)
        self.assertEqual((quick.status, slow.status), (3, -signal.SIGKILL))

    def test_a_child_gets_its_signal_when_the_parent_is_killed(self):
        parent = (
            "from tfdist.runtime.process import ChildProcess\n"
            "shell = 'trap \"echo terminated; exit\" TERM; echo ready; '\n"
            "shell += 'for _ in $(seq 600); do sleep 0.1; done'\n"
            "ChildProcess(['sh', '-c', shell], new_session=False, parent_death_signal=15).wait(60)"
        )
        with commands.started("-c", parent) as job:
            self.assertEqual(job.stdout.readline(), "ready\n")
            job.kill()
            self.assertEqual(commands.finish(job).stdout, "terminated\n")


class WatchdogTest(workers.TestCase):
    @parameterized.parameters(
        ("dog.feed(0.2); os.kill(os.getpid(), signal.SIGSTOP)", -9, "tfdist: silent for 0.25 s\n"),
        ("dog.feed(60); os._exit(3)", 3, "tfdist: rank 1 was killed, by a signal or for lack of "),
        ("dog.feed(60); dog.disarm(); dog.feed(60)", 0, ""),
    )
    def test_what_it_reports(self, action, status, message):
        done = commands.python(
            "-c",
            "import os, signal\nfrom tfdist.runtime.control.watchdog import Watchdog\n"
            f"dog = Watchdog('silent for {{seconds}} s', 'rank 1')\n{action}",
        )
        self.assertEqual((done.returncode, bool(done.stderr)), (status, bool(message)), done.stderr)
        self.assertStartsWith(done.stderr, message)
