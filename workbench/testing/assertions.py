"""Assertions that name the first wrong element."""

from typing import Any

import numpy as np

from workbench.plan.dtypes import F64, NDArray, bits_type
from workbench.testing.oracles import outside_bound


def comparable_bits(array: NDArray) -> NDArray:
    """The bits that every backend promises: all but an f64 NaN's sign and payload."""
    array = np.asarray(array)
    if array.dtype == F64:
        array = np.where(np.isnan(array), np.nan, array)
    return array.view(bits_type(array.dtype))


def describe_element(array: NDArray, index: tuple[int, ...]) -> str:
    element = np.asarray(array[index])
    with np.errstate(invalid="ignore"):
        return f"{element.item()} (0x{int(element.view(bits_type(array.dtype))):0{2 * array.itemsize}x})"


def first_index(wrong: NDArray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))


def assert_same_bits(actual: NDArray, expected: NDArray, names: tuple[str, str] = ("actual", "expected")) -> None:
    """Stricter than ==: it tells -0 from +0, and one NaN from another."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"{names[0]} is {actual.dtype}{actual.shape}, but {names[1]} is {expected.dtype}{expected.shape}"
        )
    wrong = np.asarray(comparable_bits(actual) != comparable_bits(expected))
    if wrong.any():
        index = first_index(wrong)
        raise AssertionError(
            f"{wrong.sum():,} of {wrong.size:,} elements differ. At {list(index)}, {names[0]} has "
            f"{describe_element(actual, index)} and {names[1]} has {describe_element(expected, index)}."
        )


def assert_within_bound(result: NDArray, a: NDArray, b: NDArray, roundings: int, **options: Any) -> None:
    """`result` is `a @ b`, but for rounding. The options are those of `oracles.outside_bound`."""
    if (wrong := outside_bound(result, a, b, roundings, **options)).any():
        index = first_index(wrong)
        raise AssertionError(f"{describe_element(result, index)} at {list(index)} is outside the error bound.")
