"""Barriers, mbarriers and fences."""

from workbench.core.dtypes import I32, U32, U64
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.floats import PREDICATE
from workbench.emulator.machine.mbarriers import MAX_COUNT
from workbench.emulator.ptx.instructions.registry import instruction
from workbench.emulator.ptx.operation import ORDERINGS, SCOPES, SPACES, Operation
from workbench.emulator.ptx.syntax import Operand
from workbench.emulator.ptx.vm import control, handlers, mbarriers, memory
from workbench.emulator.ptx.vm import state as s


@instruction("bar", "barrier")
def barrier(op: Operation) -> None:
    op.ignore("cta", "aligned")
    mode, reduction, result = op.choice(("sync", "arrive", "red")), None, None
    if mode == "red":
        reduction = op.choice(("popc", "and", "or"))
        op.type(["u32" if reduction == "popc" else "pred"])
        op.operands(3, 1)
        result, number, *threads, vote = op.instruction.operands
    else:
        op.operands(*((2, 0) if mode == "arrive" else (1, 1)))
        (number, *threads), vote = op.instruction.operands, 0
    slots = op.source(number, U32), op.source(threads[0] if threads else 0, U32), op.source(vote, PREDICATE)
    op.emit(control.barrier(mode != "arrive"), op.whole_warp, *slots, kind=s.TOGETHER if mode == "arrive" else s.PLAIN)
    if reduction and result is not None:
        op.emit(control.barrier_result(reduction), op.target(result, U32 if reduction == "popc" else PREDICATE))


@instruction("barrier.cluster")
def cluster_barrier(op: Operation) -> None:
    op.operands(0)
    op.ignore("aligned", *ORDERINGS)
    op.emit(control.cluster_barrier(op.choice(("arrive", "wait")) == "wait"))


@instruction("membar", "fence")
def fence(op: Operation) -> None:
    """Every access takes effect at once and in order, so a fence matters to the sanitizer alone."""
    op.ignore(*ORDERINGS, *SCOPES, *SPACES, "gl", "proxy", "alias", "async", "mbarrier_init", "tensormap::generic")
    op.ignore("async::generic", "sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    op.emit(handlers.nothing())


@instruction("nanosleep", "griddepcontrol", "setmaxnreg", "pmevent")
def no_effect(op: Operation) -> None:
    op.operands(op.name != "griddepcontrol")
    op.ignore("u32", "wait", "launch_dependents", "inc", "dec", "sync", "aligned", "mask")


def _locate(op: Operation, address: Operand) -> None:
    op.type(["b64"])
    op.ignore(*ORDERINGS, *SCOPES)
    op.locate(address, op.space(("shared", "shared::cta", "shared::cluster")), 8, write=True)


@instruction("mbarrier.init", "mbarrier.inval")
def initialise(op: Operation) -> None:
    valid = op.name.endswith("init")
    address, count, *_ = (*op.operands(1 + valid), 1)
    _locate(op, address)
    op.emit(mbarriers.initialise(valid), op.source(count, U32))


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(op: Operation) -> None:
    address, size = op.operands(2)
    _locate(op, address)
    op.emit(mbarriers.arrive(), s.SINK, op.constant(0, U32), op.source(size, U32), 1 if "expect" in op.name else -1, 0)


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(op: Operation) -> None:
    expects = op.flag("expect_tx")
    op.ignore("noComplete")
    state, address, third = op.operands(3) if expects else op.operands(2, 1)
    count, size = (1, third) if expects else (1 if third is None else third, 0)
    _locate(op, address)
    op.emit(
        mbarriers.arrive(), op.target(state, U64), op.source(count, U32), op.source(size, U32), 1, "drop" in op.name
    )


@instruction("cp.async.mbarrier.arrive")
def arrive_after_copies(op: Operation) -> None:
    """The copies happen now. Without .noinc, the arrival only undoes its own increment."""
    _locate(op, op.operands(1)[0])
    op.emit(memory.wait_for_copies(), -1)
    op.emit(mbarriers.arrive(), s.SINK, op.constant(int(op.flag("noinc")), U32), op.constant(0, U32), 1, 0)


@instruction("mbarrier.test_wait", "mbarrier.try_wait")
def test_phase(op: Operation) -> None:
    by_parity = op.flag("parity")
    over, address, phase, *_ = op.operands(3, "try" in op.name)
    _locate(op, address)
    op.emit(mbarriers.test_phase(by_parity), op.target(over, PREDICATE), op.source(phase, U32 if by_parity else U64))


@instruction("mbarrier.pending_count")
def pending_count(op: Operation) -> None:
    op.type(["b64"])
    d, state = op.operands(2)
    op.apply(integers.arithmetic("and", I32), d, op.value(integers.resize(U32, U64), state), MAX_COUNT)
