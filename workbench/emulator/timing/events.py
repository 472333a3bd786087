"""What a recording holds: an event for each straight run, access and synchronisation of each warp."""

from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray

LINE_SHIFT, SECTORS_PER_LINE = 7, 4  # A cache line has 128 bytes, in sectors of 32.
MIXER = 0x2545F4914F6CDD1D  # an odd multiplier for hashing

# The kinds of event. `site` is the PTX line of the instruction, except that for a RUN it is the run's number.
RUN = 0  # The warp enters a straight run of code.
SHARED = 1  # An access to shared, local or constant memory, of `amount` wavefronts.
# Accesses to global memory, which touch `count` cache lines from the index `value` on. `amount` is their wavefronts in
# L1 or shared memory, but for an atomic it is the turns that L2 needs.
LOAD, LOAD_PAST_L1, STORE, ATOMIC = range(2, 6)
# The kinds from here on keep their order in a warp, whatever the assembler does. A COPY is a `cp.async`.
COPY, COPY_PAST_L1, BULK_LOAD, BULK_STORE = range(6, 10)
PRODUCT = 10  # a wgmma
COMMIT, WAIT = 11, 12  # These close and await groups in the queue `amount`. A wait leaves `count` of them in flight.
# A gate is one phase of a barrier or an mbarrier, and `value` is its number. It opens when all its signals have come.
# A signal is sent when the work in the queue `amount` is done.
SIGNAL, AWAIT = 13, 14

# The queues of a warp's asynchronous work.
NO_QUEUE, COPIES, BULK_LOADS, BULK_STORES, PRODUCTS = range(5)
QUEUES = 5

EVENT = np.dtype([("site", "i4"), ("warp", "i2"), ("kind", "i2"), ("amount", "i4"), ("count", "i4"), ("value", "i8")])


class StraightRun(NamedTuple):
    """A basic block of the PTX, and what one warp does in it."""

    opcodes: dict[int, str]  # of its instructions, by PTX line
    sites: frozenset[int]  # the lines that make events
    operations: tuple[int, int, int]  # on floats of up to 32 bits, on f64, and on the tensor cores


class BlockRecord(NamedTuple):
    events: NDArray  # warp by warp, each in its own order
    lines: NDArray  # Each is a cache line's number, followed by a bit for each of its sectors that is touched.
    gates: int
    stored_bytes: int  # in global memory
    effort: int  # that recording it took, in events or what takes as long


class Doubling(NamedTuple):
    """A bit of the blocks' coordinates. Flipping it in the first block of the sample gives the `partner`."""

    factor: float  # by which it multiplies the number of blocks: 2, or less for the top bit of an axis
    partner: BlockRecord | None  # None if there was no time to record it


class Record(NamedTuple):
    """All that the model knows of a launch's run."""

    runs: list[StraightRun]
    blocks: list[BlockRecord]  # a sample that is spread over the grid
    indices: list[int]  # the flat index of the cluster of each
    doublings: list[Doubling]  # from the nearest partner on; they show what blocks share
    outlier: BlockRecord | None  # the grid's first or last block, if it has far more to do than those of the sample
    arrays: NDArray  # the first and the last cache line of each array, in order
    is_data_dependent: bool

    @property
    def executions(self) -> NDArray:
        """How often the sampled blocks' warps have entered each run."""
        return sum(executions_in(block.events, len(self.runs)) for block in self.blocks)  # type: ignore[return-value]


def executions_in(events: NDArray, runs: int) -> NDArray:
    return np.bincount(events["site"][events["kind"] == RUN], minlength=runs)
