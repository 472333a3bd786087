"""The notebooks as a fresh clone has them."""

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
        assert not re.search(r'"stderr"|"error"|widget-view|[ "](/[\w.-]+){2}', re.sub(r"[\w+/=]{200,}", "", outputs))
        if re.search(r"viz\.(?!ulp_distance|trace_cube|results)|wb\.explore", "".join(cell["source"])):
            assert "image/png" in outputs
    for link in re.findall(r"\]\(([^)]+)\)", "".join("".join(cell["source"]) for cell in cells if cell not in code)):
        assert (path.parent / link).is_file()


@pytest.mark.parametrize("index", ["notebooks/tour.ipynb", "docs/notebooks.md"])
def test_every_notebook_is_listed(index):
    assert len(NOTEBOOKS) >= 10
    assert all(f"{path.name})" in (ROOT / index).read_text("utf-8") for path in NOTEBOOKS if path.stem != "tour")
