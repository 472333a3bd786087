"""Copying and filling memory. A copy carries undefined bytes along: it is their use that is a fault."""

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.dropin.programs.calls.modules import variable
from workbench.dropin.programs.calls.registry import Int, serves
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.guards import guards_for
from workbench.dropin.programs.memory import Piece
from workbench.dropin.programs.status import Misuse, Status, require
from workbench.dropin.timeline import Stream
from workbench.emulator.sanitizer import footprint

_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE, _DEFAULT = range(1, 5)


def _rows(data: NDArray, pitch: int, width: int, height: int) -> NDArray:
    return np.ndarray((height, width), data.dtype, data, 0, (pitch, 1))


def _in_rows(to: Piece, pitch: int, width: int, height: int, flags: NDArray | bool) -> NDArray:
    """A flag for each byte of a piece, which is False between its rows."""
    spread = np.zeros(len(to.data), bool)
    _rows(spread, pitch, width, height)[...] = flags
    return spread


def _enqueue(context: Context, stream: Stream, sides: list[tuple[Piece, int, int]], width: int, height: int) -> None:
    """Checks a copy or a fill against the other streams, and adds it to its own. A side is a piece, pitch and use."""
    pieces = tuple(
        footprint.Piece.of_view(piece.data.ctypes.data, [height], [pitch], width, use)
        for piece, pitch, use in sides
        if piece.allocation and context.ledger.settings.check
    )
    work = footprint.Footprint(pieces, "a copy or a memset")
    for other in context.timeline.beside(stream):
        if clash := work.clash(other):
            address, verb = clash
            piece = next(x for x, *_ in sides if 0 <= address - x.data.ctypes.data < len(x.data))
            assert piece.allocation
            place = f"byte {address - piece.allocation.region.address:,} of {piece.allocation.name}"
            raise Misuse("race", f"at {place} races with {other.name}, which {verb} it. {other.cure}")
    context.timeline.add(stream, work, guards_for(work, context.memory.live.values()))


def _is_on_host(piece: Piece) -> bool:
    return not piece.allocation or piece.allocation.is_on_host


def _copy(
    context: Context,
    to: int,
    to_pitch: int,
    source: int,
    source_pitch: int,
    width: int,
    height: int,
    kind: Int,
    stream: Stream | None,
) -> None:
    """`stream` is None for a call that is not Async. That waits for its copy, unless it stays on the device."""
    require(0 <= kind <= _DEFAULT, Status.INVALID_MEMCPY_DIRECTION)
    require(width <= min(to_pitch, source_pitch), Status.INVALID_PITCH_VALUE)
    if not (width and height):
        return
    read = context.memory.piece(source, (height - 1) * source_pitch + width, write=False)
    written = context.memory.piece(to, (height - 1) * to_pitch + width, write=True)
    for side, piece, direction in (("source", read, _DEVICE_TO_HOST), ("destination", written, _HOST_TO_DEVICE)):
        why = f"a copy fails, because its direction says that the {side} is on the device, and it is on the host."
        require(piece.allocation or kind not in (direction, _DEVICE_TO_DEVICE), why=why)
    queue = stream or context.timeline.legacy
    _enqueue(
        context, queue, [(read, source_pitch, footprint.READ), (written, to_pitch, footprint.WRITTEN)], width, height
    )
    # Even an Async call waits for a copy to pageable memory, or for one that stays on the host.
    on_host = _is_on_host(read), _is_on_host(written)
    if not written.allocation or (any(on_host) if stream is None else all(on_host)):
        context.timeline.wait_for(queue)
    if (undefined := read.undefined()) is not None:
        undefined = _in_rows(written, to_pitch, width, height, _rows(undefined, source_pitch, width, height))
    _rows(written.data, to_pitch, width, height)[...] = _rows(read.data, source_pitch, width, height)
    written.note_write(_in_rows(written, to_pitch, width, height, True), undefined)


@serves("cudaMemcpy2D")
def copy_2d(
    context: Context, to: int, to_pitch: int, source: int, pitch: int, width: int, height: int, kind: Int
) -> None:
    _copy(context, to, to_pitch, source, pitch, width, height, kind, None)


@serves("cudaMemcpy2DAsync")
def copy_2d_in_stream(
    context: Context,
    to: int,
    to_pitch: int,
    source: int,
    pitch: int,
    width: int,
    height: int,
    kind: Int,
    stream: Stream,
) -> None:
    _copy(context, to, to_pitch, source, pitch, width, height, kind, stream)


@serves("cudaMemcpy")
def copy(context: Context, to: int, source: int, size: int, kind: Int) -> None:
    _copy(context, to, size, source, size, size, 1, kind, None)


@serves("cudaMemcpyAsync")
def copy_in_stream(context: Context, to: int, source: int, size: int, kind: Int, stream: Stream) -> None:
    _copy(context, to, size, source, size, size, 1, kind, stream)


def _in_symbol(context: Context, symbol: int, offset: int, kind: Int, direction: int) -> int:
    require(kind in (direction, _DEVICE_TO_DEVICE, _DEFAULT), Status.INVALID_MEMCPY_DIRECTION)
    return variable(context, symbol).address + offset


@serves("cudaMemcpyToSymbol")
def copy_to_symbol(context: Context, symbol: int, source: int, size: int, offset: int, kind: Int) -> None:
    copy(context, _in_symbol(context, symbol, offset, kind, _HOST_TO_DEVICE), source, size, kind)


@serves("cudaMemcpyToSymbolAsync")
def copy_to_symbol_in_stream(
    context: Context, symbol: int, source: int, size: int, offset: int, kind: Int, stream: Stream
) -> None:
    copy_in_stream(context, _in_symbol(context, symbol, offset, kind, _HOST_TO_DEVICE), source, size, kind, stream)


@serves("cudaMemcpyFromSymbol")
def copy_from_symbol(context: Context, to: int, symbol: int, size: int, offset: int, kind: Int) -> None:
    copy(context, to, _in_symbol(context, symbol, offset, kind, _DEVICE_TO_HOST), size, kind)


@serves("cudaMemcpyFromSymbolAsync")
def copy_from_symbol_in_stream(
    context: Context, to: int, symbol: int, size: int, offset: int, kind: Int, stream: Stream
) -> None:
    copy_in_stream(context, to, _in_symbol(context, symbol, offset, kind, _DEVICE_TO_HOST), size, kind, stream)


def _fill(
    context: Context, to: int, pitch: int, value: Int, width: int, height: int, stream: Stream | None, unit: int = 1
) -> None:
    """Repeats the low `unit` bytes of the value."""
    require(width <= pitch and to % unit == 0)
    if width and height:
        written = context.memory.piece(to, (height - 1) * pitch + width, write=True)
        require(written.allocation, why="a memset fails, because its destination is the host's ordinary memory.")
        _enqueue(context, stream or context.timeline.legacy, [(written, pitch, footprint.WRITTEN)], width, height)
        if stream is None and _is_on_host(written):
            context.timeline.wait_for(context.timeline.legacy)
        _rows(written.data, pitch, width, height).view(f"u{unit}")[...] = value % 256**unit
        written.note_write(_in_rows(written, pitch, width, height, True))


@serves("cudaMemset2D")
def fill_2d(context: Context, to: int, pitch: int, value: Int, width: int, height: int) -> None:
    _fill(context, to, pitch, value, width, height, None)


@serves("cudaMemset2DAsync")
def fill_2d_in_stream(
    context: Context, to: int, pitch: int, value: Int, width: int, height: int, stream: Stream
) -> None:
    _fill(context, to, pitch, value, width, height, stream)


@serves("cudaMemset")
def fill(context: Context, to: int, value: Int, size: int) -> None:
    _fill(context, to, size, value, size, 1, None)


@serves("cudaMemsetAsync", "cuMemsetD8Async")
def fill_in_stream(context: Context, to: int, value: Int, size: int, stream: Stream) -> None:
    _fill(context, to, size, value, size, 1, stream)


@serves("cuMemsetD16Async")
def fill_halves_in_stream(context: Context, to: int, value: Int, count: int, stream: Stream) -> None:
    _fill(context, to, 2 * count, value, 2 * count, 1, stream, 2)


@serves("cuMemsetD32Async")
def fill_words_in_stream(context: Context, to: int, value: Int, count: int, stream: Stream) -> None:
    _fill(context, to, 4 * count, value, 4 * count, 1, stream, 4)
