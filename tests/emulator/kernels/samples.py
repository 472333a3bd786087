"""Drawn matmul cases: the same distinct ones in every run."""

from hypothesis import Phase, given, settings

from workbench.testing.matmul_strategies import matmul_cases
from workbench.testing.scaled_strategies import scaled_cases

MOST_PRODUCTS = 100_000  # of the vecmat tile, which shuffles five times for each: a whole trace must fit


def sample(kind, count):
    cases = {}

    @settings(max_examples=4 * count, phases=[Phase.generate])
    @given(scaled_cases() if kind == "scaled" else matmul_cases([kind]))
    def collect(case):
        if getattr(case.recipe, "tile", "") != "vecmat" or case.plan().result.size * case.a_shape[-1] <= MOST_PRODUCTS:
            cases.setdefault(case.shapes, case)

    collect()
    return list(cases.values())[-count:]
