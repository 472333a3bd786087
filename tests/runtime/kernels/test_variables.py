"""`__device__` and `__constant__` data, from Python."""

import numpy as np
import pytest

import workbench as wb
from tests.helpers import stored_by
from tests.runtime.kernels.support import each_compiler

SOURCE = """
struct Pair { int a; float b; };
__constant__ float weights[2][3];
static __constant__ Pair pair;
namespace { __device__ int calls = 5; }
namespace tables { __device__ unsigned char unused[4] = {1, 2}; }
const __constant__ int fixed[2] = {1, 2};
__device__ float* pointer;
__global__ void weigh(float* out) {
  static int own;
  *out = weights[1][2] * pair.a + pair.b + fixed[++own % 2] * 0;
  ++calls;
}"""
PAIR = np.array((4, 0.5), "i4, f4")


@pytest.fixture
def kernel():
    return wb.Kernel.from_cuda(SOURCE)


@each_compiler
def test_variables_are_set_and_read(compiler, compiled_backend):
    kernel = wb.Kernel.from_cuda(SOURCE, compiler=compiler)
    assert sorted(kernel.variables) == ["calls", "fixed", "pair", "pointer", "tables::unused", "weights"]
    kernel.variables["weights"], kernel.variables["pair"] = [[0, 0, 0], [0, 0, 2.5]], PAIR
    assert stored_by(kernel, compiled_backend, "f4") == 10.5
    assert kernel.variables["calls"] == 6
    kernel.variables["calls"], kernel.variables["weights"] = -7, 1
    assert kernel.variables["calls"] == -7
    assert stored_by(kernel, compiled_backend, "f4") == 4.5
    assert (kernel.variables["calls"], kernel.variables["pair"].view(PAIR.dtype)) == (-6, PAIR)


def test_a_variable_reads_in_its_type_before_any_launch(kernel):
    np.testing.assert_array_equal(kernel.variables["tables::unused"], np.array([1, 2, 0, 0], "u1"), strict=True)
    kernel.variables["weights"] = np.arange(6, dtype=">f8")
    np.testing.assert_array_equal(kernel.variables["weights"], np.arange(6, dtype="f4").reshape(2, 3), strict=True)
    with pytest.raises(ValueError, match="read-only"):
        kernel.variables["weights"][0] = 1  # which would change a copy


def test_an_assignment_reaches_every_copy_and_a_launch_its_own(kernel, compiled_backend):
    out = np.zeros(1, "f4")
    kernel.launch(1, 1, out, target="A100")
    kernel.variables["calls"] = 10
    for keywords, calls in [({"backend": compiled_backend}, 11), ({"target": "A100"}, 11), ({"target": "A100"}, 12)]:
        kernel.launch(1, 1, out, **keywords)
        assert kernel.variables["calls"] == calls
    assert wb.Kernel.from_cuda(SOURCE).variables["calls"] == 5


def test_the_variables_of_bare_ptx_are_bytes(kernel, compiled_backend):
    bare = wb.Kernel.from_ptx(kernel.ptx)
    bare.variables["weights"], bare.variables["pair"] = np.ones(6, "f4"), PAIR.tobytes()
    assert stored_by(bare, compiled_backend, "f4") == 4.5
    assert bare.variables["calls"].view("i4") == 6


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("absent", 1, KeyError, "has: .*weights"),
        ("weights", [1, 2], ValueError, r"f32\[2\]\[3\], but its value has the shape \(2,\)"),
        ("weights", np.ones((3, 2)), ValueError, "shape"),
        ("weights", "text", TypeError, "cannot hold"),
        ("calls", 1.5, TypeError, "i32, which cannot hold float64"),
        ("calls", 2**31, TypeError, "2147483648 is outside its range"),
        ("tables::unused", -1, TypeError, "outside its range"),
        ("pair", (1, 2.0), TypeError, "is a struct"),
        ("pair", np.zeros(3, "f4"), ValueError, "8 bytes, but its value has 12"),
        ("fixed", [3, 4], TypeError, "is const"),
        ("pointer", np.zeros(2, "f4"), TypeError, "holds an address"),
    ],
    ids=str,
)
def test_a_value_that_does_not_fit_is_refused(kernel, name, value, error, message):
    with pytest.raises(error, match=message):
        kernel.variables[name] = value
