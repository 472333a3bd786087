"""Programmatic dependent launch: a kernel may start before the previous one has ended."""

import functools

import numpy as np
import pytest

import workbench as wb

TEXT = """
#define LAUNCH asm volatile("griddepcontrol.launch_dependents;" ::: "memory")
#define WAIT asm volatile("griddepcontrol.wait;" ::: "memory")
__global__ void produce(const int* x, int* y, int early) {
  if (early) LAUNCH;
  y[2 * threadIdx.x] = x[threadIdx.x];
}
__global__ void consume(const int* x, int* y, int offset, int waiting_warps, int has_barrier) {
  if (threadIdx.x / 32 < waiting_warps) WAIT;
  if (has_barrier) __syncthreads();
  y[threadIdx.x] = x[2 * threadIdx.x + offset];
}"""


@functools.cache
def kernels():
    return [wb.Kernel.from_cuda(TEXT, name) for name in ("produce", "consume")]


def run(*, early=False, offset=0, waiting_warps=0, has_barrier=False, overwrites=False, dependent=True):
    produce, consume = kernels()
    x, y, z = np.arange(64, dtype="i4"), np.zeros(128, "i4"), np.zeros(64, "i4")
    produce.launch(1, 64, x, y, int(early))
    consume.launch(1, 64, y, x if overwrites else z, offset, waiting_warps, int(has_barrier), dependent=dependent)
    return (x if overwrites else z).tolist()


# NVIDIA/cutlass 2760 has no wait at all. In Dao-AILab/flash-attention 2498, the warp that loads has none.
@pytest.mark.parametrize("waiting_warps", [0, 1])
def test_a_load_before_the_wait_races_with_the_previous_kernel(waiting_warps):
    cure = r"races with the kernel produce, which writes it.* put cudaGridDependencySynchronize\(\) before line 11"
    with pytest.raises(wb.KernelFault, match=cure):
        run(waiting_warps=waiting_warps)


@pytest.mark.parametrize(
    "cure", [{"waiting_warps": 2}, {"waiting_warps": 1, "has_barrier": True}, {"dependent": False}], ids=str
)
def test_a_wait_or_an_ordinary_launch_orders_them(cure):
    assert run(**cure) == [*range(64)]


def test_bytes_that_the_previous_kernel_did_not_write_may_be_read_early():
    assert run(offset=1) == [0] * 64


def test_a_store_before_the_wait_races_only_with_loads_that_follow_the_trigger():
    assert run(offset=1, overwrites=True) == [0] * 64
    with pytest.raises(wb.KernelFault, match=r"store to y.* races with the kernel produce, which reads it"):
        run(offset=1, overwrites=True, early=True)


def test_a_new_array_in_the_place_of_a_freed_one_has_no_history():
    produce, consume = kernels()
    z = np.zeros(64, "i4")
    produce.launch(1, 64, np.arange(64, dtype="i4"), np.zeros(128, "i4"), 0)
    consume.launch(1, 64, np.ones(128, "i4"), z, 0, 0, 0, dependent=True)
    assert z.all()
