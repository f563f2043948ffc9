"""The profile puts time where it went."""

import json
import time
from unittest import mock

import keras
import tensorflow as tf

from tests.support import oracle, workers
from tests.support.oracle import batched, fit, network, reference, table
from tfdist.callbacks import Profile, timeline
from tfdist.callbacks.timeline import Event

PAUSE_MS = 20


def paused(x, is_slow):
    def pause(x):
        time.sleep(is_slow * PAUSE_MS / 1000)
        return x

    return tf.ensure_shape(tf.numpy_function(pause, [x], x.dtype), x.shape)


class TimelineTest(workers.TestCase):
    def test_phases(self):
        def worker(arrival):
            events = [
                Event("IteratorGetNextOp::DoCompute", "", 0, 1),
                Event("while/exchange_7_1/allreduce:PyFunc", "", arrival, 12),
                Event("while/waiting_7/receive:PyFunc", "", 12, 14),
                Event("while/evaluation_clock:PyFunc", "", 15, 15),
                Event("while/exchange_7_2/allreduce:PyFunc", "", 16, 18),
                Event("while/evaluation_clock_1:PyFunc", "", 19, 19),
            ]
            return timeline.of_worker(events, [(0, 20)], 26)

        times = [timeline.milliseconds(s, 1) for s in timeline.with_waits([worker(4), worker(9)])]
        self.assertAllClose(
            [[1e6 * own[phase] for phase in timeline.PHASES] for own in times],
            [[1, 5, 3, 7, 6], [1, 10, 3, 2, 6]],
        )


class ProfileTest(oracle.TestCase):
    @workers.on(2, transports=("mpi", *workers.extra("tensorflow")))
    def test_a_slow_worker_computes_while_the_other_waits(self):
        is_slow, path = self.rank == 1, self.folder / "trace.json"

        class Slow(keras.Layer):
            def call(self, x):
                return x + 0 * tf.stop_gradient(paused(x, is_slow))

        data, profile = batched(table(32), 4), Profile(path, 4, skip=2)
        model, ref = self.distributed(lambda: network(Slow())), reference()
        with mock.patch.object(profile, "report") as report:
            fit("tfdist.fit", model, data, updates=8, steps_per_call=2, callbacks=[profile])
        fit("model.fit", ref, data)
        self.assertSameState(model, ref)
        fast, slow = profile.times
        self.assertGreater(slow["compute"], PAUSE_MS)
        self.assertGreater(min(fast["waiting"], fast["exchange"], fast["input"]), 0)
        self.assertEqual(report.call_count, self.rank == 0)
        if self.rank == 0:
            self.assertRegex(report.call_args.args[0], r"over 4 updates:\nrank +input +compute")
            events = json.loads(path.read_text())["traceEvents"]
            names = {(event["pid"], event["name"].split(":")[-1]) for event in events}
            self.assertContainsSubset({(0, "waiting"), (1, "compute"), (1, "PyFunc")}, names)

    @workers.on(1)
    def test_a_run_that_is_too_short_says_so(self):
        data = batched(table(8), 4).filter(lambda *_: True)  # only a third call finds its end
        with mock.patch.object(profile := Profile(self.folder / "t", skip=2), "report") as report:
            fit("model.fit", self.distributed(), data, callbacks=[profile])
        self.assertIn("There is no profile", report.call_args.args[0])
