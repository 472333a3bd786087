"""`assert_matches` holds a kernel to every order in which a GPU may run it."""

import numpy as np
import pytest

import workbench as wb
from workbench import testing

SOURCE = """
__device__ int launches;
__global__ void last_block(int* sum, int* y) {
  atomicAdd(sum, 1);
  if (blockIdx.x == gridDim.x - 1) *y = atomicAdd(sum, 0);
}
__global__ void first_block(int* sum, int* y) {
  if (!blockIdx.x) *y = gridDim.x + atomicExch(sum, 0);
  atomicAdd(sum, 1);
}
__global__ void last_warp(int* sum, int* y) {
  if (threadIdx.x % 32 == 0) atomicAdd(sum, 1);
  if (threadIdx.x == blockDim.x - 32) *y = atomicAdd(sum, 0);
}
__global__ void ticket(int* sum, int* y) {
  printf("%s", blockIdx.x ? "" : "once");
  if (atomicAdd(sum, 1) == gridDim.x - 1) *y = gridDim.x + atomicAdd(&launches, 1);
}
__global__ void chain(int* sum, int* y) {
  while (atomicAdd(sum, 0) != blockIdx.x);
  if (atomicAdd(sum, 1) == gridDim.x - 1) *y = gridDim.x;
}"""


def matches(kernel, grid, block=1, **keywords):
    kernel = wb.Kernel.from_cuda(SOURCE, kernel) if isinstance(kernel, str) else kernel
    call = testing.Call(kernel, grid, block, testing.InOut(np.zeros(1, "i4")), wb.Out(np.zeros(1, "i4")), **keywords)
    testing.assert_matches(call, (np.int32([grid * -(-block // 32)]),) * 2)
    return kernel


@pytest.mark.parametrize(
    ("name", "grid", "block"), [("last_block", 2, 1), ("first_block", 65, 1), ("last_warp", 1, 64)]
)
@pytest.mark.parametrize("check", [True, False])
def test_a_result_that_needs_index_order_fails(name, grid, block, check):
    with pytest.raises(AssertionError, match=r"(?s)reverse order \(seed=-1\).*last written by"):
        matches(name, grid, block, check=check)
    matches(name, grid, block, seed=0)


def test_a_spec_kernel_is_reversed_too():
    @wb.Kernel.from_spec
    def last_block(w, total, y):
        before = total.atomic_add(0, 1)
        with w.where(w.cube == 3):
            y[0] = before + 1

    with pytest.raises(AssertionError, match="reverse order"):
        matches(last_block, 4)


def test_the_second_order_leaves_no_trace_in_variables_or_output(capsys):
    assert matches("ticket", 5).variables["launches"] == 1
    assert capsys.readouterr().out == "once"


def test_blocks_may_wait_for_earlier_ones_in_a_grid_of_any_size():
    assert matches("chain", 300, target=wb.Target("one SM", 90, 1, 232_448)).name == "chain"
