"""What a GPU refuses does not run on the CPU, and what it accepts does."""

import functools

import numpy as np
import pytest

import workbench as wb
from tests.ptx_harness import HEADER

HUNGRY = """
__global__ void k(float* x, int n) {
  float a[176];
#pragma unroll
  for (int i = 0; i < 176; ++i) a[i] = x[i];
  while (n--) {
#pragma unroll
    for (int i = 0; i < 176; ++i) a[i] = a[i] * a[(i + 1) % 176] + 1;
  }
#pragma unroll
  for (int i = 0; i < 176; ++i) if (a[i] == 5) x[i] = 0;
}"""


@functools.cache
def hungry(kind):
    kernel = wb.Kernel.from_cuda(HUNGRY)
    return kernel if kind == "cuda" else wb.Kernel.from_ptx(kernel.ptx)


@pytest.mark.parametrize("kind", ["cuda", "ptx"])
@pytest.mark.parametrize(
    ("grid", "block", "cooperative", "fits"),
    [
        (1, 256, False, True),
        (1, 288, False, False),
        (1, 1024, False, False),
        (100, 256, True, True),
        (264, 256, True, False),
    ],
)
def test_registers_limit_a_block_and_a_cooperative_grid(kind, grid, block, cooperative, fits, compiled_backend):
    def launch():
        return hungry(kind).launch(
            grid, block, np.ones(176, "f4"), 0, cooperative=cooperative, check=False, backend=compiled_backend
        )

    if fits:
        assert launch().grid.x == grid
    else:
        with pytest.raises(wb.InvalidConfig, match="registers"):
            launch()


def test_registers_limit_the_blocks_that_can_wait_for_each_other():
    text = HUNGRY.replace("int n) {", "int n, int* count) {").replace(
        "  while (n--)",
        "  if (!threadIdx.x) for (atomicAdd(count, 1); atomicAdd(count, 0) < gridDim.x;);\n  while (n--)",
    )
    kernel, small = wb.Kernel.from_cuda(text), wb.Target("two SMs", 90, 2, 232_448)
    kernel.launch(2, 256, np.ones(176, "f4"), 0, np.zeros(1, "i4"), target=small)
    with pytest.raises(wb.KernelFault, match="holds at most 2 of these blocks"):
        kernel.launch(3, 256, np.ones(176, "f4"), 0, np.zeros(1, "i4"), target=small)


PLACES = """
__global__ void k(int* counts) {
  unsigned sm, warp;
  asm volatile("mov.u32 %0, %%smid; mov.u32 %1, %%warpid;" : "=r"(sm), "=r"(warp));
  if (threadIdx.x % 32 == 0) counts[BY_WARP ? 64 * sm + warp : sm] += 1;
}"""


@pytest.mark.parametrize(
    ("by_warp", "block", "shared_bytes", "cluster"), [(0, 32, 200_000, None), (0, 32, 200_000, 2), (1, 512, 0, None)]
)
def test_a_slot_for_each_sm_or_warp_is_no_race(by_warp, block, shared_bytes, cluster):
    kernel, small = wb.Kernel.from_cuda(PLACES, options=[f"-DBY_WARP={by_warp}"]), wb.Target("six SMs", 90, 6, 232_448)
    counts = np.zeros(6 * 64 if by_warp else 6, "i4")
    kernel.launch(48, block, counts, shared_bytes=shared_bytes, cluster=cluster, target=small)
    assert set(counts) == {2 if by_warp else 8}


def test_blocks_that_share_an_sm_race_for_its_slot():
    with pytest.raises(wb.KernelFault, match="race"):
        wb.Kernel.from_cuda(PLACES, options=["-DBY_WARP=0"]).launch(133, 32, np.zeros(132, "i4"))


def test_a_cluster_may_have_16_blocks(compiled_backend):
    kernel = wb.Kernel.from_cuda("""
    #include <cooperative_groups.h>
    __global__ void k(int* y) {
      __shared__ int own;
      auto cluster = cooperative_groups::this_cluster();
      if (!threadIdx.x) own = blockIdx.x;
      asm volatile("bar.sync 15;");
      cluster.sync();
      y[blockIdx.x] = *cluster.map_shared_rank(&own, 15 - cluster.block_rank());
      cluster.sync();
    }""")
    kernel.launch(32, 64, y := np.zeros(32, "i4"), cluster=16, backend=compiled_backend)
    assert y.tolist() == [*range(15, -1, -1), *range(31, 15, -1)]
    with pytest.raises(wb.InvalidConfig, match="1 to 16 blocks"):
        kernel.launch(32, 64, y, cluster=32, backend=compiled_backend)


def launch_ptx(body, header=HEADER):
    registers = ".reg .b32 r, s; .reg .b64 d; .reg .b16 h; .reg .pred p; .reg .f32 f;"
    return wb.Kernel.from_ptx(f"{header}.visible .entry k() {{\n{registers}\n{body};\nret; }}").launch(
        1, 1, check=False
    )


@pytest.mark.parametrize("header", [HEADER, HEADER.replace("8.7", "99.9")], ids=["known", "newer"])
@pytest.mark.parametrize(
    "body", ["fma.rn.oob.f16x2 r, r, r, r", "isspacep.const p, d", "mov.u32 r, %pm3", "mov.u32 r, 1 < 2 ? 3 : 4"]
)
def test_valid_ptx_that_is_not_modelled_is_unavailable(body, header):
    with pytest.raises(wb.Unavailable, match="PTX line 6: the emulator does not model `"):
        launch_ptx(body, header)


@pytest.mark.parametrize(
    ("body", "header"),
    [("add.f32 f, f", HEADER), ("mov.u32 r, %nothing", HEADER), ("elect.sync r|p, 1", HEADER.replace("90a", "80"))],
)
def test_ptx_that_the_assembler_refuses_is_a_compile_error(body, header):
    with pytest.raises(wb.CompileError, match="line 6"):
        launch_ptx(body, header)


def test_a_parameters_address_may_have_32_bits(compiled_backend):
    kernel = wb.Kernel.from_ptx(f"""{HEADER}.visible .entry k(.param .u64 out, .param .align 4 .b8 pair[8]) {{
      .reg .b32 at, a, b; .reg .b64 wide, y;
      mov.b32 at, pair; ld.param.u32 a, [at];
      cvt.u64.u32 wide, at; cvta.param.u64 wide, wide; ld.u32 b, [wide + 4];
      ld.param.u64 y, [out]; st.global.v2.u32 [y], {{b, a}}; ret; }}""")
    kernel.launch(1, 1, out := np.zeros(2, "i4"), (np.int32(3), np.int32(4)), backend=compiled_backend)
    assert out.tolist() == [4, 3]
