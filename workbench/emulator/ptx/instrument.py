"""Putting watchers among a program's rows. A launch that watches nothing runs none of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench.core.dtypes import U32, DType, bits_type
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.ptx.dataflow import Uses, closure
from workbench.emulator.ptx.program import StopPoint
from workbench.emulator.ptx.rows import Code, Mark, Row
from workbench.emulator.ptx.scope import Named
from workbench.emulator.ptx.stop import Stop
from workbench.emulator.ptx.syntax import Instruction
from workbench.emulator.ptx.variants import Variant
from workbench.emulator.ptx.vm import memory
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.watchers import accesses, ordering, registers, tensor_cores
from workbench.emulator.sanitizer.events import state as m

# Operations that pick and move bits, and how many of their operands, from the first, are the data.
_ROUTING = {"cvt": 1, "pack": 4, "and": 2, "or": 2, "shl": 1, "shr": 1, "bfe": 1, "bfi": 2, "selp": 2, "brev": 1}
_ROUTING |= {"prmt": 2, "shf": 2, "szext": 1, **{f"unpack{part}": 1 for part in range(4)}}
_BYTEWISE = ("mov", "xor", "not", "lop3")
_MAY_GIVE_MARKS = {"load", "atomic", "shuffle", "vote", "match", "reduce"}
_MAY_GIVE_MARKS |= {"move_matrices", "permute_halves", "move_fragment", "multiply", "multiply_described"}
_DEFINED_RESULTS = {
    "read_clock": 8,
    "read_seat": 4,
    "active_mask": 4,
    "arrive": 8,
    "test_phase": 1,
}  # by handler: the size


def _kind(row: Row) -> str:
    return str(row.handler.factory) if row.handler else "branch"


def _values(row: Row) -> Iterator[int]:
    """All its numbers. Each register that it names is among them."""
    for operand in row.operands:
        if not isinstance(operand, Mark):
            yield from np.ravel(operand).tolist()


def _routing(meaning: Meaning) -> int:
    """The count of its data operands, if it only picks and moves bits."""
    name = meaning.operation
    return _ROUTING.get(name.partition(".")[0] if name.startswith(("prmt", "shf.", "szext")) else name, 0)


def _copies(row: Row) -> bool:
    return bool(row.handler.variant[0].operation.startswith(("mov", "pack", "unpack", "selp")))


class Instrumenter:
    def __init__(self, code: Code, variant: Variant, register_bytes: int, unset: Sequence[Named]) -> None:
        self._code, self._variant, self._uses, self._unset = code, variant, Uses(code), unset
        self.sites: list[Instruction] = []
        self.stops: list[StopPoint] = []
        self._site_numbers: dict[Hashable, int] = {}
        self.shadow = register_bytes * variant.check
        rows = [row for row in code if isinstance(row, Row)] if variant.check else []
        flows, copies = defaultdict[Any, list[Any]](list), defaultdict[Any, list[Any]](list)
        for row in rows:
            for source in row.operands[1:] if _kind(row) == "lanewise" else ():
                flows[source].append(row.operands[0])
                copies[source] += row.operands[:1] if _copies(row) else ()
        given = (x for row in rows if _kind(row) in _MAY_GIVE_MARKS for x in _values(row))
        self._tainted = closure((*given, *(register.slot for register in unset)), flows)
        sums = (row for row in rows if _kind(row) == "multiply_described")
        flying = closure((slot for row in sums for slot in _registers_in(row.operands[9])), copies)
        self._flights = {slot: 2 * self.shadow + 8 * number for number, slot in enumerate(flying)}
        self.register_bytes = register_bytes + self.shadow + 8 * len(flying)
        self._meets = any(_kind(row) in ("barrier", "cluster_barrier", "read_seat") for row in rows)
        self._row: Row
        self._counted: int | None = None
        self._located: Any = None  # the operands of the latest `locate`

    def instrumented(self, start: Mark, frame_bytes: int) -> Code:
        result: Code = []
        instruction, guarded, lines = None, False, set[int]()
        for item in self._code:
            if isinstance(item, Mark):
                result.append(item)
                lines.clear()
                if item is start:
                    self._row = next(row for row in self._code[self._code.index(item) :] if isinstance(row, Row))
                    result.append(self._watcher(ordering.begin(), self.register_bytes, frame_bytes))
                    result += self._mark_unset()
                continue
            self._row, kind = item, _kind(item)
            if item.instruction is not instruction:
                instruction, guarded = item.instruction, False
                result += self._before_instruction(lines)
            if item.guard and not guarded:
                guarded = True
                result += self._require(m.TO_BRANCH, item.guard & ~1, 1, guard=0)
            if self._flights and kind in ("store", "atomic", "shuffle", "move_matrices", "multiply", "move_fragment"):
                result += self._follow_flight(None, _values(item))
            if kind in _DEFINED_RESULTS:
                result += self._define(item.operands[0], _DEFINED_RESULTS[kind])
            rule: Callable[..., Iterable[Row]] | None = getattr(self, f"_on_{kind}", None)
            result += rule(item, *item.handler.variant) if rule else [item]
            if item.leaves or "barrier" in kind:
                lines.clear()
        return result

    # Parts of rules. They concern the row in hand.

    @property
    def _modifiers(self) -> list[str]:
        return self._row.instruction.opcode.split(".")

    @property
    def _site(self) -> int:
        return self._site_of(self._row.instruction)

    def _site_of(self, instruction: Instruction) -> int:
        """Instructions of one source line share it."""
        location = instruction.location
        site = self._site_numbers.setdefault(
            location if location and location.line else instruction.line, len(self.sites)
        )
        self.sites += [instruction] * (len(self._site_numbers) - len(self.sites))
        return site

    def _watcher(self, handler: Any, *operands: Any, **options: Any) -> Row:
        options.setdefault("guard", self._row.guard)
        return Row(handler, operands, self._row.instruction, action=Stop.review, **options)

    def _checker(self, handler: Callable[[], Any], *operands: Any, **options: Any) -> list[Row]:
        return [self._watcher(handler(), *operands, **options)] if self._variant.check else []

    def _require(self, use: int, slot: Any, size: int, lanes: Any = 0, **options: Any) -> list[Row]:
        if slot not in self._tainted:
            return []
        return self._checker(registers.require, self._site, use, slot, size, lanes, **options)

    def _define(self, slot: Any, size: int) -> list[Row]:
        return self._checker(registers.propagate, slot, 1, size, 0, 0) if slot in self._tainted else []

    def _mark_unset(self) -> list[Row]:
        each = [n for x in self._unset for n in (self._site_of(x.instruction), x.slot, x.dtype.itemsize)]
        return self._checker(registers.mark_unset, len(self._unset), *each, guard=0) if each else []

    def _follow_flight(self, result: Any, sources: Iterable[Any], *, copies: bool = False) -> list[Row]:
        words = [self._flights[slot] for slot in set(sources) if slot in self._flights]
        if not words and result not in self._flights:
            return []
        return self._checker(
            registers.follow_flight, self._site, self._flights.get(result, 0), copies, len(words), *words
        )

    def _fence(self) -> list[Row]:
        return self._checker(ordering.tell, m.FENCE, not {"cta", "cluster"} & set(self._modifiers))

    def _fence_if_releasing(self) -> list[Row]:
        return self._fence() if {"release", "acq_rel"} & set(self._modifiers) else []

    def _before_instruction(self, lines: set[int]) -> Iterator[Row]:
        instruction = self._row.instruction
        if instruction.opcode == "call" and not instruction.operands:  # the machine's own rows
            return
        if self._variant.step:
            location, own = instruction.location, set[int]()
            while location:
                own, location = own | {location.line}, location.inlined_at
            begins = frozenset((own - {0} or {instruction.line}) - lines)
            barrier = bool(re.match(r"bar(rier)?\.(?!warp)", instruction.opcode))
            lines |= begins
            if begins or barrier:
                yield self._watcher(ordering.stop_point(), len(self.stops), guard=0)
                self.stops.append(StopPoint(instruction, begins, barrier))
        if self._variant.counts:
            shape = re.match(r"(wgmma|wmma\.mma|mma).*?\.m(\d+)n(\d+)k(\d+)", instruction.opcode)
            products = (
                int(shape[2]) * int(shape[3]) * int(shape[4]) // (4 if shape[1] == "wgmma" else 1) if shape else 0
            )
            if not instruction.location or instruction.location.line or self._counted is None:
                self._counted = self._site  # what the compiler gives to no line counts with the line before
            yield self._watcher(ordering.tally(), self._counted, products, guard=0)

    def _access(self, row: Row, how: int, mover: Any) -> list[Row]:
        _, _, size, _, lanes, _ = self._located
        address = mover.address if mover else 0
        how |= self._replicated(how)
        return [self._watcher(accesses.watch_access(), self._site, how, size, lanes, address, address >> 32), row]

    def _replicated(self, how: int) -> int:
        """Where Triton's threads repeat each other, all of them load, and a guard lets one write."""
        return m.REPLICATED * (self._variant.triton and (not how & m.WRITE or bool(self._row.guard)))

    def _strength(self) -> int:
        if {"relaxed", "acquire", "release", "mmio"} & set(self._modifiers):
            return m.STRONG | m.SIGNALS
        return m.VOLATILE | m.SIGNALS if {"volatile", "cv"} & set(self._modifiers) else 0

    def _collective(self, row: Row, handler: Any, real: int, *constants: int) -> Iterator[Row]:
        """The watcher takes the marks of all operands but the mask, and then the last `real` operands themselves."""
        assert row.exchange
        (types, results), (members, *slots) = row.exchange, row.operands
        yield from self._require(m.TO_OPERAND, members, 4)
        marks = [slot + self.shadow if self.shadow else s.SINK for slot in slots]  # type: ignore[operator]
        operands, exchange = (members, *marks, *slots[len(slots) - real :]), ([*types, *[U32] * real], results)
        yield self._watcher(handler, *operands, self._site, *constants, kind=s.TOGETHER, exchange=exchange)
        yield row

    # A rule for each kind of handler that the monitor must hear of. It gives the row with its watchers.

    def _on_lanewise(self, row: Row, meaning: Meaning) -> Iterator[Row]:
        result, *sources = row.operands
        if self._flights:
            yield from self._follow_flight(result, sources, copies=_copies(row))
        if result in self._tainted:
            size, data = meaning.result.itemsize, _routing(meaning)
            parts = size if meaning.operation in _BYTEWISE else 2 if meaning.operation.endswith(".x2") else 1
            sized = [x for slot, dtype in zip(sources, meaning.operands, strict=True) for x in (slot, dtype.itemsize)]
            yield from self._checker(
                registers.propagate, result, registers.ROUTED if data else parts, size, len(sources), data, *sized
            )
        yield row

    def _on_locate(self, row: Row, space: int, pointer: DType) -> Iterator[Row]:
        base, displacement, size, write, lanes, _ = self._located = row.operands
        yield from self._require(m.TO_ADDRESS, base, pointer.itemsize, lanes)
        row.operands = base, displacement, size, write, lanes, self._variant.forgives and not write
        yield row

    def _on_load(self, row: Row, element: DType, register: DType, count: int, polls: bool) -> Iterable[Row]:
        how = self._strength()
        if self._modifiers[0] == "ld" and (
            self._uses.is_first_guess(row.instruction) or (how and self._uses.polls(row.instruction))
        ):
            how |= m.STRONG
        how |= m.UNSEEN * any(modifier.startswith(("const", "param")) for modifier in self._modifiers)
        return self._access(row, how, self._variant.check and memory.load(bits_type(element), register, count, polls))

    def _on_store(self, row: Row, *_: Any) -> Iterable[Row]:
        how = self._strength()
        return [*self._fence_if_releasing(), *self._access(row, m.WRITE | how | m.STRONG * bool(how), row.handler)]

    def _on_move_matrices(self, row: Row, store: bool) -> Iterable[Row]:
        return self._access(row, m.MATRIX | m.WRITE * store, row.handler)

    def _on_permute_halves(self, row: Row) -> Iterable[Row]:
        return [*self._checker(registers.move_marks), row]

    def _on_atomic(self, row: Row, update: Meaning, _: Meaning) -> Iterator[Row]:
        (old, b, c, element), size, modifiers = row.operands, update.result.itemsize, self._modifiers
        for slot in {b, c}:
            yield from self._require(m.TO_ATOMIC, slot, size)
        if element:
            yield from self._define(old, size)
        else:
            used = modifiers[0] == "atom" and self._uses.is_used(row.instruction)
            how = m.atomic(used=used, on_floats=any(re.fullmatch(r"b?f\d+(x2)?", modifier) for modifier in modifiers))
            how |= m.OBSERVES * ("acquire" in modifiers) | self._replicated(m.WRITE)
            yield from self._fence_if_releasing() if how & m.SIGNALS else ()
            yield self._watcher(accesses.watch_atomic(), self._site, how, self._located[2], size, "exch" in modifiers)
        yield row

    def _on_issue_copy(self, row: Row) -> Iterator[Row]:
        base, displacement, size, present, _ = row.operands
        row.operands = base, displacement, size, present, self._variant.forgives
        yield from self._require(m.TO_ADDRESS, base, 8)
        yield from self._require(m.TO_OPERAND, present, 4)
        yield from self._checker(accesses.watch_ending_copies, accesses.AT_ISSUE, -1)
        yield row
        yield self._watcher(accesses.watch_issued_copies(), self._site)

    def _on_wait_for_copies(self, row: Row) -> Iterable[Row]:
        when = accesses.AT_SIGNAL if "mbarrier" in self._modifiers else accesses.AT_WAIT
        return [*self._checker(accesses.watch_ending_copies, when, *row.operands), row]

    def _on_move_fragment(self, row: Row, element: DType, store: bool) -> Iterator[Row]:
        yield from self._require(m.TO_ADDRESS, row.operands[0], 8, 1)
        how = m.BYTES_ONLY | (m.WRITE | m.MARKED) * store
        yield self._watcher(tensor_cores.watch_fragment(), self._site, how, element.itemsize)
        yield row

    def _on_multiply(self, row: Row, operand: DType, accumulator: DType) -> Iterable[Row]:
        return [*self._checker(tensor_cores.watch_multiply, operand.itemsize, accumulator.itemsize), row]

    def _on_multiply_described(self, row: Row, operand: DType, accumulator: DType) -> Iterator[Row]:
        for descriptor in filter(None, row.operands[3:5]):
            yield from self._require(m.TO_ADDRESS, descriptor, 8, 1)
        yield from self._follow_flight(None, (slot for table in row.operands[10:] for slot in _registers_in(table)))
        words = [self._flights[slot] for slot in _registers_in(row.operands[9]) if self._flights]
        sizes = operand.itemsize, accumulator.itemsize
        yield self._watcher(tensor_cores.watch_described_multiply(), self._site, *sizes, len(words), *words)
        yield row

    def _on_wait_for_warpgroup(self, row: Row) -> Iterable[Row]:
        return [row, *self._checker(ordering.tell, m.WAIT_GROUP, *row.operands)]

    def _on_nothing(self, row: Row) -> Iterable[Row]:
        modifiers = self._modifiers
        if row.exchange:
            return self._across_lanes(row)
        if modifiers[0] in ("fence", "membar") and not {"proxy", "mbarrier_init", "acquire"} & set(modifiers):
            return self._fence()
        return [row, *self._checker(ordering.tell, m.COMMIT_GROUP, 0) * (modifiers[:2] == ["wgmma", "commit_group"])]

    def _on_shuffle(self, row: Row, source: Meaning) -> Iterable[Row]:
        return self._collective(row, registers.watch_shuffle(source), 2, self._variant.check)

    def _across_lanes(self, row: Row, *_: Any) -> Iterable[Row]:
        assert row.exchange
        types, results = row.exchange[0][1:], row.exchange[1]
        handler = registers.watch_collective(results, len(types) - results)
        return self._collective(row, handler, 0, *(dtype.itemsize for dtype in types))

    _on_vote = _on_match = _on_reduce = _on_elect = _across_lanes

    def _on_jump(self, row: Row) -> Iterable[Row]:
        return [*self._require(m.TO_BRANCH, row.operands[0], 4), row]

    def _on_barrier(self, row: Row, waits: bool) -> Iterator[Row]:
        _, number, threads, vote = row.operands
        for slot, size, use in ((number, 4, m.TO_OPERAND), (threads, 4, m.TO_OPERAND), (vote, 1, m.TO_BRANCH)):
            yield from self._require(use, slot, size)
        operands = self._site, number, waits, self._modifiers[0] == "bar" or "aligned" in self._modifiers
        yield self._watcher(ordering.watch_barrier(), *operands, False)
        yield row
        yield from self._checker(ordering.watch_barrier, *operands, True) * waits

    def _on_barrier_result(self, row: Row, mode: str) -> Iterable[Row]:
        return [*self._define(row.operands[0], 4 if mode == "popc" else 1), row]

    def _on_cluster_barrier(self, row: Row, waits: bool) -> Iterable[Row]:
        return [self._watcher(ordering.watch_cluster_barrier(), self._site, waits), row][:: -1 if waits else 1]

    def _on_exit_lanes(self, row: Row) -> Iterable[Row]:
        return [*self._checker(ordering.watch_exit) * self._meets, row]

    def _on_initialise(self, row: Row, valid: bool) -> Iterable[Row]:
        return [*self._require(m.TO_OPERAND, row.operands[0], 4), *self._access(row, m.WRITE | m.UNSEEN, None)]

    def _on_arrive(self, row: Row) -> Iterator[Row]:
        for slot in row.operands[1:3]:
            yield from self._require(m.TO_OPERAND, slot, 4)
        yield self._watcher(ordering.watch_mbarrier(), self._site, False)
        yield row

    def _on_test_phase(self, row: Row, by_parity: bool) -> Iterator[Row]:
        yield from self._require(m.TO_OPERAND, row.operands[1], 4 if by_parity else 8)
        yield self._watcher(ordering.watch_mbarrier(), self._site, True)
        yield row

    def _on_trap(self, row: Row) -> Iterable[Row]:
        row.site = self._site
        return [row]


def _registers_in(table: Any) -> list[int]:
    """Those of 32 bits that a table of a whole fragment covers: each starts where the one before ends, or later."""
    slots: list[int] = []
    for place in np.unique(table).tolist():
        slots += [place] if not slots or place >= slots[-1] + 128 else []
    return slots
