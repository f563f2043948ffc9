"""H4, H9 and H10: checkpoints of distributed state, and `tfdist.checkpoint.save` and `load`."""

import contextlib
import errno
import json
import os
import shutil
import threading
import tracemalloc
import zipfile
from pathlib import Path
from unittest import mock

import keras
import ml_dtypes
import numpy as np
import safetensors.numpy
from absl.testing import parameterized

import tfdist
from tests.support import commands, oracle, workers
from tests.support.workers import extra
from tfdist.callbacks import Checkpoint
from tfdist.checkpoint import file, folder, load, manifest, save, shards, state, writing
from tfdist.checkpoint.saving import Saving
from tfdist.errors import StorageError, UsageError
from tfdist.optimizers import Accumulate, LocalSGD, Shard
from tfdist.runtime import cluster
from tfdist.sharding.arrays import PartialArray

FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
DATA = oracle.table(12)

#: Rank 1 dies between its shards of the second checkpoint and its receipt. When it has been
#: started again, it does not see the chief's disk.
KILLED = """
import os, signal, sys, pathlib, tfdist
from tests.support import oracle
from tfdist import files

home, strategy = pathlib.Path(sys.argv[1]), tfdist.DataParallelStrategy(sys.argv[2])
apart, fsync = home / "apart", files.fsync
os.chdir(apart if strategy.rank and apart.exists() else home)

def die(path):
    if strategy.rank and "ckpt-2." in str(path):
        apart.mkdir(), os.kill(os.getpid(), signal.SIGKILL)
    fsync(path)

files.fsync = die
with strategy.scope():
    model = oracle.compiled(oracle.network, lambda: tfdist.optimizers.Shard(oracle.sgd()))
saver = tfdist.callbacks.Checkpoint("/proc/self/cwd/run", every=1)
oracle.fit("model.fit", model, oracle.batched(oracle.table(12), 4), callbacks=[saver])
"""


def replicas():
    return tfdist.DataParallelStrategy(timeout=120)


def fsdp(size=-1, **options):
    return lambda: tfdist.MeshStrategy(fsdp=size, min_shard_size=0, timeout=120, **options)


#: A strategy, and what wraps the optimizer.
LAYOUTS = {
    "replicas": (replicas, lambda inner: inner),
    "shard": (replicas, Shard),
    "stages": (lambda: tfdist.PipelineStrategy(2, 2, timeout=120), lambda inner: inner),
    "shard and stages": (lambda: tfdist.PipelineStrategy(2, 2, timeout=120), Shard),
    "fsdp": (fsdp(), lambda inner: inner),
    "fsdp and replicas": (fsdp(2), lambda inner: inner),
    "fsdp and stages": (fsdp(2, stages=2, micro_batches=2), lambda inner: inner),
    "fsdp and local": (fsdp(2), lambda inner: LocalSGD(inner, 3)),
    "fsdp and window": (fsdp(2), lambda inner: Accumulate(inner, 3)),
    "tensor": (fsdp(1, tensor=2), lambda inner: inner),
    "tensor and stages": (fsdp(1, tensor=2, stages=2, micro_batches=2), lambda inner: inner),
    "tensor and local": (fsdp(1, tensor=2), lambda inner: LocalSGD(inner, 3)),
    "tensor and window": (fsdp(1, tensor=2), lambda inner: Accumulate(inner, 3)),
    "fsdp and tensor": (fsdp(2, tensor=2), lambda inner: inner),
    "fsdp, tensor and stages": (fsdp(2, tensor=2, stages=2, micro_batches=2), lambda inner: inner),
    "three slices": (fsdp(1, tensor=3), lambda inner: inner),
    "local": (replicas, lambda inner: LocalSGD(inner, 3)),
    "window": (replicas, lambda inner: Shard(Accumulate(inner, 3))),
}


def stored(model):
    """All that one device would save."""
    model.optimizer.save_own_variables(store := {})
    return model.get_weights(), [v for k, v in store.items() if k.removeprefix("inner.").isdigit()]


def train(model, batches=2):
    for _ in range(batches):
        model.train_on_batch(*DATA)
    return model


class TestCase(oracle.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.multiple(shards, RUN_BYTES=28, FILE_BYTES=100))

    def model(self, layout, build=oracle.network):
        strategy, wrap = LAYOUTS[layout]
        is_eager = not any(axis in layout for axis in ("stages", "fsdp", "tensor", "slices"))
        with strategy().scope():
            return oracle.compiled(build, lambda: wrap(oracle.sgd()), run_eagerly=is_eager)

    def place(self, disks="one disk"):
        """Through `/proc/self/cwd`, one path leads each of some workers to a folder of its own."""
        if disks == "one disk":
            return self.folder / "run"
        is_apart = self.rank == 1 or (self.rank and disks == "own disks")
        (home := self.folder / (f"host-{self.rank}" if is_apart else "")).mkdir(exist_ok=True)
        self.enter_context(contextlib.chdir(home))
        return Path("/proc/self/cwd/run")

    def entries(self):
        """Those of the chief's directory, without tokens."""
        self.everyones("the chief is done")
        names = sorted(path.name.split(".") for path in self.folder.glob("run/ckpt-*"))
        self.everyones("all have looked")
        return sorted(f"{parts[0]}.{parts[-1]}" for parts in names)


class AnyMeshTest(TestCase):
    @workers.on_each(
        (2, "shard", "stages", "one disk"),
        *extra(
            (3, "fsdp", "shard", "a mix"),
            (2, "tensor", "fsdp", "own disks"),
            (2, "replicas", "tensor", "own disks"),
            (3, "fsdp", "three slices", "a mix"),
            (4, "fsdp and tensor", "tensor and stages", "own disks"),
            (4, "tensor and stages", "fsdp and tensor", "one disk"),
            (8, "fsdp, tensor and stages", "tensor and stages", "a mix"),
            (2, "stages", "shard", "own disks"),
            (2, "fsdp", "stages", "one disk"),
            (4, "shard and stages", "fsdp and replicas", "one disk"),
            (4, "fsdp and replicas", "fsdp and stages", "a mix"),
            (4, "fsdp and stages", "shard and stages", "own disks"),
        ),
    )
    def test_h10_a_checkpoint_fits_any_mesh(self, before, after, disks):
        place, ref = self.place(disks), train(oracle.reference())
        self.assertIsNone(load(place, first := self.model(before)))
        self.assertEqual(save(place, train(first)), place / "ckpt-2.npz")
        self.assertEmpty(list(self.folder.glob("host-*/*")))
        self.assertEqual(load(place, second := self.model(after)), 2)
        self.assertIdentical(stored(second), stored(first))
        self.assertSame(stored(train(second)), stored(train(ref)))
        if self.rank == 0:
            with mock.patch.object(cluster, "detect", cluster.Cluster):
                load(place / "ckpt-2.npz", alone := self.model("replicas"))
                self.assertSame(stored(train(alone)), stored(ref))

    @workers.on_each(
        (2, "local", "own disks"),
        (2, "window", "own disks"),
        *extra(
            (3, "window", "a mix"),
            (4, "fsdp and local", "a mix"),
            (4, "fsdp and window", "one disk"),
            (4, "tensor and local", "a mix"),
            (4, "tensor and window", "one disk"),
        ),
    )
    def test_what_each_worker_has_of_its_own_comes_back(self, layout, disks):
        def noisy():
            return oracle.network(keras.layers.Dropout(0.3), keras.layers.BatchNormalization())

        save(place := self.place(disks), first := train(self.model(layout, noisy), 4), step=7)
        self.assertEqual(load(place, second := self.model(layout, noisy)), 7)
        self.assertSame(stored(train(second, 3)), stored(train(first, 3)))

    @workers.on_each((2, "model.fit"), *extra((3, "tfdist.fit")))
    def test_e3_a_fully_sharded_job_resumes_exactly(self, loop):
        def gained():  # one element, so only the first worker has a shard
            return oracle.network(keras.layers.Dropout(0.3), keras.layers.PReLU(shared_axes=[1]))

        def fit(name, epochs):
            model, saver = self.model("fsdp", gained), Checkpoint(self.folder / name)
            data = oracle.batched(DATA, 6)
            oracle.fit(loop, model, data, updates=2, epochs=epochs, callbacks=[saver])
            return stored(model)

        fit("stopped", 1)
        self.assertIdentical(fit("stopped", 2), fit("undisturbed", 2))

    @workers.on(2)
    def test_h4_a_worker_writes_and_reads_only_its_share(self):
        def wide():
            layers = (keras.layers.Dense(256) for _ in range(32))
            return oracle.network(*layers)

        def peak(action):
            """Above what stays, since a variable may take over the array that it is given."""
            tracemalloc.start()
            try:
                action()
                now, most = tracemalloc.get_traced_memory()
                return most - now
            finally:
                tracemalloc.stop()

        class Sink(dict):
            def __setitem__(self, key, value):
                pass

        model, place = train(self.model("shard", wide), 1), self.place()
        size = 4 * model.count_params()
        with mock.patch.multiple(shards, RUN_BYTES=1 << 14, FILE_BYTES=1 << 16):
            self.assertLess(peak(lambda: save(place, model)), size / 4)
        mine = place.glob(f"*.shards/rank-{self.rank}.*")
        self.assertNear(sum(path.stat().st_size for path in mine) / size, 0.5, 0.05)
        with mock.patch.object(
            file.Reader, "read", autospec=True, side_effect=file.Reader.read
        ) as read:
            self.assertLess(peak(lambda: load(place, model)), size / 4)
        elements = sum(len(call.args[2]) for call in read.call_args_list)
        self.assertNear(elements / model.count_params(), 1.5, 0.01)  # the weights, and half a slot
        with mock.patch("tfdist.comm.buckets.DEFAULT_BUCKET_BYTES", 1 << 16):
            self.assertLess(peak(lambda: model.optimizer.save_own_variables(Sink())), size / 4)


class WholeOrAbsentTest(TestCase):
    def failing(self, rank):
        fails = mock.patch.object(Path, "write_bytes", side_effect=FULL)
        return fails if self.rank == rank else contextlib.nullcontext()

    @workers.on_each((2, 1, "one disk"), (2, 0, "own disks"), *extra((3, 0, "one disk")))
    def test_h9_a_failed_write_spares_the_earlier_checkpoint(self, rank, disks):
        model, place = train(self.model("shard")), self.place(disks)
        save(place, model, step=1)
        before = stored(model)
        for step in (1, 2):
            with self.failing(rank), self.assertRaisesRegex(UsageError, FULL.strerror):
                save(place, train(model, 1), step=step, keep=1)
        self.assertEqual(self.entries(), ["ckpt-1.npz", "ckpt-1.shards"])
        self.assertEqual(load(place, model), 1)
        self.assertIdentical(stored(model), before)

    @workers.on(2)
    def test_h9_a_failed_write_ends_fit_on_all_workers(self):
        with self.failing(1), self.assertRaisesRegex(UsageError, FULL.strerror):
            saver = Checkpoint(self.place(), every=1)
            self.model("shard").fit(*DATA, batch_size=4, verbose=0, callbacks=[saver])
        self.assertEmpty(self.entries())

    @workers.on(2)
    def test_h9_training_goes_on_during_a_write_that_a_worker_never_ends(self):
        model, place, may_write = train(self.model("shard")), self.place(), threading.Event()
        before, write = stored(model), shards.write

        def late(*args):
            may_write.wait(60)
            write(*args)

        def saving():
            return Saving(model, None if self.rank else place, None, None)

        with mock.patch.object(shards, "write", late), saving() as slow:
            slow.save(lambda: state.capture(model, 1))
            train(model)
            self.assertEqual(self.entries(), ["ckpt-1.shards"])
            may_write.set()
        with (
            mock.patch.object(shards, "write", write if self.rank == 0 else lambda *_: None),
            mock.patch.object(writing, "_GRACE_SECONDS", 0.1),
            self.assertRaises(ZeroDivisionError),
            saving() as broken,
        ):
            broken.save(lambda: state.capture(model, 2))
            raise ZeroDivisionError
        self.assertEqual(self.entries(), ["ckpt-1.npz", "ckpt-1.shards"])
        load(place, model)
        self.assertIdentical(stored(model), before)

    @workers.on(2)
    def test_h9_damage_is_passed_over_and_no_shards_are_left_behind(self):
        model, place = train(self.model("shard")), self.place()
        for step in (0, 1, 2, 2):
            save(place, model, step=step, keep=3)
        before = stored(model)
        save(place, train(model), step=3)
        if self.rank == 0:
            (place / "ckpt-0.npz").rename(place / "best.npz")
            (place / "ckpt-9.01234567.shards").mkdir()  # as a killed job leaves it
            next(place.glob("ckpt-3.*/rank-1.0.safetensors")).unlink()
        self.assertEqual(load(place, model), 2)
        self.assertIdentical(stored(model), before)
        with self.assertRaisesRegex(UsageError, "rank-1.0.safetensors is missing"):
            load(place / "ckpt-3.npz", model)
        save(place, model, step=4, keep=1)
        self.assertEqual(self.entries(), ["ckpt-0.shards", "ckpt-4.npz", "ckpt-4.shards"])
        self.assertEqual(load(place / "best.npz", model), 0)

    @workers.extra_test
    def test_h9_a_worker_is_killed_in_mid_save_on_mpi(self):
        self.assertSurvivesKill("mpi")

    @workers.extra_test
    def test_h9_a_worker_is_killed_in_mid_save_on_tensorflow(self):
        self.assertSurvivesKill("tensorflow")

    def assertSurvivesKill(self, transport):
        (script := self.folder / "job.py").write_text(KILLED)
        launch = "-m", "tfdist.launch", "--nproc", "2", "--max-restarts", "1", script
        done = commands.python(*launch, self.folder, transport, env={"PYTHONPATH": commands.ROOT})
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stdout + done.stderr, "Resuming from .*ckpt-1.npz")
        self.assertLen(list(self.folder.glob("run/*.shards")), 3)
        ref = oracle.reference()
        oracle.fit("model.fit", ref, oracle.batched(DATA, 4))
        self.assertSame(file.read(self.folder / "run/ckpt-3.npz").weights, ref.get_weights())

    @workers.on(1)
    def test_refusals(self):
        place = self.place()
        with self.assertRaisesRegex(UsageError, "one of tfdist's strategies"):
            save(place, oracle.reference())
        with self.assertRaisesRegex(UsageError, "`step` must be"):
            save(place, model := self.model("replicas"), step=-1)
        save(place, train(model))
        with self.assertRaisesRegex(UsageError, "state of SGD .* has Lion"):
            load(place, self.distributed(optimizer=keras.optimizers.Lion))
        with self.strategy.scope():
            load(place, bare := oracle.network())
        self.assertIdentical(bare.get_weights(), model.get_weights())


class FilesTest(TestCase):
    def write(self, whole):
        """As two workers would, of which the second may have nothing."""
        flat, target = whole.reshape(-1), folder.new_shards(self.folder, 1)
        for rank, (start, stop) in enumerate([(0, min(4, flat.size)), (4, flat.size)]):
            runs = [(shards.Span(0, start, stop), flat[start:stop])] * (start < stop)
            shards.write(target, rank, runs)
        checkpoint = file.Checkpoint(1, ["w"], [PartialArray(whole.shape, whole.dtype)])
        folder.save(checkpoint, self.folder, written=shards.collect(target, [0, 1]))
        return self.folder / "ckpt-1.npz", target

    @parameterized.parameters("bool", "int8", "float32", "complex128", ml_dtypes.bfloat16)
    def test_dtypes_scalars_and_empty_arrays(self, dtype):
        for shape in ((2, 3), (), (0, 3)):
            whole = (np.arange(np.prod(shape)) % 3).reshape(shape).astype(dtype)
            path, _ = self.write(whole)
            file.write(
                file.Checkpoint(1, ["w"], [whole.T.copy().T]), plain := self.folder / "a.npz"
            )
            for each in (path, plain):
                (got,) = file.read(each).weights
                self.assertEqual((got.dtype, got.shape), (whole.dtype, shape))
                self.assertEqual(got.tobytes(), whole.tobytes())
                if whole.size > 1:
                    row = file.Reader(each).checkpoint.weights[0][1]
                    self.assertEqual(np.asarray(row).tobytes(), whole[1].tobytes())

    def test_every_changed_byte_of_a_shard_is_noticed_or_harmless(self):
        path, target = self.write(whole := np.arange(6.0))
        shard = target / "rank-1.0.safetensors"
        self.assertAllEqual(safetensors.numpy.load_file(shard)["0[4:6]"], [4, 5])
        data = shard.read_bytes()
        for index in range(len(data)):
            flipped = data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]
            for changed in (flipped, data[:index]):
                shard.write_bytes(changed)
                with contextlib.suppress(file.DamagedCheckpoint):
                    self.assertAllEqual(file.read(path).weights[0], whole)
                    self.assertLess(index, len(data) - 16)

    def test_e10_a_failed_read_of_a_shard_is_not_taken_for_damage(self):
        self.write(np.arange(6.0))
        with (
            mock.patch.object(Path, "open", side_effect=OSError(errno.EIO, "I/O error")),
            self.assertRaisesRegex(StorageError, "EIO"),
        ):
            folder.latest(self.folder)

    def test_a_foreign_manifest_is_refused(self):
        path, target = self.write(np.arange(6.0))
        outside = Path(shutil.copytree(target, self.folder / "other" / target.name))
        (self.folder / "link").symlink_to(outside)
        (target / "link").symlink_to(outside / "rank-0.0.safetensors")
        with zipfile.ZipFile(path) as archive:
            text = archive.read(manifest.NAME).decode()
        changes = [
            (target.name, str(outside), "outside its folder"),
            (target.name, "link", "outside its folder"),
            ("rank-0.0", f"../other/{target.name}/rank-0.0", "outside its folder"),
            ("rank-0.0.safetensors", "link", "outside its folder"),
            ('"start": 4', '"start": 3', "do not cover"),
            ('"stop": 6', '"stop": 5', "do not cover"),
            ('"shape": [6]', f'"shape": [{10**15}]', "do not cover"),
            ("float64", "object", "numeric dtype"),
            (text, json.dumps({"format": 3}), "damaged, or no checkpoint"),
        ]
        for old, new, message in changes:
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr(manifest.NAME, text.replace(old, new))
            with self.assertRaisesRegex(file.DamagedCheckpoint, message):
                file.read(path)
        with (
            mock.patch.object(manifest, "MAX_BYTES", 5),
            self.assertRaisesRegex(file.DamagedCheckpoint, "limit of 5 bytes"),
        ):
            file.read(path)

    def test_reading_needs_no_tensorflow(self):
        program = "import sys, tfdist.checkpoint.average, tfdist.checkpoint.folder"
        done = commands.python("-c", f"{program}; print(*sys.modules)")
        self.assertEqual({"safetensors", "tensorflow"} & set(done.stdout.split()), {"safetensors"})
