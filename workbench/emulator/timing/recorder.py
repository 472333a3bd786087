"""Runs one block of a launch on the executor, and records what each of its warps does."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench.core.architectures import Architecture
from workbench.core.dtypes import NDArray
from workbench.core.errors import Unavailable
from workbench.core.layouts import ceil_div
from workbench.core.targets import WARP_SIZE
from workbench.emulator.native import native
from workbench.emulator.ptx.lowering import lower
from workbench.emulator.ptx.micro_ops import CodeLabel, Listing, MicroOp
from workbench.emulator.ptx.syntax import Instruction
from workbench.emulator.ptx.variables import LoadedModule
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import Handler
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.timing import events as e
from workbench.emulator.timing import watchers as w
from workbench.emulator.timing.machine_code import MachineBlock, MachineInstruction
from workbench.emulator.timing.slicing import slice_of

_QUEUES = {"cp.async group": e.COPIES, "bulk group": e.BULK_STORES, "bulk group read": e.BULK_STORES}
_QUEUES |= {"wgmma group": e.PRODUCTS}
_ACCESS_FLAGS = {"atomic": m.ATOMIC, "move_matrices": m.MATRIX, "move_fragment": m.MATRIX}
_CONSTANT_CYCLES = 2  # The constant cache serves one address in so many.
_STEPS_PER_EVENT = 8  # The executor takes about as long for this many micro-ops as for logging one event.
_OPERATIONS = {"fma": 2, "mad": 2, "add": 1, "sub": 1, "mul": 1, "div": 1}


class NeedsValues(Exception):
    """The values of a blank array have steered the kernel. The argument is that array's number."""


class _Stopped(Exception):
    pass


def too_long() -> Unavailable:
    return Unavailable(
        f"one block runs for too long to be recorded: the limits are about {w.MOST_EVENTS:,} accesses and branches, "
        f"and {w.MOST_LINES:,} cache lines. Estimate a smaller problem, or use more blocks."
    )


def _stop(_: Any) -> None:
    raise _Stopped


def _operations(op: MicroOp) -> int:
    """A warp's floating-point operations in an arithmetic instruction."""
    name, kind = op.instruction.opcode.partition(".")[0], op.instruction.opcode.rpartition(".")[2]
    return WARP_SIZE * _OPERATIONS.get(name, 0) * kind.startswith(("f", "bf")) * (2 if kind.endswith("x2") else 1)


def _as_assembled(op: MicroOp, assembled: Sequence[MachineInstruction]) -> tuple[int, int]:
    """The bytes that an access moves in the machine code, which merges neighbours, and `log_access`'s `each`."""
    effects = op.effects
    words = max((x.words for x in assembled if x.name in ("LDS", "STS", "LDL", "STL", "LDC")), default=0)
    if effects.pipe == "constant":
        return 4 * words * op.instruction.opcode.startswith("ld.const"), _CONSTANT_CYCLES
    if effects.space == s.IN_LOCAL:
        return 4 * words, words
    if effects.space == s.IN_SHARED and effects.action in ("load", "store"):
        return 4 * words, 0
    return effects.size, 0


def _in_loops(code: Listing) -> set[MicroOp]:
    """The micro-ops between a label and a later branch to it."""
    positions = {item: at for at, item in enumerate(code) if isinstance(item, CodeLabel)}
    branches = (
        (at, op) for at, op in enumerate(code) if isinstance(op, MicroOp) and op.instruction.opcode[:3] == "bra"
    )
    loops = (code[positions.get(label, at) : at] for at, op in branches for label in op.having(["label"]))
    return {op for loop in loops for op in loop if isinstance(op, MicroOp)}


class Recorder:
    """A kernel, lowered so that it logs events and does only the work that decides them."""

    def __init__(
        self, module: LoadedModule, name: str, architecture: Architecture, machine_code: Sequence[MachineBlock]
    ) -> None:
        self._assembled: dict[int, list[MachineInstruction]] = defaultdict(list)  # by PTX line
        for instruction in (x for block in machine_code for x in block.instructions):
            self._assembled[instruction.line].append(instruction)
        self._log, self._lock = np.zeros(1, w.LOG), threading.Lock()
        self.runs: list[e.StraightRun] = []
        self.instructions: dict[int, Instruction] = {}  # by PTX line
        # The PTX lines of global accesses that see other blocks' work, and steer the kernel. Those in `polls` are a
        # loop's test of a flag or a lock.
        self.claims, self.polls = set[int](), set[int]()
        self.program = lower(module, name, architecture, rewrite=self._instrumented)

    def _instrumented(self, code: Listing) -> Listing:
        ops = [op for op in code if isinstance(op, MicroOp)]
        targets = {label for op in ops for label in op.having(["label"])}
        self._slice = slice_of(ops)
        self._looped = _in_loops(code)
        result: Listing = []
        runs: list[list[MicroOp]] = []
        sites: set[int] = set()
        starts_run, located = True, ops[0]
        for item in code:
            if isinstance(item, CodeLabel):
                result.append(item)
                starts_run |= item in targets
                continue
            if starts_run:
                result.append(self._watcher(item, w.log_event, site=len(runs), event=e.RUN, amount=0, count=0))
                result[-1].guard = 0  # type: ignore[union-attr]
                runs.append([])
            runs[-1].append(item)
            starts_run, located = item.effects.leaves, item if item.effects.action == "locate" else located
            watched = list(self._watched(item, located, len(runs) - 1))
            sites |= {item.instruction.line} if watched[1:] else set()
            result += [op for op in watched if op is not item or op in self._slice.kept]
        self.runs = [self._described(run, sites) for run in runs]
        self._kept_in_runs = np.array([len(self._slice.kept.intersection(run)) for run in runs])
        return result

    def _described(self, run: Sequence[MicroOp], sites: set[int]) -> e.StraightRun:
        last = {op.instruction.line: op for op in run if not op.instruction.implicit}
        self.instructions |= {line: op.instruction for line, op in last.items()}
        doubles = sum(_operations(op) for op in last.values() if op.instruction.opcode.endswith("f64"))
        others, tensor = sum(map(_operations, last.values())) - doubles, 2 * sum(op.effects.multiply_adds for op in run)
        opcodes = {line: op.instruction.opcode for line, op in last.items()}
        return e.StraightRun(opcodes, frozenset(sites & last.keys()), (others, doubles, tensor))

    def _watcher(self, op: MicroOp, family: Callable[[], Handler], **operands: Any) -> MicroOp:
        handler = family()
        named = handler.operands.make(**{"site": op.instruction.line, "log": self._log.ctypes.data, **operands})
        return MicroOp(handler, named, handler.effects, op.instruction, op.guard, _stop)

    def _watched(self, op: MicroOp, located: MicroOp, run: int) -> Iterator[MicroOp]:
        """Yields the micro-op and its watcher, if it has one. `located` is the latest `locate`."""
        action, operands, queue = op.effects.action, op.operands, _QUEUES.get(op.effects.completion, e.NO_QUEUE)
        if action in ("load", "store", "atomic", "move_matrices", "move_fragment", "copy"):
            yield from self._watch_access(op, located)
        elif action == "wgmma":
            yield self._watcher(op, w.log_event, event=e.PRODUCT, amount=e.PRODUCTS, count=0)
        elif action == "commit":
            yield self._watcher(op, w.log_event, event=e.COMMIT, amount=queue, count=0)
        elif action == "wait" and queue:
            yield self._watcher(op, w.log_event, event=e.WAIT, amount=queue, count=operands.groups_left)
        elif action == "barrier":
            yield self._watcher(op, w.log_barrier, number=operands.number, waits=op.handler.variant[0])
        elif action in ("mbarrier_init", "mbarrier_arrive"):
            queue = e.COPIES if op.instruction.opcode.startswith("cp.async") else e.NO_QUEUE
            yield self._watcher(op, w.log_arrival, queue=queue, initialises=action == "mbarrier_init")
        yield op
        if action == "cluster_barrier":
            yield self._watcher(op, w.log_cluster_barrier, waits=op.handler.variant[0])
        elif action == "mbarrier_test":
            yield self._watcher(op, w.log_test, over=operands.over, run=run)
        elif action == "bulk_copy":
            yield self._watcher(op, w.log_bulk, steers=op in self._slice.steering, moves=op in self._slice.needed)

    def _watch_access(self, op: MicroOp, located: MicroOp) -> Iterator[MicroOp]:
        effects, operands, modifiers = op.effects, op.operands, op.instruction.opcode.split(".")
        action, steers = effects.action, effects.reads and op in self._slice.steering
        assembled = self._assembled[op.instruction.line]
        size, each = _as_assembled(op, assembled)
        if not size or getattr(operands, "element", False):
            return
        if steers and effects.space in (s.GENERIC, s.IN_GLOBAL) and (action == "atomic" or effects.order != "weak"):
            is_poll = op in self._looped and (action != "atomic" or effects.operation in ("cas", "exch"))
            (self.polls if is_poll else self.claims).add(op.instruction.line)
        past_l1 = "cg" in modifiers or effects.order != "weak"
        event = e.ATOMIC if action == "atomic" else e.STORE if effects.writes else e.LOAD + past_l1
        # The assembler adds up the atomics of a warp on one address, and shared memory can count equal addresses.
        aggregated = action == "atomic" and any(x.name == "VOTEU" for x in assembled)
        how = (
            _ACCESS_FLAGS.get(action, 0) * (not any(".POPC" in x.opcode for x in assembled)) | m.WRITE * effects.writes
        )
        facts = {"event": event, "how": how, "steers": steers, "space": effects.space, "size": size}
        address = operands if action in ("copy", "move_fragment") else located.operands
        facts |= {"base": address.base, "displacement": address.displacement}
        if action == "move_fragment":
            rows, length = int(operands.lines.max()) + 1, int(operands.positions.max()) + 1
            shape = {"rows": rows, "pieces": ceil_div(length * effects.size, 16)}
            yield self._watcher(op, w.log_fragment, **facts, **shape, stride=operands.stride)
            return
        facts |= {"event": e.COPY + past_l1, "space": s.IN_GLOBAL} if action == "copy" else {}
        facts |= {"present": operands.present if action == "copy" else 0, "aggregated": aggregated, "each": each}
        yield self._watcher(op, w.log_access, **facts, wide=address.base.size == 8, lanes=effects.lanes)

    def record(self, run: Callable[[], object], blanks: NDArray) -> tuple[e.BlockRecord, bool]:
        """Calls `run`, which executes `program` for one cluster. Also returns whether global memory has steered it.

        `blanks` has the first address, the last address and the number of each array that lacks its values.
        """
        events, lines = np.empty(w.MOST_EVENTS + w.SPARE, e.EVENT), np.empty(w.MOST_LINES + w.SPARE, np.int64)
        patterns = np.zeros(2 * w.PATTERNS, np.int64)
        addresses = (array.ctypes.data for array in (events, lines, patterns, blanks))
        with self._lock:
            self._log[0] = next(addresses), 0, next(addresses), 0, *addresses, len(blanks), 0, -1, 0, 0
            try:
                run()
            except _Stopped:
                if (missed := int(self._log["missed"][0])) >= 0:
                    raise NeedsValues(missed) from None
                raise too_long() from None
            log = self._log[0].copy()
        events = events[: log["event_count"]]
        gates = _number_gates(events)
        steps = int(e.executions_in(events, len(self.runs)) @ self._kept_in_runs)
        lines, effort = lines[: log["line_count"]].copy(), len(events) + log["line_count"] + steps // _STEPS_PER_EVENT
        return e.BlockRecord(_by_warp(events), lines, gates, int(log["stored_bytes"]), int(effort)), bool(
            log["steered"]
        )


@native
def _number_gates(events: NDArray) -> int:
    """Replaces each barrier and parity by a gate's number, or by -1 where a wait had no phase to wait for."""
    barriers = 1
    for event in events:
        barriers = max(barriers, event.value + 1 if event.kind >= e.SIGNAL else 0)
    gates, parities, count = np.full((barriers, 2), -1, np.int32), np.full(barriers, w.INITIALISED, np.int8), 0
    for event in events:
        if event.kind >= e.SIGNAL:
            barrier, parity = event.value, event.count
            if parity == w.INITIALISED:
                gates[barrier] = -1
            elif event.kind == e.SIGNAL and parity != parities[barrier]:
                gates[barrier, parity], count = count, count + 1
            parities[barrier] = parity if event.kind == e.SIGNAL else parities[barrier]
            event.value = -1 if parity == w.INITIALISED else gates[barrier, parity]
    return count


@native
def _by_warp(events: NDArray) -> NDArray:
    """Sorts the events of the cluster's first block by warp, and drops those of its other blocks."""
    starts = np.zeros(WARP_SIZE + 1, np.int64)
    for event in events:
        starts[event.warp + 1] += event.warp >= 0
    starts = np.cumsum(starts)
    ordered = np.empty(starts[-1], events.dtype)
    for event in events:
        if event.warp >= 0:
            ordered[starts[event.warp]] = event
            starts[event.warp] += 1
    return ordered
