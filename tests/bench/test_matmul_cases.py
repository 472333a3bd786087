import collections
import csv

from tests.helpers import DATA
from workbench.bench.matmul_cases import FAMILIES, matmul_families

NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "tf32": "tf32"}


def test_the_families_are_the_233_recorded_cases():
    def spelled(case):
        shapes = (
            "x".join(map(str, shape)) + layout.strip("N")
            for shape, layout in zip(case.stored, case.layouts, strict=True)
        )
        return NAMES[case.dtype], *shapes

    with (DATA / "h100-matmul.csv").open() as file:
        recorded = collections.Counter((row["dtype"], row["lhs"], row["rhs"]) for row in csv.DictReader(file))
    assert collections.Counter(spelled(case) for cases in FAMILIES.values() for case in cases) == recorded
    assert recorded.total() == 233


def test_a_seed_draws_other_shapes():
    first, again, other = (matmul_families(seed)["matmul, drawn shapes"] for seed in (0, 0, 1))
    assert first == again
    assert not set(first) & set(other)
