"""Coalesced and broadcast accesses to global memory, which the sanitizer checks a warp at a time."""

import contextlib
import functools

import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require

# Each thread's first access is to element `step * t`, and its second to `t + shift`.
SOURCE = """
template <class T> __device__ void use(T* at, T* copy, bool stores, int value) {
  if (stores) *at = T{value}; else *copy = *at;
  asm volatile("" ::: "memory");
}
__global__ void twice(char* x, char* y, int stores, int step, int shift, int waits) {
  int t = threadIdx.x;
  use((FIRST*)x + step * t, (FIRST*)y + t, stores & 1, t + 1);
  if (waits) __syncthreads();
  use((int4*)x + t + shift, (int4*)y + 64 + t, stores & 2, -1);
}"""


@functools.cache
def kernel(first):
    require("ptx")
    return wb.Kernel.from_cuda(SOURCE.replace("FIRST", first))


def expect(first, *arguments, races):
    with pytest.raises(wb.KernelFault, match=r"^race") if races else contextlib.nullcontext():
        kernel(first).launch(1, 64, *np.zeros((2, 2048), "i1"), *arguments)


@pytest.mark.parametrize("stores", range(4))
@pytest.mark.parametrize("shift", [0, 1, 32])
@pytest.mark.parametrize("first", ["int4", "int"])
def test_two_coalesced_accesses_race_if_another_thread_stores_the_same_bytes(first, shift, stores):
    is_shared = shift > 0 if first == "int4" else shift < 16  # The 64 ints lie in the first 16 of the int4s.
    expect(first, stores, 1, shift, 0, races=stores and is_shared)
    expect(first, stores, 1, shift, 1, races=False)


def test_a_store_races_with_a_broadcast_load():
    expect("int4", 2, 0, 0, 0, races=True)
    expect("int4", 2, 0, 0, 1, races=False)
    expect("int4", 2, 0, 1, 0, races=False)
