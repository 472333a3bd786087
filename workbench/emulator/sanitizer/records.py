"""Unpacks the trace that native code wrote into the NumPy records that users see."""

from collections.abc import Callable
from pathlib import PurePath

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.targets import WARP_SIZE
from workbench.emulator.sanitizer.agents import Agents
from workbench.emulator.sanitizer.areas import Areas
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.watch import Lines


def trace_records(touches: NDArray, agents: Agents, areas: Areas, lines_of: Callable[[int], Lines]) -> NDArray:
    """Unpacks `touches`, whose layout is `TOUCH` of `events/state.py`."""
    what, place, grid = touches["what"], touches["place"], agents.geometry.grid
    (x, y, z), warp = agents.block_and_warp(touches["agent"])
    lane, area = what & 31, what >> 40
    sites, site = np.unique(what >> 24 & m.MAX_SITES - 1, return_inverse=True)
    lines = [lines_of(number)[0] for number in sites.tolist()]

    arrays, array, byte = [("", "", 1, 0, 0)], np.zeros(len(what), np.intp), place.copy()
    for number in np.unique(area[area > 0]).tolist():
        inside = np.flatnonzero(area == number)
        for region in reversed(group := areas.regions[number]):
            own = inside if region is group[-1] else inside[region.holds(place[inside])]
            array[own] = len(arrays)
            origin = region.address * (region.space == "global")
            arrays.append((region.name, region.space, region.layout.dtype.itemsize, origin, region.offset))
    names, spaces, sizes, origins, offsets = map(np.array, zip(*arrays, strict=True))
    byte -= origins[array]

    columns = {
        "step": touches["step"],
        "block": (z * grid.y + y) * grid.x + x,
        "thread": (warp * WARP_SIZE + lane).astype(np.int32),
        "warp": warp.astype(np.int32),
        "lane": lane.astype(np.int32),
        "op": np.array(m.TRACED)[what >> 8 & 7],
        "space": spaces[array],
        "array": names[array],
        "index": byte // sizes[array],
        "byte": byte * (area > 0),
        "address": byte * (area > 0) + offsets[array],
        "group": (what >> 8 & 248).astype(np.int32),
        "size": (what >> 16 & 255).astype(np.int32),
        "asynchronous": what & 128 > 0,
        "file": np.array([PurePath(line.file).name for line in lines], str)[site],
        "line": np.array([line.number for line in lines], np.int32)[site],
    }
    records: NDArray = np.rec.fromarrays(list(columns.values()), names=list(columns))  # type: ignore[call-overload]
    return records
