"""The monitor's records and codes. Python allocates the records, and native code reaches them by address."""

from typing import Any

from numpy import uint8 as u8

from workbench.emulator.intrinsics import at
from workbench.emulator.native import fields, i64, inline

GLOBAL, SHARED, LOCAL = range(3)
ALL_LANES = 0xFFFFFFFF

# The flags that describe an access, which functions take as `how`. First, what it does and how it is ordered.
WRITE = 1
STRONG = 2  # It is atomic, relaxed, acquiring or releasing. Two strong accesses never race.
VOLATILE = 4  # It is strong if it turns out to be to global memory.
ATOMIC = 8
OBSERVES = 16  # It is an atomic whose result is used, so the thread learns of earlier strong writes.
SIGNALS = 32  # It may hand data over. Every strong access may, except a float atomic whose result is unused.
ACQUIRES = 1 << 21  # It needs no fence after it to acquire what it observes.
POLLS = 1 << 22  # It is a volatile load that decides when its loop ends.
IN_BLOCK, IN_CLUSTER = 1 << 23, 1 << 24  # Its scope is narrower than the GPU. Only the strict level sets these.
# The way that it takes to memory, if that is not the generic proxy.
ASYNC_PROXY = 1 << 25  # It belongs to a bulk copy or a wgmma.
TENSOR_MAP = 1 << 26  # It is a copy's read of its tensor map.
NON_COHERENT = 1 << 27  # It is an ld.global.nc.
PROXIED = 1 << 28  # It is a generic access, but one through the async proxy may follow it without a fence.
TENSOR_MEMORY = 1 << 31  # It is to tensor memory. The values of its writes are not compared.
# An asynchronous access is reported twice, when it starts and when it completes.
PENDING = 64  # This is the start.
COMPLETES = 128  # This is the completion.
LINGERS = 1 << 29  # The write's value is stored, but the kernel may not rely on that yet.
SETTLES = 1 << 30  # From now on it may. This report only gives the lingering write its time.
BY_GROUP = 256  # The agent is the warpgroup's tensor cores, and not the warp.
BY_SIGNAL = 512  # The agent is the copy's mbarrier, and not the warp.
ASYNCHRONOUS = 8192  # It belongs to a copy or a wgmma.
# Where the monitor finds more about it.
ONE_LANE = 1024  # All of the addresses belong to the lane `monitor.lane`.
RAGGED = 2048  # `monitor.lengths` holds each lane's number of bytes.
MARKED = 131072  # `monitor.marks` holds the marks of the bytes that it writes.
# Each address starts a whole row of a bulk copy, and the width is the row's. That is a shortcut for the usual case. If
# `access` returns any lanes, it has refused, and the same rows must be reported piece by piece. For the
# footprint, a coalesced access counts as one such row.
ROWS_OF_BOX = 1 << 32
# How it is counted and checked.
MATRIX = 4096  # The addresses are the rows of an ldmatrix or stmatrix.
BYTES_ONLY = 16384  # Only its bytes are counted, since the hardware's requests are not documented.
UNSEEN = 32768  # It is neither counted nor traced.
PEEK = 65536  # It is checked against earlier writes, but not remembered.
REPLICATED = 524288  # It is in a Triton kernel, where a thread may repeat another's load and drop the value.
OTHER_WRITES = 1048576  # Only in a finding: the access that this write races with is a write too.

# The events other than accesses. `dispatch._event` describes their arguments.
BEGIN, SYNC_LANES, ARRIVE, PASS, FENCE, COMMIT_GROUP, WAIT_GROUP, SIGNAL, WAIT_COPIED, NOTE, ORIGIN, TRACE = range(12)
# A seat is the room for one cluster on the GPU. Clusters that take the same seat run one after another. Seats are
# modelled only for a kernel that reads %smid or %warpid.
TAKE_SEAT, LEAVE_SEAT = range(12, 14)
INITIALISE_GATE, END_BLOCK, LAUNCH_DEPENDENTS, WAIT_FOR_LAUNCH, NEEDS_BLOCK = range(14, 19)
# A gate is any barrier or mbarrier. A named barrier's gate is 16 * rank + number; an mbarrier's is `mbarrier_gate`.
CLUSTER_GATE, FIRST_MBARRIER_GATE = 256, 257
FIRST_EXIT_GATE = 2**24  # Each block has one more gate, at which its warps arrive as they exit.
SIGNALS_PER_BLOCK = 16  # The copies of this many mbarriers are told apart. Further mbarriers share their clocks.

# The rows of a clock, which `clocks.py` explains. A node is as long as its last row in use, so the common come first.
(
    KNOWN,  # what happens before the next access
    FOR_GPU,  # what has been fenced for the whole GPU,
    FOR_CLUSTER,  # for the cluster,
    FOR_BLOCK,  # and for the block
    EXECUTED,  # what is known to have run, although nothing may have released it
    FOR_ASYNC_SHARED,  # what has been fenced for the async proxy, in shared memory
    FOR_ASYNC_GLOBAL,  # and in global memory
    MAPS_RELEASED,  # what has been released to the tensor-map proxy,
    FOR_MAPS,  # and then acquired there
    INITIALISED,  # what lies behind a fence.mbarrier_init
    OBSERVED,  # what a relaxed read has observed, and the next fence will acquire
    ROWS,
) = range(12)
# The bits above a mask of rows. A clock follows griddepcontrol.wait, or a flag that another launch has set. A fence
# acquires from other clusters.
AFTER_WAIT, AFTER_FLAG, ACQUIRES_FOR_GPU = (1 << ROWS + bit for bit in range(3))

# The causes of a race.
(
    NO_BARRIER,
    NO_PROXY_FENCE,  # The accesses are ordered, but take different ways to memory.
    NO_RELEASE,
    NARROW_FENCE,
    NO_ACQUIRE,
    RELAXED_ARRIVAL,
    NARROW_ARRIVAL,
    ONE_LANE_ARRIVES,
    ONE_LANE_WAITS,
) = range(9)

# The kinds of findings.
(
    UNDEFINED,  # the use of an undefined value
    OWN_LANE_MISSING,  # a lane that is not in its own member mask
    MASKS_DIFFER,  # members that pass different masks
    SPLIT_BARRIER,  # a warp whose lanes wait at different barrier instructions
    IN_FLIGHT,  # the use of a wgmma's result before its wait
    OWNER_GONE,  # an access to the shared memory of a block that may have exited
) = range(6)
# These kinds are also origins of undefined values.
(
    STRAY,  # a load from out of bounds
    RACE,
    UNWRITTEN,  # memory that nothing has written
    ABSENT,  # a shuffle from a lane that takes no part
    MASKED,  # a spec kernel's value that was made while its lane was masked off
    UNSET,  # a register that was never set
    NO_OTHER,  # a masked Triton load without `other=`
) = range(6, 13)
# These kinds break a rule of an instruction, or of a block's or a launch's lifetime.
(
    OWNER_ABSENT,  # an access to the shared memory of a block that may not have started
    COPY_OUTLIVES,  # a copy that may be in flight when the block whose memory it uses exits
    BESIDE_STREAM,  # a race with work in another stream
    BEFORE_WAIT,  # a race with the previous launch, before griddepcontrol.wait
    OVERRUN,  # an access that leaves its local array or its parameter
    BARRIERS_APART,  # whole warps at different instructions of an aligned barrier
    COUNTS_DIFFER,  # two thread counts in one phase of a barrier
    ARRIVES_TWICE,  # two arrivals by one warp in one phase of a barrier
    NEVER_ARRIVED,  # a wait at the cluster's barrier without an arrival
    REMOTE_WAIT,  # a wait at another block's mbarrier
    PHASE_UNSEEN,  # an arrival at an mbarrier whose previous phase nothing has waited for
    MUST_NOT_COMPLETE,  # a .noComplete arrival that completes its phase
    LONG_SOURCE,  # a cp.async whose src-size exceeds its cp-size
    PARTIAL_WARPGROUP,  # a wgmma that not all of its warpgroup runs
    NO_WGMMA_FENCE,
    SOURCE_OUTLIVED,  # a thread that exits while its bulk store may still read shared memory
) = range(13, 29)
# The uses at which an undefined value is reported.
TO_GLOBAL, TO_ADDRESS, TO_BRANCH, TO_ATOMIC, TO_OPERAND = range(5)
# The reasons for which the monitor halts: it missed reads of an array that is now written; its heap cannot grow; or a
# time no longer fits in a stamp.
RUN_AGAIN, NO_MEMORY, TOO_LONG = range(1, 4)

# Each byte of a value has a mark. It is 0 if the byte is defined, and otherwise the number of its origin or one of
# these. SUSPECT marks the value of the faulty load that is about to be reported.
UNKNOWN_ORIGIN, SUSPECT, NEVER_WRITTEN = 1, 254, 255
# In a launch that runs again to follow one load, `monitor.suspect` is one of these.
LOAD_AWAITED, LOAD_FOUND = -2, -1

MAX_SITES = 2**16  # A site is a number that stands for a source line.
OFFSET_MASK = (
    2**24 - 1
)  # An OVERRUN has its byte's offset in these bits of `other`, and 2 * length + is_parameter as `how`.
MAX_FINDINGS = 64  # This many findings can wait for Python's next review.
LANE_BYTES = 16  # the bytes for each lane in `monitor.marks` and `monitor.values`

TRACED = ("load", "store", "atomic", "shuffle", "syncwarp", "barrier", "arrive", "wait")
COUNTERS = (
    *("instructions", "active_lanes", "tensor_core_instructions", "tensor_core_multiply_adds"),
    *(f"global_{op}_{measure}" for op in TRACED[:3] for measure in ("requests", "bytes", "sectors")),
    *(
        f"shared_{op}_{measure}"
        for op in (*TRACED[:3], "async_store")
        for measure in ("requests", "bytes", "wavefronts", "bank_conflicts")
    ),
    *("tensor_memory_load_bytes", "tensor_memory_store_bytes"),
)

MONITOR = fields(
    *("access", "event"),  # the entry points
    *("check", "strict", "counters"),  # whether it sanitizes, and at which level; the table of counters, or 0
    *("trace", "traced", "trace_limit"),  # the trace, its length so far, and its capacity
    *("trace_blocks", "watchpoint"),  # if set, only these blocks are traced, or only the last write to this address
    "steps",  # numbers the traced instructions
    "allowed",  # for each site, a bit for each kind of finding that the user allows there
    # A cluster's agents are its warps, its warpgroups and its mbarriers' copies, in that order. The first `readers` of
    # them, the warps and warpgroups, each have their own record of reads from shared memory.
    *("agents", "readers", "warps", "warps_per_block", "time_bits"),
    "columns",  # the length of a clock's rows
    *("starts", "areas", "area_count"),  # the areas, in the order of their starts
    "keeps_reads",  # whether the footprint has all reads
    # Details of the access that is being reported: each lane's marks, stored bytes and length; the lane of a ONE_LANE
    # access; and the mask of the lanes that are out of bounds.
    *("marks", "values", "lengths", "lane", "strays"),
    *("findings", "finding_count", "origins", "origin_count"),
    "stored",  # the addresses of an st.async, until its mbarrier is known
    "suspect",  # the kind and site of the faulty load whose value is being followed
    # For a launch that runs again to follow a load: its stamp, and the place of the write that races with it.
    *("wanted", "wanted_area", "wanted_place", "wanted_width"),
    *("halt", "attention"),  # the reason for which the monitor has halted; whether Python must review it
    *("has_atomics", "has_volatiles"),  # whether there has been a strong write; and a volatile one to global memory
    *("has_observed", "observed_at"),  # whether a strong read has met a strong write, and the site of the latest
    *("table", "table_size", "table_count", "chunk", "chunk_left"),  # for `heap.entry` and `heap.reserve`
    "spare",  # a buffer for temporary use
    *("held", "most_held"),  # the bytes that the heap holds now, and at its peak
    *("nodes", "latest_join", "searches"),  # for `nodes.py`: their number, one of them, and two SEARCH records
)
# A search of the nodes: where it started, for which block and row, the top of its heap, and its serial number.
SEARCH = fields("root", "asker", "top", "number")
WATCHED_WARP = fields(
    *("monitor", "slot"),  # `slot` tells the resident clusters apart. It is not a register's slot.
    *("index", "group"),  # its own and its warpgroup's agent numbers within the cluster
    *("base", "rank"),  # the launch-wide number of its cluster's first agent, and its block's rank in the cluster
    "traced",  # whether its block is traced
    *("time", "clock"),  # its own time, and its vector clock
    "copied",  # for each mbarrier's agent, the time of the latest `cp.async` of this warp that it has completed
    "times",  # shared by the cluster: the time of each agent's latest shared read, or latest copy
    "visits",  # shared by the cluster: see `lifetimes.py`
    *("lanes", "split"),  # the order among its lanes, and whether that is in use: see `sync_lanes`
    *("own", "apart"),  # the addresses of its lanes' own clocks, and the mask of the lanes that use theirs
    "waited_at",  # the site of its latest wait at an mbarrier or read of a flag
    "has_launched",  # whether it has run griddepcontrol.launch_dependents
    # For the watchers: its lanes that have arrived at the cluster's barrier and not yet waited; the barrier and phase
    # of its latest bar.arrive; and the site of its latest wgmma.
    *("at_cluster_gate", "named_arrival", "wgmma_site"),
    "committed",  # how many groups of wgmmas, or of tcgen05's products and copies, it has committed
    "own_view",  # what it knows of its warpgroup's work, while it acts for that: see `act_as_cores`
    *("signal", "signal_time"),  # the agent and the time of the copies that are completing
    *("acquired", "published", "published_after"),  # its latest nodes, kept to save work: see `release`
    "area",  # the area of its latest access, which is tried first
)
# An area is a stretch of watched host memory.
AREA = fields(
    *("start", "stop", "space"),
    "origin",  # Host addresses minus this are aligned as the kernel's addresses are.
    "pitch",  # the bytes from one block's or thread's copy of the array to the next
    "number",  # its index in `Areas.regions`
    "rank",  # of the block whose shared memory it is
    # The footprints of this launch, of the work in other streams, and of the launch before a dependent one; or 0.
    *("footprint", "beside", "previous"),
    "marks",  # the marks of its bytes, or 0 in global memory
    "in_step",  # whether the lanes of one warp are taken not to race in it
    *("unwritten", "unwritten_start", "unwritten_count"),  # a bit for each byte from that address on: see `Unwritten`
    *("item_bytes", "padding"),  # For an array of structs: which addresses, modulo the struct's size, are in no field.
    *("tracked", "was_read"),  # whether its reads are remembered; whether it was read while they were not
    "old",  # a copy of its bytes from before its first write, or 0
    *("shift", "layers"),  # its shadow memory, whose cells have 1 << shift bytes: see `shadow.py`
    "behind",  # the area two before it in the same argument. Its own first write frees that one's empty read layers.
)
# `other` is the stamp of a race's earlier access, the mark of an undefined value, or a second site. `how` is a race's
# access flags, or the use (TO_*) of an undefined value. `warp` is the address of its warp's record. The last three
# fields are those of `findings.place_in`.
FINDING = fields("kind", "site", "other", "how", "warp", "agent", "lane", "area", "place", "width")
# A touch is one record of the trace. `what` holds the area's number from bit 40, the site from bit 24, the size from
# bit 16, the operation from bit 8 (see `counting.touch`), whether it is asynchronous in bit 7, and the lane from bit 0.
TOUCH = fields("step", "what", "agent", "place")

WATCHED_WARP_BYTES, FINDING_BYTES, TOUCH_BYTES, COUNTER_COUNT = (
    WATCHED_WARP.itemsize,
    FINDING.itemsize,
    TOUCH.itemsize,
    len(COUNTERS),
)


def atomic(*, used: bool, on_floats: bool) -> int:
    """The access flags of an atomic, given whether its result is `used`."""
    return WRITE | ATOMIC | STRONG | (OBSERVES * used) | (SIGNALS * (used or not on_floats))


def releasing_rows(scope: str | None) -> int:
    """The mask of the rows that a release at this scope fills."""
    narrowest = {"cta": FOR_BLOCK, "cluster": FOR_CLUSTER}.get(scope or "gpu", FOR_GPU)
    return sum(1 << row for row in range(narrowest, FOR_BLOCK + 1))


def acquiring_rows(scope: str | None) -> int:
    """What to add to a fence's mask of rows if it acquires at this scope."""
    return 1 << OBSERVED | ACQUIRES_FOR_GPU * (scope not in ("cta", "cluster"))


@inline
def length_of(monitor: Any, lane: int, width: int, how: int) -> Any:
    """The number of bytes in one lane's access."""
    return i64(at(monitor.lengths, u8)[lane]) if how & RAGGED else width


@inline
def mbarrier_gate(offset: int) -> int:
    """The gate of the mbarrier at this offset in its cluster's shared memory."""
    return FIRST_MBARRIER_GATE + (offset >> 3)
