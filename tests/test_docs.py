"""A page's Python examples run in order, as one script in an empty folder.

One that cannot run here follows a line `<!-- not run: the reason -->`, and must still parse.
"""

import ast
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(
    r"(?P<excuse><!-- not run: [^\n]+ -->\s*)?^ *```(?:python|py)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)


def script_of(text):
    """The examples to run, each on its own lines of the page, so that a traceback finds them."""
    script = ""
    for example in EXAMPLE.finditer(text):
        line = text.count("\n", 0, example.start("code"))
        if not example["excuse"]:
            script += "\n" * (line - script.count("\n")) + textwrap.dedent(example["code"])
    return script


def pages_with_examples():
    for page in PAGES:
        if script := script_of(page.read_text(encoding="utf-8")):
            marks = [pytest.mark.model] if "ibm-granite/" in script else []
            yield pytest.param(script, id=page.name, marks=marks)


def test_only_an_excused_example_is_left_out():
    page = "```python\na\n```\n<!-- not run: why -->\n\n```python\nb\n```\n  ```python\n  c\n  ```"
    assert script_of(page) == "\na" + "\n" * 8 + "c\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_parses(page):
    for example in EXAMPLE.finditer(page.read_text(encoding="utf-8")):
        ast.parse(textwrap.dedent(example["code"]))


@pytest.mark.parametrize("script", list(pages_with_examples()))
def test_the_examples_run(script, tmp_path):
    (tmp_path / "example.py").write_text(script, encoding="utf-8")
    command = [sys.executable, "example.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = EXAMPLE.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
