"""Barriers, mbarriers and fences."""

import math

from workbench.core.dtypes import I32, U32, U64
from workbench.core.layouts import round_up
from workbench.core.targets import SCHEDULERS, WARP_SIZE
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.floats import PREDICATE
from workbench.emulator.machine.mbarriers import MAX_COUNT
from workbench.emulator.ptx.emitter import SPACES, Emitter, Facts
from workbench.emulator.ptx.instructions.registry import instruction
from workbench.emulator.ptx.syntax import Name, Operand
from workbench.emulator.ptx.vm import control, mbarriers, memory, register_pool
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects, Order

_PROXIES = {"alias": "alias", "async": "async", "async::generic": "async", "tensormap::generic": "tensormap"}
_FENCED_SPACES = SPACES | {f"sync_restrict::{name}": SPACES[name] for name in ("shared::cta", "shared::cluster")}
_SINK = Name("_")


@instruction("bar", "barrier")
def barrier(op: Emitter) -> None:
    op.ignore("cta")
    facts = {"aligned": op.flag("aligned") or op.name == "bar"}
    mode, reduction, result = op.choice(("sync", "arrive", "red")), None, None
    if mode == "red":
        reduction = op.choice(("popc", "and", "or"))
        op.type(["u32" if reduction == "popc" else "pred"])
        op.operands(3, 1)
        result, number, *threads, vote = op.instruction.operands
    else:
        op.operands(*((2, 0) if mode == "arrive" else (1, 1)))
        (number, *threads), vote = op.instruction.operands, 0
    counts = {"number": op.source(number, U32), "threads": op.source(threads[0] if threads else 0, U32)}
    op.emit(control.barrier(mode != "arrive"), facts, members=op.whole_warp, vote=op.source(vote, PREDICATE), **counts)
    if reduction and result is not None:
        op.emit(control.barrier_result(reduction), d=op.target(result, U32 if reduction == "popc" else PREDICATE))


@instruction("barrier.cluster")
def cluster_barrier(op: Emitter) -> None:
    op.operands(0)
    waits = op.choice(("arrive", "wait")) == "wait"
    facts = op.ordering("acquire" if waits else "release", "cluster") | {"aligned": op.flag("aligned")}
    op.emit(control.cluster_barrier(waits), facts)


@instruction("membar", "fence")
def fence(op: Emitter) -> None:
    """Every access takes effect at once and in order, so a fence matters only to the sanitizer."""
    op.ignore("gl")  # membar's name for the default scope
    facts = op.ordering("sc" if op.name == "membar" else "acq_rel", "gpu")
    facts["space"] = _FENCED_SPACES.get(op.optional(_FENCED_SPACES), s.GENERIC)
    facts["proxy"] = _PROXIES[op.choice(_PROXIES)] if op.flag("proxy") else "generic"
    op.declare(Effects("mbarrier_init_fence" if op.flag("mbarrier_init") else "fence", "load/store", **facts))


@instruction("nanosleep", "pmevent")
def no_effect(op: Emitter) -> None:
    op.operands(1)
    op.ignore("u32", "mask")


@instruction("griddepcontrol")
def order_launches(op: Emitter) -> None:
    """Launches run one after another, so this too matters only to the sanitizer."""
    op.operands(0)
    op.declare(Effects("fence", "control", operation=op.choice(("wait", "launch_dependents"))))


@instruction("setmaxnreg")
def set_register_count(op: Emitter) -> None:
    """Threads start with all the registers that the kernel's directives allow. Without any, ptxas ignores this."""
    op.ignore("u32", "inc", "dec", "sync", "aligned")
    wanted, rules = op.immediate(op.operands(1)[0], range(24, 257, 8)), op.builder.entry.directives
    limits = [round_up(count, 8) for count in rules.get("maxnreg", ())]
    if block := rules.get("reqntid") or rules.get("maxntid"):
        threads = round_up(max(math.prod(block), 1), SCHEDULERS * WARP_SIZE) * max([1, *rules.get("minnctapersm", ())])
        limits.append(min(op.builder.architecture.registers // threads // 8 * 8, 256))
    if limits:
        held = op.builder.own_slot("register count", U64)
        op.emit(register_pool.set_register_count(), wanted=wanted, at_launch=min(limits), held=held)


def _locate(op: Emitter, address: Operand, order: Order) -> Facts:
    """Checks an mbarrier's address. `order` is the instruction's default."""
    op.type(["b64"])
    facts = op.ordering(order, "cta")
    return facts | op.locate(address, op.space(("shared", "shared::cta", "shared::cluster")), 8, write=True)


def emit_arrival(
    op: Emitter, facts: Facts, state: Operand = _SINK, count: Operand = 0, size: Operand = 0, sign: int = 1
) -> None:
    """Updates the mbarrier that has just been located, with `count` arrivals and `sign * size` expected bytes."""
    slots = {"state": op.target(state, U64), "arrivals": op.source(count, U32), "size": op.source(size, U32)}
    op.emit(mbarriers.arrive(), facts, sign=sign, drops=op.name == "mbarrier.arrive_drop", **slots)


@instruction("mbarrier.init", "mbarrier.inval")
def initialise(op: Emitter) -> None:
    valid = op.name.endswith("init")
    address, count, *_ = (*op.operands(1 + valid), 1)
    op.emit(mbarriers.initialise(valid), _locate(op, address, "weak"), count=op.source(count, U32))


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(op: Emitter) -> None:
    address, size = op.operands(2)
    emit_arrival(op, _locate(op, address, "relaxed"), size=size, sign=1 if "expect" in op.name else -1)


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(op: Emitter) -> None:
    expects = op.flag("expect_tx")
    facts = {"operation": "noComplete" if op.flag("noComplete") else "arrive"}
    state, address, third = op.operands(3) if expects else op.operands(2, 1)
    count, size = (1, third) if expects else (1 if third is None else third, 0)
    emit_arrival(op, facts | _locate(op, address, "release"), state, count, size)


@instruction("cp.async.mbarrier.arrive")
def arrive_after_copies(op: Emitter) -> None:
    """The thread's copies are carried out now. Without .noinc, the arrival only cancels its own increment."""
    facts = _locate(op, op.operands(1)[0], "release")
    op.emit(memory.wait_for_copies(), {"completion": "mbarrier"}, groups_left=-1)
    emit_arrival(op, facts, count=int(op.flag("noinc")))


@instruction("mbarrier.test_wait", "mbarrier.try_wait")
def test_phase(op: Emitter) -> None:
    by_parity = op.flag("parity")
    over, address, phase, *_ = op.operands(3, "try" in op.name)
    facts = _locate(op, address, "acquire")
    over, phase = op.target(over, PREDICATE), op.source(phase, U32 if by_parity else U64)
    op.emit(mbarriers.test_phase(by_parity), facts, over=over, phase=phase)


@instruction("mbarrier.pending_count")
def pending_count(op: Emitter) -> None:
    op.type(["b64"])
    d, state = op.operands(2)
    op.apply(integers.arithmetic("and", I32), d, op.value(integers.resize(U32, U64), state), MAX_COUNT)
