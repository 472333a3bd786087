"""Copying and filling memory. A copy carries undefined bytes along: it is their use that is a fault."""

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.dropin.programs.calls.modules import variable
from workbench.dropin.programs.calls.registry import Int, serves
from workbench.dropin.programs.context import Context, Stream
from workbench.dropin.programs.memory import Piece
from workbench.dropin.programs.status import Status, require

_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE, _DEFAULT = range(1, 5)


def _rows(data: NDArray, pitch: int, width: int, height: int) -> NDArray:
    return np.ndarray((height, width), data.dtype, data, 0, (pitch, 1))


def _in_rows(to: Piece, pitch: int, width: int, height: int, flags: NDArray | bool) -> NDArray:
    """A flag for each byte of a piece, which is False between its rows."""
    spread = np.zeros(len(to.data), bool)
    _rows(spread, pitch, width, height)[...] = flags
    return spread


@serves("cudaMemcpy2D")
def copy_2d(
    context: Context, to: int, to_pitch: int, source: int, source_pitch: int, width: int, height: int, kind: Int
) -> None:
    require(0 <= kind <= _DEFAULT, Status.INVALID_MEMCPY_DIRECTION)
    require(width <= min(to_pitch, source_pitch), Status.INVALID_PITCH_VALUE)
    if not (width and height):
        return
    read = context.memory.piece(source, (height - 1) * source_pitch + width, write=False)
    written = context.memory.piece(to, (height - 1) * to_pitch + width, write=True)
    for side, piece, direction in (("source", read, _DEVICE_TO_HOST), ("destination", written, _HOST_TO_DEVICE)):
        why = f"a copy fails, because its direction says that the {side} is on the device, and it is on the host."
        require(piece.allocation or kind not in (direction, _DEVICE_TO_DEVICE), why=why)
    if (undefined := read.undefined()) is not None:
        undefined = _in_rows(written, to_pitch, width, height, _rows(undefined, source_pitch, width, height))
    _rows(written.data, to_pitch, width, height)[...] = _rows(read.data, source_pitch, width, height)
    written.note_write(_in_rows(written, to_pitch, width, height, True), undefined)


@serves("cudaMemcpy2DAsync")
def copy_2d_in_stream(
    context: Context, to: int, to_pitch: int, source: int, pitch: int, width: int, height: int, kind: Int, _: Stream
) -> None:
    copy_2d(context, to, to_pitch, source, pitch, width, height, kind)


@serves("cudaMemcpy")
def copy(context: Context, to: int, source: int, size: int, kind: Int) -> None:
    copy_2d(context, to, size, source, size, size, 1, kind)


@serves("cudaMemcpyAsync")
def copy_in_stream(context: Context, to: int, source: int, size: int, kind: Int, stream: Stream) -> None:
    copy(context, to, source, size, kind)


@serves("cudaMemcpyToSymbol")
def copy_to_symbol(context: Context, symbol: int, source: int, size: int, offset: int, kind: Int) -> None:
    require(kind in (_HOST_TO_DEVICE, _DEVICE_TO_DEVICE, _DEFAULT), Status.INVALID_MEMCPY_DIRECTION)
    copy(context, variable(context, symbol).address + offset, source, size, kind)


@serves("cudaMemcpyToSymbolAsync")
def copy_to_symbol_in_stream(
    context: Context, symbol: int, source: int, size: int, offset: int, kind: Int, stream: Stream
) -> None:
    copy_to_symbol(context, symbol, source, size, offset, kind)


@serves("cudaMemcpyFromSymbol")
def copy_from_symbol(context: Context, to: int, symbol: int, size: int, offset: int, kind: Int) -> None:
    require(kind in (_DEVICE_TO_HOST, _DEVICE_TO_DEVICE, _DEFAULT), Status.INVALID_MEMCPY_DIRECTION)
    copy(context, to, variable(context, symbol).address + offset, size, kind)


@serves("cudaMemcpyFromSymbolAsync")
def copy_from_symbol_in_stream(
    context: Context, to: int, symbol: int, size: int, offset: int, kind: Int, stream: Stream
) -> None:
    copy_from_symbol(context, to, symbol, size, offset, kind)


@serves("cudaMemset2D")
def fill_2d(context: Context, to: int, pitch: int, value: Int, width: int, height: int) -> None:
    require(width <= pitch)
    if width and height:
        written = context.memory.piece(to, (height - 1) * pitch + width, write=True)
        require(written.allocation, why="a memset fails, because its destination is the host's ordinary memory.")
        _rows(written.data, pitch, width, height)[...] = value % 256
        written.note_write(_in_rows(written, pitch, width, height, True))


@serves("cudaMemset2DAsync")
def fill_2d_in_stream(context: Context, to: int, pitch: int, value: Int, width: int, height: int, _: Stream) -> None:
    fill_2d(context, to, pitch, value, width, height)


@serves("cudaMemset")
def fill(context: Context, to: int, value: Int, size: int) -> None:
    fill_2d(context, to, size, value, size, 1)


@serves("cudaMemsetAsync")
def fill_in_stream(context: Context, to: int, value: Int, size: int, stream: Stream) -> None:
    fill(context, to, value, size)
