import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


def python_of(text):
    """The page with all but its Python blanked out, so that lines keep their numbers."""
    source = ""
    for block in PYTHON_BLOCK.finditer(text):
        source += "\n" * (text.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    return source


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_on_a_page_runs(page, tmp_path, monkeypatch):
    source = python_of(page.read_text("utf-8"))
    assert source, "a Python block must start at the margin"
    script = tmp_path / f"{page.stem}.py"  # a file, since the emulator reads a kernel's source
    script.write_text(source, "utf-8")
    monkeypatch.chdir(tmp_path)
    exec(compile(source, script, "exec"), {"__name__": "__main__"})
