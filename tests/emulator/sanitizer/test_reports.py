"""What a report says, `allow=`, and the launch that starts again."""

import pickle

import numpy as np
import pytest

import workbench as wb
from tests.corpus import Case
from workbench.emulator.lanes import i32

SOURCE = """__global__ void careless(const int* x, int* y, int keep) {
  __shared__ int tile[2][32];
  int t = threadIdx.x;
  int beyond = ((volatile int*)x)[t + 1];
  tile[t / 32][t % 32] = t;
  int other = ((volatile int*)tile)[t & 31];
  y[t] = (t < 63 || keep == 1 ? beyond : 0) + (keep == 2 ? other : 0);
}"""


def careless(w, x, y, keep):
    tile, t = w.shared((2, 32), i32), w.unit
    beyond = x[t + 1]
    tile[t] = t
    other = tile[t & 31]
    y[t] = np.where((t < 63) | (keep == 1), beyond, 0) + np.where(keep == 2, other, 0)


@pytest.fixture(params=["ptx", "spec"])
def launch(request):
    """It has `line`, which gives the number of each of the two kernels' lines by that of the CUDA one."""
    spec = request.param == "spec"
    kernel = wb.Kernel.from_spec(careless) if spec else wb.Kernel.from_cuda(SOURCE)

    def run(keep=0, size=64, **options):
        run.y = np.zeros(64, "i4")
        return kernel.launch(1, 64, np.arange(size, dtype="i4"), run.y, np.int32(keep), **options)

    run.line = lambda number: number + spec * (careless.__code__.co_firstlineno - 2)
    return run


def fault_of(launch, *args, **options):
    with pytest.raises(wb.KernelFault) as raised:
        launch(*args, **options)
    return raised.value


def test_a_report_on_a_load_says_whether_its_value_is_used(launch):
    dropped, used = fault_of(launch), fault_of(launch, 1)
    assert (dropped.kind, dropped.lines, dropped.thread) == ("out_of_bounds", (launch.line(4),), (63, 0, 0))
    assert "x[64]" in str(dropped)
    assert "never used" in str(dropped)
    assert f"The value is used: the value stored to y[63] on line {launch.line(7)}" in str(used)
    assert "never used" in str(fault_of(launch, size=65))
    assert "is used" in str(fault_of(launch, 2, size=65))


def test_a_race_quotes_both_lines_and_names_the_element_and_a_cure(launch):
    fault = pickle.loads(pickle.dumps(fault_of(launch, size=65)))
    assert (fault.kind, fault.lines, fault.thread) == ("race", (launch.line(5), launch.line(6)), (32, 0, 0))
    for part in "tile[0, 0]", "thread (0, 0, 0)", "] = t", "[t & 31]", "sync":
        assert part in str(fault)


def test_allowed_faults_become_one_warning_each_and_hide_no_others(launch):
    allow = {"out_of_bounds": [launch.line(4)]}
    assert fault_of(launch, allow=allow).kind == "race"
    assert fault_of(launch, allow={"race": launch.line(4)}).kind == "out_of_bounds"
    with pytest.warns(wb.KernelWarning) as caught:
        run = launch(2, allow=allow | {"race": launch.line(6)})
    assert [fault.kind for fault in run.allowed] == ["out_of_bounds", "race"]
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert launch.y.tolist() == [(t + 1) % 64 + t % 32 for t in range(64)]


def test_an_allowed_load_gives_an_undefined_value(launch):
    allow = {"out_of_bounds": [launch.line(4)], "race": [launch.line(5)]}
    fault = fault_of(launch, 1, allow=allow)
    assert (fault.kind, fault.lines) == ("uninitialized", (launch.line(4), launch.line(7)))
    with pytest.warns(wb.KernelWarning):
        assert len(launch(1, allow=allow, check=False).allowed) == 1


@pytest.mark.parametrize("statement", ["y[t + 1] = 1", "y[t] = *(int*)(8LL * t + 8)", "atomicAdd(y + t + 1, 1)"])
def test_stores_and_wild_addresses_are_never_allowed(statement):
    kernel = wb.Kernel.from_cuda(f"__global__ void wild(int* y) {{ int t = threadIdx.x; {statement}; }}")
    assert fault_of(kernel.launch, 1, 32, np.zeros(32, "i4"), allow={"out_of_bounds": [1]}).kind == "out_of_bounds"


def test_an_allowed_shuffle_from_an_absent_lane_gives_zero():
    case = Case("bug_shuffle_from_absent_lane")
    with pytest.warns(wb.KernelWarning, match="bad_shuffle"):
        case.launch(case.kernel("cu", "kernel"), allow={"bad_shuffle": case.fault["lines"]})
    case.assert_recorded_outputs()


def test_a_race_between_warps_is_not_reported_as_one_between_lanes():
    case = Case("bug_tile_overwritten")
    assert "__syncthreads" in str(fault_of(case.launch, case.kernel("cu", "kernel"))).partition("\n")[0]


@pytest.mark.parametrize(
    ("allow", "error"), [({"deadlock": [1]}, ValueError), (["race"], TypeError), ({"race": ["7"]}, TypeError)]
)
def test_a_wrong_allow_is_refused(launch, allow, error):
    with pytest.raises(error, match="allow"):
        launch(allow=allow)


LATE = """__global__ void late(int* x, int* y, int at) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i == 0) printf("once\\n");
  y[i] += x[i * 1024];
  if (i == gridDim.x * blockDim.x - 1) x[at] = -1;
}"""


def late(w, x, y, at):
    y[w.position] += x[w.position * 1024]
    with w.where(w.position == 2047):
        x[at] = -1


@pytest.mark.parametrize("language", ["cuda", "spec"])
def test_a_large_array_that_is_read_long_before_it_is_written(language, capsys):
    kernel = wb.Kernel.from_cuda(LATE) if language == "cuda" else wb.Kernel.from_spec(late)
    x, y = np.ones(2**21, "i4"), np.ones(2048, "i4")
    run = kernel.launch(64, 32, x, y, 5, count=True)
    assert (set(y), x[5], run.counters["global_load_requests"]) == ({2}, -1, 128)
    assert capsys.readouterr().out == "once\n" * (language == "cuda")
    assert "x[1024]" in str(fault_of(kernel.launch, 64, 32, x, y, 1024))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
@pytest.mark.parametrize(
    "statement", ["y[i] = x[i]", "y[i] += x[i]", "auto sum = y[i] + y[i ^ 1]; __syncthreads(); y[i] = sum"]
)
def test_the_shadow_is_in_proportion_to_what_is_written(dtype, statement):
    name = {"u1": "unsigned char", "f2": "half", "f4": "float"}[dtype]
    kernel = wb.Kernel.from_cuda(
        f"#include <cuda_fp16.h>\n__global__ void add(const {name}* x, {name}* y) "
        f"{{ int i = blockIdx.x * 256 + threadIdx.x; {statement}; }}"
    )
    y = np.zeros(2**23 // np.dtype(dtype).itemsize, dtype)
    run = kernel.launch(len(y) // 256, 256, np.ones(16 * len(y), dtype), y)
    assert y.nbytes <= run.seen.shadow_bytes <= 16 * y.nbytes


def test_arguments_that_overlap_race():
    def shift(w, x, y):
        y[w.unit] = x[w.unit] + 1

    x = np.zeros(33, "i4")
    text = "__global__ void shift(int* x, int* y) { y[threadIdx.x] = x[threadIdx.x] + 1; }"
    for kernel in wb.Kernel.from_spec(shift), wb.Kernel.from_cuda(text):
        kernel.launch(1, 32, x, x)
        assert fault_of(kernel.launch, 1, 32, x[1:], x[:-1]).kind == "race"


@pytest.mark.parametrize("start", [0, 1])
def test_the_padding_of_a_struct_may_be_undefined_and_its_fields_may_not(start):
    kernel = wb.Kernel.from_cuda("""
    struct alignas(8) Item { char tag; int value[2]; float weight, bias; };
    __global__ void reverse(Item* y, int fields) {
      __shared__ Item items[32];
      Item& own = items[threadIdx.x];
      own.tag = own.value[0] = own.weight = own.bias = 1;
      if (fields > 4) own.value[1] = 2;
      __syncthreads();
      y[threadIdx.x] = items[31 - threadIdx.x];
    }""")
    fields = {"names": ["tag", "value", "weight", "bias"], "formats": ["i1", "2i4", "f4", "f4"], "itemsize": 24}
    y = np.zeros(33, np.dtype(fields, align=True))[start:]
    kernel.launch(1, 32, y, 5)
    assert (y["value"][:32] == [1, 2]).all()
    with pytest.raises(wb.KernelFault, match="uninitialized"):
        kernel.launch(1, 32, y, 4)


def test_an_update_of_one_element_by_many_is_told_of_atomics():
    def add(w, y):
        y[0] += w.unit

    for kernel in wb.Kernel.from_spec(add), wb.Kernel.from_cuda("__global__ void add(int* y) { *y += threadIdx.x; }"):
        assert "use an atomic" in str(fault_of(kernel.launch, 1, 32, np.zeros(1, "i4")))
