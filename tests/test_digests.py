"""Holds every backend to the bits that a GPU gave. `make digests` records them."""

import json

import pytest

from tests.digests import CASES, RECORD, digest


@pytest.fixture(scope="module")
def recorded():
    return json.loads(RECORD.read_text("utf-8"))["cases"]


def test_the_record_is_of_these_inputs(recorded):
    inputs = {name: digest(*case.arrays()) for name, case in CASES.items()}
    assert inputs == {name: entry["inputs"] for name, entry in recorded.items()}, "run `make digests` on a GPU"


@pytest.mark.parametrize("name", CASES)
def test_results_have_the_recorded_bits(backend, recorded, name):
    for kernel, result in CASES[name].results(backend):
        assert digest(result) == recorded[name]["result"], f"{kernel} differs from the GPU on {CASES[name]}"
