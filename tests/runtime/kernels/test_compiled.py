"""Kernel.from_cuda and from_ptx: arguments and launches."""

import functools

import numpy as np
import pytest

import workbench as wb
from tests.helpers import stored_by
from tests.ptx_harness import HEADER
from workbench.core.dtypes import POISON

SOURCE = """
#include <cuda_fp16.h>
struct Inner { short a; double b; };
struct Job { char tag; Inner inner; float* out; int steps[2]; };
struct Pair { int a; float b; };
__device__ int calls;

__global__ void scale(float* out, const float* x, float by, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = by * x[i];
}
__global__ void numbers(double* out, bool a, signed char b, unsigned short c, unsigned d, long long e, __half f) {
  out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e, out[5] = __half2float(f);
}
__global__ void job(Job j) { *j.out = j.tag + j.inner.a + j.inner.b + j.steps[0] * j.steps[1]; }
__global__ void pair(float* out, Pair p) { *out = p.a + p.b; }
__global__ void gather(float* out, float** rows) { out[threadIdx.x] = rows[threadIdx.x] ? rows[threadIdx.x][1] : -1; }
__global__ void strided(float* out, const float* x, int stride) { out[threadIdx.x] = x[(int)threadIdx.x * stride]; }
__global__ void addresses(long long* out, char* a, char* b) { out[0] = (size_t)a % 256, out[1] = b - a, out[2] = !a; }
__global__ void ticket(int* out) { out[blockIdx.y * gridDim.x + blockIdx.x] = atomicAdd(out + 8, 1); }
__global__ void count_calls(int* out) { *out = ++calls; }
__global__ void __launch_bounds__(64) bounded() {}
__global__ void __cluster_dims__(2) clustered() {}
__global__ void tiled(int* out) { __shared__ volatile int tile[1024]; tile[threadIdx.x] = 1; *out = tile[0]; }
"""


@functools.cache
def kernel(name):
    return wb.Kernel.from_cuda(SOURCE, name)


@pytest.fixture
def launch(compiled_backend):
    return lambda name, *args, **options: kernel(name).launch(*args, backend=compiled_backend, **options)


def floats(count):
    return np.arange(count, dtype=np.float32)


def ptx_kernel(parameters, body="ret;"):
    return wb.Kernel.from_ptx(f"{HEADER}.visible .entry k({parameters}) {{ {body} }}")


# Numbers and structs.


def test_numbers_take_their_parameters_types(launch):
    values = [True, -128, 65535, 2**32 - 1, -(2**63), 1.5]
    launch("numbers", 1, 1, out := np.zeros(6), *values)
    assert out.tolist() == values
    launch("numbers", 1, 1, out, np.False_, np.int64(1), np.uint8(2), 3, 4, 5)
    assert out.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("by", "arrives"), [(5, 5), (np.float64(0.1), 0.1), (1e39, np.inf), (-(10**400), -np.inf)], ids=range(4)
)
def test_a_float_parameter_rounds_any_real_number(launch, by, arrives):
    launch("scale", 1, 1, out := floats(1), np.ones(1, np.float32), by, 1)
    assert out[0] == np.float32(arrives)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("a", 2), ("b", 128), ("b", -129), ("c", -1), ("d", 2**32), ("e", 2**63), ("e", 1.0), ("e", None)],
        *[
            ("e", "1"),
            ("e", (1,)),
            ("e", [1]),
            ("e", np.zeros(2, np.int64)),
            ("f", 1j),
            ("f", None),
            ("f", "1"),
            ("f", np.void(b"ab")),
        ],
        *[("out", 0), ("out", 1.0), ("out", "text"), ("out", [1.0, 2.0]), ("out", {}), ("out", np.zeros(6, object))],
    ],
    ids=str,
)
def test_a_value_that_does_not_fit_names_its_parameter(launch, name, value):
    args = {"out": np.zeros(6), **dict.fromkeys("abcdef", 0), name: value}
    with pytest.raises(TypeError, match=rf"\b{name} "):
        launch("numbers", 1, 1, *args.values())


def test_the_count_of_arguments_is_checked(launch):
    for count in (2, 5):
        with pytest.raises(TypeError, match=rf"scale\(out, x, by, n\) takes 4 arguments, but .* with {count}"):
            launch("scale", 1, 1, *[None] * count)
    with pytest.raises(TypeError, match="no keyword n"):
        launch("scale", 1, 1, None, None, 1, n=0)


def test_a_tuple_is_a_struct(launch):
    launch("job", 1, 1, (1, (20, 0.5), out := floats(1), (3, 100)))
    assert out[0] == 321.5


@pytest.mark.parametrize("fields", [(), (1,), (1, 2, 3), ((1, 2), 3), (1.5, 2), (2**31, 2), 1, None, b"1234"], ids=str)
def test_a_struct_of_another_shape_is_refused(launch, fields):
    with pytest.raises(TypeError, match="parameter p of pair is a struct of 8 bytes"):
        launch("pair", 1, 1, floats(1), fields)


@pytest.mark.parametrize("order", "<>")
def test_a_structured_scalar_is_a_struct(launch, order):
    launch("pair", 1, 1, out := floats(1), np.array((3, 0.5), f"{order}i4, {order}f4")[()])
    assert out[0] == 3.5


def test_without_the_source_fields_say_their_types(compiled_backend):
    pair = wb.Kernel.from_ptx(kernel("pair").ptx, "pair")
    pair.launch(1, 1, out := floats(1), (np.int32(3), np.float32(0.5)), backend=compiled_backend)
    assert out[0] == 3.5
    for fields in [(3, 0.5), (np.int32(3),), (np.int32(3), np.float64(0.5))]:
        with pytest.raises(TypeError, match="a struct of 8 bytes"):
            pair.launch(1, 1, out, fields, backend=compiled_backend)


def test_ptx_parameters_are_checked_as_far_as_they_are_typed(compiled_backend):
    for declared, value in [
        ("u32", 2**32),
        ("u32", 1.0),
        ("u32", floats(2)),
        ("f64", None),
        ("u64", 1.5),
        ("b16", 1.5),
    ]:
        with pytest.raises(TypeError, match="parameter p of k"):
            ptx_kernel(f".param .{declared} p").launch(1, 1, value, backend=compiled_backend)


# Arrays.


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int32])
def test_a_float_pointer_takes_no_other_elements(launch, dtype):
    with pytest.raises(TypeError, match="parameter x of scale is a pointer to f32, but its array holds"):
        launch("scale", 1, 1, floats(1), np.ones(4, dtype), 1, 1)


def test_an_int_pointer_takes_no_floats(launch):
    with pytest.raises(TypeError, match="pointer to i32, but its array holds f32"):
        launch("count_calls", 1, 1, floats(1))


def test_a_list_is_an_array_of_pointers(launch):
    launch("gather", 1, 3, out := floats(3), [floats(2), None, floats(4)[2:]])
    assert out.tolist() == [1, -1, 3]


@pytest.mark.parametrize("rows", [[floats(2)], []], ids=len)
def test_a_list_is_not_an_array_of_numbers(launch, rows):
    with pytest.raises(TypeError, match="parameter x of scale is a pointer to f32, but it was given a list"):
        launch("scale", 1, 1, floats(1), rows, 1, 0)


@pytest.mark.parametrize(
    "view", [floats(8)[::2], floats(4)[::-1], floats(4).reshape(2, 2).T, np.broadcast_to(floats(1), 4)]
)
def test_a_view_that_is_not_contiguous_is_refused(launch, view):
    with pytest.raises(ValueError, match=r"x is a view that is not contiguous.*wb\.Strided"):
        launch("scale", 1, 4, floats(4), view, 1, 4)


@pytest.mark.parametrize("view", [floats(12)[1::3], floats(4)[::-1], np.broadcast_to(floats(2)[1:], 4)])
def test_a_strided_view_is_passed_as_it_lies(launch, view):
    launch("strided", 1, 4, out := floats(4), wb.Strided(view), view.strides[0] // 4)
    np.testing.assert_array_equal(out, view)


def test_an_out_is_poisoned_where_it_is_not_written(launch):
    launch("scale", 1, 4, wb.Out(out := floats(4)), floats(4), 2, 3)
    assert out.tobytes() == (2 * floats(3)).tobytes() + bytes([POISON] * 4)
    with pytest.raises(ValueError, match="out overlaps x"):
        launch("scale", 1, 4, wb.Out(out), out[1:], 2, 3)


def test_a_refused_launch_does_not_poison(launch):
    for grid, options in [(0, {}), (1, {"shared_bytes": 2**20})]:
        with pytest.raises(wb.InvalidConfig):
            launch("scale", grid, 1, wb.Out(out := floats(4)), None, 1, 0, **options)
        np.testing.assert_array_equal(out, floats(4))


def unaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1)


@pytest.mark.parametrize("stored", [lambda x: x.astype(">f4"), unaligned], ids=["big-endian", "unaligned"])
def test_arrays_that_need_a_copy_are_written_back(launch, stored):
    launch("scale", 1, 4, out := stored(floats(4)), x := stored(floats(4)), 2, 4)
    assert (out.tolist(), x.tolist()) == ([0, 2, 4, 6], [0, 1, 2, 3])
    launch("scale", 1, 4, x, x, 3, 4)
    assert x.tolist() == [0, 3, 6, 9]
    launch("scale", 1, 1, x[2:], x[1:], 5, 1)
    assert x.tolist() == [0, 3, 15, 9]
    with pytest.raises(ValueError, match="overlap"):
        launch("scale", 1, 1, wb.Out(x), x[1:], 1, 1)
    with pytest.raises(ValueError, match="a and b overlap as different elements"):
        launch("addresses", 1, 1, np.zeros(3, np.int64), x, x.view(np.uint8))


def test_read_only_and_empty_arrays(launch):
    launch("scale", 1, 4, out := floats(4), frozen := np.frombuffer(floats(4).tobytes(), np.float32), 2, 4)
    launch("scale", 1, 4, wb.Out(out[:0]), floats(0), 2, 0)
    assert out.tolist() == [0, 2, 4, 6]
    with pytest.raises(ValueError, match="read-only"):
        launch("scale", 1, 4, wb.Out(frozen), out, 2, 4)


def test_views_keep_their_offsets_and_overlap(launch):
    base, out = np.zeros(512, np.uint8), np.zeros(3, np.int64)
    launch("addresses", 1, 1, out, base[259:], base[100:300])
    assert out.tolist() == [3, -159, 0]
    launch("addresses", 1, 1, out, None, None)
    assert out.tolist() == [0, 0, 1]


def test_torch_tensors_on_the_cpu(launch):
    torch = pytest.importorskip("torch")
    launch("scale", 1, 4, out := torch.zeros(4), torch.arange(5.0)[1:], 2, 4)
    assert out.tolist() == [2, 4, 6, 8]
    with pytest.raises(ValueError, match="not contiguous"):
        launch("scale", 1, 4, out, torch.ones(2, 2).T, 2, 4)


# Launches.


@pytest.mark.parametrize(
    ("grid", "block", "options", "message"),
    [
        (0, 1, {}, "grid.x is 0"),
        (2**31, 1, {}, "grid.x is 2,147,483,648"),
        ((1, 65536), 1, {}, "grid.y is 65,536"),
        (1, -1, {}, "block.x is -1"),
        (1, 1025, {}, "block.x is 1,025"),
        (1, (1, 1, 65), {}, "block.z is 65"),
        (1, (32, 33), {}, "1,056 threads"),
        (1, 2**20, {}, "block.x is 1,048,576"),
        (1, 1, {"shared_bytes": -1}, "shared_bytes is -1"),
        (1, 1, {"shared_bytes": 227 * 1024}, "236,544 bytes of shared memory"),
        (1, 1, {"shared_bytes": -8192, "cooperative": True}, "shared_bytes is -8,192"),
        (3, 1, {"cluster": 2}, "multiple of cluster"),
        (32, 1, {"cluster": 32}, "must have 1 to"),
        (1, 1, {"cluster": 0}, "must have 1 to"),
        (10**5, 1, {"cooperative": True}, "resident at once"),
    ],
)
def test_a_launch_that_a_gpu_would_refuse(launch, grid, block, options, message):
    with pytest.raises(wb.InvalidConfig, match=message):
        launch("tiled", grid, block, None, **options)


@pytest.mark.parametrize("grid", [1.0, (), (1, 1, 1, 1), "1", None, ((1, 1), 1)], ids=str)
def test_a_grid_is_one_to_three_integers(launch, grid):
    with pytest.raises(TypeError, match="grid must be an integer"):
        launch("bounded", grid, 1)


def test_a_kernels_own_rules_are_kept(launch):
    assert launch("bounded", np.int64(2), [8, 8]).block == (8, 8, 1)
    with pytest.raises(wb.InvalidConfig, match="allow 64 threads, not 65"):
        launch("bounded", 1, 65)
    with pytest.raises(wb.InvalidConfig, match="multiple of cluster"):
        launch("clustered", 3, 1)
    with pytest.raises(wb.InvalidConfig, match="fixes its cluster"):
        launch("clustered", 4, 1, cluster=4)


def test_module_variables_outlive_a_launch(compiled_backend):
    counter = wb.Kernel.from_cuda(SOURCE, "count_calls")
    assert [stored_by(counter, compiled_backend) for _ in range(3)] == [1, 2, 3]


def tickets(**options):
    out = np.array([-1] * 8 + [0], np.int32)
    kernel("ticket").launch((4, 2), 1, out, **options)
    return out[:8].tolist()


def test_only_the_blocks_named_run():
    assert tickets(blocks=[(1, 1), 2, 2]) == [-1, -1, 0, -1, -1, 1, -1, -1]
    assert tickets(blocks=[3], cluster=2) == [-1, -1, 0, 1, -1, -1, -1, -1]
    assert tickets(blocks=[]) == tickets(blocks=[], seed=1) == [-1] * 8


def test_a_seed_shuffles_the_blocks_repeatably():
    assert tickets(seed=5) == tickets(seed=5) != tickets() == sorted(tickets(seed=-5))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *[({"blocks": [block]}, wb.InvalidConfig, "not in the grid") for block in (8, -1, (4, 0), (0, 0, 0, 0), ())],
        *[({"blocks": blocks}, TypeError, "blocks must be a list") for blocks in (3, [1.0], "1", [(0.5, 0)])],
        ({"seed": None}, TypeError, "seed must be"),
        ({"budget": 0}, ValueError, "budget must be"),
        ({"budget": "many"}, TypeError, "budget must be"),
        ({"shared_bytes": 1.5}, TypeError, "shared_bytes must be"),
        ({"backend": "cpu"}, ValueError, "unknown backend"),
        ({"backend": "spec"}, wb.Unavailable, "has no spec"),
    ],
    ids=str,
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tickets(**options)


@pytest.mark.parametrize("use", ["ld.global.v2.f32 pair, [0]", "mov.f32 pair.x, 0f00000000"])
def test_a_vector_register_is_refused_by_name(use):
    with pytest.raises(wb.Unavailable, match="v2 variables"):
        wb.Kernel.from_ptx(f"{HEADER}.entry k() {{ .reg .v2 .f32 pair; {use}; }}").launch(1, 1)


def test_a_reference_takes_an_array():
    kernel = wb.Kernel.from_cuda("__global__ void k(float& y, const double& x) { y = x; }")
    kernel.launch(1, 1, y := np.zeros(1, "f4"), np.full(1, 2.0))
    assert y[0] == 2


def test_a_target_refuses_newer_ptx():
    with pytest.raises(wb.InvalidConfig, match="compiled for sm_90a, which A100 cannot run"):
        wb.Kernel.from_ptx(HEADER + ".entry k() { ret; }").launch(1, 1, target="A100")
