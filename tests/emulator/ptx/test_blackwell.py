"""Blackwell's instructions outside tensor memory, by the PTX manual; and 128-bit registers, which Hopper has too."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.ptx_harness import run_form
from workbench.core.dtypes import BF16

NARROW = {"e2m1": ml_dtypes.float4_e2m1fn, "e2m3": ml_dtypes.float6_e2m3fn, "e3m2": ml_dtypes.float6_e3m2fn}


def on_blackwell(form, *operands):
    return run_form(form, [x.view(f"u{x.itemsize}") for x in operands], target="B200")[0]


@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats_round_to_nearest_even_saturate_and_widen(name):
    dtype, shift = NARROW[name], 4 if name == "e2m1" else 8
    largest = float(ml_dtypes.finfo(dtype).max)
    high = np.float32([*np.arange(-32, 32, 1 / 64), -np.inf, np.nan])
    rounded = [np.nan_to_num(x, nan=largest).clip(-largest, largest).astype(dtype) for x in (high, high[::-1])]
    pairs = on_blackwell(f"cvt.rn.satfinite.{name}x2.f32 ={name}x2, $f32, $f32", high, high[::-1].copy())
    np.testing.assert_array_equal(pairs, rounded[0].view("u1").astype(int) << shift | rounded[1].view("u1"))
    halves = on_blackwell(f"cvt.rn.f16x2.{name}x2 =b32, ${name}x2", pairs)
    assert halves.tobytes() == np.stack(rounded[::-1], axis=1).astype("f2").tobytes()


def test_scales_round_to_a_power_of_two():
    values = np.float32([0, 2.0**-127, 2.0**-126.5, 1, 1.01, -3, 3e38, np.inf, np.nan])
    for mode, exponents in {
        "rz": [0, 0, 0, 127, 127, 128, 254, 255, 255],
        "rp": [0, 0, 1, 127, 128, 129, 255, 255, 255],
        "rp.satfinite": [0, 0, 1, 127, 128, 129, 254, 254, 255],
    }.items():
        assert (
            on_blackwell(f"cvt.{mode}.ue8m0x2.f32 =b16, $f32, $f32", np.zeros_like(values), values).tolist()
            == exponents
        )
    widened = on_blackwell("cvt.rn.bf16x2.ue8m0x2 =b32, $b16", (bits := np.arange(256, dtype="u1")).view("u2"))
    np.testing.assert_array_equal(widened.view(BF16).astype("f4"), bits.view(ml_dtypes.float8_e8m0fnu).astype("f4"))


def test_packed_mixed_and_three_operand_arithmetic():
    a, b, c = np.random.default_rng(0).integers(-99, 99, (3, 128)).astype("f4")
    for form, operands, expected in (
        ("fma.rn.f32x2 =b64, $b64, $b64, $b64", [x.view("u8") for x in (a, b, c)], a * b + c),
        ("sub.f32x2 =b64, $b64, $b64", [a.view("u8"), b.view("u8")], a - b),
        ("fma.rn.f32.bf16 =f32, $b16, $b16, $f32", [a.astype(BF16), b.astype(BF16), c], a * b + c),
        ("max.f32 =f32, $f32, $f32, $f32", [a, b, c], np.max([a, b, c], axis=0)),
        ("min.abs.f32 =f32, $f32, $f32, $f32", [a, b, c], np.abs([a, b, c]).min(axis=0)),
        ("redux.sync.max.abs.f32 =f32, $f32, -1", [a], np.abs(a).reshape(4, 32).max(axis=1).repeat(32)),
    ):
        np.testing.assert_array_equal(on_blackwell(form, *operands).view("f4"), expected, form)


def test_a_256_bit_access_needs_its_alignment():
    kernel = wb.Kernel.from_cuda(r"""__global__ void turn(long long* x) {
      asm volatile("{ .reg .b64 a, b, c, d; mov.b64 a, %0; ld.global.v4.b64 {a, b, c, d}, [a];"
                   "st.global.v4.b64 [%0], {d, a, b, c}; }" :: "l"(x) : "memory");
    }""")
    kernel.launch(1, 1, x := np.arange(4), target="B200")
    assert x.tolist() == [3, 0, 1, 2]
    shifted = wb.Kernel.from_ptx(kernel.ptx.replace("[a]", "[a+16]"))
    with pytest.raises(wb.KernelFault, match="misaligned"):
        shifted.launch(1, 1, np.arange(8), target="B200")


def test_128_bit_loads_stores_and_atomics(compiled_backend):
    kernel = wb.Kernel.from_cuda(r"""__global__ void wide(unsigned long long* x) {
      asm volatile("{ .reg .b128 a, b, old; .reg .b64 low, high; ld.relaxed.gpu.global.b128 a, [%0];"
                   "mov.b128 {low, high}, a; mov.b128 b, {high, low};"
                   "atom.global.cas.b128 old, [%0], b, b; st.global.b128 [%0 + 16], old;"
                   "atom.global.cas.b128 old, [%0], a, b; atom.global.exch.b128 old, [%0 + 32], old;"
                   "st.global.b128 [%0 + 48], old; }" :: "l"(x + 8 * threadIdx.x) : "memory");
    }""")
    kernel.launch(1, 3, x := np.arange(24, dtype="u8").reshape(3, 8), backend=compiled_backend)
    assert x.tolist() == (np.array([1, 0, 0, 1, 0, 1, 4, 5]) + 8 * np.arange(3)[:, None]).tolist()


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("m16n16.x1.trans.shared.b8 {%0, %1}", lambda lane, i: 16 * (lane % 4 * 4 + i % 4) + lane // 4 + i // 4 * 8),
        (
            "m8n16.x1.shared.b8x16.b4x16_p64 {%0}",
            lambda lane, i: (lane // 4 * 16 + lane % 4 * 2 + i // 2 >> i % 2 * 4 & 15) * (i < 4),
        ),
    ],
)
def test_ldmatrix_of_bytes(form, expected):
    kernel = wb.Kernel.from_cuda(f"""__global__ void load(uint2* y) {{
      __shared__ __align__(16) unsigned char tile[256];
      for (int i = threadIdx.x; i < 256; i += 32) tile[i] = i;
      uint2 r = {{}};
      asm volatile("ldmatrix.sync.aligned.{form}, [%2];" : "+r"(r.x), "+r"(r.y)
                   : "r"(unsigned(__cvta_generic_to_shared(tile + threadIdx.x % 16 * 16))) : "memory");
      y[threadIdx.x] = r;
    }}""")
    kernel.launch(1, 32, y := np.zeros((32, 8), "u1"), target="RTX5090")
    np.testing.assert_array_equal(y, expected(*np.indices((32, 8))))


STEALING = r"""__global__ void steal(int* doers) {
  __shared__ uint4 response;
  __shared__ unsigned long long gate;
  unsigned at = __cvta_generic_to_shared(&response), ready = __cvta_generic_to_shared(&gate), found = 1;
  asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(ready) : "memory");
  for (unsigned x = blockIdx.x, y = blockIdx.y, parity = 0; found; parity ^= 1) {
    doers[y * gridDim.x + x] = blockIdx.y * gridDim.x + blockIdx.x;
    asm volatile(
        "{ .reg .b128 r; .reg .pred p; mbarrier.arrive.expect_tx.shared.b64 _, [%4], 16;"
        "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%3], [%4];"
        "again: mbarrier.try_wait.parity.shared.b64 p, [%4], %5; @!p bra again; ld.shared.b128 r, [%3];"
        "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, r; selp.u32 %0, 1, 0, p;"
        "@p clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {%1, %2, _, _}, r; }"
        : "=r"(found), "+r"(x), "+r"(y) : "r"(at), "r"(ready), "r"(parity) : "memory");
  }
}"""


@pytest.mark.parametrize(("seed", "expected"), [(0, [0, 0, 0, 3, 3, 3, 6, 6]), (-1, range(8))])
def test_the_seed_decides_how_much_work_a_block_takes_over(seed, expected):
    wb.Kernel.from_cuda(STEALING).launch((4, 2), 1, doers := np.full(8, -1, "i4"), target="B200", seed=seed)
    assert doers.tolist() == list(expected)
