"""Finds the micro-ops that decide a kernel's addresses and branches. A recording runs those, and skips the rest.

This is a backward slice. It leaves out most floating-point arithmetic, and the loads and stores that only serve it.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from workbench.emulator.graphs import closure
from workbench.emulator.ptx.micro_ops import MicroOp
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Action

_PRODUCTS: set[Action] = {"mma", "wgmma"}
_ON_MEMORY: set[Action] = {"load", "store", "atomic", "move_matrices", "move_fragment", "copy"}
_ONLY_DATA: set[Action] = {"compute", "permute", "python", *_PRODUCTS, *_ON_MEMORY}
_ON_CHIP = s.IN_SHARED, s.IN_LOCAL


class Slice(NamedTuple):
    kept: set[MicroOp]
    needed: set[MicroOp]  # those of `kept` whose data matters; the others are there for their control
    steering: set[MicroOp]  # A load among these must see the values of the caller's array.


def _spaces(space: int) -> Sequence[int]:
    return (s.IN_GLOBAL, *_ON_CHIP) if space == s.GENERIC else [s.IN_SHARED if space == s.IN_CLUSTER else space]


def _spaces_read(op: MicroOp) -> Sequence[int]:
    """The spaces from which it reads what the kernel may have written."""
    effects = op.effects
    if effects.action in ("copy", "bulk_copy"):
        return _spaces(effects.source_space)
    may_change = effects.pipe != "constant" and effects.proxy != "non-coherent"
    return _spaces(effects.space) if effects.reads and may_change and effects.action in _ON_MEMORY else ()


def _is_always_kept(op: MicroOp) -> bool:
    """A trap must end its thread, but printf and its like only read."""
    return op.effects.action not in _ONLY_DATA or (op.effects.action == "python" and not op.effects.reads)


def slice_of(ops: Sequence[MicroOp]) -> Slice:
    # A node is a micro-op, a register, or a state space in a tuple. Instructions share their temporaries, so a register
    # that an instruction has already written stands for those writes alone.
    sources: dict[object, list[object]] = defaultdict(list)
    roots: list[object] = []
    for _, instruction in itertools.groupby(ops, lambda op: id(op.instruction)):
        own: dict[int, list[object]] = {}
        for op in instruction:
            guard = [op.guard & ~1] * bool(op.guard)
            deciding = [*guard, *op.having(["address", "condition", "control"])]
            deciding += [op.operands.stride] if op.effects.action == "move_fragment" else []
            if op.effects.action not in ("compute", *_PRODUCTS):
                roots += [source for slot in deciding for source in own.get(slot, [slot])]
            sources[op] += [source for slot in (*guard, *op.reads) for source in own.get(slot, [slot])]
            sources[op] += [(space,) for space in _spaces_read(op)]
            for slot in op.writes:
                sources[slot].append(op)
                own.setdefault(slot, []).append(op)
            if op.effects.writes and op.effects.action in (*_ON_MEMORY, "bulk_copy"):
                for space in _spaces(op.effects.space):
                    sources[space,].append(op)

    def reached(seeds: Iterable[object], spaces: Collection[int]) -> set[object]:
        """Memory is followed as a whole space. Products are slow, and seldom decide more than a rare case's branch."""

        def follows(node: object) -> bool:
            if isinstance(node, MicroOp):
                return node.effects.action not in _PRODUCTS
            return not isinstance(node, tuple) or node[0] in spaces

        return closure(seeds, lambda node: filter(follows, sources.get(node, ())))

    steering = reached(reached(roots, ()), _ON_CHIP)
    # A tensor copy reads its map, which the kernel may have built in global memory.
    maps = [(s.IN_GLOBAL,)] * any(op.instruction.opcode.startswith("tensormap") for op in ops)
    needed = {op for op in reached([*steering, *maps], (*_ON_CHIP, s.IN_GLOBAL)) if isinstance(op, MicroOp)}
    return Slice(needed | {*filter(_is_always_kept, ops)}, needed, {op for op in ops if op in steering})
