"""Users' kernels in many styles, held to the bits that a GPU gave."""

import importlib
import json
import sys

import numpy as np
import pytest

import workbench as wb
from tests.kernels.launches import LAUNCHES
from tests.own_kernels import RECORD, digests

FLOAT = np.finfo(np.float32)


@pytest.mark.parametrize("name", LAUNCHES)
def test_results_have_the_recorded_bits(compiled_backend, name):
    if LAUNCHES[name].file == "tritons":
        pytest.importorskip("triton")
    assert digests(name, compiled_backend) == json.loads(RECORD.read_text("utf-8"))["launches"][name]


@pytest.mark.parametrize(
    ("header", "expression", "value"),
    [
        ("cuda_runtime.h", "-INFINITY", -np.inf),
        ("cuda_runtime.h", "M_PI", np.pi),
        ("math.h", "NAN", np.nan),
        ("math.h", "HUGE_VAL", np.inf),
        ("cmath", "std::sqrt(9) + std::fmaxf(1, 2) + std::llround(2.5)", 8),
        ("cfloat", "FLT_MAX", FLOAT.max),
        ("cfloat", "FLT_MIN", FLOAT.smallest_normal),
        ("cfloat", "FLT_EPSILON", FLOAT.eps),
        ("float.h", "DBL_MAX", sys.float_info.max),
        ("float.h", "DBL_MIN", sys.float_info.min),
        ("float.h", "DBL_EPSILON", sys.float_info.epsilon),
        ("climits", "INT_MIN", -(2**31)),
        ("cstdint", "std::uint_least8_t(259) + uint64_t(UINT32_MAX)", 2**32 + 2),
        ("cstddef", "offsetof(int4, z)", 8),
        ("algorithm", "std::clamp(7, 1, std::max(2, 3))", 3),
        ("limits", "std::numeric_limits<float>::lowest()", FLOAT.min),
        ("utility", "std::pair(1, 2).second", 2),
    ],
)
def test_the_standard_headers_need_no_flags(header, expression, value):
    kernel = wb.Kernel.from_cuda(f"#include <{header}>\n__global__ void show(double* out) {{ *out = {expression}; }}")
    kernel.launch(1, 1, out := np.zeros(1))
    np.testing.assert_array_equal(out, value)


def test_printf_writes_what_a_gpu_does(capsys):
    LAUNCHES["printf"].run("ptx")
    assert capsys.readouterr().out == "warp -0441 10000000000 -55.12 z%\n"


def test_a_failed_assertion_names_its_thread():
    with pytest.raises(wb.KernelFault, match=r"`in\[threadIdx.x\] < 1000` failed") as caught:
        LAUNCHES["printf"].kernel().launch(1, 4, np.array([0, 0, 1000, 0], "i4"), None)
    assert (caught.value.kind, tuple(caught.value.thread)) == ("trap", (2, 0, 0))


def test_variables_last_between_launches(compiled_backend):
    kernel = wb.Kernel.from_cuda("__device__ int count = 5; __global__ void next(int* out) { *out = ++count; }")
    for expected in 6, 7:
        kernel.launch(1, 1, out := np.zeros(1, "i4"), backend=compiled_backend)
        assert out == expected


def test_triton_takes_functions_and_types_as_constants_and_asserts():
    tl, kernels = pytest.importorskip("triton.language"), importlib.import_module("tests.kernels.tritons")
    kernel, x = wb.Kernel.from_triton(kernels.checked_map), np.full(32, 1.75, "f4")
    kernel.launch(1, x, 2.0, kernels.doubled, THROUGH=tl.int32)
    np.testing.assert_array_equal(x, 3)
    with pytest.raises(wb.KernelFault, match="too large"):
        kernel.launch(1, x, 2.0, kernels.doubled, THROUGH=tl.int32)


def test_triton_takes_its_options_and_refuses_bad_ones_clearly():
    tl, kernels = pytest.importorskip("triton.language"), importlib.import_module("tests.kernels.tritons")
    kernel, x = wb.Kernel.from_triton(kernels.checked_map), np.full(32, 1.75, "f4")

    def launch(**keywords):
        kernel.launch(1, x, 9.0, kernels.doubled, **{"THROUGH": tl.int32, **keywords})

    launch(launch_pdl=True, launch_cooperative_grid=True, sanitize_overflow=False, num_warps=np.int64(2))
    np.testing.assert_array_equal(x, 3)
    with pytest.raises(wb.InvalidConfig, match="num_warps must be a power of two, not 3"):
        launch(num_warps=3)
    with pytest.raises(TypeError, match="num_wraps is no parameter of checked_map"):
        launch(num_wraps=4)
    with pytest.raises(TypeError, match="parameter THROUGH"):
        launch(THROUGH=[1])


def test_triton_takes_a_list_of_arrays_and_a_bf16_number():
    pytest.importorskip("triton")
    kernel = wb.Kernel.from_triton(importlib.import_module("tests.kernels.tritons").scale_each)
    kernel.launch(2, arrays := [np.ones(1, "f4"), np.full(1, 2, "f4")], np.dtype("bfloat16").type(1.5))
    assert np.concatenate(arrays).tolist() == [1.5, 3]


@pytest.mark.parametrize("macro", ["T", "N", "POSITION", "part", "of"])
def test_a_users_macros_do_not_reach_our_own_code(macro):
    text = f"#define {macro} 5\nstruct Pair {{ int a, b; }};\n"
    text += f"__global__ void sum(Pair p, int* y) {{ *y = p.b + {macro}; }}"
    wb.Kernel.from_cuda(text).launch(1, 1, (1, 2), y := np.zeros(1, "i4"))
    assert y == 7
