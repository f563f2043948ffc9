"""MkDocs's hooks: the README and the tutorial become pages, and links out of docs/ become text."""

import json
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_DOCS = Path(__file__).parent


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = re.sub(r"\]\((?!http|#)", "](../", (_DOCS.parent / "README.md").read_text())
    cells = json.loads((_DOCS / "tutorial.ipynb").read_text())["cells"]
    forms = {"markdown": "{}", "code": "```python\n{}\n```"}
    tutorial = [forms[cell["cell_type"]].format("".join(cell["source"])) for cell in cells]
    files.append(File.generated(config, "index.md", content=readme.replace("](../docs/", "](")))
    files.append(File.generated(config, "tutorial.md", content="\n\n".join(tutorial)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = markdown.replace("](../README.md", "](index.md").replace(
        "(tutorial.ipynb", "(tutorial.md"
    )
    return re.sub(r"\[([^\]]+)\]\(\.\./[^)]+\)", r"\1", markdown)
