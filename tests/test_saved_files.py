"""Files that version 0.1.0 saved must keep opening, and its blueprints must keep their bits. Never regenerate them."""

import json

import pytest

import workbench as wb
from tests.digests import digest
from tests.helpers import DATA
from workbench.bench import results
from workbench.testing.matmul_case import MatmulCase

FOLDER = DATA / "saved-0.1.0"
SAVED = json.loads((FOLDER / "blueprints.json").read_text("utf-8"))


def test_every_schedule_of_that_version_is_saved():
    layered, others = {"simple", "double", "ordered", "specialized"}, {"persistent", "skinny", "direct", "compact"}
    assert {entry["blueprint"]["schedule"] for entry in SAVED.values()} == {*layered, *others, "naive"}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_blueprint_gives_the_bits_that_it_gave(name, backend):
    entry = SAVED[name]
    blueprint = wb.Blueprint.from_json(json.dumps(entry["blueprint"]))
    case = MatmulCase(
        entry["dtype"], entry["dtype"], (21, 264), (264, 40), blueprint, bias_type="float32", bias_shape=(40,)
    )
    assert digest(*case.arrays()) == entry["inputs"]
    ((_, result),) = case.results(backend)
    assert digest(result) == entry["result"]


def test_saved_bench_results_open():
    record, rows = json.loads((FOLDER / "bench.json").read_text("utf-8")), results.load(FOLDER / "bench.json")
    assert [vars(row) for row in rows] == record["measurements"]
    assert len(wb.viz.Results.read(FOLDER / "bench.json").where("matmul").rows) == 8
