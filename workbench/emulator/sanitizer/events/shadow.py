"""Shadow memory, which remembers the latest accesses to each place.

An area is cut into *cells* as narrow as its narrowest access. Its shadow memory is a set of *layers*, each with one
word for every cell. A layer is allocated when it is first needed.

    WRITE           the stamp of the latest plain write. Its flag SEVERAL says that the next three entries are in use.
    OTHER_WRITES    a pair of stamps for the writes since then that were strong, or that stored the same value
    WRITERS         a mask of the warps that stored that same value
    NODE            the node that the strong writes published
    READS           pairs of stamps for reads: in shared memory one for each warp and warpgroup, and otherwise just one

A *pair* is two adjacent layers. It keeps the latest access, and an earlier one that is unordered with it. For the
earlier one it prefers the furthest away: another cluster over another warp, and another warp over another lane.
"""

from typing import Any

from workbench.emulator.intrinsics import at
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.heap import give_back, take

WRITE, OTHER_WRITES, WRITERS, NODE, READS = 0, 1, 3, 4, 5


@inline
def _layer_count(monitor: Any, area: Any) -> Any:
    return READS + 2 * (monitor.readers if area.space == m.SHARED else 1)


@inline
def _cell_count(area: Any, shift: int) -> Any:
    """The length of a layer. It has spare cells, for an access that runs past the area's end."""
    return ((area.stop - area.start + m.LANE_BYTES) >> shift) + 1


@outlined
def _new_layer(monitor: Any, area: Any, number: int) -> Any:
    layer = at(area.layers, i64)[number] = take(monitor, 8 * _cell_count(area, area.shift))
    return layer


@inline
def layer_of(monitor: Any, area: Any, number: int) -> Any:
    """The address of a layer, which is allocated on first use. It is 0 if there is no memory."""
    return at(area.layers, i64)[number] or _new_layer(monitor, area, i64(number))


@inline
def get(area: Any, number: int, cell: int) -> Any:
    """What layer `number` holds for a cell. A layer that is not allocated holds zeros."""
    layer = at(area.layers, i64)[number]
    return at(layer, i64)[cell] if layer else 0


@inline
def put(monitor: Any, area: Any, number: int, cell: int, value: int) -> None:
    """Sets a cell's word in layer `number`. Storing 0 allocates no layer."""
    if get(area, number, cell) != value and layer_of(monitor, area, number):
        at(at(area.layers, i64)[number], i64)[cell] = value


@inline
def clear(area: Any, first: int, stop: int, cell: int) -> None:
    """Forgets what a range of layers holds for a cell."""
    for number in range(first, stop):
        if get(area, number, cell):
            at(at(area.layers, i64)[number], i64)[cell] = 0


@outlined
def narrow(monitor: Any, area: Any, shift: int) -> None:
    """Splits an area's cells into cells of 1 << shift bytes."""
    area.layers = area.layers or take(monitor, 8 * _layer_count(monitor, area))
    for number in range(_layer_count(monitor, area) if area.layers else 0):
        old = at(area.layers, i64)[number]
        if old:
            new = at(area.layers, i64)[number] = take(monitor, 8 * _cell_count(area, shift))
            for cell in range(_cell_count(area, shift) if new else 0):
                if at(old, i64)[cell >> (area.shift - shift)]:
                    at(new, i64)[cell] = at(old, i64)[cell >> (area.shift - shift)]
            give_back(monitor, old)
    area.shift = shift


@inline
def forget(monitor: Any, area: Any) -> None:
    """Frees an area's shadow memory."""
    for number in range(_layer_count(monitor, area) if area.layers else 0):
        give_back(monitor, at(area.layers, i64)[number])
    give_back(monitor, area.layers)
    give_back(monitor, area.old)
    give_back(monitor, area.footprint)
    area.layers = area.old = area.footprint = 0


@inline
def drop_empty_reads(monitor: Any, area: Any) -> None:
    """Frees an area's layers of reads if they are empty.

    A kernel that works in place leaves them empty, since each write clears the reads before it.
    """
    for number in (READS + 1, READS):
        layer, left = at(area.layers, i64)[number] if area.layers else 0, 0
        for cell in range(_cell_count(area, area.shift) if layer else 0):
            left |= at(layer, i64)[cell]
        if left:
            return
        if layer:
            give_back(monitor, layer)
            at(area.layers, i64)[number] = 0


@inline
def cells_of(monitor: Any, area: Any, address: int, lane: int, width: int, how: int) -> Any:
    """The range of the cells that one lane's access covers."""
    length = m.length_of(monitor, lane, width, how)
    return range((address - area.start) >> area.shift, (address - area.start + length) >> area.shift)
