"""Collectives whose lanes wait at different instructions, such as two `__syncwarp`s on the two sides of a branch.

PTX allows this, but it is rare, so the native loop parks such lanes and Python brings them together here.
"""

from dataclasses import replace

import numpy as np

from workbench.core.dtypes import I32, U32
from workbench.core.targets import WARP_SIZE
from workbench.emulator.ptx.micro_ops import Slot, encode
from workbench.emulator.ptx.resident import Resident
from workbench.emulator.ptx.stop import lanes_in
from workbench.emulator.ptx.vm import state as s

_SLOT_BYTES = 8 * WARP_SIZE


def groups_by_pc(resident: Resident, warp: int, lanes: int) -> dict[int, int]:
    """Splits a mask of a warp's lanes by their pcs. The lowest pc comes first, since those lanes run first."""
    groups: dict[int, int] = {}
    pcs = resident.lanes(s.PCS, I32)[warp].tolist()
    for lane in lanes_in(lanes):
        groups[pcs[lane]] = groups.get(pcs[lane], 0) | 1 << lane
    return dict(sorted(groups.items()))


def meet_across_instructions(resident: Resident) -> bool:
    """Runs each collective whose members all wait at instructions of the same kind. Returns whether there was one."""
    met = False
    for warp in np.flatnonzero(resident.warps["parked"]).tolist():
        kinds: dict[tuple[object, int], dict[int, int]] = {}  # by handler and members: the lanes at each pc
        for pc, mask in groups_by_pc(resident, warp, int(resident.warps["parked"][warp])).items():
            if (op := resident.program.micro_ops[pc]).effects.action in ("shuffle", "collective"):
                members = resident.lanes(op.operands.members, U32)[warp]
                for lane in lanes_in(mask):
                    groups = kinds.setdefault((op.handler, int(members[lane])), {})
                    groups[pc] = groups.get(pc, 0) | 1 << lane
        for (_, wanted), groups in kinds.items():
            if not wanted & resident.warps["live"][warp] & ~sum(groups.values()):
                _run_together(resident, warp, groups)
                met = True
    resident.cluster["wrote"] |= met
    return met


def _run_together(resident: Resident, warp: int, groups: dict[int, int]) -> None:
    """Gathers each lane's operands into one small register file, runs the handler there, and hands out the results."""
    ops = resident.program.micro_ops
    first, everyone = ops[next(iter(groups))], sum(groups.values())
    sizes = {name: value.size for name, value in first.operands._asdict().items() if isinstance(value, Slot)}
    registers = np.zeros((len(sizes), _SLOT_BYTES), np.uint8)
    gathered = {name: Slot(number * _SLOT_BYTES, size) for number, (name, size) in enumerate(sizes.items())}
    merged = replace(first, operands=first.operands._replace(**gathered))
    results = []
    for pc, mask in groups.items():
        lanes = list(lanes_in(mask))
        for name, slot in gathered.items():
            dtype = np.dtype(f"u{slot.size}")
            common = registers[slot // _SLOT_BYTES].view(dtype)
            own = resident.lanes(getattr(ops[pc].operands, name), dtype)[warp]
            common[lanes] = own[lanes]
            if slot in merged.writes:
                results.append((own, common, lanes))
        resident.lanes(s.PCS, I32)[warp, lanes] = pc + len(encode(ops[pc]))
    words = np.array(encode(merged), np.int64).astype(np.int32)
    address = int(resident.warp_addresses[warp])
    first.handler.code(address, words.ctypes.data, registers.ctypes.data, everyone)
    for own, common, lanes in results:
        own[lanes] = common[lanes]
    resident.warps["parked"][warp] &= ~everyone
