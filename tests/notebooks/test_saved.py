"""The notebooks as a fresh clone has them."""

import ast
import collections
import json
import re

import pytest

from tests.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_as_one_clean_run_with_its_pictures(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert max(len(cell["source"]) for cell in code) <= 16
    for cell in code:
        outputs = json.dumps(cell["outputs"])
        assert not re.search(
            r'"stderr"|"error"|widget-view|javascript|[ "](/[\w.-]+){2}', re.sub(r"[\w+/=]{200,}", "", outputs)
        )
        if re.search(r"viz\.(?!ulp_distance|trace_cube|results)|wb\.explore", "".join(cell["source"])):
            assert "image/png" in outputs
    for link in re.findall(r"\]\(([^)]+)\)", "".join("".join(cell["source"]) for cell in cells if cell not in code)):
        assert (path.parent / link).is_file()


def names_in(node, context):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_no_cell_reads_a_name_that_several_others_bind(path):
    """After Run All, such a cell would get the last one's value."""
    sources = ["".join(x["source"]) for x in json.loads(path.read_text("utf-8"))["cells"] if x["cell_type"] == "code"]
    binders, needed = collections.Counter(), set()
    for source in (source for source in sources if not source.startswith("%%cuda")):
        bound = set()
        for statement in ast.parse(re.sub("(?m)^%.*", "", source)).body:
            stored = names_in(statement, ast.Store)
            if isinstance(statement, ast.FunctionDef):
                parameters = {each.arg for each in ast.walk(statement) if isinstance(each, ast.arg)}
                needed |= names_in(statement, ast.Load) - stored - parameters
                bound.add(statement.name)
            elif isinstance(statement, ast.Assign):
                inner = names_in(statement.value, ast.Store)
                needed |= names_in(statement, ast.Load) - bound - inner
                bound |= stored - inner
            else:
                needed |= names_in(statement, ast.Load) - bound - stored
                bound |= stored
        binders.update(bound)
    assert not {name for name in needed if binders[name] > 1}


@pytest.mark.notebooks
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_try_has_the_form_that_the_script_runs(path):
    import nbformat

    from scripts.notebooks import suggestions

    text = path.read_text("utf-8")
    assert len(list(suggestions(nbformat.read(path, 4)))) == text.count("**Try") + text.count('"viz.judge(')


def test_each_exercise_is_saved_unsolved():
    text = (ROOT / "notebooks" / "exercises.ipynb").read_text("utf-8")
    assert text.count('"Not passed: ') == text.count('"viz.judge(') == 10


@pytest.mark.parametrize("index", ["notebooks/tour.ipynb", "docs/notebooks.md"])
def test_every_notebook_is_listed(index):
    assert len(NOTEBOOKS) >= 10
    assert all(f"{path.name})" in (ROOT / index).read_text("utf-8") for path in NOTEBOOKS if path.stem != "tour")
