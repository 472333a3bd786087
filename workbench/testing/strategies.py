"""Hypothesis strategies. They draw descriptions, not elements, so arrays are quick to make and to shrink."""

import contextlib
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import hypothesis
import numpy as np
from hypothesis import strategies as st

from workbench.core.checks import integer
from workbench.core.dtypes import BOOL, FLOATS, FP8, INTEGERS, DType, NDArray
from workbench.core.layouts import Shape
from workbench.core.precision import result_type
from workbench.testing import values
from workbench.testing.values import STYLES, Random, Style, View

DTYPES = (*sorted(FLOATS, key=lambda dtype: dtype.itemsize != 4), *FP8, *INTEGERS, BOOL)

seeds = st.integers(0, 2**32 - 1)

_Case = TypeVar("_Case", bound=Any)


def with_own_data(case: _Case) -> _Case:
    """Derives a case's seed from its whole description, because hypothesis draws the same few integers often."""
    return replace(case, seed=zlib.crc32(repr(case).encode()))


def schedules() -> st.SearchStrategy[int]:
    """Seeds for a launch's `seed=`, which orders its blocks and warps. They shrink to 0, the plain order."""
    return seeds


def dtypes() -> st.SearchStrategy[DType]:
    """Every supported element type."""
    return st.sampled_from(DTYPES)


@st.composite
def extents(draw: st.DrawFn, limit: int, *, tile: int | None = None, least: int = 1) -> int:
    """Extents from `least` to `limit`. Most are at or next to a multiple of `tile`, or by default of a power of two."""
    if not 0 <= integer("least", least) <= integer("limit", limit) or (tile is not None and integer("tile", tile) < 1):
        raise ValueError(f"extents needs 0 <= least <= limit and tile >= 1, but has {least=}, {limit=} and {tile=}.")
    # Rounding goes down, so shrinking can lower the extent to its rounded value, drop the rounding, and go on.
    extent, beside = draw(st.integers(least, limit)), draw(st.sampled_from([None, 0, 0, 0, 1, -1]))
    tile = tile or draw(st.sampled_from([2, 4, 8, 8, 16, 32, 64, 256]))
    rounded = extent if beside is None else extent - (extent - beside) % tile
    return int(rounded if rounded >= max(least, tile - 1) else extent)


@st.composite
def arrays(
    draw: st.DrawFn,
    dtype: Any,
    shape: Any,
    *,
    finite: bool = False,
    min_value: float | None = None,
    max_value: float | None = None,
    styles: Sequence[Style] = STYLES,
) -> NDArray:
    """Seeded values in one of `styles`, with a few special ones planted among them. They shrink towards [1, 2, 3].

    `dtype`, `shape` and each extent in it may be strategies. The bounds are rounded to the type, and imply `finite`.
    """
    dtype, shape = _drawn_type(draw, dtype), _drawn(draw, shape)
    shape = tuple(integer("an extent", _drawn(draw, n)) for n in (shape if isinstance(shape, Sequence) else [shape]))
    if not styles or not set(styles) <= set(STYLES):
        raise ValueError(f"styles is {styles!r}. List one or more of {STYLES}.")
    random = Random(draw(seeds))
    array = values.random_values(random, shape, dtype, draw(st.sampled_from(styles)))
    specials = values.special_values(dtype)
    specials = np.concatenate([specials, *[specials[~np.isfinite(specials)]] * 2])  # these break the most kernels
    if finite or (min_value, max_value) != (None, None):
        bounds = values.Bounds.of(dtype, min_value, max_value)
        array, specials = bounds.confine(random, array), bounds.edges(specials)
    # A special value is planted at every `step`th element, and shrinking to 1 leaves the shape free to shrink.
    steps = [1, *[array.size] * 4, 61, 61, 7, 2]
    planted = st.tuples(st.sampled_from(range(len(specials))), seeds, st.sampled_from(steps))
    for special, start, step in draw(st.lists(planted, max_size=3)) if array.size else ():
        array.reshape(-1)[start % min(step, array.size) :: step] = specials[special]
    return array


@st.composite
def matmul_problems(
    draw: st.DrawFn, dtype: Any, m: Any = None, n: Any = None, k: Any = None, *, finite: bool = False
) -> tuple[NDArray, NDArray]:
    """(a, b) of shapes (m, k) and (k, n), whose products often cancel. The arguments may be strategies."""
    dtype = _drawn_type(draw, dtype)
    m, n, k = (draw(extents(130)) if extent is None else _drawn(draw, extent) for extent in (m, n, k))
    a, b = (draw(arrays(dtype, shape, finite=finite)) for shape in ((m, k), (k, n)))
    if dtype.kind not in "iub" and draw(st.booleans()):
        values.make_cancelling(Random(draw(seeds)), a, b.T)
    return a, b


@st.composite
def strided(draw: st.DrawFn, dense: st.SearchStrategy[NDArray], *, writable: bool = False) -> NDArray:
    """The arrays of `dense`, each laid out in one of `views`."""
    array = _drawn(draw, dense)
    hypothesis.note(view := draw(views(array.ndim, writable=writable)))  # which an array's repr does not show
    return view.of(array)


@st.composite
def views(draw: st.DrawFn, rank: int, *, writable: bool = False) -> View:
    """Dense, transposed, padded, offset, stepped, reversed, and unless `writable`, broadcast."""
    order = tuple(draw(st.permutations(range(rank))))
    if not draw(st.booleans()):
        return View(order)
    step = st.sampled_from([1, 1, 1, 1, 1, 2, -1] + ([] if writable else [0]))
    padding, offset = draw(st.sampled_from([0, 8, 1, 2, 3, 4])), draw(st.sampled_from([0, 1, 2, 3, 4, 7]))
    return View(order, tuple(draw(step) for _ in range(rank)), padding, offset)


@st.composite
def operand_shapes(draw: st.DrawFn, shape: Shape) -> Shape:
    """A shape that broadcasts to `shape`."""
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([extent, extent, 1])) for extent in kept)


def _drawn_type(draw: st.DrawFn, given: Any) -> DType:
    given = _drawn(draw, given)
    with contextlib.suppress(TypeError):
        return result_type(given)
    with contextlib.suppress(TypeError):
        if (dtype := np.dtype(given)) in DTYPES:
            return cast(DType, dtype)
    raise TypeError(f"no array of {given!r} can be drawn. Use one of {', '.join(map(str, DTYPES))}.")


def _drawn(draw: st.DrawFn, given: Any) -> Any:
    return draw(given) if isinstance(given, st.SearchStrategy) else given
