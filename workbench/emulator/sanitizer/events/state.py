"""The monitor's records and codes, which native code reaches by address."""

from workbench.emulator.native import fields, inline

GLOBAL, SHARED, LOCAL = range(3)

# How an access is made.
WRITE = 1
STRONG = 2  # an atomic, or volatile: two of these never race
VOLATILE = 4  # strong in global memory alone
ATOMIC = 8
OBSERVES = 16  # an atomic whose result is used
SIGNALS = 32  # a strong access that may hand data over: any but an atomic on floats whose result is dropped
PENDING = 64  # the start of an asynchronous access
COMPLETES = 128  # its end
BY_GROUP = 256  # a warpgroup's tensor cores read
BY_SIGNAL = 512  # a copy writes as its mbarrier
ONE_LANE = 1024  # the addresses are all for `monitor.lane`
RAGGED = 2048  # `monitor.lengths` holds each lane's bytes
MATRIX = 4096  # rows of ldmatrix or stmatrix
ASYNCHRONOUS = 8192
BYTES_ONLY = 16384  # the hardware's requests are not defined, so they are not counted
UNSEEN = 32768  # neither counted nor traced
PEEK = 65536  # checked against writes, and not remembered
MARKED = 131072  # a write whose undefined bytes are in `monitor.marks`
FROM_SHARED = 262144  # of a copy
REPLICATED = 524288  # Triton's: threads of a block may repeat each other's loads, and drop what they get
OTHER_WRITES = 1048576  # in a finding: the access that this write races with is a write too

# The other events. See `dispatch._event` for their operands.
BEGIN, SYNC_LANES, ARRIVE, PASS, FENCE, COMMIT_GROUP, WAIT_GROUP, SIGNAL, WAIT_COPIED, NOTE, ORIGIN, TRACE = range(12)
TAKE_SEAT, LEAVE_SEAT = range(12, 14)
# A gate is where clocks meet. Those of named barriers are 16 * rank + number, and an mbarrier's follows from its place.
CLUSTER_GATE, FIRST_MBARRIER_GATE = 256, 257
SIGNALS_PER_CUBE = 16  # mbarriers whose copies are told apart; further ones share their clocks

# Kinds of findings, and from STRAY on, of the origins of undefined values.
UNDEFINED, OWN_LANE_MISSING, MASKS_DIFFER, SPLIT_BARRIER, IN_FLIGHT, OWNER_GONE = range(6)
STRAY, RACE, UNWRITTEN, ABSENT, MASKED, UNSET = range(6, 12)
# Where an undefined value must not go.
TO_GLOBAL, TO_ADDRESS, TO_BRANCH, TO_ATOMIC, TO_OPERAND = range(5)
# Why the monitor cannot go on.
RUN_AGAIN, NO_MEMORY, TOO_LONG = range(1, 4)

# A mark is a byte beside each byte of a value: 0 if that is defined, else the number of an origin or one of these.
UNKNOWN_ORIGIN, SUSPECT, NEVER_WRITTEN = 1, 254, 255

MAX_SITES = 2**16
MAX_FINDINGS = 64  # between two reviews
LANE_BYTES = 16  # for each lane in `monitor.marks` and `monitor.values`

TRACED = ("load", "store", "atomic", "shuffle", "syncwarp", "barrier", "arrive", "wait")
COUNTERS = (
    *("instructions", "active_lanes", "tensor_core_instructions", "tensor_core_multiply_adds"),
    *(f"global_{op}_{unit}" for op in TRACED[:3] for unit in ("requests", "bytes", "sectors")),
    *(
        f"shared_{op}_{unit}"
        for op in (*TRACED[:3], "async_store")
        for unit in ("requests", "bytes", "wavefronts", "bank_conflicts")
    ),
)

MONITOR = fields(
    *("access", "event"),  # the entry points
    *("check", "counters", "trace", "traced", "trace_limit", "trace_blocks", "watchpoint", "steps", "allowed"),
    *("agents", "banks", "time_bits"),  # agents: a cluster's warps, then its warpgroups, then its signals
    *("starts", "areas", "area_count", "keeps_old"),  # the areas, in the order of their starts
    *("marks", "values", "lengths", "lane", "strays"),  # more about the access in hand
    *("findings", "finding_count", "origins", "origin_count", "suspect", "halt", "attention"),
    *("signalled", "has_atomics"),  # whether any strong write may have handed data over; whether there was any
    *("table", "table_size", "table_count", "block", "block_left", "spare", "held", "most_held"),  # the heap
    *("nodes", "search_root", "search_base", "search_top", "searches"),  # what is known of other clusters
)
PLANE = fields(
    *("monitor", "slot", "index", "group", "base", "traced"),  # base: the number of its cluster's first agent
    *("time", "clock", "copied", "times", "lanes", "split"),  # times: each agent's latest shared read, or copy
    *("committed", "signal", "signal_time", "acquired", "published", "published_after", "area"),
)
# A stretch of host memory. Its addresses less `origin` are aligned as the kernel's are.
AREA = fields(
    *("start", "stop", "space", "origin", "pitch", "number", "marks", "in_step"),
    *("unwritten", "unwritten_start", "unwritten_count"),  # a bit for each byte from that address on: see `Unwritten`
    *("item_bytes", "padding"),  # of an array of structs: which addresses, modulo their size, are in no field
    *("tracked", "was_read", "old", "shift", "layers"),  # a cell has 1 << shift bytes
    "behind",  # the area two pieces back in the same argument, until this one is written
)
FINDING = fields("kind", "site", "other", "how", "agent", "lane", "area", "place", "width")
TOUCH = fields("step", "what", "agent", "place")  # what: from the top, area, site, how much, op, whether async, lane

PLANE_BYTES, FINDING_BYTES, TOUCH_BYTES, COUNTER_COUNT = PLANE.itemsize, FINDING.itemsize, TOUCH.itemsize, len(COUNTERS)


def atomic(*, used: bool, on_floats: bool) -> int:
    """How an atomic is made, given whether its result is `used`."""
    return WRITE | ATOMIC | STRONG | OBSERVES * used | SIGNALS * (used or not on_floats)


@inline
def mbarrier_gate(offset: int) -> int:
    """Of the one so many bytes into its cluster's shared memory."""
    return FIRST_MBARRIER_GATE + (offset >> 3)
