"""Kernels that go wrong, and PTX that is refused. None of this may run on a GPU."""

import _thread
import functools
import os
import signal
import threading

import numpy as np
import pytest

import workbench as wb
from tests.ptx_harness import HEADER
from workbench.emulator.ptx import executor, worker

# Thread 37 of block 1 goes wrong, on the line that has the kernel's name, if `n` is not 0.
SOURCE = """
#include <cassert>
#define KERNEL(name, ...) __global__ void name(int* p, long long n) { \\
    __shared__ __align__(16) int tile[64]; __shared__ long long bar; volatile int* v = p; \\
    long long i = blockIdx.x == 1 && threadIdx.x == 37 ? n : 0; __VA_ARGS__; p[1] = 7; }
#define SHARED(x) "r"((unsigned)__cvta_generic_to_shared(x))
#define AWAIT_NOBODY "{ .reg .pred p; mbarrier.init.shared.b64 [%0], 2;" \\
    "L: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra L; }"
__device__ int table[4];
__constant__ int constants[4];
__device__ __noinline__ int peek(volatile int* p, long long i) { return p[i]; }
__device__ __noinline__ int descend(volatile int* p, long long n) { return n ? descend(p, n - 1) ^ *p : 0; }
__device__ __noinline__ int zero() { return 0; }
__device__ int (*functions[2])() = {zero, nullptr};
KERNEL(load_global, p[0] = p[i])
KERNEL(store_global, p[i] = 0)
KERNEL(atomic_global, atomicAdd(p + i, 1))
KERNEL(variable, table[i] = 0)
KERNEL(constant, p[0] = constants[i])
KERNEL(load_shared, p[0] = ((volatile int*)tile)[i])
KERNEL(store_shared, ((volatile int*)tile)[i] = 0)
KERNEL(local, volatile int own[8]; own[i] = 0; p[0] = own[threadIdx.x % 8])
KERNEL(forged, *(i ? (int*)i : p) = 0)
KERNEL(neighbour, *(int*)__cluster_map_shared_rank(tile, i) = 0)
KERNEL(copy, asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: SHARED(tile), "l"(p + i)))
KERNEL(print, if (i) printf("%s", (char*)i))
KERNEL(call, p[0] = functions[i]())
KERNEL(skew_global, *(int4*)(p + 4 + i) = int4{})
KERNEL(skew_shared, *(volatile int*)((char*)tile + i) = 0)
KERNEL(skew_local, volatile int own[8]; *(volatile int*)((char*)own + i) = 0; p[0] = own[threadIdx.x % 8])
KERNEL(skew_atomic, atomicAdd((int*)((char*)p + i), 1))
KERNEL(trap, if (i) __trap())
KERNEL(asserts, assert(i == 0))
KERNEL(loop, for (long long k = 0; i; ++k) v[2] = k)
KERNEL(empty_loop, if (i) asm volatile("{ L: bra L; }"))
KERNEL(spin, while (i && v[2] != 12345) {})
KERNEL(lock, while (i && atomicCAS(p + 2, 12345, 0) != 12345) {})
KERNEL(mbarrier, if (i) asm volatile(AWAIT_NOBODY :: SHARED(&bar)))
KERNEL(barrier, if (i) asm volatile("barrier.sync 1, 64;"))
KERNEL(bad_barrier, if (i) asm volatile("barrier.sync %0;" :: "r"((int)i)))
KERNEL(generic_shared, p[0] = peek(tile, i) + peek(p, 0))
KERNEL(recurse, p[0] = descend(p, i))
__global__ void mix(unsigned* out, int rounds, int bad) {
  unsigned x = blockIdx.x * blockDim.x + threadIdx.x, *at = out + x;
  for (int i = 0; i < rounds; ++i) x = x * 1664525 + (x >> 7) + 1;
  at[blockIdx.x >= bad ? 1 << 28 : 0] = x;
}
"""


@functools.cache
def module():
    return wb.Kernel.from_cuda(SOURCE, "mix").ptx


def kernel(name):
    return wb.Kernel.from_ptx(module(), name)


def line_of(text):
    return SOURCE[: SOURCE.index(text)].count("\n") + 1


def assert_fault(name, n, kind, message, at=None):
    """Unchecked, and checked with the races of these kernels allowed."""
    faulty, p = kernel(name), np.zeros(8, np.int32)
    with pytest.raises(wb.KernelFault, match=message) as raised:
        faulty.launch(3, 64, p, n, budget=10**6, check=False)
    fault = raised.value
    assert (fault.kind, fault.block, fault.thread) == (kind, (1, 0, 0), (37, 0, 0))
    assert line_of(at or f"KERNEL({name},") in fault.lines
    if kind != "budget":
        every_line = range(len(SOURCE))
        with pytest.raises(wb.KernelFault, match=message) as checked:
            faulty.launch(3, 64, p * 0, n, budget=10**6, allow={"race": every_line, "uninitialized": every_line})
        assert (checked.value.kind, checked.value.lines) == (kind, fault.lines)
    p[:] = 0
    faulty.launch(3, 64, p, 0, check=False)
    assert p[1] == 7


@pytest.mark.parametrize("index", [-4096, 4096, 1 << 28])
@pytest.mark.parametrize(
    "name",
    [
        "load_global",
        "store_global",
        "atomic_global",
        "variable",
        "constant",
        "load_shared",
        "store_shared",
        "local",
        "copy",
    ],
)
def test_an_index_out_of_bounds(name, index):
    assert_fault(name, index, "out_of_bounds", "load of|store to")


@pytest.mark.parametrize(
    ("name", "n", "kind", "message"),
    [
        ("load_global", 8, "out_of_bounds", "load of"),
        ("store_global", -1, "out_of_bounds", "store to"),
        ("load_shared", 64, "out_of_bounds", "byte 256 of tile"),
        ("variable", 4, "out_of_bounds", "table"),
        ("forged", 16, "out_of_bounds", "null pointer"),
        *[("forged", n, "out_of_bounds", "store to") for n in (-(2**63), 2**63 - 4, *(k << 40 for k in range(1, 12)))],
        ("neighbour", 1, "out_of_bounds", "no block of this cluster"),
        ("print", 8, "out_of_bounds", "null pointer"),
        ("call", 1, "out_of_bounds", "no label or function"),
        ("skew_global", -1, "misaligned", "16"),
        ("skew_shared", 2, "misaligned", "byte 2 of tile"),
        ("skew_local", 1, "misaligned", "local memory"),
        ("skew_atomic", 2, "misaligned", "4"),
        ("trap", 1, "trap", "trap instruction"),
        ("asserts", 1, "trap", "`i == 0` failed"),
        ("loop", 1, "budget", "1,000,000 steps"),
        ("empty_loop", 1, "budget", "1,000,000 steps"),
        ("spin", 1, "deadlock", "poll memory"),
        ("lock", 1, "deadlock", "poll memory"),
        ("mbarrier", 1, "deadlock", "poll memory"),
        ("barrier", 1, "deadlock", "wait at a barrier"),
        ("bad_barrier", 16, "divergent_barrier", "0 to 15"),
    ],
)
def test_a_fault_says_what_and_where(name, n, kind, message):
    assert_fault(name, n, kind, message)


def test_warps_at_two_barriers_name_both_lines():
    source = """__global__ void split() {
      if (threadIdx.x < 32) asm volatile("bar.sync 1, 64;");
      else asm volatile("bar.sync 2, 64;");
    }"""
    with pytest.raises(wb.KernelFault, match="deadlock") as raised:
        wb.Kernel.from_cuda(source).launch(1, 64)
    assert raised.value.lines == (2, 3)


def test_blocks_may_wait_for_each_other_only_while_a_gpu_holds_them_all():
    meet = wb.Kernel.from_cuda(
        "__global__ void meet(int* p) { if (!threadIdx.x) { atomicAdd(p, 1); while (*(volatile int*)p < gridDim.x); } }"
    )
    meet.launch(132, 32, np.zeros(1, np.int32), shared_bytes=2**17)
    with pytest.raises(wb.KernelFault, match=r"deadlock.*at most 132 of these blocks at once, and 1 have yet"):
        meet.launch(133, 32, np.zeros(1, np.int32), shared_bytes=2**17)


def test_a_fault_in_a_function_is_at_the_functions_line():
    assert_fault("generic_shared", 64, "out_of_bounds", "of tile", at="int peek(")


def test_endless_recursion():
    assert_fault("recurse", -1, "budget", "stack", at="int descend(")
    kernel("recurse").launch(2, 64, np.zeros(8, np.int32), 200, check=False)  # its threads race for p[0]


def test_a_fault_quotes_the_source_and_names_the_argument():
    store = wb.Kernel.from_cuda("__global__ void store(int* out) {\r\n  out[1] = 1;\r\n}")
    base = np.zeros(4, np.int32)
    for out in (base[:1], base[:0], wb.Strided(base[::2]), np.frombuffer(bytes(8), np.int32)):
        with pytest.raises(wb.KernelFault, match=r"(?s)store to .*out.*line 2, in store\n    out\[1\] = 1;"):
            store.launch(1, 1, out)
    assert not base.any()


def test_a_read_only_view_is_not_written_beside_a_writable_one():
    store = wb.Kernel.from_cuda("__global__ void store(int* a, int* b) { a[0] = 1; }")
    (frozen := (base := np.zeros(4, np.int32))[:2]).flags.writeable = False
    with pytest.raises(wb.KernelFault, match="read-only"):
        store.launch(1, 1, frozen, base[2:])


def test_a_view_that_is_misaligned_for_the_kernel():
    with pytest.raises(wb.KernelFault, match="misaligned"):
        kernel("skew_global").launch(1, 1, np.zeros(16, np.int32)[1:], 0)


# Long launches.


def mixed(rounds, bad=64, **options):
    kernel("mix").launch(64, 32, out := np.zeros(64 * 32, np.uint32), rounds, bad, **options)
    return out


@pytest.fixture
def threads(monkeypatch):
    """Four cores, and launches that count as long at once. Gives the threads that ran kernels."""
    seen, run = set(), worker.run
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(worker, "FUEL", 10_000)
    monkeypatch.setattr(executor, "_STEPS_FOR_A_THREAD", 1000)
    monkeypatch.setattr(worker, "run", lambda *args: seen.add(threading.get_ident()) or run(*args))
    return seen


def test_threads_give_the_same_bits_and_the_same_fault(threads):
    spread = mixed(2000, check=False)
    assert len(threads) > 1
    threads.clear()
    np.testing.assert_array_equal(mixed(2000, count=True), spread)
    assert len(threads) == 1
    with pytest.raises(wb.KernelFault) as raised:
        mixed(2000, bad=30, check=False)
    assert raised.value.block == (30, 0, 0)


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("check", [True, False])
def test_ctrl_c_interrupts_a_launch(check, threads, monkeypatch):
    expected, before, run, calls = mixed(10), set(threading.enumerate()), worker.run, iter(range(10**9))

    def run_and_interrupt(*args):
        if next(calls) == 20:
            _thread.interrupt_main()
        return run(*args)

    monkeypatch.setattr(worker, "run", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        mixed(2**31 - 1, check=check)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()
    np.testing.assert_array_equal(mixed(10), expected)


# PTX that is refused.


def launch_ptx(body, before="", block=1):
    """`before` is on line 4, and `body` on line 6."""
    registers = ".reg .b32 %r<9>; .reg .b64 %rd<9>; .reg .pred %p;"
    wb.Kernel.from_ptx(f"{HEADER}{before}\n.visible .entry k() {{ {registers}\n{body}\n}}", "k").launch(1, block)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [%rd0, {%r4}];", "textures"),
        ("suld.b.1d.b32.trap {%r0}, [%rd0, {%r1}];", "surfaces"),
        ("mov.u64 %rd0, k;", "dynamic parallelism"),
        ("call cudaLaunchDeviceV2;", "dynamic parallelism"),
        ("call malloc;", "malloc"),
        ("mma.sp.sync.aligned.m16n8k64.row.col.s32.s4.s4.s32 %r0;", "sparse"),
        ("wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16 %r0;", "sparse"),
        ("tcgen05.mma.ws.cta_group::1.kind::f16 %r0;", "weight-stationary"),
        ("tcgen05.shift.cta_group::1.down [%r0];", "Blackwell"),
        ("cvt.rs.f16x2.f32 %r0, %r1, %r2, %r3;", "stochastic"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name_and_line(body, name):
    with pytest.raises(wb.Unavailable, match=f"PTX line 6: .*{name}"):
        launch_ptx(body, ".extern .func cudaLaunchDeviceV2(); .extern .func malloc();")


def test_a_refusal_names_the_line_in_the_source_too():
    source = "__global__ void k(float* out, cudaTextureObject_t t) {\n\n  *out = tex1Dfetch<float>(t, 0);\n}"
    with pytest.raises(wb.Unavailable, match=r"\(kernel\.cu, line 3\): .*textures"):
        wb.Kernel.from_cuda(source).launch(1, 1, None, 0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("frob.u32 %r0;", "frob.u32 is not an instruction"),
        ("add.frob.u32 %r0, %r0, 1;", "modifier .frob is unknown"),
        ("add.u32 %r0, %r0;", "3 operands"),
        ("add.u32 %r0, %r9, 1;", "%r9 is not declared"),
        ("add.u32 %r0, %rd0, 1;", "%rd0 has 64 bits"),
        ("bra NOWHERE;", "not a label"),
        ("add.u32 %r0 %r0, 1;", "expected ','"),
        ("mov.u32 %r0, 1 / 0;", "divided by zero"),
    ],
)
def test_malformed_ptx_is_refused_at_its_line(body, message):
    with pytest.raises(wb.CompileError, match=f"PTX line 6: .*{message}"):
        launch_ptx(body)


def test_an_alias_takes_two_names():
    launch_ptx("call g;", ".func f() {} .func g(); .alias g, f;")
    with pytest.raises(wb.CompileError, match="PTX line 4: expected ','"):
        launch_ptx("", ".alias g;")


def registers(count):
    return f".reg .b64 %x<{count}>;" + "".join(f"mov.b64 %x{number}, 0;" for number in range(count))


BEYOND_LIMITS = {
    "text": lambda: launch_ptx(" " * 2**25),
    "blocks": lambda: launch_ptx("{" * 10**5),
    "brackets": lambda: launch_ptx("mov.u32 %r0, " + "(" * 10**5),
    "signs": lambda: launch_ptx("mov.u32 %r0, " + "-" * 10**5),
    "vectors": lambda: launch_ptx("mov.u32 %r0, " + "{" * 10**5),
    "initialisers": lambda: launch_ptx("", ".global .u32 a[1] = " + "{" * 10**5),
    "axes": lambda: launch_ptx("", ".global .u32 a" + "[4294967295]" * 10**5 + ";"),
    "global": lambda: launch_ptx("", ".global .u32 a[1073741825];"),
    "constant": lambda: launch_ptx("mov.u64 %rd0, a;", ".const .b8 a[65537];"),
    "local": lambda: launch_ptx(".local .b8 a[524289];"),
    "stack": lambda: launch_ptx(".local .b8 a[300000]; call f;", ".func f() { .local .b8 a[300000]; }"),
    "shared": lambda: launch_ptx(".shared .b8 a[4294967296]; mov.u64 %rd0, a;"),
    "parameters": lambda: wb.Kernel.from_ptx(HEADER + ".entry k(.param .b8 a[32765]) {}"),
}


@pytest.mark.parametrize("what", BEYOND_LIMITS)
def test_a_limit_is_stated(what):
    with pytest.raises((wb.CompileError, wb.Unavailable, wb.InvalidConfig), match=r"limit|at most|may take"):
        BEYOND_LIMITS[what]()


def test_only_registers_that_are_used_count(monkeypatch):
    monkeypatch.setattr("workbench.emulator.ptx.scope.MAX_REGISTER_BYTES", 2**16)
    launch_ptx(".reg .b64 %x<999999999>; mov.b64 %x999999998, 0;")
    with pytest.raises(wb.Unavailable, match="over 512 registers"):
        launch_ptx(registers(256))


def test_calls_may_go_deeper_than_pythons():
    def chain(length):
        callers = (f".func f{depth}() {{ call f{depth - 1}; }}" for depth in range(2, length + 1))
        return ".func f1() { trap; }" + "".join(callers)

    with pytest.raises(wb.KernelFault, match="trap"):
        launch_ptx("call f1024;", chain(1024))
    with pytest.raises(wb.Unavailable, match="over 1,024 functions"):
        launch_ptx("call f1025;", chain(1025))
