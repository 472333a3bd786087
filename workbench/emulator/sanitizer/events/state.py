"""The monitor's records and codes. Python allocates the records, and native code reaches them by address."""

from workbench.emulator.native import fields, inline

GLOBAL, SHARED, LOCAL = range(3)

# The flags that describe an access, which functions take as `how`. First, what it does and how it is ordered.
WRITE = 1
STRONG = 2  # It is atomic, relaxed, acquiring or releasing. Two strong accesses never race.
VOLATILE = 4  # It is strong if it turns out to be to global memory.
ATOMIC = 8
OBSERVES = 16  # It is an atomic whose result is used, so the thread learns of earlier strong writes.
SIGNALS = 32  # It is strong and may hand data over. That excludes only an atomic on floats whose result is dropped.
# An asynchronous access is reported twice, when it starts and when it completes.
PENDING = 64  # This is the start.
COMPLETES = 128  # This is the completion.
BY_GROUP = 256  # The agent is the warpgroup's tensor cores, and not the warp.
BY_SIGNAL = 512  # The agent is the copy's mbarrier, and not the warp.
ASYNCHRONOUS = 8192  # It belongs to a copy or a wgmma.
FROM_SHARED = 262144  # The copy's source is shared memory.
# Where the monitor finds more about it.
ONE_LANE = 1024  # All of the addresses belong to the lane `monitor.lane`.
RAGGED = 2048  # `monitor.lengths` holds each lane's number of bytes.
MARKED = 131072  # `monitor.marks` holds the marks of the bytes that it writes.
# How it is counted and checked.
MATRIX = 4096  # The addresses are the rows of an ldmatrix or stmatrix.
BYTES_ONLY = 16384  # Only its bytes are counted, since the hardware's requests are not documented.
UNSEEN = 32768  # It is neither counted nor traced.
PEEK = 65536  # It is checked against earlier writes, but not remembered.
REPLICATED = 524288  # It is Triton's, whose threads may repeat each other's loads and drop what they get.
OTHER_WRITES = 1048576  # Only in a finding: the access that this write races with is a write too.

# The events other than accesses. `dispatch._event` describes their arguments.
BEGIN, SYNC_LANES, ARRIVE, PASS, FENCE, COMMIT_GROUP, WAIT_GROUP, SIGNAL, WAIT_COPIED, NOTE, ORIGIN, TRACE = range(12)
TAKE_SEAT, LEAVE_SEAT = range(12, 14)
# A gate is any barrier or mbarrier. A named barrier's gate is 16 * rank + number; an mbarrier's is `mbarrier_gate`.
CLUSTER_GATE, FIRST_MBARRIER_GATE = 256, 257
SIGNALS_PER_BLOCK = 16  # The copies of this many mbarriers are told apart. Further mbarriers share their clocks.

# The kinds of findings: the use of an undefined value; a lane that is not in its own member mask; members that pass
# different masks; a warp whose lanes wait at different barrier instructions; the use of a wgmma's result before its
# wait; and an access to the shared memory of a block that has exited.
UNDEFINED, OWN_LANE_MISSING, MASKS_DIFFER, SPLIT_BARRIER, IN_FLIGHT, OWNER_GONE = range(6)
# These kinds are also origins of undefined values: a load from out of bounds; a race; memory that nothing has written;
# a shuffle from an absent lane; a spec kernel's value made while its lane was masked off; and a register never set.
STRAY, RACE, UNWRITTEN, ABSENT, MASKED, UNSET = range(6, 12)
# The uses at which an undefined value is reported.
TO_GLOBAL, TO_ADDRESS, TO_BRANCH, TO_ATOMIC, TO_OPERAND = range(5)
# The reasons for which the monitor halts.
RUN_AGAIN, NO_MEMORY, TOO_LONG = range(1, 4)

# Each byte of a value has a mark. It is 0 if the byte is defined, and otherwise the number of its origin or one of
# these. SUSPECT marks the value of the faulty load that is about to be reported.
UNKNOWN_ORIGIN, SUSPECT, NEVER_WRITTEN = 1, 254, 255

MAX_SITES = 2**16  # A site is a number that stands for a source line.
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
)

MONITOR = fields(
    *("access", "event"),  # the entry points
    *("check", "counters", "trace", "traced", "trace_limit", "trace_blocks", "watchpoint", "steps", "allowed"),
    # A cluster's agents are its warps, its warpgroups and its mbarriers' copies, in that order. The first `readers` of
    # them, the warps and warpgroups, each have their own record of reads from shared memory.
    *("agents", "readers", "time_bits"),
    *("starts", "areas", "area_count", "keeps_old"),  # the areas, in the order of their starts
    *("marks", "values", "lengths", "lane", "strays"),  # details of the access that is being reported
    *("findings", "finding_count", "origins", "origin_count", "suspect", "halt", "attention"),
    *("signalled", "has_atomics"),  # whether any strong write may have handed data over; whether there was any
    *("table", "table_size", "table_count", "chunk", "chunk_left", "spare", "held", "most_held"),  # the heap
    *("nodes", "search_root", "search_base", "search_top", "searches"),  # for `clocks._reaches`
)
WATCHED_WARP = fields(
    # `base` is the launch-wide number of its cluster's first agent, and `index` and `group` are its own and its
    # warpgroup's numbers in the cluster.
    *("monitor", "slot", "index", "group", "base", "traced"),
    # `times` has the time of each agent's latest shared read, or latest copy.
    *("time", "clock", "copied", "times", "lanes", "split"),
    *("committed", "signal", "signal_time", "acquired", "published", "published_after", "area"),
)
# An area is a stretch of watched host memory. Its addresses minus `origin` are aligned as the kernel's are.
AREA = fields(
    *("start", "stop", "space", "origin", "pitch", "number", "marks", "in_step"),
    *("unwritten", "unwritten_start", "unwritten_count"),  # a bit for each byte from that address on: see `Unwritten`
    *("item_bytes", "padding"),  # For an array of structs: which addresses, modulo the struct's size, are in no field.
    *("tracked", "was_read", "old", "shift", "layers"),  # A cell has 1 << shift bytes: see `races.py`.
    "behind",  # the area two before this one in the same argument, until this one is written
)
FINDING = fields("kind", "site", "other", "how", "agent", "lane", "area", "place", "width")
# A touch is one record of the trace. From its top bit down, `what` holds the area, the site, the size, the operation,
# whether it is asynchronous, and the lane.
TOUCH = fields("step", "what", "agent", "place")

WATCHED_WARP_BYTES, FINDING_BYTES, TOUCH_BYTES, COUNTER_COUNT = (
    WATCHED_WARP.itemsize,
    FINDING.itemsize,
    TOUCH.itemsize,
    len(COUNTERS),
)


def atomic(*, used: bool, on_floats: bool) -> int:
    """The access flags of an atomic, given whether its result is `used`."""
    return WRITE | ATOMIC | STRONG | OBSERVES * used | SIGNALS * (used or not on_floats)


@inline
def mbarrier_gate(offset: int) -> int:
    """The gate of the mbarrier at this offset in its cluster's shared memory."""
    return FIRST_MBARRIER_GATE + (offset >> 3)
