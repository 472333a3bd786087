"""The scales of a quantised operand; the twin of gpu/kernels/matmul/scales.cuh.

A line is a row of lhs or a column of rhs. The CUDA code stages the scales in shared memory or passes them between
lanes, where this loads each one as it is needed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.core.configs.scaled import ScalesConfig
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.lanes import Global, Pointer, Value, Warp, f32

ScaleOfLine = Callable[[Value], Value | float]


def offset_of_block(LINES: int, DEPTH: int, line: Value, k: Value | int, strides: Any) -> Value | int:
    """The offset of the block that holds an element, where a block of 0 spans its whole axis."""
    return sum(
        place // size * stride for place, size, stride in zip((line, k), (LINES, DEPTH), strides, strict=True) if size
    )


class Scales(NamedTuple):
    """The scales of a plane's lines. `staged` and `held` each give a function of a line's number within the plane."""

    w: Warp
    S: ScalesConfig
    data: Pointer | None
    strides: Any
    first_line: Value
    lines: Value
    end: Value  # where the cube's part of K ends

    def staged(self, k: Value) -> ScaleOfLine:
        """Those that change along k, for the stretch that starts at `k`. Beyond the edges they are 0."""
        return lambda line: self._load(line, k) if self.S.depth else 1.0

    def held(self) -> ScaleOfLine:
        """Those that span K."""
        return lambda line: 1.0 if self.S.depth else self._load(line, 0)

    def _load(self, own: Value, k: Value | int) -> Value | float:
        if self.data is None:
            return 1.0
        scale, line = self.w.zeros(f32), self.first_line + own
        with self.w.where((line < self.lines) & (k < self.end)):
            scale[...] = self.data[offset_of_block(self.S.lines, self.S.depth, line, k, self.strides)]
        return scale


def scales_of(
    w: Warp,
    S: ScalesConfig,
    side: int,
    data: Global,
    places: Any,
    matrix: Value,
    first_line: Value,
    lines: Value,
    end: Value,
) -> Scales:
    start = data + offsets(places.batches, matrix)[side] if S.type is not None else None
    return Scales(w, S, start, places.strides[side], first_line, lines, end)
