"""The virtual machine's state. All of it lies in NumPy arrays, which native code reaches by address."""

from typing import Any

import numpy as np
from numpy import int32 as i32

from workbench.emulator.intrinsics import at, blend, hidden, record, scratch
from workbench.emulator.native import fields, inline

ALL_LANES = 0xFFFFFFFF

RANK_SHIFT = 24  # a shared address holds its block's rank in the cluster above this bit, as on the GPU
PAGE_SHIFT = 10  # a page of shared memory holds part of at most one array
PAGES = 256

# Byte offsets in a warp's registers. A register is 32 adjacent lanes; a predicate has a byte for each.
PCS, BLOCK_INDEX, LOCATED, SINK, FIRST_REGISTER = 0, 128, 512, 768, 1024

# A row of code is 32-bit words: the handler's address in two, these, and then its operands.
GUARD, KIND, LENGTH, OPERANDS = 2, 3, 4, 5
PLAIN, BRANCH, TOGETHER = range(3)  # kinds. A row of the last waits for the lanes that its first operand names

# What a handler returns, and from FUEL on, why the scheduler does.
(OK, SKIPPED, POLLED, RETRY, RESCHEDULE, JUMPED, TRAP, FAULT, FUEL, STALLED, FINISHED, DONE) = range(12)
NEARBY_BYTES = 128  # `look_up` reads this much, so shared memory is followed by as much padding
# Which fault.
(BAD_ADDRESS, BAD_BARRIER, BAD_MBARRIER, BAD_JUMP) = range(4)
# State spaces.
GENERIC, IN_GLOBAL, IN_SHARED, IN_CLUSTER, IN_LOCAL = range(5)

BARRIERS = 16
RESERVED_SHARED = 1024  # bytes at the start, which the system zeroes and cooperative groups use


# Device addresses from `start` up to `stop` are valid, and adding `to_host` gives the host's. Sorted by `start`.
REGION = fields("start", "stop", "to_host", "read_only", "gaps", "written")
PAGE = fields("start", "stop")
BARRIER = fields("arrived", "expected", "true_lanes", "all_lanes", "phase")
COPY = fields("to", "source", "size", "present", "lane", "group", "site")  # a lane's cp.async, not yet made
MAX_COPIES = 2048  # of a warp; beyond them the oldest happen early

WARP = fields(
    *("live", "blocked", "yielded", "parked", "polled"),  # masks of lanes
    *("registers", "cube", "cluster", "index"),  # addresses, and its place in the cube
    *("regions", "region_count", "pages", "rank", "local", "local_size"),  # what `locate` needs, close by
    *("barrier", "counted", "true_lanes", "all_lanes", "cluster_waiting"),  # at a barrier, and its last reduction
    *("copies", "copy_count", "wgmmas", "spinning", "clock", "forced"),
    *("pc", "mask", "fault", "fault_lane", "fault_address", "fault_width", "fault_space"),  # for Python, when it stops
    *("plane", "shadow", "tainted", "local_marks", "strays", "stray_address", "landed", "barrier_row"),  # for watchers
    *("stepped", "held", "held_row", "released"),  # at a stop
)
CUBE = fields("warps", "live_warps", "barriers", "x", "y", "z")  # x, y, z: its place in the cluster
CLUSTER = fields(
    *("code", "entry", "order", "cubes", "cube_count", "warps_per_cube", "threads", "shared", "shared_size"),
    *("queue", "current", "turn", "steps", "fuel", "yields", "patience", "pending", "stopped_warp"),
    "seats",  # how many clusters the GPU holds at once, if the kernel asks where it runs; else 0
    *("progress", "wrote"),  # whether anything changed in this round, and since Python last asked
    *("position", "phase", "begun", "marks", "stops", "stepped_block"),  # for the watchers
)
# The clusters that remain: flat indices from `next` up to `stop`, or the entries at those places in `chosen`.
QUEUE = fields("next", "stop", "chosen", "grid_x", "grid_y", "size_x", "size_y", "size_z")


@inline
def operands(row: int) -> Any:
    return at(row + 4 * OPERANDS, i32)


@inline
def has_lane(mask: int, lane: int) -> Any:
    return np.uint32(mask) >> np.uint32(lane) & 1 != 0


@inline
def broadcast(register: int, element_type: Any, value: Any, mask: int) -> None:
    """Gives one value to the lanes in `mask`."""
    values = scratch(32, element_type)
    for lane in range(hidden(32)):
        values[lane] = value
    blend(at(register, element_type), values, mask)


@inline
def warp_of(cube: Any, index: int) -> Any:
    return record(cube.warps + index * WARP_BYTES, WARP)


@inline
def cube_of(cluster: Any, rank: int) -> Any:
    return record(cluster.cubes + rank * CUBE_BYTES, CUBE)


@inline
def note_progress(warp: Any) -> None:
    """Something changed that another warp may be waiting for."""
    record(warp.cluster, CLUSTER).progress = 1


@inline
def fail(warp: Any, fault: int, lane: int) -> int:
    warp.fault, warp.fault_lane = fault, lane
    return FAULT


WARP_BYTES, CUBE_BYTES, REGION_BYTES, PAGE_BYTES, BARRIER_BYTES, COPY_BYTES = (
    dtype.itemsize for dtype in (WARP, CUBE, REGION, PAGE, BARRIER, COPY)
)
