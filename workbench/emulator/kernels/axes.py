"""Turns a flat index into an offset in each operand; the twin of gpu/kernels/axes.cuh."""

from typing import Any

from workbench.emulator.lanes import Value


def offsets(axes: Any, index: Value) -> list[Value]:
    """Each operand's offset at a flat index. The last axis runs fastest."""
    outermost, *inner = axes.axis
    result = [stride * 0 for stride in outermost.strides]
    for axis in reversed(inner):
        rest = index // axis.extent
        position = index - rest * axis.extent
        result = [offset + position * stride for offset, stride in zip(result, axis.strides, strict=True)]
        index = rest
    return [offset + index * stride for offset, stride in zip(result, outermost.strides, strict=True)]
