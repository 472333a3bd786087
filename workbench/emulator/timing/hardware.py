"""The parts of the modelled SM: its resources, what a warp can spend time on, and the records that describe them."""

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.emulator.native import inline

# Each scheduler has these pipes to itself. f32 arithmetic takes an issue slot and nothing scarcer.
ISSUE, MULTIPLIER, INTEGER, FP64, SPECIAL, TENSOR = range(6)
PIPES = 6
# The whole SM shares these. Its ports join it to L2, and it has its share of L2 and of DRAM.
L1, READ_PORT, WRITE_PORT, L2, DRAM = range(PIPES, PIPES + 5)
RESOURCES = PIPES + 5

# What a warp does at a moment: it issues instructions, or waits for one of the others.
ISSUING, ON_TENSOR_CORES, ON_SHARED, ON_GLOBAL, ON_BARRIER = range(5)
ACTIVITIES = "instructions", "tensor cores", "waits for shared memory", "waits for global memory", "waits at a barrier"
SPAN = np.dtype([("warp", "i4"), ("activity", "i4"), ("start", "f8"), ("stop", "f8")])

# The depths of Hopper's pipelines, in cycles. That of a wgmma follows its last cycle on the tensor cores.
BRANCH_LATENCY, SPECIAL_LATENCY, BARRIER_LATENCY, WGMMA_LATENCY = 6, 17, 15, 73
REQUEST_INTERVAL = 2  # An SM asks L2 for one line in this many cycles.

# One SM of a card, during one launch. Times are in cycles.
SM = np.dtype(
    [
        (name, "f8")
        for name in (
            *("block_interval", "block_turnaround", "l1_latency", "l2_latency", "dram_latency"),
            *("write_port", "l2_read", "l2_write", "l2_atomic", "dram"),  # what a sector takes of each
            "l1_lines",  # how many L1 holds
            "l2_lifetime",  # for how much of this SM's use of DRAM a line stays in L2
            *("local_l1_misses", "local_l2_misses"),  # the shares of local memory that do not fit in each
            "waves",  # how many times over the launch fills the GPU
            # These are the fields of `model.Fitted`.
            *("jitter", "queueing", "row_opening", "coalescing", "head_start", "stalls", "tag", "fill"),
        )
    ]
)


@inline
def serve(free: NDArray, charges: NDArray, resource: int, time: float, cycles: float) -> float:
    """Queues a request at a resource, which is next `free` at some time. Returns when the request has been served."""
    if cycles <= 0:
        return time
    free[resource] = max(free[resource], time) + cycles
    charges[resource] += cycles
    return float(free[resource])
