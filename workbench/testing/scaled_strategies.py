"""A Hypothesis strategy for ragged products of fp8 and `Scaled` operands."""

from typing import Literal

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from workbench.core.configs.matmul import MMA_BYTES
from workbench.core.configs.persistent import ROWS
from workbench.core.errors import InvalidConfig
from workbench.core.layouts import Shape
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.quantised import ALONG_K
from workbench.ops.matmul.schedules import scaled_wgmma
from workbench.testing.matmul_strategies import Pick, arrangement, matrix_views, picker
from workbench.testing.scaled_case import ScaledCase, Scaling
from workbench.testing.strategies import operand_shapes, seeds, views, with_own_data
from workbench.testing.values import FLOAT_STYLES

_E4M3, _E5M2 = "float8_e4m3fn", "float8_e5m2"
_TYPES = [
    *((_E4M3, _E4M3), (_E4M3, _E4M3), (_E4M3, _E5M2), (_E5M2, _E4M3), ("int8", "int8")),
    *(("bfloat16", "int4"), ("float16", "int4"), ("int4", "bfloat16"), ("int8", "int4"), ("int4", "int4")),
    *(("bfloat16", "int8"), ("float16", "int8"), ("bfloat16", _E4M3), (_E5M2, "float16"), ("int8", _E4M3)),
]
_WHOLE = 1024  # a block that spans any axis here


@st.composite
def scaled_cases(draw: st.DrawFn) -> ScaledCase:
    """Any quantised types and blocks, with a drawn blueprint of a scaled schedule or with a named algorithm."""
    pick = picker(draw)
    a_type, b_type = pick(_TYPES)
    recipe = pick([_by_mma, _by_wgmma, _by_mma, _by_wgmma, _by_name])(pick, a_type, b_type)
    is_wide = getattr(recipe, "schedule", "") == "scaled_wgmma"
    m = pick([72, 64, 130, 200, 7] if is_wide else [5, 1, 2, 8, 16, 19, 40])
    n, k = pick([48, 32, 1, 24, 77, 136]), pick([256, 128, 384, 640, 96, 301, 520, 33, 2])
    m, n, k = (0 if draw(st.integers(0, 199)) == 37 else extent for extent in (m, n, k))
    m, n = (n, m) if getattr(recipe, "transposed", False) else (m, n)
    batch: Shape = pick([(), (), (), (2,), (2, 2)])
    a_shape, b_shape = ((*draw(st.just(batch) | operand_shapes(batch)), *own) for own in ((m, k), (k, n)))
    shape = (*np.broadcast_shapes(a_shape[:-2], b_shape[:-2]), m, n)
    depths = [128, _WHOLE, 128, _WHOLE, 32, 64, 96, 256] + [1, 20] * (recipe in ("auto", "naive"))
    bias_type = pick([None, None, "float32", "bfloat16"])
    bias_shape = draw(st.just(shape) | operand_shapes(shape)) if bias_type else ()
    case = ScaledCase(
        a_type,
        b_type,
        a_shape,
        b_shape,
        recipe,
        out_type=pick(["float32", "float32", None, "bfloat16", "float16"]),
        bias_type=bias_type,
        bias_shape=bias_shape,
        multiprocessors=pick([1, 2, 132]),
        seed=draw(seeds),
        style=pick(["ordinary", "ordinary", *FLOAT_STYLES]),
        a_view=draw(matrix_views(len(a_shape), "row_major")),
        b_view=draw(matrix_views(len(b_shape), "col_major")),
        bias_view=draw(views(len(bias_shape))),
        out_view=draw(st.none() | views(len(shape), writable=True)),
        a_scaling=_scaling(pick, a_type, depths, k_axis=-1),
        b_scaling=_scaling(pick, b_type, depths, k_axis=-2),
    )
    try:
        case.plan()
    except InvalidConfig:
        assume(isinstance(recipe, str))  # A drawn blueprint may be too large, but an algorithm must fit.
    return with_own_data(case)


def _scaling(pick: Pick, dtype: str, depths: list[int], k_axis: Literal[-1, -2]) -> Scaling | None:
    if not pick([True] if dtype.startswith("int") else [True, True, False] if "8" in dtype else [False] * 5 + [True]):
        return None
    lines, depth = pick([1, 1, 1, _WHOLE, 128, 16, 8, 3]), pick(depths)
    return Scaling(
        (lines, depth) if k_axis == -1 else (depth, lines),
        pick(["float32", "float32", "bfloat16", "float16"]),
        pick([k_axis, k_axis, k_axis, -3 - k_axis]) if dtype == "int4" else None,
        is_shared=pick([False, False, True]),
        order=pick([(0, 1), (1, 0)]),
        step=pick([1, 1, 1, 2, -1]),
        offset=pick([0, 0, 1]),
    )


def _by_name(pick: Pick, *_: str) -> str:
    return str(pick(["auto", "auto", "scaled_mma", "scaled_wgmma", "naive"]))


def _by_mma(pick: Pick, *_: str) -> Blueprint:
    return Blueprint(
        schedule="scaled_mma",
        tile_size=(pick([8, 1, 2, 4, 16, 24]), pick([16, 32]), pick([128, 128, 256])),
        stage=pick([(1, 1), (1, 2), (2, 1), (1, 3)]),
        slices=pick([1, 2, 3]),
        stages=pick([2, 3]),
    ).replace(**ALONG_K, **_arranged(pick))


def _by_wgmma(pick: Pick, *types: str) -> Blueprint:
    as_bytes = types == ("int8", "int8") or all(name.startswith("float8") for name in types)
    arranged = _arranged(pick)
    widens = not as_bytes and not types[bool(arranged["transposed"])].endswith("16")
    blueprint = Blueprint(
        schedule="scaled_wgmma",
        **scaled_wgmma.LAYERS,
        tile_size=(ROWS, pick([32, 16, 48, 64, 128]), MMA_BYTES // (1 if as_bytes else 2)),
        partition=(pick([1, 1, 2]), 1, 8 if widens else 4),
        stage=pick([(1, 1), (2, 1), (1, 2)]),
        stages=pick([2, 3]),
        writer=pick(["tma", "tma", "plane"]),
        cluster=pick([(1, 1), (1, 1), (2, 1), (1, 2)]),
    )
    return blueprint.replace(**arranged)


def _arranged(pick: Pick) -> dict[str, object]:
    return arrangement(pick) | {"split_k": pick([1, 1, 1, 2, 3, 9])}
