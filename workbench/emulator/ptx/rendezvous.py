"""The rare meeting of lanes at two different shuffles or `__syncwarp`s, as on the two sides of a branch."""

import numpy as np

from workbench.core.dtypes import I32, U32
from workbench.core.targets import PLANE
from workbench.emulator.ptx.resident import Resident
from workbench.emulator.ptx.stop import lanes_in
from workbench.emulator.ptx.vm import state as s

_SLOT_BYTES = 8 * PLANE


def groups_by_pc(resident: Resident, warp: int, lanes: int) -> dict[int, int]:
    """The lowest pc comes first: those are the lanes that run."""
    groups: dict[int, int] = {}
    pcs = resident.lanes(s.PCS, I32)[warp].tolist()
    for lane in lanes_in(lanes):
        groups[pcs[lane]] = groups.get(pcs[lane], 0) | 1 << lane
    return dict(sorted(groups.items()))


def meet_across_instructions(resident: Resident) -> bool:
    """Runs each collective whose members all wait at instructions of its kind. Says whether there was one."""
    met = False
    for warp in np.flatnonzero(resident.warps["parked"]).tolist():
        kinds: dict[tuple[object, int], dict[int, int]] = {}  # by handler and members: the lanes at each pc
        for pc, mask in groups_by_pc(resident, warp, int(resident.warps["parked"][warp])).items():
            if (row := resident.program.rows[pc]).exchange:
                members = resident.lanes(int(row.operands[0]), U32)[warp]  # type: ignore[arg-type]
                for lane in lanes_in(mask):
                    groups = kinds.setdefault((row.handler, int(members[lane])), {})
                    groups[pc] = groups.get(pc, 0) | 1 << lane
        for (_, wanted), groups in kinds.items():
            if not wanted & resident.warps["live"][warp] & ~sum(groups.values()):
                _run_together(resident, warp, groups)
                met = True
    resident.cluster["wrote"] |= met
    return met


def _run_together(resident: Resident, warp: int, groups: dict[int, int]) -> None:
    """Gathers each lane's operands into registers of their own, runs the handler there, and hands out the results."""
    rows = resident.program.rows
    first = rows[next(iter(groups))]
    assert first.exchange
    types, results = first.exchange
    registers = np.zeros((len(types), _SLOT_BYTES), np.uint8)
    words = np.array(
        [*[0] * s.OPERANDS, *range(0, registers.size, _SLOT_BYTES), *first.operands[len(types) :]], np.int32
    )
    places = [
        (
            position,
            registers[position].view(dtype),
            resident.lanes(int(rows[pc].operands[position]), dtype)[warp],  # type: ignore[arg-type]
            list(lanes_in(mask)),
        )
        for pc, mask in groups.items()
        for position, dtype in enumerate(types)
    ]
    for _, gathered, own, lanes in places:
        gathered[lanes] = own[lanes]
    first.handler.from_python(
        int(resident.warp_addresses[warp]), words.ctypes.data, registers.ctypes.data, sum(groups.values())
    )
    for position, gathered, own, lanes in places:
        if 1 <= position <= results:
            own[lanes] = gathered[lanes]
    for pc, mask in groups.items():
        resident.lanes(s.PCS, I32)[warp, list(lanes_in(mask))] = pc + resident.program.words[pc + s.LENGTH]
    resident.warps["parked"][warp] &= ~sum(groups.values())
