"""Packing and unpacking operands."""

from typing import Any

from workbench.emulator.kernels.walk import load, locate, store
from workbench.emulator.lanes import Global, Warp
from workbench.plan.walk import Access


def copy(
    w: Warp,
    source: Global,
    out: Global,
    walk: Any,
    *,
    VECTOR: int,
    UNROLL: int,
    RAGGED: bool,
    SOURCE: Access,
    OUT: Access,
    T: Any,
    **_: Any,
) -> None:
    """out = source, between any two layouts of one shape."""
    source, out = source.view(T), out.view(T)
    places = [locate(w, walk, turn, VECTOR, UNROLL, RAGGED) for turn in range(UNROLL)]
    vectors = [load(w, source, place.offsets[0], walk.steps[0], place.present, SOURCE, VECTOR) for place in places]
    for place, values in zip(places, vectors, strict=True):
        store(w, values, out, place.offsets[1], walk.steps[1], place.present, OUT)
