import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from workbench.emulator.lanes import i32

SOURCE = """__global__ void reverse(const int* x, int* y, int rounds) {
  __shared__ int tile[2][32];
  int t = threadIdx.x, i = (blockIdx.y * gridDim.x + blockIdx.x) * 64 + t;
  int value = x[i];
  for (int round = 0; round < rounds; ++round) {
    tile[t / 32][t % 32] = value;
    __syncthreads();
    value = 100 + __shfl_xor_sync(~0u, tile[1 - t / 32][31 - t % 32], 1);
    __syncthreads();
  }
  if (t < 40) y[i] = value;
}""".replace("  for (", '  _Pragma("unroll 1") for (')


def reverse(w, x, y, rounds):
    tile = w.shared((2, 32), i32)
    t, i = w.unit, w.position
    value = x[i]
    for _ in range(rounds):
        tile[t] = value
        w.sync()
        value = 100 + w.shuffle_xor(tile[63 - t], 1)
        w.sync()
    with w.where(t < 40):
        y[i] = value


X, T = np.arange(6 * 64, dtype="i4"), np.arange(64)
FIRST = reverse.__code__.co_firstlineno - 1


@pytest.fixture(params=["ptx", "spec"])
def kernel(request):
    """`first` is added to a line of the CUDA kernel to give the same in this one."""
    found = wb.Kernel.from_spec(reverse) if request.param == "spec" else wb.Kernel.from_cuda(SOURCE)
    found.first = FIRST * (request.param == "spec")
    return found


def test_the_trace_tells_who_touched_what_and_when(kernel):
    trace = kernel.launch((3, 2), 64, X, X.copy(), 1, trace=[(1, 1)]).trace
    assert set(trace.block) == {4}
    assert_array_equal(trace.thread, 32 * trace.warp + trace.lane)
    assert (np.diff(trace.step) >= 0).all()
    for thread in 5, 50:
        own = trace[trace.thread == thread]
        assert own[["op", "space", "array", "index", "size"]].tolist() == [
            ("load", "global", "x", 256 + thread, 4),
            ("store", "shared", "tile", thread, 4),
            ("barrier", "", "", 0, 0),
            ("load", "shared", "tile", 63 - thread, 4),
            ("shuffle", "", "", thread % 32 ^ 1, 0),
            ("barrier", "", "", 0, 0),
            *[("store", "global", "y", 256 + thread, 4)] * (thread < 40),
        ]
        assert (own.line[:6] - kernel.first).tolist() == [4, 6, 7, 8, 8, 9]
    shared = trace[trace.space == "shared"]
    assert shared.step[shared.op == "store"].max() < shared.step[shared.op == "load"].min()


@pytest.mark.parametrize("options", [{"trace": True}, {"trace": True, "blocks": [5, 2], "seed": 3}, {"trace": []}])
def test_the_trace_covers_the_blocks_that_ran_and_were_asked_for(kernel, options):
    trace = kernel.launch((3, 2), 64, X, X.copy(), 1, **options).trace
    loads = trace[trace.array == "x"]
    assert set(loads.block) == set(options.get("blocks", range(6 * bool(options["trace"]))))
    assert_array_equal(loads.index, 64 * loads.block + loads.thread)


def test_too_long_a_trace_is_refused(kernel, monkeypatch):
    monkeypatch.setattr("workbench.emulator.sanitizer.monitor.MAX_TRACE", 1000)
    with pytest.raises(wb.Unavailable, match=r"at most 1,000 records.*trace=\[0\]"):
        kernel.launch(6, 64, X, X.copy(), 1, trace=True)
    with pytest.raises(wb.InvalidConfig, match="trace names 6"):
        kernel.launch(6, 64, X, X.copy(), 1, trace=[6])


def test_stepping_by_barriers_and_lines(kernel):
    y, own = X.copy(), X[256:320]
    debugger = kernel.debug((3, 2), 64, X, y, 2, in_block=(1, 1), count=True)
    assert debugger.to_barrier()
    assert (debugger.line - kernel.first, debugger.active.all()) == (7, True)
    assert_array_equal(debugger.shared("tile"), own.reshape(2, 32))
    assert debugger.step()
    assert debugger.line - kernel.first == 8
    assert debugger.to_line(9 + kernel.first)
    value = debugger.value("value") if kernel.first else [*debugger.values(8).values()][-1]
    assert_array_equal(value, 100 + own[63 - T ^ 1])
    assert "sync" in repr(debugger)
    assert debugger.to_line(9 + kernel.first)
    assert_array_equal(debugger.shared("tile", "u4"), value)
    with pytest.raises(KeyError, match="There are: tile"):
        debugger.shared("tiles")
    assert not debugger.to_line(9 + kernel.first)
    assert debugger.finish().counters["global_store_requests"] == 12
    assert_array_equal(y.reshape(6, 64)[:, :40], X.reshape(6, 64)[:, :40] + 200)
    with pytest.raises(RuntimeError, match="not stopped"):
        debugger.shared("tile")


def test_a_stop_shows_which_threads_came():
    with wb.Kernel.from_spec(reverse).debug(6, 64, X, X.copy(), 1) as debugger:
        assert debugger.to_line(FIRST + 11)
        assert_array_equal(debugger.active, T < 40)
    with wb.Kernel.from_cuda(SOURCE.replace("40) y", "40)\n y")).debug(6, 64, X, X.copy(), 1) as debugger:
        assert debugger.to_line(12)
        assert_array_equal(debugger.active, T < 40)


def test_steps_go_through_the_lines_of_each_role_and_no_others():
    def pair(w):
        def role(w):
            w.sync(1, 64)

        w.roles(role, lambda w: role(w), by=w.plane)

    stops = []
    with wb.Kernel.from_spec(pair).debug(1, 64) as debugger:
        while debugger.step():
            stops.append((debugger.line - pair.__code__.co_firstlineno, debugger.active.sum()))
    assert stops == [(1, 64), (4, 64), (2, 32), (4, 32), (2, 32)]


def test_a_fault_reaches_whoever_steps(kernel):
    debugger = kernel.debug(7, 64, X, X.copy(), 1)
    assert debugger.to_barrier()
    with pytest.raises(wb.KernelFault, match=r"out_of_bounds in block \(6"):
        debugger.finish()
    with pytest.raises(RuntimeError, match="ended in an error"):
        debugger.step()


def test_a_debugger_that_is_dropped_ends_its_launch(kernel):
    before, y = set(threading.enumerate()), np.zeros_like(X)
    assert kernel.debug(6, 64, X, y, 1).to_barrier()
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(20)
        assert not thread.is_alive()
    assert not y.any()
    kernel.launch(6, 64, X, y, 1)
    assert y.any()


def test_a_block_that_does_not_run_cannot_be_stepped(kernel):
    with pytest.raises(wb.InvalidConfig, match="in_block is 0, which blocks= leaves out"):
        kernel.debug(6, 64, X, X.copy(), 1, blocks=[1]).to_barrier()


MATMUL = """
__global__ void matmul(const T* a, const T* b, T* c, int n) {
  // __shared__ char lhs[4];
  __shared__ T lhs[ROWS][DEPTH], rhs[DEPTH][ROWS + 1];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * ROWS + y, column = blockIdx.x * ROWS + x;
  T sum = 0;
  for (int k = 0; k < n; k += DEPTH) {
    lhs[y][x] = a[row * n + k + x];
    rhs[y][x] = b[(k + y) * n + column];
    __syncthreads();
    for (int i = 0; i < DEPTH; ++i) sum += lhs[y][i] * rhs[i][x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}"""


@pytest.mark.parametrize(
    ("preamble", "arguments", "dtype"),
    [
        ("#define T float\n#define ROWS 16  // of a tile\n#define DEPTH (ROWS / 2 * 2)", "", "f4"),
        ("typedef unsigned short T; constexpr unsigned int HALF = 8u, ROWS = HALF + 8, DEPTH = 2 * HALF;", "", "u2"),
        ("using Real = double; using T = Real; const int ROWS = 16, DEPTH = ROWS;", "", "f8"),
        ("template <typename T, int ROWS, unsigned DEPTH = 16>", "<int, 16>", "i4"),
        ("#include <cuda_fp16.h>\ntemplate <int ROWS, class T, int DEPTH>\n", "<16, half, 16>", "f2"),
    ],
    ids=["macros", "constants", "aliases", "template", "template_of_half"],
)
def test_a_tile_reads_with_its_type_and_shape_however_they_are_spelled(preamble, arguments, dtype):
    a = np.arange(1024).reshape(32, 32).astype(dtype)
    kernel = wb.Kernel.from_cuda(preamble + MATMUL, f"matmul{arguments}")
    with kernel.debug((2, 2), (16, 16), a, a, np.empty_like(a), 32) as debugger:
        assert debugger.to_barrier()
        assert_array_equal(debugger.shared("lhs"), a[:16, :16], strict=True)
        assert debugger.shared("rhs").shape == (16, 17)


def test_a_square_tile_whose_side_is_a_flag_has_its_shape():
    text = "__global__ void k(int* x) { __shared__ int tile[N][N]; tile[x[0]][0] = 7; __syncthreads(); *x = **tile; }"
    with wb.Kernel.from_cuda(text, options=["-DN=12"]).debug(1, 1, np.zeros(1, "i4")) as debugger:
        assert debugger.to_barrier()
        assert debugger.shared("tile").shape == (12, 12)


def test_a_trace_has_addresses_groups_and_layouts():
    @wb.Kernel.from_spec
    def staged(w, x):
        tile = w.shared((32, 4), np.float32)
        tile.store(4 * w.lane, x.load(4 * w.lane, 4))

    run = staged.launch(1, 32, np.zeros(132, "f4")[4:], trace=True)
    loads, stores = (run.trace[run.trace.op == op] for op in ("load", "store"))
    assert loads.address.tolist() == list(range(16, 528, 16))
    assert (set(loads.group), set(stores.group)) == ({32}, {8})
    assert {name: layout.shape for name, layout in run.seen.arrays} == {"x": (128,), "tile": (32, 4)}


@pytest.mark.parametrize("place", [(999,), (6, "kernal.cu")])
def test_a_line_with_no_code_leaves_the_launch_where_it_is(place):
    y = np.zeros(64, "i4")
    with wb.Kernel.from_cuda(SOURCE).debug(1, 64, X, y, 1) as debugger:
        with pytest.raises(ValueError, match="has no code"):
            debugger.to_line(*place)
        assert debugger.to_barrier()
        with pytest.raises(ValueError, match="has no code"):
            debugger.to_line(*place)
        assert (debugger.line, y.any()) == (7, False)
        debugger.finish()
    assert y.any()
