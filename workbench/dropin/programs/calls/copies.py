"""Copying and filling memory. A copy carries undefined bytes along: it is their use that is a fault."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.errors import Unavailable
from workbench.dropin.programs.calls.device import choose_device
from workbench.dropin.programs.calls.modules import variable
from workbench.dropin.programs.calls.registry import Field, Int, load, serves
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.graphs import Action
from workbench.dropin.programs.guards import guards_for
from workbench.dropin.programs.memory import Piece
from workbench.dropin.programs.status import Misuse, Status, require
from workbench.dropin.timeline import Stream
from workbench.emulator.sanitizer import footprint

_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE, DEFAULT = map(Int, range(1, 5))  # cudaMemcpyKind
_WORK = "a copy or a memset"


class Rows(NamedTuple):
    """The bytes of a piece that a call uses: `height` rows of `width` bytes, which start `pitch` bytes apart."""

    piece: Piece
    pitch: int
    width: int
    height: int
    is_written: bool

    @staticmethod
    def at(context: Context, address: int, pitch: int, width: int, height: int, *, write: bool) -> "Rows":
        piece = context.memory.piece(address, (height - 1) * pitch + width, write=write)
        return Rows(piece, pitch, width, height, write)

    def _within(self, whole: NDArray) -> NDArray:
        return np.ndarray((self.height, self.width), whole.dtype, whole, 0, (self.pitch, 1))

    def _spread(self, flags: NDArray | bool) -> NDArray:
        """A flag for each byte of the piece, which is False between the rows."""
        self._within(spread := np.zeros(len(self.piece.data), bool))[...] = flags
        return spread

    @property
    def bytes(self) -> NDArray:
        return self._within(self.piece.data)

    @property
    def is_on_host(self) -> bool:
        return not self.piece.allocation or self.piece.allocation.is_on_host

    def undefined(self) -> NDArray | None:
        return None if (flags := self.piece.undefined()) is None else self._within(flags)

    def note_write(self, undefined: NDArray | None = None) -> None:
        self.piece.note_write(self._spread(True), None if undefined is None else self._spread(undefined))


def enqueue(context: Context, stream: Stream, name: str, used: Sequence[Rows]) -> None:
    """Checks work that is not a kernel against the other streams, and adds it to its own."""
    pieces = tuple(
        footprint.Piece.of_view(
            piece.data.ctypes.data, [height], [pitch], width, footprint.WRITTEN if is_written else footprint.READ
        )
        for piece, pitch, width, height, is_written in used
        if piece.allocation and context.ledger.settings.check
    )
    work = footprint.Footprint(pieces, name)
    for other in context.timeline.beside(stream):
        if clash := work.clash(other):
            address, verb = clash
            piece = next(x for x, *_ in used if 0 <= address - x.data.ctypes.data < len(x.data))
            assert piece.allocation
            place = f"byte {address - piece.allocation.region.address:,} of {piece.allocation.name}"
            raise Misuse("race", f"at {place} races with {other.name}, which {verb} it. {other.cure}")
    context.timeline.add(stream, work, guards_for(work, context.memory.live.values()))


def _issue(context: Context, stream: Stream | None, action: Action) -> None:
    """`stream` is None for a call that is not Async, which a graph cannot hold."""
    if not stream:
        context.captures.forbid_waiting([stream := context.stream(0)])
    context.issue(stream, action)


def copy_rows(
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

    def run(queue: Stream) -> None:
        read = Rows.at(context, source, source_pitch, width, height, write=False)
        written = Rows.at(context, to, to_pitch, width, height, write=True)
        for side, rows, direction in (("source", read, _DEVICE_TO_HOST), ("destination", written, _HOST_TO_DEVICE)):
            why = f"a copy fails, because its direction says that the {side} is on the device, and it is on the host."
            require(rows.piece.allocation or kind not in (direction, _DEVICE_TO_DEVICE), why=why)
        enqueue(context, queue, _WORK, [read, written])
        # Even an Async call waits for a copy to pageable memory, or for one that stays on the host.
        on_host = read.is_on_host, written.is_on_host
        if not written.piece.allocation or (any(on_host) if stream is None else all(on_host)):
            context.timeline.wait_for(queue)
        undefined = read.undefined()
        written.bytes[...] = read.bytes
        written.note_write(undefined)

    require(0 <= kind <= DEFAULT, Status.INVALID_MEMCPY_DIRECTION)
    require(width <= min(to_pitch, source_pitch), Status.INVALID_PITCH_VALUE)
    if width and height:
        _issue(context, stream, run)


@serves("cudaMemcpy2D")
def copy_2d(
    context: Context, to: int, to_pitch: int, source: int, pitch: int, width: int, height: int, kind: Int
) -> None:
    copy_rows(context, to, to_pitch, source, pitch, width, height, kind, None)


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
    copy_rows(context, to, to_pitch, source, pitch, width, height, kind, stream)


@serves("cudaMemcpy")
def copy(context: Context, to: int, source: int, size: int, kind: Int) -> None:
    copy_rows(context, to, size, source, size, size, 1, kind, None)


@serves("cudaMemcpyAsync")
def copy_in_stream(context: Context, to: int, source: int, size: int, kind: Int, stream: Stream) -> None:
    copy_rows(context, to, size, source, size, size, 1, kind, stream)


@serves("cudaMemcpyPeer")
def copy_peer(context: Context, to: int, to_device: Int, source: int, source_device: Int, size: int) -> None:
    choose_device(context, to_device or source_device)
    copy(context, to, source, size, _DEVICE_TO_DEVICE)


def copying_3d(context: Context, parameters: int) -> Callable[[Stream | None], None]:
    """Reads a cudaMemcpy3DParms. Each side is an array, a position, and a cudaPitchedPtr."""
    *sides, width, height, depth, kind = load(parameters, "19Ni")
    if sides[0] or sides[8]:
        raise Unavailable("the emulator does not model a copy to or from a cudaArray.")

    def start(side: Sequence[int], layer: int) -> tuple[int, int]:
        _array, x, y, z, address, pitch, _width, rows = side
        return address + ((z + layer) * rows + y) * pitch + x, pitch if height > 1 else width

    def run(stream: Stream | None) -> None:
        for layer in range(depth):
            copy_rows(context, *start(sides[8:], layer), *start(sides[:8], layer), width, height, kind, stream)

    return run


@serves("cudaMemcpy3D")
def copy_3d(context: Context, parameters: int) -> None:
    copying_3d(context, parameters)(None)


@serves("cudaMemcpy3DAsync")
def copy_3d_in_stream(context: Context, parameters: int, stream: Stream) -> None:
    copying_3d(context, parameters)(stream)


def _in_symbol(context: Context, symbol: int, offset: int, kind: Int, direction: int) -> int:
    require(kind in (direction, _DEVICE_TO_DEVICE, DEFAULT), Status.INVALID_MEMCPY_DIRECTION)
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

    def run(queue: Stream) -> None:
        rows = Rows.at(context, to, pitch, width, height, write=True)
        require(rows.piece.allocation, why="a memset fails, because its destination is the host's ordinary memory.")
        enqueue(context, queue, _WORK, [rows])
        if stream is None and rows.is_on_host:
            context.timeline.wait_for(queue)
        rows.bytes.view(f"u{unit}")[...] = value % 256**unit
        rows.note_write()

    require(width <= pitch and to % unit == 0)
    if width and height:
        _issue(context, stream, run)


def fill_node(context: Context, parameters: int) -> Action:
    """Reads a cudaMemsetParams."""
    to, pitch, value, unit, count, height = load(parameters, "PNIINN")
    require(unit in (1, 2, 4))
    width = count * unit
    return lambda stream: _fill(context, to, pitch if height > 1 else width, value, width, height, stream, unit)


@serves("cudaMemset3D")
def fill_3d(
    context: Context,
    to: Field,
    pitch: Field,
    _: Field,
    rows: Field,
    value: Int,
    width: Field,
    height: Field,
    depth: Field,
) -> None:
    for layer in range(depth):
        _fill(context, to + layer * rows * pitch, pitch, value, width, height, None)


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
