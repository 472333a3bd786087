import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import golden
from workbench.core.dtypes import F32
from workbench.core.layouts import Layout, broadcast_shapes, vector_size

GOLDEN = golden("vector_size")
shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)


@pytest.mark.parametrize("case", GOLDEN["cases"])
def test_golden_vector_size(case):
    assert vector_size(case["elem_bytes"], tuple(case["shape"]), tuple(case["strides"]), case["axis"]) == case["vector"]


@pytest.mark.parametrize("case", GOLDEN["batch_layout"])
def test_golden_stride_classes_are_read_and_copied_no_more_than_in_the_seeds(case):
    """The seeds copy the highly permuted, and refuse the others if neither axis of a matrix is contiguous."""
    strides, b = np.array(case["strides"]), np.float32([[1, 2], [3, 5]])
    a = np.lib.stride_tricks.as_strided(np.arange(strides.sum() + 1, dtype="f4"), (2,) * len(strides), 4 * strides)
    plan = wb.plan_matmul(
        a, b, blueprint=wb.Blueprint(lhs_layout="col_major" if case.get("transposed") else "row_major")
    )
    assert (plan(a, b) == a @ b).all()
    if case["kind"] != "HighlyPermuted" and 1 in strides[-2:]:
        assert len(plan.launches) == 1


@hypothesis.given(st.lists(st.tuples(st.integers(1, 4), st.integers(-9, 9)), min_size=1, max_size=3))
def test_span_and_overlap_agree_with_the_offsets(axes):
    layout = Layout(*zip(*axes, strict=True), F32)
    offsets = [sum(steps) for steps in itertools.product(*([i * stride for i in range(n)] for n, stride in axes))]
    assert layout.span == range(min(offsets), max(offsets) + 1)
    assert layout.overlaps_itself or len(set(offsets)) == len(offsets)


@hypothesis.given(shapes, shapes)
def test_broadcasting_is_numpys(first, second):
    try:
        expected = np.broadcast_shapes(first, second)
    except ValueError:
        expected = None
    assert broadcast_shapes(first, second) == expected


def test_strides_that_address_nothing_do_not_count():
    assert Layout((1, 8), (12345, 1), F32) == Layout((1, 8), (0, 1), F32)
