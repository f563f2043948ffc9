"""The architecture of docs/architecture.md: imports point down only."""

import ast

from tests.support import commands, workers

LAYERS = (
    ("errors", "overrides", "attributes"),
    ("files",),
    ("runtime",),
    ("notices", "types"),
    ("internals",),
    ("graph",),
    ("micro_batch", "kernels"),
    ("comm",),
    ("sharding",),
    ("collectives",),
    ("compression",),
    ("optimizers",),
    ("engine",),
    ("parallel",),
    ("keras_compat",),
    ("strategies", "checkpoint", "pipeline"),
    ("loop", "callbacks", "verification", "planner"),
    ("models", "data"),
    ("flags",),
    ("trainer",),
    ("train", "evaluate", "average", "upload", "compare", "check", "launch", "runner"),
)
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def modules():
    """Each module's layer, path and imported names."""
    package = commands.ROOT / "tfdist"
    for top in package.iterdir():
        for path in top.rglob("*.py") if top.is_dir() else package.glob(f"{top.stem}.py"):
            names = []
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    names += [prefix + alias.name for alias in node.names]
            if top.stem != "__init__":
                yield top.stem, path, names


class LayersTest(workers.TestCase):
    def test_imports_point_down(self):
        seen = set()
        for layer, path, names in modules():
            seen.add(layer)
            for other in {name.split(".")[1] for name in names if name.startswith("tfdist.")} - {
                layer
            }:
                self.assertLess(HEIGHT[other], HEIGHT[layer], f"{path} imports {other}")
        self.assertEqual(seen, set(HEIGHT))

    def test_private_modules_are_imported_in_one_place(self):
        private = ("keras.src", "tensorflow.python", "tensorflow.compiler", "tensorflow.tsl")
        users = {
            layer for layer, _, names in modules() if any(n.startswith(private) for n in names)
        }
        self.assertEqual(users, {"internals"})

    def test_importing_the_package_loads_nothing(self):
        done = commands.python("-c", "import sys, tfdist; print(*sys.modules)")
        self.assertEmpty({"tensorflow", "keras", "mpi4py", "absl"} & set(done.stdout.split()))
