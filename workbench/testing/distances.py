"""How two arrays differ, element by element."""

from typing import Any

import ml_dtypes
import numpy as np

from workbench.core.dtypes import F64, NDArray
from workbench.runtime.arrays import as_array
from workbench.runtime.transfers import on_host


def host_array(array: Any, name: str) -> NDArray:
    """Converts an array of any supported library to a NumPy array on the host."""
    with on_host([as_array(array, name)], written=[]) as (local,):
        return np.asarray(local.host)


def comparable_bits(array: NDArray) -> NDArray:
    """An array's bits, without the sign and payload of an f64 NaN, on which the backends may differ."""
    array = np.asarray(array)
    if array.dtype == F64:
        array = np.where(np.isnan(array), np.nan, array)
    return array.view(f"{'u' if array.itemsize in (1, 2, 4, 8) else 'V'}{array.itemsize}")


def bits_differ(actual: NDArray, expected: NDArray) -> NDArray:
    """True for each element whose bits differ. A struct's padding is ignored."""
    if not actual.dtype.names:
        return np.asarray(comparable_bits(actual) != comparable_bits(expected))
    fields = (bits_differ(actual[name], expected[name]) for name in actual.dtype.names)
    return np.asarray(np.any([field.any(tuple(range(actual.ndim, field.ndim))) for field in fields], axis=0))


def ulp_distance(actual: Any, expected: Any) -> NDArray:
    """|actual - expected| in ULPs: the spacing that actual's type has at `expected`, which for integers is 1.

    `expected` may have a wider type. NaN equals NaN, and -0 equals +0. A NaN or an infinity on one side alone is
    infinitely far.
    """
    actual, expected = host_array(actual, "actual"), host_array(expected, "expected")
    if actual.shape != expected.shape:
        raise ValueError(f"actual has shape {actual.shape}, but expected has shape {expected.shape}.")
    if actual.dtype.kind in "iub":
        return np.asarray(abs(actual.astype(object) - expected.astype(object)), float)
    info = ml_dtypes.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        got, wanted = actual.astype(float), expected.astype(float)
        exponent = np.frexp(np.maximum(abs(wanted), float(info.smallest_normal)))[1] - 1
        distance = abs(got - wanted) / np.ldexp(1.0, exponent - info.nmant)
        overflows = np.isinf(got) & (got == wanted.astype(actual.dtype).astype(float))
    same = (got == wanted) | overflows | (np.isnan(got) & np.isnan(wanted))
    return np.where(same, 0, np.where(np.isnan(distance), np.inf, distance))
