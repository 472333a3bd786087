"""Arguments are what the kernel thinks they are."""

import functools

import numpy as np
import pytest

import workbench as wb
from tests.runtime.kernels.support import each_compiler

HEADERS = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
struct Point { float x, y, z; };
struct Entry { int key; double value; };
struct Edge { int from, to, weight, id; };
struct Made { float x, y; __device__ Made(float, float); };
struct Counter { __device__ Counter(); private: int count; };
struct Row { float values[64]; };
struct Opaque;
namespace c10 { struct BFloat16 { unsigned short bits; }; }
"""
ENTRY = [("key", "i4"), ("value", "f8")]
# For each pointee: the arrays that can be meant, and those that cannot.
POINTEES = {
    "int": (["i4", "u4", "i1"], ["i8", "i2", "f4", "?"]),
    "unsigned": (["i4", "f2", "u1"], ["f4", "u8"]),
    "long long": (["i8", "u8"], ["f8", "i4"]),
    "unsigned short": (["f2", "bfloat16", "i2"], ["i4", "f4"]),
    "float4": (["f4", "c8", "f4,f4,f4,f4", "u1"], ["f8", "i4", "f2"]),
    "int2": (["i4", "f2"], ["i8", "f4"]),
    "half2": (["f2", "u2", "u4"], ["f4", "bfloat16"]),
    "__nv_bfloat162": (["bfloat16"], ["f2", "f4"]),
    "__nv_fp8_e4m3": (["float8_e4m3fn", "u1"], ["float8_e5m2", "f4"]),
    "c10::BFloat16": (["bfloat16"], ["f2"]),
    "Point": (["f4", "f4,f4,f4"], ["f8", "f8,f8,f8", "i4"]),
    "Entry": ([np.dtype(ENTRY, align=True), "u1"], [ENTRY]),
    "Edge": (["i4", "i4,i4,i4,i4"], ["i8", "f4"]),
    "Made": (["f4", "c8"], ["c16", "i8", "f8"]),
    "Counter": (["i4"], ["i8"]),
    "Row": (["f4"], ["f2"]),
    "float*": (["u8", "i8"], ["f4", "f8", "i4"]),
    **{free: (["f2", "f4", "f8", "i8"], []) for free in ("int4", "uint4", "void", "char", "unsigned char", "Opaque")},
}


@functools.cache
def taking(pointee, compiler="nvrtc"):
    return wb.Kernel.from_cuda(f"{HEADERS}__global__ void k({pointee} const* x) {{}}", compiler=compiler)


@pytest.mark.parametrize("pointee", POINTEES)
def test_an_array_whose_type_cannot_be_meant_is_refused(pointee):
    meant, mistaken = POINTEES[pointee]
    for dtype in meant:
        assert taking(pointee).launch(1, 1, np.zeros(48, dtype)).backend == "ptx"
    for dtype in mistaken:
        with pytest.raises(TypeError, match=r"parameter x of k is a pointer to .*its array holds .*\.view\(\)"):
            taking(pointee).launch(1, 1, np.zeros(48, dtype))


@each_compiler
def test_the_arrays_in_lists_and_structs_are_checked_too(compiler):
    text = "struct Pair { const int* a; float2 b; }; __global__ void k(float4** list, Pair pair, void* any) {}"
    kernel = wb.Kernel.from_cuda(text, compiler=compiler)
    floats, ints = np.zeros(4, "f4"), np.zeros(4, "i4")
    kernel.launch(1, 1, [floats], (ints, (1, 2)), np.zeros(1))
    for args in (
        ([floats, np.zeros(4)], (ints, (1, 2))),
        ([floats], (np.arange(4), (1, 2))),
        ([], (ints, np.float64(1))),
    ):
        with pytest.raises(TypeError, match=r"holds [fi]64"):
            kernel.launch(1, 1, *args, None)


def test_a_tensor_map_for_a_larger_struct_asks_for_a_tuple():
    text = "struct alignas(64) Map { long words[16]; }; struct Atom { Map map; int n; }; __global__ void k(Atom a) {}"
    kernel, described = wb.Kernel.from_cuda(text), wb.TensorMap(np.zeros((8, 64), "f2"), (8, 64))
    with pytest.raises(TypeError, match="Pass a tuple"):
        kernel.launch(1, 1, described)
    assert kernel.launch(1, 1, (described, 1)).backend == "ptx"


DEFAULTS = """
#include <cuda_fp16.h>
enum Mode { PLAIN, TWICE = 2 };
namespace ops {
constexpr int BASE = 1 << 4;
__global__ void prototyped(float* y, int = BASE >> 1, char letter = ',');
__global__ void prototyped(float* y, int n, char letter) { *y = n + letter; }
template <class T, int N = 3> __global__ void scaled(T* y, T by = T(N) / 2, Mode mode = TWICE) { *y = by * mode; }
}
__global__ void mixed(float* y, float2 pair = make_float2(1, 2), __half h = __float2half(.5f),  // a, b = c
                      const float* more = nullptr, bool small = 1 < 2, dim3 size = {3, 4}) {
  *y = pair.y + __half2float(h) + (more ? *more : 0) + small + size.y;
}
__global__ void named(const char* text = "hello") {}
"""


@each_compiler
@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("prototyped", (), 8 + ord(",")),
        ("prototyped", (1,), 1 + ord(",")),
        ("scaled<float>", (), 3),
        ("ops::scaled<float, 5>", (), 5),
        ("mixed", (), 7.5),
        ("mixed", ((0, 3), 1, np.float32([10])), 19),
    ],
)
def test_default_arguments_apply(name, args, expected, compiler, compiled_backend):
    kernel = wb.Kernel.from_cuda(DEFAULTS, name, compiler=compiler)
    kernel.launch(1, 1, y := np.zeros(1, "f4"), *args, backend=compiled_backend)
    assert y == expected


def test_a_missing_argument_without_a_usable_default_is_refused():
    with pytest.raises(TypeError, match="takes 6 arguments, but was launched with 0"):
        wb.Kernel.from_cuda(DEFAULTS, "mixed").launch(1, 1)
    with pytest.raises(TypeError, match="default argument of text"):
        wb.Kernel.from_cuda(DEFAULTS, "named").launch(1, 1)


class Copying:
    def __init__(self):
        self.values = np.ones(4, "f4")

    def __array__(self, dtype=None, copy=None):
        return self.values.copy()


class Exporting(Copying):
    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


@wb.Kernel.from_spec
def spec_triple(w, x, y):
    y[w.unit] = 3 * x[w.unit]


@functools.cache
def triple():
    return wb.Kernel.from_cuda("__global__ void k(const float* x, float* y) { y[threadIdx.x] = 3 * x[threadIdx.x]; }")


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: triple().launch(1, 4, x, y),
        lambda x, y: triple().launch(1, 4, x, wb.Out(y)),
        lambda x, y: wb.Kernel.from_cuda(
            "__global__ void k(int c, float* x, float* y) { (c ? y : x)[threadIdx.x] = 3; }"
        ).launch(1, 4, 1, x, y),
        lambda x, y: spec_triple.launch(1, 4, x, y),
        lambda x, y: wb.matmul(3 * np.eye(4, dtype="f4"), x, out=y),
    ],
)
def test_an_output_is_never_a_hidden_copy(call):
    call(Copying(), y := Exporting())
    assert set(y.values) == {3}
    with pytest.raises(TypeError, match="Copying"):
        call(Copying(), Copying())


def test_misalignment_survives_a_trip_between_libraries():
    torch = pytest.importorskip("torch")
    kernel = wb.Kernel.from_cuda("__global__ void k(const float4* x, float4* y) { *y = *x; }")
    trips = [
        lambda part: torch.ones(16)[part].numpy(),
        lambda part: torch.from_numpy(np.ones(16, "f4")[part]),
        lambda part: np.from_dlpack(torch.ones(16)[part]),
        lambda part: torch.from_dlpack(np.ones(16, "f4")[part]),
        lambda part: np.asarray(memoryview(np.ones(16, "f4")[part])),
        lambda part: np.frombuffer(bytearray(64), "f4", 4, 4 * part.start),
    ]
    for trip in trips:
        kernel.launch(1, 1, trip(slice(4, 8)), np.ones(4, "f4"))
        with pytest.raises(wb.KernelFault, match="misaligned"):
            kernel.launch(1, 1, trip(slice(1, 5)), np.ones(4, "f4"))
