"""Small inputs on which other tools have failed their users."""

import importlib

import numpy as np
import pytest
from hypothesis import given

import workbench as wb
from pytest_workbench import require
from tests.corpus import Case
from workbench import testing
from workbench.core.dtypes import BF16

SOURCE = """\
__global__ void plane(int* out) {
  int sum = threadIdx.x;
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  int votes = __ballot_sync(~0u, threadIdx.x < 3);
  if (threadIdx.x == 0) out[0] = sum, out[1] = votes;
}
__global__ void store(int* out, int at) { out[at] = 1; }
__global__ void unguarded(const float* x, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[i];
}
__global__ void tickets(int* p, int* out) { out[threadIdx.x] = atomicAdd(p, 1); }
__global__ void mma(unsigned ones, float4* out) {
  float4 d = {};
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, {%0,%1,%2,%3};"
      : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) : "r"(ones));
  out[threadIdx.x] = d;
}
__global__ void tiled(const float* a, const float* b, float* c, int n) {
  __shared__ float a_tile[16][16], b_tile[16][16];
  int x = threadIdx.x, y = threadIdx.y, row = 16 * blockIdx.y + y, column = 16 * blockIdx.x + x;
  float sum = 0;
  for (int k = 0; k < n; k += 16) {
    a_tile[y][x] = a[row * n + k + x], b_tile[y][x] = b[(k + y) * n + column];
    __syncthreads();
    for (int i = 0; i < 16; ++i) sum += a_tile[y][i] * b_tile[i][x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}"""


def cuda(name):
    require("ptx")
    return wb.Kernel.from_cuda(SOURCE, name)


def test_a_sum_by_shuffles_and_a_ballot(compiled_backend):
    cuda("plane").launch(1, 32, wb.Out(out := np.empty(2, "i4")), backend=compiled_backend)
    assert out.tolist() == [496, 7]


def test_an_mma_of_ones(compiled_backend):
    cuda("mma").launch(1, 32, 0x3C003C00, wb.Out(out := np.empty(128, "f4")), backend=compiled_backend)
    assert out.tolist() == [16] * 128


def test_a_bf16_triton_dot_of_ones(compiled_backend):
    pytest.importorskip("triton", reason="Triton is not installed")
    dot, ones = wb.Kernel.from_triton(importlib.import_module("tests.kernels.tritons").dot), np.ones((16, 16), BF16)
    dot.launch(1, ones, ones, wb.Out(out := np.empty(256, "f4")), backend=compiled_backend)
    assert out.tolist() == [16] * 256


def test_an_atomic_hands_out_each_ticket_once(compiled_backend):
    cuda("tickets").launch(1, 64, p := np.int32([10]), wb.Out(out := np.empty(64, "i4")), backend=compiled_backend)
    assert (p.item(), sorted(out)) == (74, [*range(10, 74)])


@pytest.mark.parametrize("stem", ["kernel", "triton-3.9"])
def test_a_vector_add_from_the_oldest_triton_and_the_newest(stem):
    case = Case("triton_add")
    case.launch(case.kernel("ptx", stem))
    case.assert_recorded_outputs()


def test_a_tiled_matmul_stopped_at_its_first_barrier():
    a = np.arange(32 * 32, dtype="f4").reshape(32, 32)
    with cuda("tiled").debug((2, 2), (16, 16), a, a, np.empty_like(a), 32, in_block=(0, 0)) as debugger:
        assert debugger.to_barrier()
        testing.assert_same_bits(debugger.shared("a_tile"), a[:16, :16])


def test_a_wild_store_and_then_a_good_launch():
    store, out = cuda("store"), np.zeros(4, "i4")
    with pytest.raises(wb.KernelFault, match=r"line 7, in store"):
        store.launch(1, 1, out, 1 << 28)
    store.launch(1, 1, out, 3)
    assert out.tolist() == [0, 0, 0, 1]


def test_a_missing_tail_guard_shrinks_to_one_element():
    kernel, sizes = cuda("unguarded"), []

    @given(testing.arrays("f4", testing.extents(10**6, tile=256)))
    def copies(x):
        sizes.append(x.size)
        testing.assert_matches(testing.Call(kernel, -(-x.size // 256), 256, x, wb.Out(np.empty_like(x))), np.copy)

    with pytest.raises(wb.KernelFault, match="out_of_bounds"):
        copies()
    assert sizes[-1] == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(("m", "k", "n"), [(33, 64, 64), (1, 256, 512)])
def test_products_of_ones(backend, dtype, m, k, n):
    product = wb.matmul(np.ones((m, k), dtype), np.ones((k, n), dtype), backend=backend)
    testing.assert_same_bits(product, np.full((m, n), k, dtype))


def test_too_few_arguments_read_the_same_on_every_backend(backend):
    @wb.Kernel.from_spec
    def fill(w, out, value, n):
        pass

    kernel = fill if backend == "spec" else wb.Kernel.from_cuda("__global__ void fill(int* out, int value, int n) {}")
    with pytest.raises(TypeError) as raised:
        kernel.launch(1, 1, np.zeros(1, "i4"), 5, backend=backend)
    assert str(raised.value) == "fill(out, value, n) takes 3 arguments, but was launched with 2."
