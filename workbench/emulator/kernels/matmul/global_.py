"""The global layer: the loop over k for one output tile; the twin of gpu/kernels/matmul/global.cuh."""

from workbench.core.configs.layered import LayeredConfig
from workbench.core.targets import WARP_SIZE as PLANE
from workbench.emulator.kernels.matmul.layouts import Matrix
from workbench.emulator.kernels.matmul.loaders import Reader
from workbench.emulator.kernels.matmul.stage import Partition
from workbench.emulator.kernels.matmul.writers import write
from workbench.emulator.lanes import Warp, maximum


def load(w: Warp, lhs: Reader, rhs: Reader, step: int) -> None:
    lhs.fetch(step)
    rhs.fetch(step)
    w.commit_copies()
    lhs.deposit(step)
    rhs.deposit(step)


def simple(w: Warp, C: LayeredConfig, lhs: Reader, rhs: Reader, partition: Partition, steps: int) -> None:
    """One buffer: load, then compute."""
    for step in range(steps):
        w.sync()  # the previous step has been read
        load(w, lhs, rhs, step)
        w.wait_copies(0)
        w.sync()  # the stage has been written
        partition.multiply(step)


def buffered(w: Warp, C: LayeredConfig, lhs: Reader, rhs: Reader, partition: Partition, steps: int) -> None:
    """A ring of buffers: while one step is computed, a later one is loaded.

    In the ordered schedule lhs has one buffer, in which each plane overwrites its own rows.
    """
    AHEAD = C.stages - 1
    LHS_AHEAD = 1 if C.schedule == "ordered" else AHEAD
    PARTS = C.partition.k if AHEAD > 1 and C.lhs.asynchronous and C.rhs.asynchronous else 1

    def accompany(part: int) -> None:
        lhs.fetch(step + LHS_AHEAD, part, PARTS)
        rhs.fetch(step + AHEAD, part, PARTS)

    for step in range(AHEAD):
        if step < LHS_AHEAD:
            lhs.fetch(step)
        rhs.fetch(step)
        w.commit_copies()
        if step < LHS_AHEAD:
            lhs.deposit(step)
        rhs.deposit(step)
    for step in range(steps):
        w.wait_copies(AHEAD - 1)
        w.sync()  # this step has been written, and the previous one has been read
        partition.multiply(step, accompany)
        w.commit_copies()
        if C.schedule == "ordered":
            w.sync_plane()  # the plane has read its rows
        lhs.deposit(step + LHS_AHEAD)
        rhs.deposit(step + AHEAD)


def specialized(w: Warp, C: LayeredConfig, lhs: Reader, rhs: Reader, partition: Partition, steps: int) -> None:
    """Warp specialisation: producer planes load, and consumer planes compute.

    Producers hand a buffer over at its `full` barrier, and get it back at its `empty` barrier.
    """
    IN_FLIGHT = C.stages - 2 if C.lhs.asynchronous or C.rhs.asynchronous else 0

    def full(step: int) -> int:
        return 1 + step % C.stages

    def empty(step: int) -> int:
        return full(step) + C.stages

    def produce(w: Warp) -> None:
        for step in range(steps + IN_FLIGHT):
            if C.stages <= step < steps:
                w.sync(empty(step), C.units)
            load(w, lhs, rhs, step)
            w.wait_copies(IN_FLIGHT)
            if step >= IN_FLIGHT:
                w.arrive(full(step - IN_FLIGHT), C.units)

    def consume(w: Warp) -> None:
        for step in range(steps):
            w.sync(full(step), C.units)
            partition.multiply(step)
            if step + C.stages < steps:
                w.arrive(empty(step), C.units)

    w.roles(produce, consume, by=w.plane >= C.load_planes)


SCHEDULES = {"simple": simple, "double": buffered, "ordered": buffered, "specialized": specialized}


def global_matmul(w: Warp, C: LayeredConfig, steps: int, lhs: Matrix, rhs: Matrix, bias: Matrix, out: Matrix) -> None:
    """Every cube takes the same number of steps here, so one with a short last part of K ends with steps of zeros."""
    computes = w.plane >= C.load_planes
    lhs_reader = Reader(w, C, C.lhs, lhs, steps, w.unit % C.lhs.units)
    rhs_reader = Reader(w, C, C.rhs, rhs, steps, w.unit % C.rhs.units)
    partition = Partition(w, C, maximum(w.unit - C.load_planes * PLANE, 0))
    if C.bias is not None:
        with w.where(computes):
            partition.start_at(bias)
    SCHEDULES[C.schedule](w, C, lhs_reader, rhs_reader, partition, steps)
    with w.where(computes):
        partition.finish()
    if C.out.by_planes:
        w.sync()  # the writer reuses the stages' shared memory
    with w.where(computes):
        write(w, C, out, partition)
