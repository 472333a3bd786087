"""`auto`: every kernel that may suit a problem, in each way to arrange it. The cost model picks among them."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from workbench.ops.matmul import compact, persistent, recipes, skinny, tuned
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.request import Request


def auto(request: Request) -> Iterator[Blueprint]:
    """With `batch_invariant`, each sums one chain in rising k: on tensor cores if the types allow, and else of fma."""
    request = replace(request, folded=request.matrices.folded() != request.matrices)
    turned, matrices, types = replace(request, transposed=True), request.matrices, request.types
    m, n, k = matrices.m, matrices.n, matrices.k
    on_tensor_cores, few_lines = request.on_tensor_cores, min(m, n) <= 2 * skinny.MAX_ROWS

    if few_lines and k >= 16 and skinny.takes_types(types) and not request.batch_invariant:
        yield from tuned.skinny(request)
    is_tiny = (min(m, n) <= 64 and k <= 64) or (min(m, n) <= 4 and k <= 256 and matrices.batches >= 1024)
    if is_tiny and not request.needs_tensor_cores:
        yield from tuned.direct(request)
    are_many_and_small = min(m, n) <= 256 and k <= 128 and matrices.batches * m * (n + k) >= 2**17
    if are_many_and_small and (types.sums_halves or not request.needs_tensor_cores):
        yield from (
            b for b in tuned.compact(request) if compact.cube_share(request.scheme(b), matrices, request.target)
        )
    has_wgmma = on_tensor_cores and persistent.takes_types(types) and request.target.capability == 90
    if has_wgmma and k >= 16 and persistent.reaches(matrices) and persistent.reaches(turned.matrices):
        yield from tuned.persistent(request)
        yield from tuned.persistent(turned)  # wgmma has more widths than heights
    layered = recipes.mma if on_tensor_cores else recipes.unit
    packing = (True, False) if types.stage.itemsize > 2 or any(extent % 8 for extent in (m, n, k)) else (True,)
    turns = k >= 1024 and min(m, n) <= 32 and not on_tensor_cores  # depth makes up for the scattered stores
    for arranged, packs in itertools.product([request, *[turned] * turns], packing):
        yield from layered("double", replace(arranged, splits=True, packs=packs))
