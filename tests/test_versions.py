"""The supported versions of Keras and TensorFlow, and the error on one that lacks a name."""

import ast
import importlib
import re
import sys
from unittest import mock

import keras
from absl.testing import parameterized

from tests.support import commands, workers
from tests.support.commands import ROOT
from tfdist.errors import UsageError
from tfdist.internals import versions

#: They look like private names, but are attributes that we add, or those of an op.
OURS = {"_class", "_compute", "_false_graph", "_fetch", "_noinline", "_true_graph", "_where"}


def private_names_in(path):
    """Those that a module imports, reads from other objects than `self`, or has in strings."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.ImportFrom(module) if module.startswith(("keras.src", "tensorflow.")):
                yield from (f"{module}.{alias.name}" for alias in node.names)
            case ast.Attribute(ast.Name("self" | "cls")):
                pass
            case ast.Attribute(attr=name) | ast.Constant(str(name)):
                yield from re.findall(r"^_(?!tfdist_)[a-z]\w*$", name)


def pinned(file):
    return dict(re.findall(r"^([\w-]+)==(\d+\.\d+)", (ROOT / file).read_text(), re.MULTILINE))


class VersionsTest(workers.TestCase):
    def test_every_private_name_is_checked(self):
        checked = {*OURS, "_rng"}  # the context has that only once a seed is set
        for path, names in versions.PRIVATE_NAMES.items():
            module = path.partition(":")[0]
            checked |= {module, path.replace(":", "."), *names.split()}
            checked |= {f"{module}.{name}" for name in names.split()}
        for path in ROOT.glob("tfdist/internals/*.py"):
            unchecked = set(private_names_in(path)) - checked
            self.assertEmpty(unchecked, f"Add these of {path.name} to `versions.PRIVATE_NAMES`")

    def test_the_range_is_that_of_the_package_and_of_the_test_environments(self):
        for name, (oldest, newest) in versions.TESTED.items():
            self.assertIn(f'"{name}>={oldest},', (ROOT / "setup.py").read_text())
            self.assertEqual(pinned("constraints-oldest.txt")[name], oldest)
            self.assertEqual(pinned("constraints.txt")[name], newest)

    @parameterized.parameters(
        ("keras.src.models.functional", lambda: _without_module("keras.src.models.functional")),
        (
            "keras.src.models.functional.Functional",
            lambda: mock.patch.dict(sys.modules, {"keras.src.models.functional": re}),
        ),
        ("keras.callbacks.BackupAndRestore._save_model", lambda: _emptied("BackupAndRestore")),
        ("keras.Sequential._functional", lambda: mock.patch("keras.Sequential", keras.Metric)),
    )
    def test_a_missing_module_class_method_or_attribute_is_named(self, name, removed):
        with (
            removed(),
            mock.patch.object(keras, "__version__", "3.99.0"),
            self.assertRaises(UsageError) as caught,
        ):
            importlib.reload(versions)
        self.assertContainsInOrder(
            ["keras 3.99.0", f"lack `{name}`. ", "keras 3.13 to 3.", "pip install"],
            str(caught.exception),
        )

    @workers.extra_test
    def test_the_check_comes_before_any_private_import(self):
        done = commands.python(
            "-c",
            "import keras.src.models.functional as f, tfdist; del f.Functional; tfdist.fit",
        )
        self.assertRegex(done.stderr.splitlines()[-1], "UsageError: .*Functional`. It is tested")


def _without_module(name):
    return mock.patch.dict(sys.modules, {name: None})


def _emptied(callback):
    return mock.patch.object(keras.callbacks, callback, keras.callbacks.Callback)
