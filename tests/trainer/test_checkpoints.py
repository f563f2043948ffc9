"""Checkpoints, resuming, averages, and the commands that work on a finished run."""

import dataclasses
import errno
import io
import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

from tests.support import workers
from tests.trainer.offline_wandb import OFFLINE, sent
from tests.trainer.support import TestCase, arguments, rows, shows, weights
from tfdist import data
from tfdist.checkpoint import file
from tfdist.trainer.job import Job
from tfdist.trainer.reports.run_directory import RunDirectory

#: Dropout, batch norm, augmentation by mixing, and no seed: three epochs of 7 updates.
LINE = (
    "--model bn_mlp --optimiser RMSprop --batch-size 100 --gradient-accumulation-count 2 "
    "--epochs 3 --warmup-epochs 1 --mixup-alpha 0.2 --weight-avg-N 1 --weight-avg-exp 0.25"
    " --latency"
)


class FinishedRunTest(TestCase):
    original = None

    def setUp(self):
        super().setUp()
        if not FinishedRunTest.original:
            FinishedRunTest.original = tempfile.TemporaryDirectory()
            self.command("train", f"{LINE} --logs-path {self.original.name}")
        self.run_ = Path(shutil.copytree(self.original.name, self.folder / "run"))

    @classmethod
    def tearDownClass(cls):
        cls.original.cleanup()
        super().tearDownClass()

    @shows("weight_avg_N", "weight_avg_exp", "latency")
    def test_checkpoints_and_their_averages(self):
        run = self.run_
        self.assertEqual(
            (run / "checkpoint").read_text().split(), [f"ckpt-{n}.npz" for n in (0, 7, 14, 21)]
        )
        a, b, c = (weights(run, f"ckpt-{n}") for n in (7, 14, 21))
        self.assertAllEqual(weights(run), c)
        self.assertAllClose(weights(run, "ckpt/weight_avg_N_1"), (b + c) / 2)
        self.assertAllClose(
            weights(run, "ckpt/weight_avg_exp_0.25"), (a / 4 + b * 3 / 4) / 4 + c * 3 / 4
        )
        scores = rows(run / "validation.csv")
        self.assertEqual(
            [row["name"] for row in scores],
            ["ckpt-7", "ckpt-14", "ckpt-21", "weight_avg_N_1", "weight_avg_exp_0.25"],
        )
        self.assertLen({row["val_loss"] for row in scores}, 5)
        for row in scores:
            self.assertBetween(float(row["latency"]), 1e-3, 1000 * float(row["val_time"]) + 1)

    @shows("restore_path")
    @workers.extra_test
    def test_a_resume_ends_with_the_same_bits_and_rows(self):
        run, original = self.run_, Path(self.original.name)
        (run / "ckpt-21.npz").unlink()
        (run / "ckpt-14.npz").write_bytes((run / "ckpt-14.npz").read_bytes()[:-100])
        with open(run / "training.csv", "a") as table:
            table.write("9,22,3.")
        output = self.command("train", f"--restore-path {run}")
        self.assertRegex(output, "(?s)ckpt-14.npz is damaged.*Resuming from .*ckpt-7.npz")
        for name in ("ckpt-0", "ckpt-21", "ckpt/weight_avg_N_1"):
            self.assertAllEqual(weights(run, name), weights(original, name))
        for table, columns in (
            ("training.csv", "step iteration lr loss_batch"),
            ("validation.csv", "name val_loss"),
        ):
            ours, theirs = (
                [[r[c] for c in columns.split()] for r in rows(f / table)] for f in (run, original)
            )
            self.assertEqual(ours, theirs)
        self.assertEqual(arguments(run), arguments(original))
        self.assertTrue((run / "arguments_restore.json").exists())

    def test_resumes_that_are_refused(self):
        line = f"--restore-path {self.run_}"
        self.assertIn("global batch of 200", self.command("train", f"{line} --batch-size 50", 2))
        self.assertIn("21 updates already", self.command("train", f"{line} --epochs 2", 2))
        self.assertIn("of another model", self.command("train", f"{line} --model mlp", 2))
        self.assertIn("was RMSprop", self.command("train", f"{line} --optimiser LARS", 2))
        other = "--dataset mnist --generated-data --image-size 28"
        self.assertIn("was digits", self.command("train", f"{line} {other}", 2))
        holder = RunDirectory(self.run_, arguments(self.run_), resumed_at=21)
        self.assertIn("Another job is writing", self.command("train", line, 2))
        holder.close(failed=False)
        (self.run_ / "arguments_restore.json").write_text(json.dumps({"format_version": 2}))
        self.assertIn("Upgrade tfdist", self.command("train", line, 2))

    @workers.extra_test
    def test_e8_a_renamed_class_is_refused_if_that_moves_a_label(self):
        def named(*names):
            images = data.load("digits", None)
            description = dataclasses.replace(images.description, class_names=names)
            renamed = dataclasses.replace(images, description=description)
            return mock.patch.object(data, "load", return_value=renamed)

        (self.run_ / "class_names.json").unlink()  # as in a run that has not ended
        line, before = f"--restore-path {self.run_}", sorted(self.run_.rglob("*"))
        with named(*"123456789", "zero"):
            for command in (f"train {line}", f"evaluate {line}/ckpt/weight_avg_N_1"):
                error = self.command(*command.split(" ", 1), 2)
                self.assertIn("class '1' as label 1, but it is label 0 now", error)
        self.assertEqual(sorted(self.run_.rglob("*")), before)
        with named(*"012345678", "nine"):
            output = self.command("train", f"{line} --compile-only --learning-rate 0.5")
        self.assertIn("Label 9 was class '9' in training, and is 'nine' now", output)
        self.assertRegex(output, "learning-rate was .*, and the run goes on with 0.5")

    def test_e10_a_passing_error_is_named_and_allows_a_restart(self):
        stale = OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        with (
            mock.patch.object(np.lib.format, "read_magic", side_effect=stale),
            mock.patch("tfdist.runtime.launch.events.emit") as emit,
        ):
            error = self.command("train", f"--restore-path {self.run_}", 1)
        self.assertRegex(error, r"ckpt-21.npz: .*\(ESTALE\)")
        finals = [call for call in emit.call_args_list if "final" in call.kwargs]
        self.assertEqual(finals, [mock.call(final=False)])

    def test_only_compiling_a_run_leaves_it_as_it_is(self):
        def contents():
            return {path: path.read_bytes() for path in self.run_.rglob("*") if path.is_file()}

        before = contents()
        self.command("train", f"--restore-path {self.run_} --compile-only")
        self.assertIn("another run", self.command("train", f"--logs-path {self.run_}", 2))
        self.assertEqual(contents(), before)

    def test_another_seed_must_not_hold_out_what_was_trained_on(self):
        images = dataclasses.replace(data.load("digits", None), is_split_by_seed=True)
        with mock.patch.object(data, "load", return_value=images):
            for name in ("train", "evaluate"):
                error = self.command(name, f"--restore-path {self.run_} --seed 5", 2)
                self.assertIn("Remove --seed", error)

    @shows("init_path", "variable_filter")
    @workers.extra_test
    def test_a_new_run_from_given_weights_trains_only_what_the_filter_names(self):
        line = f"--init-path {self.run_}/ckpt-7 --variable-filter fc1 norm2/beta --iterations 2"
        run = self.train(f"{line} --warmup-epochs 0 --no-validation", "tuned")
        self.assertAllEqual(weights(run, "ckpt-0"), weights(self.run_, "ckpt-7"))
        before, after = (file.read(run / f"ckpt-{n}.npz") for n in (0, 2))
        pairs = zip(before.names, before.weights, after.weights, strict=True)
        moving = [f"norm{n}/moving_{what}" for n in (1, 2) for what in ("mean", "variance")]
        self.assertCountEqual(
            [name for name, old, new in pairs if np.any(old != new)],
            ["norm2/beta", "fc1/kernel", "fc1/bias", *moving],
        )

    @shows("repeat", "inference")
    def test_evaluate(self):
        self.command(
            "evaluate", f"--restore-path {self.run_} --logs-path {self.folder}/all --batch-size 64"
        )
        scores, earlier = (
            rows(self.folder / "all/validation.csv"),
            rows(self.run_ / "validation.csv"),
        )
        self.assertEqual(
            [row["name"] for row in scores], ["ckpt-0", *(row["name"] for row in earlier)]
        )
        self.assertEqual([row["iteration"] for row in scores], ["0", "7", "14", "21", "-1", "-1"])
        for column in ("epoch", "val_acc", "val_loss", "val_size"):
            self.assertAllClose(
                *([float(r[column]) for r in table] for table in (scores[1:], earlier)), atol=1e-4
            )
        line = f"--restore-path {self.run_}/ckpt-1 --repeat 2 --inference true"
        line += f" --logs-path {self.folder}/one"
        with mock.patch.object(
            Job, "time_inference", autospec=True, side_effect=Job.time_inference
        ) as timed:
            self.command("evaluate", line)
        again = rows(self.folder / "one/validation.csv")
        self.assertEqual(
            [(r["name"], r["val_acc"]) for r in again], [("ckpt-14", earlier[1]["val_acc"])] * 2
        )
        self.assertEqual(timed.call_count, 2)
        self.assertIn(
            "names no checkpoint", self.command("evaluate", f"--restore-path {self.run_}/x", 2)
        )

    @shows("filename", "mode", "decay", "discard_last", "N")
    def test_average(self):
        line = f"--restore-path {self.run_} --filename {self.folder}/"
        start, a, b, c = (weights(self.run_, f"ckpt-{n}") for n in (0, 7, 14, 21))
        self.command("average", f"{line}mean --mode mean")
        self.assertAllClose(weights(self.folder, "mean"), (start + a + b + c) / 4)
        self.command(
            "average", f"{line}moving --mode exponential --decay 0.1 -N 2 --discard-last 1"
        )
        self.assertAllClose(weights(self.folder, "moving"), 0.1 * a + 0.9 * b)
        self.assertIn("exists", self.command("average", f"{line}mean --mode mean", 2))
        self.assertIn("--mode is required", self.command("average", f"{line}other", 2))

    @shows("base_folder", "name", "project")
    def test_upload(self):
        with mock.patch.dict(os.environ, OFFLINE | {"HOME": str(self.folder)}):
            self.command("upload", f"--base-folder {self.run_} --name mine --project ours")
        run, entries = sent(self.run_)
        self.assertEqual((run.display_name, run.project), ("mine", "ours"))
        self.assertEqual([entry["iteration"] for entry in entries], [7, 14, 21])
        scores = rows(self.run_ / "validation.csv")
        self.assertEqual(
            [e["validation/val_acc"] for e in entries], [float(r["val_acc"]) for r in scores[:3]]
        )
        self.assertContainsSubset(["training/loss_avg", "weight_avg_N_1/val_acc"], entries[-1])


class FileTest(TestCase):
    def test_a_tensor_is_put_together_from_pieces_that_cover_it(self):
        whole, path = np.arange(12.0).reshape(3, 4), self.folder / "a.npz"

        def read(*boxes):
            pieces = []
            with (
                zipfile.ZipFile(path, "w") as main,
                zipfile.ZipFile(self.folder / "a.part", "w") as other,
            ):
                for index, (row, column, height, width) in enumerate(boxes):
                    np.save(raw := io.BytesIO(), whole[row:, column:][:height, :width])
                    (other if index else main).writestr(f"{index}.npy", raw.getvalue())
                    place = {"member": f"{index}.npy", "file": "a.part" if index else None}
                    pieces.append(place | {"offset": [row, column], "extent": [height, width]})
                tensor = {"name": "w", "shape": [3, 4], "dtype": "float64", "pieces": pieces}
                manifest = {"format": 2, "iteration": 0, "weights": [tensor], "state": []}
                main.writestr("manifest.json", json.dumps(manifest | {"notes": {}}))
            return file.read(path).weights[0]

        self.assertAllEqual(read((0, 0, 1, 4), (1, 3, 2, 1), (1, 0, 2, 3)), whole)
        (self.folder / "a.part").unlink()
        with self.assertRaisesRegex(file.DamagedCheckpoint, "a.part is missing"):
            file.read(path)
        gap, overlap = [(0, 0, 2, 4)], [(0, 0, 2, 4), (1, 0, 1, 4)]
        for boxes in (gap, overlap, [(0, 0, 2, 4), (3, 0, 1, 4)]):
            with self.assertRaisesRegex(file.DamagedCheckpoint, "do not cover"):
                read(*boxes)

    def test_every_changed_byte_is_noticed_or_harmless(self):
        weight = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)
        path, state = self.folder / "a.npz", {"count": np.asarray(3)}
        file.write(file.Checkpoint(7, ["w"], [weight], state), path)
        whole, refused = path.read_bytes(), 0
        for index in range(len(whole)):
            path.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
            try:
                got = file.read(path)
            except file.DamagedCheckpoint:
                refused += 1
                continue
            self.assertEqual((got.iteration, got.names, got.state), (7, ["w"], state))
            self.assertEqual(
                (got.weights[0].dtype, got.weights[0].tolist()), (weight.dtype, weight.tolist())
            )
        self.assertGreater(refused, len(whole) / 2)
