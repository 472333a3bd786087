"""Listing the kernels of a source, and picking one."""

import numpy as np
import pytest

import workbench as wb
from tests.helpers import stored_by
from tests.runtime.kernels.support import STORE, each_compiler, needs_nvcc

NAMED = """
template <int N, class T = int> __global__ void fill(T* out) { *out = N; }
namespace outer {
__global__ void nested(int* out) { *out = 1; }
namespace inner { template <class T> __global__ void __launch_bounds__(32) deep(T* out) { *out = 7; } }
}
extern "C" __global__ void plain(int* out) { *out = 2; }
static __global__ void hidden(int* out) { *out = 3; }
__global__ void twice(int* whole) { *whole = 4; }
__global__ void twice(float* real) { *real = 5; }
namespace { __global__ void unnamed(int* out) { *out = 6; } }
template <bool B> __global__ void made(int* out) { *out = 8 + B; }
template __global__ void made<true>(int*);
#if 0
__global__ void retired() {}
#endif
__device__ int helper() { return 6; }
"""
LISTED = ["fill<...>", "hidden", "made<true>", "outer::inner::deep<...>", "outer::nested", "plain"]
LISTED += ["twice(float*)", "twice(int*)", "unnamed"]
VALUES = {"fill<8>": 8, "outer::nested": 1, "plain": 2, "hidden": 3, "twice(int*)": 4, "unnamed": 6, "made<true>": 9}
SHORTENED = {"fill<2 + 7, int>": 9, "nested": 1, "inner::deep<int>": 7, "made": 9, "twice(int* whole)": 4}


@each_compiler
def test_kernels_are_listed_by_their_source_names(compiler):
    assert sorted(wb.Kernel.names_in(NAMED, compiler=compiler)) == LISTED


@pytest.mark.parametrize(("name", "value"), (VALUES | SHORTENED).items())
def test_a_kernel_is_found_by_its_name(name, value, compiled_backend):
    assert stored_by(wb.Kernel.from_cuda(NAMED, name, compiler="nvrtc"), compiled_backend) == value


@needs_nvcc
@pytest.mark.parametrize("name", ["fill<8>", "hidden", "twice(int*)", "unnamed"])
def test_nvcc_finds_them_too(name, compiled_backend):
    assert stored_by(wb.Kernel.from_cuda(NAMED, name, compiler="nvcc"), compiled_backend) == VALUES[name]


@pytest.mark.parametrize(("name", "parameter"), [("twice(int*)", "whole"), ("twice(float*)", "real")])
def test_an_overload_has_its_own_parameters(name, parameter):
    assert [found.name for found in wb.Kernel.from_cuda(NAMED, name).parameters] == [parameter]


@pytest.mark.parametrize("name", [None, "absent", "fill", "helper", "twice", "retired"])
def test_a_name_that_picks_no_kernel_lists_them(name):
    with pytest.raises((ValueError, wb.CompileError), match=r"has .*twice\(float\*\).*fill<\.\.\.>"):
        wb.Kernel.from_cuda(NAMED, name, compiler="nvrtc")


@needs_nvcc
def test_an_instance_that_no_name_reaches_is_listed_and_picked_mangled(compiled_backend):
    source = """template <class F> __global__ void apply(int* out, F f) { *out = f(); }
    int main() { apply<<<1, 1>>>(nullptr, [x = 1] __device__() { return x + 1; }); }"""
    (name,) = wb.Kernel.names_in(source)
    wb.Kernel.from_cuda(source, name).launch(1, 1, out := np.zeros(1, "i4"), (np.int32(4),), backend=compiled_backend)
    assert out[0] == 5


def test_options_in_place_of_a_name_are_refused():
    with pytest.raises(TypeError, match="options="):
        wb.Kernel.from_cuda(STORE, ["-DVALUE=1"])


def test_ptx_entries_go_by_plain_or_mangled_names(compiled_backend):
    ptx = wb.Kernel.from_cuda(NAMED, "fill<8>").ptx
    for name, value in {"fill": 8, "outer::nested": 1, "plain": 2, "_Z5twicePi": 4}.items():
        assert stored_by(wb.Kernel.from_ptx(ptx, name), compiled_backend) == value
    for name, message in {None: "say which", "twice": "_Z5twicePi, _Z5twicePf", "absent": "named absent"}.items():
        with pytest.raises(ValueError, match=message):
            wb.Kernel.from_ptx(ptx, name)
