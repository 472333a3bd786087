"""Copies a quantised operand to a wider type, along k; the twin of gpu/kernels/matmul/expansion.cu."""

from typing import Any

from workbench.core.configs.scaled import RUN, ExpansionConfig
from workbench.core.layouts import VECTOR_BYTES
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.kernels.matmul.scales import offset_of_block
from workbench.emulator.kernels.narrow import value_of
from workbench.emulator.lanes import Global, Warp, f32


def expand(w: Warp, source: Global, scales: Global, out: Global, runs: Any, *, E: ExpansionConfig) -> None:
    """A unit takes 8 steps of k of one line. If there are scales, each value is multiplied by its own, in f32."""
    with w.where((index := w.position.astype(E.index)) < runs.count):
        at = offsets(runs.axes, index)
        line, first = at[3], at[4]
        results = [w.zeros(E.out) for _ in range(RUN)]
        for i, result in enumerate(results):
            with w.where((k := first + i) < runs.k):
                element = source[at[0] + offset_of_block(E.packed_lines, E.packed_depth, line, k, runs.strides[0])]
                value = value_of(element, E.source, i % 2 if E.packed_depth > 1 else line % 2)
                if E.type is not None:
                    value *= scales[at[1] + offset_of_block(E.lines, E.depth, line, k, runs.strides[1])].astype(f32)
                result[...] = value
        ACCESS = min(RUN, VECTOR_BYTES // E.out.itemsize)
        for i in range(0, RUN, ACCESS):
            out.store(at[2] + i, results[i : i + ACCESS])
