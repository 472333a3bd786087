"""`kernel.estimate` and `plan.estimate`. The expected figures follow from the card's constants."""

import dataclasses
import functools

import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require
from workbench.emulator.timing.card import as_card

H100, MILLION = as_card("H100"), 2**20
SOURCE = """
#include <cooperative_groups.h>
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
__device__ int launches;
__global__ void copy(const float4* x, float4* y) { y[THREAD] = x[THREAD]; }
template <int PITCH> __global__ void columns(float* y, int steps) {
  __shared__ float tile[32 * PITCH];
  float sum = 0;
  for (int i = 0; i < steps; ++i) {
    sum += *(volatile float*)&tile[threadIdx.x % 32 * PITCH + i % 32];  // the column
  }
  y[THREAD] = sum;
}
template <class T> __global__ void powers(T* y, int steps) {
  T a = y[THREAD], b = a + 1, c = a + 2, d = a + 3;
  for (int i = 0; i < steps; ++i) a = fma(a, a, a), b = fma(b, b, b), c = fma(c, c, c), d = fma(d, d, d);
  y[THREAD] = a + b + c + d;
}
__global__ void chase(const int* next, int* last, int steps) {
  int at = 0;
  for (int i = 0; i < steps; ++i) at = next[at];
  *last = at;
}
__global__ void count(int* bins, const int* keys) { atomicAdd(bins + keys[THREAD], threadIdx.x); }
__global__ void advance(int* at, float* y) {
  y[at[THREAD]++] = 1;
  if (atomicAdd(&launches, 1) < 0) y[0] = 2;
}
__global__ void triangle(float* y) {
  float x = y[THREAD];
  for (int i = 0; i < blockIdx.x; ++i) x = __sinf(x);
  y[THREAD] = x;
}
template <int PITCH> __global__ void rows(float* y) {
  __shared__ __align__(16) float tile[32][PITCH];
  float sum = 0;
#pragma unroll 1
  for (int i = 0; i < 512; ++i) {
    __syncwarp();
    for (int k = 0; k < 4; ++k) sum += tile[threadIdx.x % 32][i % 8 * 4 + k];
  }
  y[THREAD] = sum;
}
__constant__ float table[64];
__global__ void look_up(float* y, int spread) {
  float sum = 0;
  for (int i = 0; i < 512; ++i) sum += table[i + spread * threadIdx.x & 63];
  y[THREAD] = sum;
}
__global__ void finish(float* y, int steps) {
  float x = y[THREAD];
  for (int i = 0; i < steps * (blockIdx.x == gridDim.x - 1); ++i) x = fmaf(x, x, x);
  y[THREAD] = x;
}
__global__ void endless(volatile int* y) { while (!y[0]) y[1] = 1; }
__global__ void tally(int* total) { atomicAdd(total, 1); }
__global__ void spaced(float* y, int stride) { y[size_t(stride) * THREAD] = 1; }
__global__ void reread(const float4* x, float4* y, int mask) { y[THREAD] = x[THREAD & mask]; }
__global__ void relay(volatile int* flags) {
  if (blockIdx.x) while (!flags[blockIdx.x - 1]) {}
  flags[blockIdx.x] = 1;
}
__global__ void locked(int* lock) {
  while (atomicCAS(lock, 0, 1)) {}
  atomicExch(lock, 0);
}
__global__ void queue(int* next, float* y) {
  for (int at; (at = atomicAdd(next, 1)) < 1000;) y[at] = 1;
}
__global__ void together(int* y) {
  cooperative_groups::this_grid().sync();
  y[THREAD] = 1;
}
"""


@pytest.fixture(autouse=True)
def needs_a_compiler():
    require("ptx")


@functools.cache
def kernel(name):
    return wb.Kernel.from_cuda(SOURCE, name)


def line_of(words):
    return next(number for number, line in enumerate(SOURCE.split("\n"), 1) if words in line)


def copying(size, **keywords):
    return kernel("copy").estimate(size // 4096, 256, *np.empty((2, size // 4), "f4"), **keywords)


def cycles(estimate):
    return 1000 * H100.clock * estimate.microseconds


@pytest.mark.parametrize("target", ["H100", "H200"])
def test_a_large_copy_runs_at_the_speed_of_dram(target):
    estimate = copying(256 * MILLION, target=target)
    assert (estimate.bound, estimate.target) == ("DRAM bandwidth", target)
    assert estimate.dram_bytes == pytest.approx(512 * MILLION, rel=0.01)
    assert estimate.microseconds == pytest.approx(512 * MILLION / as_card(target).dram_copy_bandwidth / 1000, rel=0.05)
    assert estimate.roofline.microseconds < estimate.microseconds
    assert estimate == copying(256 * MILLION, target=target)


def test_warm_data_helps_only_if_it_fits_in_l2():
    assert copying(8 * MILLION, warm=True).microseconds < 0.8 * copying(8 * MILLION).microseconds
    assert copying(256 * MILLION, warm=True).microseconds == copying(256 * MILLION).microseconds
    assert copying(4096, warm=True).bound == "launch"


def test_bank_conflicts_cost_their_wavefronts_on_their_line():
    y = np.empty(132 * 1024, "f4")
    conflicting, padded = (kernel(f"columns<{pitch}>").estimate(132, 1024, y, 512) for pitch in (32, 33))
    assert conflicting.bound == "shared memory and L1"
    assert cycles(conflicting) == pytest.approx(32 * 512 * 32, rel=0.15)
    assert padded.microseconds < conflicting.microseconds / 8
    line, time = next(iter(conflicting.by_line.items()))
    assert (line, time) == (line_of("the column"), pytest.approx(conflicting.microseconds, rel=0.05))
    assert sum(conflicting.by_line.values()) == pytest.approx(conflicting.microseconds - H100.launch)
    assert "an estimated" in repr(conflicting)
    assert "// the column" in repr(conflicting)


@pytest.mark.parametrize(("name", "lanes", "bound"), [("float", 128, "instruction issue"), ("double", 64, "f64")])
def test_arithmetic_runs_at_the_rate_of_its_pipe(name, lanes, bound):
    estimate = kernel(f"powers<{name}>").estimate(132, 1024, np.empty(132 * 1024, name[0]), 1000)
    assert estimate.bound == bound
    assert 1 < cycles(estimate) / (1024 * 4 * 1000 / lanes) < 1.3
    assert estimate.roofline.operations == pytest.approx(132 * 1024 * 8 * 1000, rel=0.01)


@pytest.mark.parametrize(("stride", "latency"), [(0, H100.l1_latency), (64, H100.dram_latency)])
def test_a_chain_of_loads_takes_their_latencies_for_the_values_given(stride, latency):
    following = np.arange(64_064, dtype="i4") + stride
    estimate = kernel("chase").estimate(1, 1, following, np.zeros(1, "i4"), 1000)
    assert estimate.bound == "memory latency"
    assert cycles(estimate) == pytest.approx(1000 * latency, rel=0.35 if stride == 0 else 0.1)
    assert "the values that were given" in repr(estimate)


def test_atomics_on_one_word_take_turns():
    bins, spread = np.zeros(MILLION, "i4"), np.arange(MILLION, dtype="i4")
    crowded, apart = (kernel("count").estimate(4096, 256, bins, keys) for keys in (0 * spread, spread))
    assert crowded.bound == "contended atomics"
    assert cycles(crowded) == pytest.approx(MILLION * H100.atomic_turn, rel=0.05)
    assert apart.microseconds < crowded.microseconds / 50


def test_atomics_that_the_assembler_adds_up_take_one_turn_for_a_warp():
    estimate = kernel("tally").estimate(4096, 256, np.zeros(1, "i4"))
    assert cycles(estimate) == pytest.approx(MILLION / 32 * H100.atomic_turn, rel=0.1)


@pytest.mark.parametrize(("pitch", "wavefronts"), [(32, 32), (36, 4)])
def test_shared_loads_that_the_assembler_merges_count_as_one_vector(pitch, wavefronts):
    estimate = kernel(f"rows<{pitch}>").estimate(132, 1024, np.empty(132 * 1024, "f4"))
    assert cycles(estimate) == pytest.approx(32 * 512 * wavefronts, rel=0.2)


def test_constant_memory_serves_one_address_at_a_time():
    alike, apart = (kernel("look_up").estimate(132, 1024, np.empty(132 * 1024, "f4"), spread) for spread in (0, 1))
    assert apart.microseconds > 16 * alike.microseconds


def test_a_sector_that_is_written_in_part_is_read_first():
    y = np.empty(32 * MILLION, "f4")
    estimate = kernel("spaced").estimate(y.size // 8 // 1024, 1024, y, 8)
    assert estimate.microseconds == pytest.approx(2 * y.nbytes / H100.dram_read_bandwidth / 1000, rel=0.1)


@pytest.mark.parametrize(("megabytes", "read"), [(4, 4), (128, 512)])
def test_data_that_blocks_share_comes_from_dram_again_only_if_l2_has_lost_it(megabytes, read):
    x, y = np.empty(megabytes * MILLION // 4, "f4"), np.empty(128 * MILLION, "f4")
    estimate = kernel("reread").estimate(y.size // 1024, 256, x, y, x.size // 4 - 1)
    assert estimate.dram_bytes / MILLION == pytest.approx(512 + read, rel=0.02)


def test_uneven_blocks_count_with_their_own_work():
    estimate = kernel("triangle").estimate(2000, 256, np.empty(2000 * 256, "f4"))
    assert estimate.bound == "special functions"
    assert 1 < cycles(estimate) / (2000 * 256 * 1000 / H100.special_rate / 132) < 1.3


def test_a_last_block_with_work_of_its_own_is_found():
    estimate = kernel("finish").estimate(1000, 32, np.empty(32_000, "f4"), 50_000)
    assert 4 < cycles(estimate) / 50_000 < 6  # An fma's latency is 4 cycles.
    assert "Blocks differ widely" in repr(estimate)


def test_no_array_or_variable_changes():
    at, y, advance = np.arange(512, dtype="i4"), np.full(512, 7, "f4"), kernel("advance")
    assert advance.estimate(2, 256, at, wb.Out(y), count=True, backend="gpu").microseconds > H100.launch
    assert (at.tolist(), set(y.tolist()), advance.variables["launches"]) == ([*range(512)], {7}, 0)


@pytest.mark.parametrize(
    ("name", "arrays", "keywords", "words"),
    [
        ("relay", ["i4"], {}, "wait for each other"),
        ("locked", ["i4"], {}, r"(?s)wait for each other.*atomicCAS"),
        ("together", ["i4"], {"cooperative": True}, "wait for each other"),
        ("queue", ["i4", "f4"], {}, r"(?s)share out their work.*atomicAdd\(next"),
    ],
)
def test_blocks_that_depend_on_each_other_are_refused(name, arrays, keywords, words):
    with pytest.raises(wb.Unavailable, match=words):
        kernel(name).estimate(64, 1, *(np.zeros(1000, dtype) for dtype in arrays), **keywords)


def test_what_a_launch_would_refuse_is_refused():
    x = np.empty(1024, "f4")
    with pytest.raises(wb.InvalidConfig, match=r"block\.x is 2,048"):
        kernel("copy").estimate(1, 2048, x, x)
    with pytest.raises(wb.KernelFault, match="out_of_bounds"):
        kernel("copy").estimate(8, 256, x, x)
    with pytest.raises(wb.Unavailable, match=r"not for A100\. Run `workbench calibrate`"):
        kernel("copy").estimate(1, 256, x, x, target="A100")
    with pytest.raises(wb.Unavailable, match="too long to be recorded"):
        kernel("endless").estimate(1, 1, np.zeros(2, "i4"))
    with pytest.raises(wb.Unavailable, match="is a spec kernel"):
        wb.Kernel.from_spec(lambda w, x: None).estimate(1, 32, x)


def test_a_card_of_ones_own_is_used(tmp_path):
    slower = {name: getattr(H100, name) / 4 for name in ("dram_read_bandwidth", "dram_copy_bandwidth")}
    dataclasses.replace(H100, name="mine", capability=80, **slower).save(tmp_path / "card.json")
    estimate = copying(256 * MILLION, target=wb.Card.load(tmp_path / "card.json"))
    assert estimate.microseconds == pytest.approx(4 * copying(256 * MILLION).microseconds, rel=0.05)
    assert "on mine" in repr(estimate)
    assert "Hopper cards alone" in repr(estimate)


@pytest.mark.parametrize("text", ["[]", '{"name": "H100"}', "no JSON"])
def test_a_file_that_is_no_card_is_refused(text, tmp_path):
    (tmp_path / "card.json").write_text(text)
    with pytest.raises(ValueError, match="is not a card"):
        wb.Card.load(tmp_path / "card.json")


def test_ptx_without_source_lines_has_its_own():
    ptx = "\n".join(x for x in kernel("copy").ptx.split(".section")[0].split("\n") if x.split()[:1] != [".loc"])
    estimate = wb.Kernel.from_ptx(ptx, "copy").estimate(65536, 256, *np.empty((2, 64 * MILLION), "f4"))
    assert estimate.microseconds == pytest.approx(copying(256 * MILLION).microseconds, rel=0.02)
    assert {cost.source.split(".")[0] for cost in estimate.costliest()[:2]} == {"ld", "st"}


def test_a_numba_kernel_is_estimated():
    cuda = pytest.importorskip("numba_cuda") and pytest.importorskip("numba.cuda")

    @cuda.jit
    def double(x, y):
        y[cuda.grid(1)] = 2 * x[cuda.grid(1)]

    estimate = wb.Kernel.from_numba(double).estimate(65536, 512, *np.empty((2, 32 * MILLION)))
    assert estimate.microseconds == pytest.approx(copying(256 * MILLION).microseconds, rel=0.1)
    assert "2 * x" in estimate.costliest()[0].source


def test_tritons_configurations_are_ranked_and_their_hooks_undone():
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def shift(x, target, warm, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK < 4096)
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(x + at) + warm)

    def clear(args):
        args["target"][:] = 0

    configs = [triton.Config({"BLOCK": block}, pre_hook=clear) for block in (32, 4096, 1024, 128)]
    tuned, (x, y) = wb.Kernel.from_triton(triton.autotune(configs, [])(shift)), np.ones((2, 4 * MILLION), "f4")
    args = lambda meta: (x.size // meta["BLOCK"],), x, y, 1.0
    ranked = tuned.rank(*args, launch_target="H200")
    assert [(each.config.kwargs["BLOCK"], each.target) for each in ranked] == [(x, "H200") for x in (1024, 128, 32)]
    assert ranked[-1].bound == "block launches"
    assert tuned.estimate(*args, launch_target="H200") == ranked[0]
    assert tuned.estimate(*args, launch_target="H200", config=configs[0]) == ranked[-1]
    assert y.all()
    assert tuned.estimate((0,), *args[1:]).microseconds == 0


def test_a_plan_is_estimated_without_operands():
    a = np.empty((4096, 4096), "f2")
    estimate = wb.plan_matmul(a, a).estimate()
    assert estimate.bound == "tensor cores"
    assert estimate.roofline.operations == pytest.approx(2 * 4096**3, rel=0.05)
    assert 500 < 2 * 4096**3 / estimate.microseconds / 1e6 < 850


def test_a_plans_launches_add_up():
    a, b = np.empty((128, 65536), "f4"), np.empty((65536, 128), "f4")
    estimate = (plan := wb.plan_matmul(a, b, blueprint=wb.Blueprint(split_k=16))).estimate(target="H200")
    assert len(estimate.launches) == len(plan.launches) > 1
    assert estimate.microseconds == pytest.approx(sum(each.microseconds for each in estimate.launches))


def test_the_time_of_a_power_depends_on_its_exponent():
    plan = wb.plan_powi(x := np.ones(4 * MILLION, "f4"), 2)
    assert [plan.estimate(x, exponent).bound for exponent in (2, 2**30 - 1)] == ["DRAM bandwidth", "f64"]
    assert "every exponent was taken as 0" in repr(plan.estimate())
    with pytest.raises(TypeError, match="both of its operands"):
        plan.estimate(x)
