"""Results recorded on a Hopper GPU that the PTX manual does not give, or that are easy to get wrong."""

import numpy as np
import pytest

import workbench as wb
from tests.ptx_harness import run_form

THREE = "=u32, $u32, $u32"
CASES = [
    (
        f"add.cc.u32 {THREE}; subc.cc.u32 {THREE}; addc.u32 {THREE}",
        [0, 0, 0xFFFFFFFF, 0x5EB561BD, 0x656412AF, 0x33],
        [0, 0xA14A9E41, 0x656412E3],
    ),
    (
        f"sub.cc.u32 {THREE}; addc.cc.u32 {THREE}; subc.u32 {THREE}",
        [0xD, 0, 0xFFFFFFFC, 7, 0x14, 2],
        [0xD, 4, 0x12],
    ),
    ("bfe.u64 =u64, $u64, $u32, $u32", [0x7FFF, 0x10000, 0x46], [0]),
    ("bfe.s64 =s64, $s64, $u32, $u32", [0xFFFF21BFC5249FFB, 0x9725, 0x36], [2**64 - 1]),
    ("bfi.b64 =b64, $b64, $b64, $u32, $u32", [0, 0x800001, 0xA, 0x2F05], [1]),
    ("fns.b32 =b32, $b32, $b32, $b32", [0xFFFFFF, 1, 2**31], [0]),
    ("sad.s64 =s64, $s64, $s64, $s64", [1, 2**63, 0x14], [2**63 + 0x15]),
    ("cvt.f32.f32 =f32, $f32", [0xFF800001], [0xFF800001]),
    ("cvt.f64.f64 =f64, $f64", [0x7FF0000000000001], [0x7FF0000000000001]),
    ("cvt.ftz.f64.f32 =f64, $f32", [0xFF800001], [0x7FFFFFFFE0000000]),
    ("cvt.rp.ftz.f16.f32 =f16, $f32", [0x400000], [1]),
    ("cvt.rna.satfinite.tf32.f32 =tf32, $f32", [0x7FC00000], [0x7FBFE000]),
    ("rsqrt.approx.f64 =f64, $f64", [1], [0x6180000000000000]),
    ("rsqrt.approx.f64 =f64, $f64", [0x4004000000000000], [0x3FE43D136248490F]),
    ("div.approx.f32 =f32, $f32, 0f000116C2", [0x800001], [0x42EB19A5]),
    ("div.approx.f32 =f32, $f32, 0f7F000001", [0x7F7FFFFF], [0]),
    ("div.full.ftz.f32 =f32, $f32, 0f7F000001", [0x7F7FFFFF], [0x3FFFFFFD]),
    ("sin.approx.f32 =f32, 0f80400001; mov.f32 =f32, $f32", [0], [0x80000000, 0]),
]


@pytest.mark.parametrize(("form", "operands", "expected"), CASES, ids=[case[0] for case in CASES])
def test_recorded_result(form, operands, expected, compiled_backend):
    assert [result[0] for result in run_form(form, [[value] for value in operands], compiled_backend)] == expected


def test_a_vector_atomic_reads_all_its_operands_before_it_writes_a_result():
    kernel = wb.Kernel.from_ptx(""".version 8.1
.target sm_90
.address_size 64
.visible .entry swap(.param .u64 x) {
  .reg .f32 a, b;
  .reg .u64 p;
  ld.param.u64 p, [x];
  ld.global.v2.f32 {a, b}, [p + 8];
  atom.global.add.v2.f32 {b, a}, [p], {a, b};
  st.global.v2.f32 [p + 8], {a, b};
}""")
    kernel.launch(1, 1, x := np.float32([1, 2, 30, 40]))
    assert x.tolist() == [31, 42, 2, 1]


@pytest.mark.parametrize("operation", ["mul", "div", "fma"])
def test_a_result_is_flushed_if_it_would_be_subnormal_with_no_limit_on_the_exponent(operation, compiled_backend):
    random, smallest = np.random.default_rng(0), np.finfo("f4").smallest_normal
    b = random.uniform(1, 2, 4096).astype("f4") * np.float32(2**30 if operation == "div" else 2**-30)
    a = (smallest * b if operation == "div" else smallest / b) * random.choice(np.float32([-1, 1]), len(b))
    a = (a.view("i4") + random.integers(-1, 2, len(a), "i4")).view("f4")
    exact = a.astype("f8") / b if operation == "div" else a.astype("f8") * b
    is_tiny = abs((4 * exact).astype("f4")) < 4 * smallest
    expected = np.where(is_tiny, np.copysign(0, exact), exact).astype("f4")
    form = f"{operation}.rn.ftz.f32 =f32, $f32, $f32{', 0f00000001' * (operation == 'fma')}"
    [got] = run_form(form, [a.view("u4"), b.view("u4")], compiled_backend)
    assert got.tolist() == expected.view("u4").tolist()
    assert 0 < is_tiny.sum() < len(a)
