"""Every Python block of the manual runs, a page's blocks in order in one namespace, and so does every example."""

import linecache
import re
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))


@pytest.fixture(autouse=True)
def as_a_new_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()


def python_blocks(text):
    """The page with all else blanked, so that a traceback has the page's own line numbers."""
    lines, indent = [], None
    for line in text.splitlines():
        fence = re.fullmatch(r"( *)```(\w*)\s*", line)
        lines.append(line[indent:] if indent is not None and not fence else "")
        if fence:
            indent = len(fence[1]) if fence[2] == "python" else None
    return "\n".join(lines) + "\n"


def test_only_python_blocks_are_taken():
    page = "Text\n```python\na = 1\n```\n```text\nb\n```\n- Item\n  ```python\n  c = 2\n  ```"
    assert python_blocks(page).split("\n") == ["", "", "a = 1", "", "", "", "", "", "", "c = 2", "", ""]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, monkeypatch):
    source, file, module = python_blocks(page.read_text()), f"<{page.name}>", types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(keepends=True), file))
    exec(compile(source, file, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose):
        assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
