"""Assertions on arrays. They name the first wrong element, and for a kernel's output the line that wrote it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.testing.distances import bits_differ, host_array, ulp_distance
from workbench.testing.oracles import outside_bound

Index = tuple[int, ...]


class Output(np.ndarray[Any, Any]):
    """An array that a kernel wrote, which can tell which line wrote each element. Its slices and copies cannot."""

    label = ""  # such as "softmax on ptx"
    origin: Callable[[Index], str] | None = None


def describe_element(array: NDArray, index: Index) -> str:
    element = np.asarray(array[index])
    with np.errstate(invalid="ignore"):
        return f"{element.item()} (0x{element.tobytes()[::-1].hex()})"


def first_index(wrong: NDArray) -> Index:
    return tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))


def mismatch(what: str, index: Index, *arrays: Any) -> AssertionError:
    origins = [array.origin(index) for array in arrays if isinstance(array, Output) and array.origin]
    return AssertionError("\n".join([what, *filter(None, origins)]))


def assert_same_bits(actual: Any, expected: Any, names: tuple[str, str] | None = None) -> None:
    """Asserts that two arrays have the same bits. Unlike ==, this tells -0 from +0, and one NaN from another."""
    __tracebackhide__ = True
    pair = _Pair(actual, expected, names)
    pair.require(pair.got.dtype == pair.wanted.dtype)
    pair.refuse(bits_differ(pair.got, pair.wanted), "differ")


def assert_close(actual: Any, expected: Any, *, ulps: float = 0, atol: Any = 0) -> None:
    """Asserts that each element is within `ulps` units in the last place, or else within `atol`.

    `atol` is a number, or an array with a bound for each element. `expected` may have a wider type. A NaN matches any
    NaN and nothing else, and -0 matches +0.
    """
    __tracebackhide__ = True
    if not ulps >= 0 or np.any(np.less(atol, 0)):
        raise ValueError(f"ulps and atol must be 0 or more, but are {ulps} and {np.min(atol)}.")
    pair = _Pair(actual, expected)
    distance, bound = ulp_distance(pair.got, pair.wanted), np.broadcast_to(atol, pair.got.shape)
    with np.errstate(all="ignore"):
        error = distance if pair.got.dtype.kind in "iub" else abs(pair.got.astype(float) - pair.wanted.astype(float))

    def excess(at: Index) -> str:
        return f" That is {distance[at]:.4g} ULPs or {error[at]:.4g}; allowed are {ulps:.4g} ULPs or {bound[at]:.4g}."

    pair.refuse(np.asarray((distance > ulps) & ~(error <= bound)), "are too far apart", excess)


def assert_within_bound(result: Any, a: Any, b: Any, roundings: int | None = None, **options: Any) -> None:
    """Asserts that `result` is `a @ b`, up to the error that `roundings` successive roundings can cause.

    The default is two roundings for each k, which covers any order of summation. The options are those of
    `oracles.outside_bound`.
    """
    __tracebackhide__ = True
    a, b = host_array(a, "a"), host_array(b, "b")
    with np.errstate(all="ignore"):
        product = a.astype(float) @ b.astype(float) + np.asarray(options.get("bias", 0), float)
    pair = _Pair(result, product, (getattr(result, "label", "") or "the result", "the f64 product"))
    wrong = outside_bound(pair.got, a, b, 2 * a.shape[-1] if roundings is None else roundings, **options)
    pair.refuse(wrong, "are outside the error bound")


class _Pair:
    """Two arrays under comparison, on the host and with their names. Their shapes must be equal."""

    def __init__(self, actual: Any, expected: Any, names: tuple[str, str] | None = None) -> None:
        __tracebackhide__ = True
        self.given = actual, expected
        self.names = names or (getattr(actual, "label", "") or "actual", getattr(expected, "label", "") or "expected")
        self.got, self.wanted = map(host_array, self.given, self.names)
        self.require(self.got.shape == self.wanted.shape)

    def require(self, alike: bool) -> None:
        __tracebackhide__ = True
        if not alike:
            got, wanted = (f"{array.dtype}{array.shape}" for array in (self.got, self.wanted))
            raise AssertionError(f"{self.names[0]} is {got}, but {self.names[1]} is {wanted}")

    def refuse(self, wrong: NDArray, verdict: str, more: Callable[[Index], str] = lambda _: "") -> None:
        __tracebackhide__ = True
        if wrong.any():
            index = first_index(wrong)
            got, wanted = (describe_element(array, index) for array in (self.got, self.wanted))
            what = f"{wrong.sum():,} of {wrong.size:,} elements {verdict}. At {list(index)}, "
            what += f"{self.names[0]} has {got} and {self.names[1]} has {wanted}.{more(index)}"
            raise mismatch(what, index, *self.given)
