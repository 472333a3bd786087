"""The executor's records and codes. All of its state lies in NumPy arrays, which native code reaches by address."""

from typing import Any

import numpy as np

from workbench.core.dtypes import DType
from workbench.emulator.intrinsics import at, blend, hidden, record, scratch
from workbench.emulator.native import fields, inline

ALL_LANES = 0xFFFFFFFF

RANK_SHIFT = 24  # As on a GPU, a shared address holds its block's rank in the cluster from this bit up.
PAGE_SHIFT = 10  # Shared memory is looked up by pages of 1 KiB, and each page holds part of at most one array.
PAGES = 256
NEARBY_BYTES = 32  # `gather_near` reads this many bytes at once, so shared memory is followed by as much padding.
RESERVED_SHARED = 1024  # The system zeroes these first bytes of shared memory, and cooperative groups use them.
BARRIERS = 16  # named barriers in a block
MAX_COPIES = 2048  # When a warp's queue is about to grow longer than this, its `cp.async` copies end early.
MAX_BULK = 4096  # When a cluster has this many bulk copies in flight, the oldest ends early.
QUEUE_LENGTH = MAX_COPIES + MAX_BULK + 64  # of a warp's queue, in a kernel that has bulk copies

# Byte offsets in a warp's register file, where a register is 32 adjacent values and a predicate has a byte for each
# lane. It starts with the lanes' pcs, %ctaid, the host addresses that `locate` found, and a sink for unwanted results.
PCS, BLOCK_INDEX, LOCATED, SINK, FIRST_REGISTER = 0, 128, 512, 768, 1024

# How the scheduler treats a micro-op. Before a TOGETHER, it waits for the lanes that the operand `members` names.
PLAIN, BRANCH, TOGETHER = range(3)

# What a handler returns.
OK = 0
SKIPPED = 1  # Go on at the operand `target`.
POLLED = 2  # The lanes have read memory that another warp may change.
RETRY = 3  # The lanes yield, and run this micro-op again in the next round.
RESCHEDULE = 4  # Lanes have blocked or exited.
JUMPED = 5  # The handler has set the lanes' pcs.
TRAP, FAULT = 6, 7  # Python must run the micro-op's function, or raise the fault that `fail` recorded.
# The scheduler also returns when its fuel is spent, no warp can run, a cluster has ended, or the queue is empty.
FUEL, STALLED, FINISHED, DONE = range(8, 12)

# The kinds of fault.
BAD_ADDRESS, BAD_BARRIER, BAD_MBARRIER, BAD_JUMP, BAD_BOX, BAD_SIGNAL, BAD_CELLS, COLUMNS_HELD = range(8)
# The state spaces. IN_CLUSTER is .shared::cluster.
GENERIC, IN_GLOBAL, IN_SHARED, IN_CLUSTER, IN_LOCAL = range(5)


def micro_op_record(**operand_bytes: int) -> DType:
    """The layout of a micro-op in the code. `length` counts its 32-bit words, with the tables that follow it.

    `guard` is 0, or the offset of a predicate plus one if that is negated. A register operand is its byte offset in the
    register file, a label is a pc, and a table is its byte offset from the start of the micro-op.
    """
    sizes = {"handler": 8, "guard": 4, "kind": 4, "length": 4, **operand_bytes}
    return np.dtype([(name, f"i{size}") for name, size in sizes.items()])


HEADER, WITH_TARGET, WITH_MEMBERS = micro_op_record(), micro_op_record(target=4), micro_op_record(members=4)

# Device addresses from `start` up to `stop` are valid, and adding `to_host` gives the host's. Sorted by `start`.
REGION = fields("start", "stop", "to_host", "read_only", "gaps", "written")
PAGE = fields("start", "stop")  # the bounds of the shared array in a page
BARRIER = fields("arrived", "expected", "true_lanes", "all_lanes", "phase")
# One lane's copy in its warp's queue. Its `owner` is that lane, plus 32 for a bulk copy, so that one 64-bit mask
# selects both lanes and a kind. `group` counts the owner's commits since it was issued. A `cp.async` reads `present` of
# its `size` bytes, and fills the rest with zeros. For a bulk copy, `to` is its serial number.
# If that is -1, the entry stands for reads of the tensor map at `source`.
COPY = fields("to", "owner", "group", "source", "size", "present", "site")
# A bulk copy, which its box follows. Each cluster numbers them from 0, and keeps them in a ring.
BULK = fields(
    *("warp", "lane", "pc", "site"),  # who issued it, and where
    "mbarrier",  # the host address of the one that it signals, or 0 if it joins a group
    "tensor_map",  # the host address of its map if the kernel can change that, and otherwise 0
    *("reducer", "watcher"),  # callbacks, or 0
    "stage",  # how far it has come
)
# A copy is STORED if only its source has been waited for. The last stage is for the reads of a tensor map.
ISSUED, STORED, ENDED, MAP_READ = range(4)

WARP = fields(
    # Masks of lanes: not exited; at a barrier; done for this round; waiting for other lanes; seen polling memory.
    *("live", "blocked", "yielded", "parked", "polled"),
    *("registers", "block", "cluster", "index"),  # three addresses, and the warp's index in its block
    *("regions", "region_count", "pages", "rank", "local", "local_size"),  # what `locate` needs, kept together
    *("barrier", "counted", "true_lanes", "all_lanes", "cluster_waiting"),  # its barrier, and the last bar.red's votes
    *("copies", "copy_count", "wgmmas", "spinning", "clock", "forced"),  # forced: lanes that stop waiting for members
    *("pc", "mask", "fault", "fault_lane", "fault_address", "fault_width", "fault_space"),  # for Python, when it stops
    # For the watchers: the monitor's record of this warp, the distance from a register to its marks, and whether any
    # mark may be set. `strays` is the mask of the lanes whose latest load was out of bounds, and `landed` is the latest
    # group of wgmmas that the warp has waited for.
    *("watched", "shadow", "tainted", "local_marks", "strays", "stray_address", "landed", "barrier_watcher"),
    "unfinished",  # how many of its loads and stores of tensor memory the monitor holds to be in flight
    *("stepped", "held", "held_at", "released"),  # for the debugger's stops
)
BLOCK = fields(
    *("warps", "live_warps", "barriers", "x", "y", "z"),  # x, y and z are its coordinates in the cluster.
    # For tensor memory: a bit for each 32 columns that it holds; whether it may allocate no more; and the warp and the
    # pc of its latest allocation.
    *("columns", "relinquished", "allocator", "allocated_at"),
)
CLUSTER = fields(
    *("code", "entry", "order", "blocks", "block_count", "warps_per_block", "threads", "shared", "shared_size"),
    *("queue", "current", "turn", "steps", "fuel", "yields", "patience", "pending", "stopped_warp"),
    "seats",  # how many clusters the GPU holds at once if the kernel reads %smid or %warpid, and otherwise 0
    *("progress", "wrote"),  # whether anything changed in this round, and since Python last asked
    # The ring of bulk copies, and the serial numbers of the next, of the oldest in flight, and of the oldest in flight
    # that signals an mbarrier. `end_bulk` is a callback, and `overdue` asks for it although warps can still run.
    *("bulk", "bulk_next", "bulk_oldest", "bulk_due", "end_bulk", "overdue"),
    *("tensor_memory", "to_tensor_marks"),  # its address, and the distance from a cell to its marks
    *("cancels", "most_cancels"),  # how many other clusters' work it has taken over, and may
    *("position", "phase", "begun", "marks", "stops", "stepped_block"),  # for the watchers
)
# The clusters still to run have the flat indices from `next` up to `stop`, or those at these positions in `chosen`.
QUEUE = fields("next", "stop", "chosen", "grid_x", "grid_y", "size_x", "size_y", "size_z")


@inline
def has_lane(mask: int, lane: int) -> Any:
    return np.uint32(mask) >> np.uint32(lane) & 1 != 0


@inline
def broadcast(register: int, element_type: Any, value: Any, mask: int) -> None:
    """Writes one value to a register, in the lanes of `mask`."""
    values = scratch(32, element_type)
    for lane in range(hidden(32)):
        values[lane] = value
    blend(at(register, element_type), values, mask)


@inline
def warp_of(block: Any, index: int) -> Any:
    return record(block.warps + index * WARP_BYTES, WARP)


@inline
def block_of(cluster: Any, rank: int) -> Any:
    return record(cluster.blocks + rank * BLOCK_BYTES, BLOCK)


@inline
def take_next(queue: Any) -> Any:
    """Takes a cluster off the queue. Returns its flat index, and the coordinates of its first block."""
    flat = at(queue.chosen, np.int64)[queue.next] if queue.chosen else queue.next
    queue.next += 1
    x, y, z = flat % queue.grid_x, flat // queue.grid_x % queue.grid_y, flat // queue.grid_x // queue.grid_y
    return flat, x * queue.size_x, y * queue.size_y, z * queue.size_z


@inline
def note_progress(warp: Any) -> None:
    """Records that something changed which another warp may be waiting for. Deadlock detection relies on it."""
    record(warp.cluster, CLUSTER).progress = 1


@inline
def fail(warp: Any, fault: int, lane: int) -> int:
    """Records a fault for Python to raise, and returns the status that the handler must return."""
    warp.fault, warp.fault_lane = fault, lane
    return FAULT


WARP_BYTES, BLOCK_BYTES, REGION_BYTES, PAGE_BYTES, BARRIER_BYTES, COPY_BYTES = (
    dtype.itemsize for dtype in (WARP, BLOCK, REGION, PAGE, BARRIER, COPY)
)
