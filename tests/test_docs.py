import importlib
import inspect
import operator
import re
from pathlib import Path

import pytest

import workbench as wb

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SIGNATURE = re.compile(r"`wb\.([\w.]+)(\(.*?\))`")
EVERY_PAGE = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in EVERY_PAGE if "```python" in page.read_text("utf-8")]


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


@pytest.mark.parametrize(
    ("module", "guide"),
    [("", "api"), (".emulator.lanes", "spec-kernels"), (".testing", "testing-your-kernel"), (".viz", "notebooks")],
)
def test_every_public_name_is_on_its_page(module, guide):
    words = re.findall(r"\w+", (ROOT / "docs" / f"{guide}.md").read_text("utf-8"))
    assert set(importlib.import_module(f"workbench{module}").__all__) - set(words) == set()


@pytest.mark.parametrize(("name", "shown"), SIGNATURE.findall((ROOT / "docs" / "api.md").read_text("utf-8")))
def test_a_signature_is_as_shown(name, shown):
    parameters = inspect.signature(operator.attrgetter(name)(wb)).parameters.values()
    assert shown == str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for file, heading in re.findall(
        r"]\(([^):#]*)#?([^):]*)\)", re.sub("(?s)(```|`).*?\\1", "", page.read_text("utf-8"))
    ):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
