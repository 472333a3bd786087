"""Gives the loads from shared memory a fast path, in a program that nothing watches.

An unrolled loop loads through one base register many times, with arithmetic in between. Such loads are brought
together, so that one micro-op can check and make them all.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.emulator.ptx.micro_ops import CodeLabel, Listing, MicroOp
from workbench.emulator.ptx.vm import memory
from workbench.emulator.ptx.vm import state as s

_Load = tuple[MicroOp, MicroOp]  # its `locate`, and the load itself


def with_shortcuts(code: Listing) -> Listing:
    steps: list[MicroOp | CodeLabel | list[_Load]] = []
    # The groups that later loads may still join, each with the position of its first load.
    open_groups: dict[Any, tuple[int, list[_Load]]] = {}
    used_at, written_at = dict[int, int](), dict[int, int]()  # the latest position for each register
    for position, item in enumerate(code):
        if isinstance(item, MicroOp) and item.effects.action == "load" and _is_plain(item, locate := steps[-1]):
            assert isinstance(locate, MicroOp)
            steps.pop()
            base, displacement = locate.operands.base, locate.operands.displacement
            key = base, item.guard, locate.handler.variant, item.handler.variant, displacement % item.effects.size
            start, group = open_groups.get(key, (0, []))
            hazards = [
                *(written_at.get(x, -1) for x in (base, item.guard & ~1)),
                *(used_at.get(x, -1) for x in item.writes),
            ]
            if not group or max(hazards) >= start:
                open_groups[key] = position, (group := [])
                steps.append(group)
            group.append((locate, item))
        else:
            steps.append(item)
            if not isinstance(item, MicroOp) or item.effects.action not in ("compute", "locate"):
                open_groups.clear()
        if isinstance(item, MicroOp) and open_groups:
            written_at |= dict.fromkeys(item.writes, position)
            used_at |= dict.fromkeys([*item.reads, *item.writes, item.guard & ~1], position)
    return [item for step in steps for item in (_behind_shortcut(step) if isinstance(step, list) else [step])]


def _is_plain(load: MicroOp, locate: Any) -> bool:
    is_located = isinstance(locate, MicroOp) and locate.effects.action == "locate"
    return is_located and load.effects.space == s.IN_SHARED and load.effects.order == "weak"


def _behind_shortcut(loads: list[_Load]) -> Iterator[MicroOp | CodeLabel]:
    (locate, load), done = loads[0], CodeLabel()
    displacements = [each.operands.displacement for each, _ in loads]
    lowest, values = min(displacements), [slot for _, each in loads for slot in each.operands.values]
    steps = [displacement - lowest for displacement in displacements]
    if (reach := max(steps) + load.effects.size) < 2**s.RANK_SHIFT:
        handler = memory.load_shared(locate.handler.variant[1], *load.handler.variant[:3])
        operands = handler.operands.make(done, locate.operands.base, steps, values, lowest, reach, len(loads))
        yield replace(load, handler=handler, operands=operands)
    yield from (op for pair in loads for op in pair)
    yield done
