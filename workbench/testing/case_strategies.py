"""Strategies for cases of `gemv_ordered` and `powi`."""

import math
from typing import Any

from hypothesis import strategies as st

from workbench.core.dtypes import BF16, F32, FLOATS, INTEGERS
from workbench.core.layouts import Shape, broadcast_shapes
from workbench.ops.gemv import GEMV_TYPES, WARPS, WIDTHS
from workbench.ops.gemv_staging import GROUP, GemvTiling
from workbench.ops.naive import default_width
from workbench.testing.cases import GemvCase, PowiCase
from workbench.testing.strategies import extents, operand_shapes, seeds, views, with_own_data
from workbench.testing.values import EXPONENT_STYLES, FLOAT_STYLES

MAX_PRODUCTS = 400_000  # multiply-adds in a GEMV case
MAX_POWERS = 3_000


@st.composite
def _sizes(draw: st.DrawFn, limit: int) -> int:
    """Draws an extent that is as often small as large, and now and then 0."""
    if draw(st.integers(0, 63)) == 37:  # hypothesis would draw either end of the range too often
        return 0
    return draw(extents(min(draw(st.sampled_from([12, 80, limit, limit])), limit)))


def gemv_tilings(width: int) -> st.SearchStrategy[GemvTiling]:
    """Tilings that are valid on every target. Their stages are shallow, so that a small problem reuses every buffer."""
    return st.builds(
        GemvTiling,
        rows=st.sampled_from([1, 2, 3, 4]),
        columns=st.sampled_from([1, 2, 4]),
        row_planes=st.integers(1, 2),
        column_planes=st.integers(1, 3),
        loader_planes=st.integers(0, 3),
        depth=st.sampled_from([GROUP * width * groups for groups in (1, 2, 3) if width * groups <= 32]),
        stages=st.integers(2, 3),
    )


@st.composite
def gemv_cases(draw: st.DrawFn) -> GemvCase:
    dtype = draw(st.sampled_from([*GEMV_TYPES, BF16]))
    k = draw(_sizes(2400))
    batch = tuple(draw(st.lists(st.integers(1, 3), max_size=2))) if draw(st.booleans()) else ()
    m = draw(st.sampled_from([1, 1, 1, 2, 3, 5, 8, 16, 17, 40]))
    n = draw(_sizes(max(MAX_PRODUCTS // max(math.prod(batch) * m * k, 1), 1)))
    x_shape = (k,) if m == 1 and draw(st.booleans()) else (*draw(operand_shapes(batch)), m, k)
    w_shape = (k,) if n == 1 and draw(st.booleans()) else (*draw(operand_shapes(batch)), k, n)
    out_rank = max(len(x_shape), len(w_shape), 2) - (len(x_shape) == 1) - (len(w_shape) == 1)
    width = draw(st.sampled_from([None, None, None, *WIDTHS]))
    case = GemvCase(
        dtype.name,
        x_shape,
        w_shape,
        seed=draw(seeds),
        style=draw(st.sampled_from(FLOAT_STYLES)),
        cancelling=draw(st.sampled_from([True, True, False])),
        width=width,
        warps=draw(st.sampled_from(WARPS)),
        tiling=draw(st.none() | gemv_tilings(width or default_width(dtype, k))),
        x_view=draw(views(len(x_shape))),
        w_view=draw(views(len(w_shape))),
        out_view=draw(st.none() | views(out_rank, writable=True)),
    )
    return with_own_data(case)


@st.composite
def powi_cases(draw: st.DrawFn) -> PowiCase:
    shape: Shape = ()
    for _ in range(draw(st.sampled_from([1, 2, 2, 2, 3, 4, 0]))):
        shape = (draw(_sizes(MAX_POWERS // max(math.prod(shape), 1))), *shape)
    x_shape = draw(st.just(shape) | operand_shapes(shape))
    exponent_shape = draw(st.just(shape) | st.none() | operand_shapes(shape))
    out_shape = broadcast_shapes(x_shape, exponent_shape or ()) or ()
    outs: list[st.SearchStrategy[Any]] = [st.none(), views(len(out_shape), writable=True)]
    out_view = draw(st.one_of(*outs, *[st.just("in place")] * (out_shape == x_shape)))
    style: Any = draw(st.sampled_from([*FLOAT_STYLES, "special", "hardest", "hardest"]))
    # Tiny exponents can let a special value through unchanged.
    least: Any = ["least"] * 3 * (style in ("special", "bits"))
    case = PowiCase(
        draw(st.sampled_from([*FLOATS, F32])).name,
        draw(st.sampled_from([*INTEGERS[::-1], *INTEGERS[2:4]])).name,
        x_shape,
        exponent_shape,
        seed=draw(seeds),
        style=style,
        exponents=draw(st.sampled_from([*EXPONENT_STYLES, *least])),
        precise=draw(st.sampled_from([True, True, False, *[False] * bool(least)])),
        x_view=draw(views(len(x_shape), writable=out_view == "in place")),
        exponent_view=draw(views(len(exponent_shape or ()))),
        out_view=out_view,
    )
    return with_own_data(case)
