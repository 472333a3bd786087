"""A pointer means the same array in every launch, or faults."""

import gc
import weakref

import numpy as np
import pytest

import workbench as wb
from workbench import testing

SOURCE = """
struct Span { float* data; int count; };
__device__ float* kept;
__device__ float own[32];
__device__ __noinline__ void put(float** to, float* x) { *to = x; }
__global__ void link(float** table, float* x) { *table = x; }
__global__ void link_in_a_call(float** table, float* x) { put(table, x); }
__global__ void link_atomically(unsigned long long* table, float* x) { atomicExch(table, (unsigned long long)x); }
__global__ void link_in_halves(unsigned* table, float* x) { table[threadIdx.x] = (size_t)x >> 32 * threadIdx.x; }
__global__ void link_a_field(float** table, Span span) { *table = span.data; }
__global__ void link_an_item(float** table, float** list) { *table = list[0]; }
__global__ void link_through_shared(float** table, float* x) {
  __shared__ float* staged[2];
  staged[threadIdx.x] = x;
  __syncthreads();
  if (!threadIdx.x) *table = staged[blockDim.x - 1];
}
__global__ void link_own(float** table) { *table = own; }
__global__ void follow(float** table, float* other) { (*table)[threadIdx.x] += 1; }
__global__ void follow_a_number(unsigned long long address) { ((float*)address)[threadIdx.x] += 1; }
__global__ void distance(float** table, float* x, long long* out) { *out = *table - x; }
__global__ void between(const float* p, const float* q, long long* out) { *out = q - p; }
__global__ void keep(float* x) { kept = x; }
__global__ void use_kept() { kept[threadIdx.x] += 1; }
__global__ void overrun(float* x, float* next) { x[threadIdx.x] = *next; }
"""
LINKS = {
    "link": lambda table, x: (1, table, x),
    "link_in_a_call": lambda table, x: (1, table, x),
    "link_atomically": lambda table, x: (1, table, x),
    "link_in_halves": lambda table, x: (2, table.view("u4"), x),
    "link_a_field": lambda table, x: (1, table, (x, 32)),
    "link_an_item": lambda table, x: (1, table, [x]),
    "link_through_shared": lambda table, x: (2, table, x),
}


def launch(name, threads, *args, **keywords):
    return wb.Kernel.from_cuda(SOURCE, name).launch(1, threads, *args, **keywords)


def linked(x, **keywords):
    launch("link", 1, table := np.zeros(1, "u8"), x, **keywords)
    return table


@pytest.mark.parametrize("name", LINKS)
def test_a_stored_pointer_reaches_its_array_and_no_other(name, compiled_backend):
    pool = np.zeros(192, "f4")
    table = pool[:2].view("u8")
    launch(name, *LINKS[name](table, pool[128:160]), backend=compiled_backend)
    for _ in range(2):
        launch("follow", 32, table, pool[64:96], backend=compiled_backend)
    assert pool[2:].tolist() == [0] * 126 + [2] * 32 + [0] * 32


def test_the_host_may_carry_a_pointer(compiled_backend):
    table = linked(x := np.zeros(32, "f4"), backend=compiled_backend)
    launch("follow_a_number", 32, int(table[0]), backend=compiled_backend)
    launch("follow", 32, table.copy(), None, backend=compiled_backend)
    assert set(x) == {2}


@pytest.mark.parametrize("check", [True, False])
def test_a_pointer_to_an_array_that_is_gone_faults(check):
    table = linked(np.zeros(32, "f4"))
    others = [np.zeros(32, "f4") for _ in range(4)]  # One of them takes the same memory.
    for other in others:
        with pytest.raises(wb.KernelFault, match="its array is gone"):
            launch("follow", 32, table, other, check=check)
    assert not np.any(others)


def test_a_tensor_is_gone_once_its_storage_has_moved():
    torch = pytest.importorskip("torch")
    table = linked((x := torch.zeros(64))[32:])
    launch("follow", 32, table, None)
    assert x.tolist() == [0] * 32 + [1] * 32
    x.resize_(2**20)
    with pytest.raises(wb.KernelFault, match="its array is gone"):
        launch("follow", 32, table, None)


def test_a_stored_pointer_keeps_its_views_bounds_and_is_watched():
    table = linked((pool := np.zeros(64, "f4"))[:31])
    with pytest.raises(wb.KernelFault, match=r"x\[31\]"):
        launch("follow", 32, table, pool[31:])
    with pytest.raises(wb.KernelFault, match="race"):
        wb.Kernel.from_cuda(SOURCE, "follow").launch(2, 8, table, None)


def test_pointers_into_one_allocation_can_be_subtracted(compiled_backend):
    pool, out = np.zeros(200, "f4"), np.zeros(1, "i8")
    launch("distance", 1, linked(pool[150:], backend=compiled_backend), pool[10:20], out, backend=compiled_backend)
    assert out == 140
    other = np.zeros(200, "f4")
    launch("between", 1, other[:8], other[100:], out, backend=compiled_backend)
    assert out == 100


def test_neighbouring_views_are_still_kept_apart():
    pool = np.zeros(64, "f4")
    linked(pool)
    with pytest.raises(wb.KernelFault, match=r"x\[32\]"):
        launch("overrun", 33, pool[:32], pool[32:])


def test_a_table_of_host_addresses_reaches_the_launchs_arrays():
    x, out = np.zeros(64, "f4"), np.zeros(1, "i8")
    table = np.array([x[32:].ctypes.data], "i8")
    with pytest.raises(wb.KernelFault, match="pass that array to the launch too"):
        launch("follow", 32, table, None)
    launch("follow", 32, table, x)
    launch("distance", 1, table, x, out)
    assert (x.tolist(), out) == ([0] * 32 + [1] * 32, 32)
    with pytest.raises(wb.KernelFault, match=r"other\[64\]"):
        launch("follow", 33, table, x)


def test_a_pointer_to_a_variable_lasts_as_long_as_its_kernel(compiled_backend):
    kernel = wb.Kernel.from_cuda(SOURCE, "link_own")
    kernel.launch(1, 1, table := np.zeros(1, "u8"), backend=compiled_backend)
    launch("follow", 32, table, None, backend=compiled_backend)
    assert set(kernel.variables["own"]) == {1}


def test_kernels_that_are_made_together_share_variables(compiled_backend):
    keep, use = wb.Kernel.all_from_cuda(SOURCE, ["keep", "use_kept"])
    keep.launch(1, 1, x := np.zeros(32, "f4"), backend=compiled_backend)
    use.launch(1, 32, backend=compiled_backend)
    assert set(x) == {1}


def test_a_tensor_map_that_a_kernel_copies_outlasts_the_launch():
    source = """
    struct alignas(64) Map { unsigned long long words[16]; };
    __global__ void save(const __grid_constant__ Map map, Map* to) { *to = map; }
    __global__ void fill(const Map* map) {
      __shared__ alignas(128) float tile[4];
      for (int i = 0; i < 4; ++i) tile[i] = 7;
      asm volatile("fence.proxy.async; cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {0}], [%1];"
                   :: "l"(map), "r"((unsigned)__cvta_generic_to_shared(tile)) : "memory");
    }"""
    x, saved = np.zeros(8, "f4"), np.zeros(128, "u1")
    wb.Kernel.from_cuda(source, "save").launch(1, 1, wb.TensorMap(x, [4]), saved)
    wb.Kernel.from_cuda(source, "fill").launch(1, 1, saved)
    assert x.tolist() == [7] * 4 + [0] * 4


def test_a_function_of_another_file_is_not_called_by_mistake():
    text = """__device__ __noinline__ int NAME(int x) { return x + STEP; }
    __global__ void k(int (**slot)(int), int* out) { if (*slot) *out = (*slot)(1); else *slot = NAME; }"""
    one, two = (wb.Kernel.from_cuda(text, options=[f"-DNAME=add{step}", f"-DSTEP={step}"]) for step in (1, 2))
    slot, out = np.zeros(1, "u8"), np.zeros(1, "i4")
    for _ in range(2):
        one.launch(1, 1, slot, out)
    assert out == 2
    with pytest.raises(wb.KernelFault, match="goes to no label or function"):
        two.launch(1, 1, slot, out)


@wb.Kernel.from_spec
def spec_fill(w, x):
    x[w.unit] = 1


def faulting(x):
    try:
        launch("overrun", 33, x, np.zeros(1, "f4"))
    except wb.KernelFault:
        return
    pytest.fail("there was no fault")


@pytest.mark.parametrize(
    "use",
    [
        lambda x: launch("overrun", 32, x, np.zeros(1, "f4"), count=True, trace=True),
        lambda x: launch("overrun", 8, wb.Out(x), np.zeros(1, "f4")),
        lambda x: launch("link_an_item", 1, np.zeros(1, "u8"), [x]),
        lambda x: spec_fill.launch(1, 32, x),
        lambda x: spec_fill.launch(1, 8, wb.Out(x), trace=True),
        lambda x: testing.Call(spec_fill, 1, 32, wb.Out(x)).run(),
        lambda x: wb.powi(x, 2, backend="ptx", check=True),
        lambda x: wb.powi(x, 2, out=x, check=True).sum(),
        lambda x: wb.matmul(x, x, check=True),
        faulting,
    ],
)
def test_a_launch_lets_go_of_its_arrays(use):
    use(np.ones(32, "f4"))
    gc.disable()
    try:
        kept = use(x := np.ones(32, "f4")), weakref.ref(x)
        del x
        assert kept[1]() is None
    finally:
        gc.enable()


def test_a_stored_pointer_cannot_overrun_into_another_stored_view():
    pool = np.zeros(64, "f4")
    tables = [linked(view) for view in (pool, pool[32:], pool[:32])]
    with pytest.raises(wb.KernelFault, match=r"x\[32\]"):
        launch("follow", 40, tables[-1], None)
    assert not pool[32:].any()


def test_comparing_two_views_does_not_hide_an_overrun():
    kernel = wb.Kernel.from_cuda("__global__ void k(float* a, float* b) { if (a < b) a[threadIdx.x] = 1; }")
    with pytest.raises(wb.KernelFault, match=r"a\[32\]"):
        kernel.launch(1, 40, (pool := np.zeros(64, "f4"))[:32], pool[32:])


def test_a_range_may_end_at_another_view():
    kernel = wb.Kernel.from_cuda("__global__ void k(float* p, float* end) { while (p != end) *p++ = 1; }")
    kernel.launch(1, 1, (pool := np.zeros(64, "f4"))[:21], pool[21:])
    assert pool.sum() == 21


def test_among_many_stored_pointers_a_launch_maps_those_that_it_can_reach():
    link, arrays, tables = wb.Kernel.from_cuda(SOURCE, "link"), np.zeros((50, 32), "f4"), np.zeros((51, 1), "u8")
    for table, x in zip(tables, [*arrays, tables[7].view("f4")], strict=True):
        link.launch(1, 1, table, x)
    twice = wb.Kernel.from_cuda("__global__ void k(float*** table) { (**table)[threadIdx.x] = 1; }")
    run = twice.launch(1, 32, tables[50])
    assert arrays.sum(axis=1).nonzero()[0].tolist() == [7]
    assert len(run.seen.arrays) < 8
