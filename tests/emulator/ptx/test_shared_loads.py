"""Loads from shared memory take one of three routes, by how the lanes' addresses lie."""

import numpy as np
import pytest

import workbench as wb

SOURCE = """
extern "C" __global__ void pick(const int* offsets, int* out) {
  __shared__ int words[100];
  for (int i = threadIdx.x; i < 100; i += blockDim.x) words[i] = 1000 + i;
  __syncthreads();
  out[threadIdx.x] = *(int*)((char*)words + offsets[threadIdx.x]);
}"""
LANES = np.arange(32)


def pick(offsets):
    out = np.zeros(len(offsets), np.int32)
    wb.Kernel.from_cuda(SOURCE).launch(1, len(offsets), np.asarray(offsets, np.int32), out)
    return out


@pytest.mark.parametrize(
    "words",
    [LANES, 68 + LANES, 99 - LANES, 3 * LANES, LANES * 7 % 33, 98 + LANES % 2, 5 + LANES // 16 * 16, LANES[:20]],
)
def test_each_lane_gets_its_word(words):
    np.testing.assert_array_equal(pick(4 * words), 1000 + words)


@pytest.mark.parametrize("lane", [0, 17, 31])
@pytest.mark.parametrize("first", [0, 396])
@pytest.mark.parametrize(("offset", "kind"), [(400, "out_of_bounds"), (-4, "out_of_bounds"), (2, "misaligned")])
def test_one_wrong_lane_is_found(lane, first, offset, kind):
    with pytest.raises(wb.KernelFault) as raised:
        pick(np.where(lane == LANES, offset, first))
    assert (raised.value.kind, tuple(raised.value.thread)) == (kind, (lane, 0, 0))
