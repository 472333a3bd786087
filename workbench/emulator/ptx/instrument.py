"""Inserts watchers among a program's micro-ops, for the sanitizer, the counters, the trace and the debugger.

What is watched follows from the roles of each micro-op's operands and from its effects. A launch that watches nothing
runs a program without any watchers.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, get_args

from workbench.core.dtypes import U64, DType, bits_type
from workbench.core.layouts import round_up
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.graphs import closure
from workbench.emulator.ptx.bounds import bounds_of_accesses
from workbench.emulator.ptx.dataflow import MOVES, Uses, read_unset, unfenced_wgmmas, zeroed_for_masks
from workbench.emulator.ptx.micro_ops import CodeLabel, Listing, MicroOp, Slot
from workbench.emulator.ptx.program import StopPoint
from workbench.emulator.ptx.scope import ProgramBuilder
from workbench.emulator.ptx.syntax import Instruction
from workbench.emulator.ptx.variants import Variant
from workbench.emulator.ptx.vm import memory
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Action, Role
from workbench.emulator.ptx.vm.handlers import Handler
from workbench.emulator.ptx.watchers import accesses, ordering, registers, rules, tensor_cores, tensor_memory
from workbench.emulator.ptx.watchers.bulk import bulk_watcher
from workbench.emulator.sanitizer.events import state as m

# Operations that only pick and move bits. The number says how many of their first operands supply the bits.
_ROUTING = {"cvt": 1, "pack": 4, "and": 2, "or": 2, "shl": 1, "shr": 1, "bfe": 1, "bfi": 2, "selp": 2, "brev": 1}
_ROUTING |= {"prmt": 2, "shf": 2, "szext": 1, **{f"unpack{part}": 1 for part in range(4)}}
_BYTEWISE = ("mov", "xor", "not", "lop3")  # Each byte of the result depends only on the same byte of the operands.

# The operands that must be defined, and the use that a report names.
_USES: dict[Role, int] = {"address": m.TO_ADDRESS, "condition": m.TO_BRANCH}
_USES |= {"control": m.TO_OPERAND, "atomic operand": m.TO_ATOMIC}
_RELEASES, _ACQUIRES = ("release", "acq_rel", "sc"), ("acquire", "acq_rel", "sc")
_BARRIERS: set[Action] = {"barrier", "cluster_barrier"}
# None of the registers of these micro-ops may hold the result of a wgmma that is still in flight.
_NEED_LANDED: set[Action] = {"store", "atomic", "shuffle", "move_matrices", "move_fragment", "mma"}


def _routing(meaning: Meaning) -> int:
    """The number of operands that supply bits, if the operation only picks and moves them, and otherwise 0."""
    name = meaning.operation
    return _ROUTING.get(name.partition(".")[0] if name.startswith(("prmt", "shf.", "szext")) else name, 0)


def _copies(meaning: Meaning) -> bool:
    return meaning.operation.startswith((*MOVES, "selp"))


class Instrumenter:
    def __init__(self, code: Listing, variant: Variant, builder: ProgramBuilder) -> None:
        self._code, self._variant, self._uses = code, variant, Uses(code, builder.reads, builder.results)
        self._entry = builder.frames[builder.entry]
        self.sites: list[Instruction] = []
        self.stops: list[StopPoint] = []
        self._site_numbers: dict[Hashable, int] = {}
        ops = [op for op in code if isinstance(op, MicroOp)]
        self._barriers = {id(op.instruction) for op in ops if op.effects.action in _BARRIERS}
        has_wgmmas = any(op.effects.action == "wgmma" for op in ops)
        self._has_bulk = "bulk" in builder.features
        self._has_visits = "peers" in builder.features or any(op.effects.completion == "mbarrier" for op in ops)
        self._exits_matter = bool(self._barriers) or "seats" in builder.features or self._has_visits or has_wgmmas
        self._bounds = bounds_of_accesses(self._entry) if variant.check else {}
        self._unfenced = unfenced_wgmmas(self._entry.code) if variant.strict and has_wgmmas else set()
        self._masked = zeroed_for_masks(code) if variant.strict and variant.triton else {}
        self._lingering = 0  # the size of an st.async, until the arrival that completes it
        self._multiply_adds = Counter[int]()  # by the id of an instruction
        for op in ops if variant.counts else ():
            self._multiply_adds[id(op.instruction)] += op.effects.multiply_adds

        self._unset = read_unset(self._entry.code, builder.reads, builder.results) if variant.check else []
        self._tainted, in_flight, self._from_cells = self._follow_values(ops if variant.check else [])
        # The register that lists a warp's unfinished accesses to tensor memory, and whether a load may be among them.
        self._unfinished = builder.own_slot("unfinished", U64) if "tensor memory" in builder.features else s.SINK
        self._may_be_loading = True
        # The register file is followed by its marks, and then by the flight words.
        register_bytes = round_up(builder.register_bytes, 64)
        self.shadow = register_bytes * variant.check
        self._flights = {slot: 2 * self.shadow + 8 * number for number, slot in enumerate(in_flight)}
        self.register_bytes = register_bytes + self.shadow + 8 * len(in_flight)
        self._op: MicroOp  # the micro-op being instrumented
        self._counted: int | None = None

    def _follow_values(self, ops: list[MicroOp]) -> tuple[set[int], set[int], set[int]]:
        """Returns the registers that may hold an undefined value, a wgmma's result, and a value from tensor memory."""
        flows, copies = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        undefined: list[int] = [register.slot for register in self._unset]
        accumulators, loaded = [], []
        for op in ops:
            if op.effects.action == "compute":
                result, *sources = op.operands
                is_copy = _copies(*op.handler.variant)
                for source in set(sources):
                    flows[source].append(result)
                    if is_copy:
                        copies[source].append(result)
            elif op.effects.action != "locate":
                undefined += set(op.writes).difference(op.having(["defined result"]))
                accumulators += op.having(["accumulator"]) if op.effects.completion != "immediate" else []
                loaded += op.writes if op.effects.action == "tensor_access" else []
        return closure(undefined, flows.get), closure(accumulators, copies.get), closure(loaded, copies.get)

    def instrumented(self, frame_bytes: int) -> Listing:
        """The code with its watchers. `frame_bytes` is the size of a thread's stack frames."""
        result: Listing = []
        instruction, guard_checked, lines = None, False, set[int]()
        for place, item in enumerate(self._code):
            if isinstance(item, CodeLabel):
                result.append(item)
                lines.clear()
                self._may_be_loading = True
                if item is self._entry.start:
                    self._op = next(op for op in self._code[place:] if isinstance(op, MicroOp))  # It has no guard.
                    result += self._at_start(frame_bytes)
                continue
            self._op, action = item, item.effects.action
            if item.instruction is not instruction:
                instruction, guard_checked = item.instruction, False
                result += self._before_instruction(lines)
            if item.guard and not guard_checked:
                guard_checked = True
                result += self._require(m.TO_BRANCH, Slot(item.guard & ~1, 1), guarded=False)
            if self._from_cells and self._may_be_loading:
                result += self._finish_loads_if_used(item)
            if self._variant.check and action != "compute":
                result += self._check_operands(item)
            result += RULES[action](self, item, *item.handler.variant)
            if item.effects.leaves or action in _BARRIERS:
                lines.clear()
        return result

    # Helpers that make watchers for the micro-op being instrumented.

    @property
    def _site(self) -> int:
        return self._site_of(self._op.instruction)

    def _site_of(self, instruction: Instruction) -> int:
        """The number of an instruction's source line, or of its line in the PTX if it has none."""
        location = instruction.location
        line = location if location and location.line else instruction.line
        if line not in self._site_numbers:
            self._site_numbers[line] = len(self.sites)
            self.sites.append(instruction)
        return self._site_numbers[line]

    def _watcher(self, handler: Handler, *, guarded: bool = True, **operands: Any) -> MicroOp:
        if "site" in handler.operands.make._fields and "site" not in operands:
            operands["site"] = self._site
        named, guard = handler.operands.make(**operands), self._op.guard if guarded else 0
        return MicroOp(handler, named, handler.effects, self._op.instruction, guard)

    def _checker(self, family: Callable[[], Handler], **operands: Any) -> list[MicroOp]:
        """A watcher that only the sanitizer needs. Without it, the handler is not even compiled."""
        return [self._watcher(family(), **operands)] if self._variant.check else []

    def _require(self, use: int, slot: Slot, **options: Any) -> list[MicroOp]:
        if slot not in self._tainted:
            return []
        lanes = self._op.effects.lanes if use == m.TO_ADDRESS else 0
        return self._checker(registers.require, use=use, register=slot, size=slot.size, lanes=lanes, **options)

    def _propagate(
        self, result: Slot, sources: Sequence[Slot] = (), parts: int = 1, data_count: int = 0
    ) -> list[MicroOp]:
        if result not in self._tainted:
            return []
        sizes = [source.size for source in sources]
        operands = {"count": len(sizes), "sources": sources, "sizes": sizes, "data_count": data_count}
        return self._checker(registers.propagate, result=result, size=result.size, parts=parts, **operands)

    def _follow_flight(self, sources: Iterable[int], result: int = 0, *, copies: bool = False) -> list[MicroOp]:
        words, own = [self._flights[slot] for slot in self._flights.keys() & sources], self._flights.get(result, 0)
        if not words and not own:
            return []
        return self._checker(registers.follow_flight, result=own, copies=copies, count=len(words), sources=words)

    def _strictly(self, family: Callable[[], Handler], **operands: Any) -> list[MicroOp]:
        """A watcher that only the strict level needs."""
        return self._checker(family, **operands) if self._variant.strict else []

    def _fence(self, rows: int) -> list[MicroOp]:
        return self._checker(ordering.tell, event=m.FENCE, argument=rows) if rows else []

    def _fence_if_releasing(self) -> list[MicroOp]:
        effects = self._op.effects
        return self._fence(m.releasing_rows(effects.scope) * (effects.order in _RELEASES))

    def _watch_access(self, how: int, mover: Handler | None) -> MicroOp:
        """Makes the watcher of a load or store. `mover` is the handler that moves the access's marks."""
        effects, address = self._op.effects, mover.code.address if mover else 0
        how |= m.WRITE * effects.writes | self._replicated()
        return self._watcher(accesses.watch_access(), how=how, size=effects.size, lanes=effects.lanes, mover=address)

    def _replicated(self) -> int:
        """Triton replicates small tensors across threads. All of those threads load, and a guard lets one store."""
        return m.REPLICATED * (self._variant.triton and (not self._op.effects.writes or bool(self._op.guard)))

    def _strength(self) -> int:
        """The access flags for a load's or a store's memory order."""
        order = self._op.effects.order
        return 0 if order == "weak" else m.SIGNALS | self._reach() | (m.VOLATILE if order == "volatile" else m.STRONG)

    def _reach(self) -> int:
        """The access flags for what only the strict level tells apart: a strong access's scope, and an acquire."""
        effects = self._op.effects
        scope = {"cta": m.IN_BLOCK, "cluster": m.IN_CLUSTER}.get(effects.scope or "gpu", 0)
        return (scope | m.ACQUIRES * (effects.order in _ACQUIRES)) * self._variant.strict

    def _shortfall(self) -> int:
        """Why an arrival may release nothing, at the strict level."""
        effects = self._op.effects
        cause = m.RELAXED_ARRIVAL if effects.order == "relaxed" else m.NARROW_ARRIVAL * (effects.scope == "cta")
        return cause * self._variant.strict

    def _marks(self, slot: Slot) -> Slot:
        return Slot(slot + self.shadow if self.shadow else s.SINK, slot.size)

    # Watchers that do not depend on the kind of micro-op.

    def _at_start(self, frame_bytes: int) -> Iterator[MicroOp]:
        yield self._watcher(ordering.begin(), register_bytes=self.register_bytes, frame_bytes=frame_bytes)
        if unset := [register.slot for register in self._unset]:
            sites, sizes = [self._site_of(x.instruction) for x in self._unset], [slot.size for slot in unset]
            yield self._watcher(
                registers.mark_unset(), origin=m.UNSET, count=len(unset), unset=unset, sizes=sizes, sites=sites
            )

    def _before_instruction(self, lines: set[int]) -> Iterator[MicroOp]:
        """Adds a debugger's stop and the count of instructions. `lines` holds those begun in this straight run."""
        instruction = self._op.instruction
        if instruction.implicit:
            return
        if self._variant.step:
            location, own = instruction.location, set[int]()
            while location:
                own, location = own | {location.line}, location.inlined_at
            begins, barrier = frozenset((own - {0} or {instruction.line}) - lines), id(instruction) in self._barriers
            lines |= begins
            if begins or barrier:
                yield self._watcher(ordering.stop_point(), guarded=False, number=len(self.stops))
                self.stops.append(StopPoint(instruction, begins, barrier))
        if self._variant.counts:
            # An instruction that the compiler puts on line 0 counts with the line before it.
            if not instruction.location or instruction.location.line or self._counted is None:
                self._counted = self._site
            multiply_adds = self._multiply_adds[id(instruction)]
            yield self._watcher(ordering.tally(), guarded=False, site=self._counted, multiply_adds=multiply_adds)

    def _finish_loads_if_used(self, op: MicroOp) -> Iterator[MicroOp]:
        """CuTe's kernels have no `tcgen05.wait::ld`, and rely on a register's use to wait for its load."""
        if self._from_cells.intersection(op.reads) and not (
            op.effects.action == "compute" and _copies(*op.handler.variant)
        ):
            self._may_be_loading = False
            yield self._watcher(
                tensor_memory.finish_cells(), guarded=False, stores=False, unfinished=self._unfinished, is_wait=False
            )

    def _as_tensor_cores(self, *ops: MicroOp, commits: bool = False) -> list[MicroOp]:
        begin, end = (self._checker(tensor_memory.act_as_cores, begins=x, commits=commits) for x in (True, False))
        return [*begin, *ops, *end]

    def _check_operands(self, op: MicroOp) -> Iterator[MicroOp]:
        """Adds the checks that follow from the roles of the operands."""
        if self._flights and op.effects.action in _NEED_LANDED:
            yield from self._follow_flight([*op.reads, *op.writes])
        for role in dict.fromkeys(op.handler.operands.roles):
            if role in _USES or role == "defined result":
                for slot in dict.fromkeys(op.having([role])):
                    yield from self._require(_USES[role], slot) if role in _USES else self._propagate(slot)

    # The rules, one for each action. A rule takes the micro-op and its handler's variant, and returns the micro-op
    # with its watchers.

    def _on_other(self, op: MicroOp, *_: Any) -> Iterable[MicroOp]:
        return [op]

    def _on_compute(self, op: MicroOp, meaning: Meaning) -> Iterator[MicroOp]:
        result, sources = op.operands.result, op.operands[1 : 1 + len(meaning.operands)]
        if self._flights:
            yield from self._follow_flight(sources, result, copies=_copies(meaning))
        if result in self._tainted:
            parts = result.size if meaning.operation in _BYTEWISE else 2 if meaning.operation.endswith(".x2") else 1
            data_count = _routing(meaning)
            yield from self._propagate(result, sources, registers.ROUTED if data_count else parts, data_count)
        yield op

    def _on_permute(self, op: MicroOp) -> Iterable[MicroOp]:
        return [*self._checker(registers.move_marks), op]

    def _on_locate(self, op: MicroOp, *_: Any) -> Iterator[MicroOp]:
        if self._variant.forgives and not op.operands.write:
            op.operands = op.operands._replace(forgives=True)
        if masked := self._masked.get(id(op.instruction)):
            tables: dict[str, Any] = {
                "unset": masked,
                "sizes": [x.size for x in masked],
                "sites": [self._site] * len(masked),
            }
            yield self._watcher(registers.mark_unset(), guarded=False, origin=m.NO_OTHER, count=len(masked), **tables)
        yield op
        if (bounds := self._bounds.get(id(op.instruction))) and op.operands.base.size == 8:
            access = {name: getattr(op.operands, name) for name in ("base", "displacement", "size")}
            yield self._watcher(rules.stay_within(), **access, **bounds._asdict())

    def _on_load(self, op: MicroOp, element: DType, register: DType, count: int, polls: bool) -> Iterable[MicroOp]:
        how = self._strength() | m.UNSEEN * (op.effects.pipe == "constant")
        if self._uses.is_first_guess(op) or (how & m.VOLATILE and self._uses.polls(op.instruction)):
            how |= m.STRONG | m.POLLS
        how |= m.NON_COHERENT * (op.effects.proxy == "non-coherent")
        mover = memory.load(bits_type(element), register, count, polls) if self._variant.check else None
        return [self._watch_access(how, mover), op]

    def _on_store(self, op: MicroOp, *_: Any) -> Iterable[MicroOp]:
        how = self._strength()
        how |= m.STRONG * bool(how)
        if op.effects.completion == "mbarrier":  # st.async
            how |= m.LINGERS if self._variant.strict else m.PROXIED
            self._lingering = op.effects.size * self._variant.strict
        return [*self._fence_if_releasing(), self._watch_access(how, op.handler), op]

    def _on_move_matrices(self, op: MicroOp, *_: Any) -> Iterable[MicroOp]:
        return [self._watch_access(m.MATRIX, op.handler), op]

    def _on_atomic(self, op: MicroOp, *_: Meaning) -> Iterator[MicroOp]:
        effects, old = op.effects, op.operands.old
        if op.operands.element:  # The watcher of a vector's first element has covered all of it.
            yield from self._propagate(old)
        else:
            on_floats = effects.dtype is not None and effects.dtype.kind not in "iu"
            how = m.atomic(used=self._uses.is_used(op.instruction), on_floats=on_floats)
            how |= m.OBSERVES * (effects.order == "acquire") | self._replicated() | self._reach()
            yield from self._fence_if_releasing() if how & m.SIGNALS else ()
            result = {"old": old, "old_size": old.size, "exchanges": effects.operation == "exch"}
            yield self._watcher(accesses.watch_atomic(), how=how, size=effects.size, **result)
        yield op

    def _on_copy(self, op: MicroOp) -> Iterator[MicroOp]:
        op.operands = op.operands._replace(forgives=self._variant.forgives, site=self._site)
        yield from self._strictly(rules.limit_source, present=op.operands.present, size=op.operands.size)
        yield from self._checker(accesses.watch_ending_copies, when=accesses.AT_ISSUE, groups_left=-1)
        yield op
        yield self._watcher(accesses.watch_issued_copies())

    def _on_bulk_copy(self, op: MicroOp) -> Iterable[MicroOp]:
        op.operands = op.operands._replace(watcher=bulk_watcher().address, site=self._site)
        return [op]

    def _on_commit(self, op: MicroOp) -> Iterator[MicroOp]:
        yield op
        if op.effects.completion == "wgmma group":
            yield from self._checker(ordering.tell, event=m.COMMIT_GROUP, argument=0)

    def _on_wait(self, op: MicroOp) -> Iterable[MicroOp]:
        if op.effects.pipe == "tma":
            op.operands = op.operands._replace(watcher=bulk_watcher().address if self._has_bulk else 0)
            return [op]
        if op.effects.completion in ("tcgen05 loads", "tcgen05 stores"):
            stores = op.effects.completion == "tcgen05 stores"
            return [
                op,
                *self._checker(tensor_memory.finish_cells, stores=stores, unfinished=self._unfinished, is_wait=1),
            ]
        completion, groups_left = op.effects.completion, op.operands.groups_left
        if completion == "wgmma group":
            return [op, *self._checker(ordering.tell, event=m.WAIT_GROUP, argument=groups_left)]
        when = accesses.AT_SIGNAL if completion == "mbarrier" else accesses.AT_WAIT
        return [*self._checker(accesses.watch_ending_copies, when=when, groups_left=groups_left), op]

    def _on_move_fragment(self, op: MicroOp, *_: Any) -> Iterable[MicroOp]:
        how = m.BYTES_ONLY | (m.WRITE | m.MARKED) * op.effects.writes
        return [self._watcher(tensor_cores.watch_fragment(), how=how, size=op.effects.size), op]

    def _on_mma(self, op: MicroOp, operand: DType, accumulator: DType) -> Iterable[MicroOp]:
        sizes = {"operand_size": operand.itemsize, "accumulator_size": accumulator.itemsize}
        return [*self._checker(tensor_cores.watch_multiply, **sizes), op]

    def _on_wgmma(self, op: MicroOp, operand: DType, accumulator: DType) -> Iterator[MicroOp]:
        yield from self._follow_flight(op.having(["data"]))
        yield from self._checker(rules.report, finding=m.NO_WGMMA_FENCE) if op in self._unfenced else ()
        words = [self._flights[slot] for slot in op.writes] if self._flights else []
        sizes: dict[str, Any] = {"operand_size": operand.itemsize, "accumulator_size": accumulator.itemsize}
        yield self._watcher(tensor_cores.watch_described_multiply(), count=len(words), flights=words, **sizes)
        yield op

    def _on_tensor_allocation(self, op: MicroOp) -> Iterable[MicroOp]:
        frees, place = op.effects.operation == "dealloc", {"address": op.operands.address, "count": op.operands.count}
        needs_peer = self._variant.strict and op.operands.blocks == 2 and not frees
        watchers = self._checker(tensor_memory.watch_allocation, frees=frees, needs_peer=needs_peer, **place)
        return [*watchers, op] if frees else [op, *watchers]

    def _on_tensor_access(self, op: MicroOp, stores: bool) -> Iterable[MicroOp]:
        self._may_be_loading = True
        return [self._watcher(tensor_memory.watch_cells(), stores=stores, unfinished=self._unfinished), op]

    def _on_tensor_copy(self, op: MicroOp) -> Iterable[MicroOp]:
        return self._as_tensor_cores(self._watcher(tensor_memory.watch_copy_to_cells()), op)

    def _on_tensor_product(self, op: MicroOp, operand: DType) -> Iterable[MicroOp]:
        return self._as_tensor_cores(self._watcher(tensor_memory.watch_product(), size=operand.itemsize), op)

    def _on_fence(self, op: MicroOp) -> Iterable[MicroOp]:
        effects = op.effects
        if effects.operation:  # griddepcontrol
            event = m.WAIT_FOR_LAUNCH if effects.operation == "wait" else m.LAUNCH_DEPENDENTS
            return self._checker(ordering.tell, event=event, argument=m.AFTER_WAIT)
        if effects.proxy == "async":
            in_global, in_shared = effects.space in (s.GENERIC, s.IN_GLOBAL), effects.space != s.IN_GLOBAL
            return self._fence(in_global << m.FOR_ASYNC_GLOBAL | in_shared << m.FOR_ASYNC_SHARED)
        if effects.proxy == "tensormap":
            return self._fence(1 << (m.FOR_MAPS if effects.order == "acquire" else m.MAPS_RELEASED))
        if effects.proxy == "alias" or effects.completion == "wgmma group":
            return [op]
        acquires = m.acquiring_rows(effects.scope) * (effects.order in _ACQUIRES and self._variant.strict)
        return self._fence(m.releasing_rows(effects.scope) * (effects.order in _RELEASES) | acquires)

    def _on_shuffle(self, op: MicroOp, source: Meaning) -> Iterable[MicroOp]:
        named = op.operands._asdict()
        operands: dict[str, Any] = {f"{name}_marks": self._marks(named[name]) for name in "dpabc"}
        operands |= {name: named[name] for name in ("members", "b", "c")}
        return [self._watcher(registers.watch_shuffle(source), check=self._variant.check, **operands), op]

    def _on_collective(self, op: MicroOp, *_: Any) -> Iterable[MicroOp]:
        named = op.operands._asdict()
        operands: dict[str, Any] = {f"{x}_marks": self._marks(named[x]) if x in named else s.SINK for x in "dpa"}
        operands |= {f"{x}_size": named[x].size if x in named else 0 for x in "dpa"}
        handler = registers.watch_collective("d" in named, "a" in named)
        return [self._watcher(handler, members=op.operands.members, **operands), op]

    def _on_barrier(self, op: MicroOp, waits: bool) -> Iterator[MicroOp]:
        operands = {
            "number": op.operands.number,
            "threads": op.operands.threads,
            "waits": waits,
            "aligned": op.effects.aligned,
        }
        yield self._watcher(ordering.watch_barrier(), passed=False, **operands)
        yield op
        yield from self._checker(ordering.watch_barrier, passed=True, **operands) if waits else ()

    def _on_cluster_barrier(self, op: MicroOp, waits: bool) -> Iterable[MicroOp]:
        watcher = self._watcher(ordering.watch_cluster_barrier(), passed=waits, cause=self._shortfall())
        return [op, watcher] if waits else [watcher, op]

    def _on_exit(self, op: MicroOp) -> Iterator[MicroOp]:
        yield from self._strictly(rules.end_bulk_stores) if self._has_bulk else ()
        yield from self._checker(ordering.watch_exit, has_visits=self._has_visits) if self._exits_matter else ()
        yield op

    def _on_mbarrier_init(self, op: MicroOp, _: bool) -> Iterable[MicroOp]:
        return [*self._strictly(ordering.watch_new_mbarrier), self._watch_access(m.UNSEEN, None), op]

    def _on_mbarrier_init_fence(self, op: MicroOp) -> Iterable[MicroOp]:
        return self._fence(self._variant.strict << m.INITIALISED)

    def _on_mbarrier_arrive(self, op: MicroOp) -> Iterator[MicroOp]:
        needs_seen, stored = bool(op.effects.operation) and self._variant.strict, self._lingering
        self._lingering = 0
        cause = self._shortfall()
        watcher = self._watcher(ordering.watch_mbarrier(), over=0, cause=cause, needs_seen=needs_seen, stored=stored)
        is_commit = op.effects.completion == "tcgen05 commit"
        yield from self._as_tensor_cores(watcher, op, commits=True) if is_commit else (watcher, op)
        if op.effects.operation == "noComplete":
            yield from self._strictly(rules.keep_phase, state=op.operands.state)

    def _on_mbarrier_test(self, op: MicroOp, _: bool) -> Iterable[MicroOp]:
        return [self._watcher(ordering.watch_mbarrier(), over=op.operands.over, cause=0, needs_seen=0, stored=0), op]

    def _on_python(self, op: MicroOp) -> Iterable[MicroOp]:
        op.site = self._site
        return [op]


# An action that has no rule fails here, on import.
RULES = {action: getattr(Instrumenter, f"_on_{action}") for action in get_args(Action)}
