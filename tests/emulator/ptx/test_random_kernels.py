"""Generated kernels, against digests of what a Hopper GPU made of them."""

import json

import pytest

from tests.helpers import ROOT
from tests.random_kernels import Case, digest
from workbench.compilers.nvrtc import require_nvrtc

RECORDED = json.loads((ROOT / "tests" / "data" / "random_kernels.json").read_text())


@pytest.mark.parametrize(("seed", "expected"), RECORDED["digests"].items())
def test_same_bits_as_recorded(seed, expected, compiled_backend):
    if require_nvrtc() != RECORDED["nvrtc"]:
        pytest.skip(f"recorded with NVRTC {RECORDED['nvrtc']}; another version may fuse other multiplies and adds")
    assert digest(Case(int(seed)).run(compiled_backend)) == expected
