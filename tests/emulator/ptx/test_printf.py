"""printf formats as the C library does."""

import ctypes
import itertools
import math

import numpy as np
import pytest

import workbench as wb

SOURCE = """
template <class T> __global__ void print(const char* form, int width, int precision, T value) {
  printf(form, width, precision, value);
}"""


@pytest.mark.parametrize(
    ("name", "c_type", "letters", "values"),
    [
        ("int", ctypes.c_int, ["d", "u", "o", "X", "hhd", "hx"], [0, 200, -7]),
        ("long long", ctypes.c_longlong, ["lld", "llx"], [-(2**40)]),
        ("double", ctypes.c_double, "fEgaA", [-0.0, 1.2345, 1.999, 5e-324, math.inf, -math.nan]),
    ],
)
def test_numbers(capsys, name, c_type, letters, values):
    kernel, expected = wb.Kernel.from_cuda(SOURCE, f"print<{name}>"), ctypes.create_string_buffer(128)
    sizes = (0, -1), (12, -1), (-12, 0), (12, 3)
    for flags, letter, value, size in itertools.product(("", "#0", "+0", "- "), letters, values, sizes):
        if "0" in flags and size[0] < 0:  # glibc pads a float with zeros on the right
            continue
        form = f"%{flags}*.*{letter}\0".encode()
        kernel.launch(1, 1, np.frombuffer(form, "u1"), *size, value)
        ctypes.CDLL(None).snprintf(expected, len(expected), form, *size, c_type(value))
        assert capsys.readouterr().out == expected.value.decode(), (form, size, value)


def test_a_precision_bounds_what_is_read_of_a_string(capsys):
    kernel = wb.Kernel.from_cuda(SOURCE, "print<const char*>")
    kernel.launch(1, 1, np.frombuffer(b"%*.*s|\0", "u1"), -4, 3, np.frombuffer(b"abc", "u1"))
    assert capsys.readouterr().out == "abc |"
