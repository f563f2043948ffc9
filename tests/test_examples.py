"""The examples and the code in the docs, run as they are on two workers."""

import ast
import contextlib
import io
import re
import runpy

import keras
from absl.testing import parameterized

import tfdist
from tests.support import commands, oracle, workers
from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = sorted(ROOT.glob("examples/*.py"))
#: What needs KerasHub runs in tests/hub.
EXAMPLES = [path.name for path in SCRIPTS if "keras_hub" not in path.read_text()]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def runs_here(page):
    return code_of(page) and not any("keras_hub" in block for block in code_of(page))


class ExamplesTest(workers.TestCase):
    @parameterized.parameters(EXAMPLES[:1] + list(workers.extra(*EXAMPLES[1:])))
    @workers.on(2)
    def test_example_learns(self, name):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(ROOT / "examples" / name)
        if self.strategy.is_chief:
            self.assertGreater(float(output.getvalue().rpartition("\naccuracy: ")[2]), 0.95)
        else:
            self.assertEmpty(output.getvalue())

    @parameterized.parameters(str(page.relative_to(ROOT)) for page in PAGES if runs_here(page))
    @workers.on(2)
    def test_the_code_of_a_page_runs_and_keeps_the_workers_equal(self, page):
        """A page's blocks run in order, and may take `build_model`, `x` and `y` for granted."""
        x, y = oracle.table(64)
        names = {"build_model": oracle.network, "x": x, "y": y}
        with contextlib.chdir(self.folder), contextlib.redirect_stdout(io.StringIO()):
            for block in code_of(ROOT / page):
                exec(block, names)
                self.everyones("done")
        self.assertIsInstance(names["model"], keras.Model)
        self.assertSameOnAllWorkers(names["model"].get_weights())

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
                self.assertTrue((page.parent / target).exists(), f"{page.name} links to {target}")

    def test_the_messages_of_the_troubleshooting_page_exist(self):
        paths = [path for top in (ROOT / "tfdist").iterdir() for path in top.rglob("*.py")]
        paths += (ROOT / "tfdist").glob("*.py")
        nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
        texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
        quoted = re.findall(r"(?m)^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text())
        self.assertGreater(len(quoted), 20)
        self.assertEmpty([text for text in quoted if text not in texts])

    def test_the_site_builds_with_every_public_name(self):
        done = commands.python("-m", "mkdocs", "build", "--strict", "--site-dir", self.folder)
        self.assertEqual(done.returncode, 0, done.stderr)
        page = (self.folder / "api.html").read_text()
        names = [*tfdist.__all__, *tfdist.optimizers.__all__, *tfdist.callbacks.__all__]
        self.assertEmpty([name for name in set(names) - {"models"} if f".{name}" not in page])
