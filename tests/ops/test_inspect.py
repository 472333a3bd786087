import numpy as np
import pytest

import workbench as wb
from workbench.core.dtypes import BF16


def global_accesses(run):
    return sorted(run.trace[run.trace.space == "global"][["op", "array", "index", "size", "block", "thread"]].tolist())


@pytest.mark.parametrize(("n", "k", "warps"), [(37, 200, 4), (64, 44, 8), (5, 33, 16)])
def test_the_gemv_and_its_twin_touch_the_same_elements_from_the_same_lanes(n, k, warps):
    x, w = np.ones((2, k), BF16), np.ones((n, k), BF16).T
    plan = wb.plan_gemv(x, w, warps=warps)
    spec, ptx = (global_accesses(plan.inspect(x, w, backend=backend)[-1]) for backend in ("spec", "ptx"))
    assert spec == ptx
    assert sorted(index for op, array, index, *_ in spec if (op, array) == ("store", "out")) == list(range(2 * n))
    assert {index for _, array, index, *_ in spec if array == "w"} == set(range(n * k))


@pytest.mark.parametrize("backend", ["spec", "ptx"])
def test_each_launch_runs_the_named_blocks_that_it_has(backend):
    a, b = np.ones((200, 64), "f2")[:, ::2], np.ones((32, 320), "f2")
    plan = wb.plan_matmul(a, b, algorithm="double_mma")
    pack, product = plan.inspect(a, b, backend=backend, blocks=[0, last := plan.launches[1].geometry.grid.size - 1])
    assert (set(pack.trace.block), set(product.trace.block)) == ({0}, {0, last})
    assert set(product.trace.array) == {"", "scratch 1", "b", "out", "dynamic_shared"}
    block = np.prod(plan.launches[1].constants["C"].block_tile)
    assert product.counters["tensor_core_multiply_adds"] >= 2 * block
    with pytest.raises(wb.InvalidConfig, match=f"blocks names {last + 1}"):
        plan.inspect(a, b, backend=backend, blocks=[last + 1])
