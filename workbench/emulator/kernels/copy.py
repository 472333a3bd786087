"""The copy kernel, which packs operands and delivers results; the twin of gpu/kernels/copy.cu."""

from typing import Any

from workbench.core.configs.elementwise import CopyConfig
from workbench.emulator.kernels.walk import load, locate, store
from workbench.emulator.lanes import Global, Value, Warp


def copy_share(w: Warp, cube: Value, source: Global, out: Global, walk: Any, C: CopyConfig) -> None:
    source, out = source.view(C.element), out.view(C.element)
    places = [locate(w, walk, cube, turn, C.vector, C.unroll, C.ragged) for turn in range(C.unroll)]
    vectors = [load(w, source, place.offsets[0], walk.steps[0], place.present, C.source, C.vector) for place in places]
    for place, values in zip(places, vectors, strict=True):
        store(w, values, out, place.offsets[1], walk.steps[1], place.present, C.out)


def copy(w: Warp, source: Global, out: Global, walk: Any, *, A: CopyConfig) -> None:
    """out = source, between any two layouts of one shape."""
    copy_share(w, w.block_idx.x, source, out, walk, A)


def copy_both(
    w: Warp,
    a: Global,
    a_out: Global,
    a_walk: Any,
    b: Global,
    b_out: Global,
    b_walk: Any,
    split: Value,
    *,
    A: CopyConfig,
    B: CopyConfig,
) -> None:
    """Makes two copies in one launch. Cubes before `split` make the first, and the others the second."""
    with w.where(w.block_idx.x < split) as taken:
        if taken:
            copy_share(w, w.block_idx.x, a, a_out, a_walk, A)
    with w.otherwise() as taken:
        if taken:
            copy_share(w, w.block_idx.x - split, b, b_out, b_walk, B)
