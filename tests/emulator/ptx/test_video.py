"""The scalar video instructions, against the PTX manual's definition."""

import itertools
import operator

import numpy as np
import pytest

import workbench as wb
from tests.ptx_harness import run_form

OPERATIONS = {"vadd": operator.add, "vsub": operator.sub, "vabsdiff": lambda a, b: abs(a - b), "vmin": min, "vmax": max}
RANGES = {"u32": (0, 2**32 - 1), "s32": (-(2**31), 2**31 - 1)}
EDGES = [0, 1, 2, 77, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 1]


def value_of(bits, name):
    return bits - 2**32 * (bits > RANGES[name][1])


@pytest.mark.parametrize("modifiers", ["", ".sat", ".add", ".sat.add"])
@pytest.mark.parametrize("types", ["u32.u32.u32", "s32.s32.s32", "u32.s32.u32", "s32.u32.s32"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_the_result_is_exact_until_it_is_saturated_or_cut(name, types, modifiers):
    (d_type, a_type, b_type), adds = types.split("."), "add" in modifiers
    cases, expected = list(itertools.product(EDGES, EDGES, [2**32 - 5])), []
    for a, b, c in cases:
        result = OPERATIONS[name](value_of(a, a_type), value_of(b, b_type))
        if "sat" in modifiers:
            result = min(max(result, RANGES[d_type][0]), RANGES[d_type][1])
        expected.append((result + c * adds) % 2**32)
    operands = list(np.array(cases, np.uint32).T[: 2 + adds])
    assert run_form(f"{name}.{types}{modifiers} =u32{', $u32' * len(operands)}", operands)[0].tolist() == expected


@pytest.mark.parametrize("form", ["vadd.u32.u32.u32 =u32, $u32.b1, $u32", "vadd.u32.u32.u32.min =u32, $u32, $u32, 1"])
def test_selectors_and_other_secondary_operations_are_refused(form):
    with pytest.raises(wb.Unavailable, match="video instruction"):
        run_form(form, [np.zeros(1, np.uint32)] * 2)
