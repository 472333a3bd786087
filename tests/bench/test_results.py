import io
import json

import numpy as np
import pytest
from rich.console import Console

from tests.helpers import DATA
from workbench.bench import cases
from workbench.bench.results import Measurement, load, print_family, save

STORED = DATA / "bench-format-1.json"


def test_format_1_keeps_opening():
    gemv, host = load(STORED)
    assert (gemv.ratio, gemv.floor, gemv.references) == (1.2, 9.5, {"warp kernel": 80})
    assert host == Measurement("host time", "powi, scalar", 5, {"torch": 4})


def test_results_are_saved_with_the_card_and_versions(tmp_path):
    path = tmp_path / "results.json"
    save(path, "a card", load(STORED))
    record = json.loads(path.read_text("utf-8"))
    assert (record["card"], record["versions"]["numpy"]) == ("a card", np.__version__)
    assert load(path) == load(STORED)


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 2}', "has format 2"), ("{}", "does not hold"), ("[]", "does not hold")]
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "other.json")


@pytest.mark.parametrize(
    ("peer", "floor", "met"), [(20, 1, True), (19, 9, False), (10, 9.5, True), (9.9, 9.5, False), (19, None, False)]
)
def test_the_speed_rule(peer, floor, met):
    assert Measurement("", "", 10, {"best": peer, "other": 99}, floor).meets_speed_rule == met


def test_the_table_shows_product_peers_floor_and_ratio():
    console = Console(file=io.StringIO(), width=140)
    print_family(console, load(STORED)[:1])
    text = " ".join(console.file.getvalue().split())
    assert "4096x4096 NK 10.0 12.0 15.0 80.0 9.5 1.20 met" in text
    assert "against warp kernel: 8.00x" in text


@pytest.mark.parametrize("families", [cases.gemv_families, cases.powi_families])
def test_a_seed_changes_only_the_drawn_shapes(families):
    assert families(1) == families(1)
    for name, table in families(0).items():
        assert (table != families(1)[name]) == ("drawn" in name)
