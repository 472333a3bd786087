"""The debugger's stops at a source line or a barrier. Each warp is held at the stop until no other can get further."""

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.targets import WARP_SIZE
from workbench.emulator.ptx.resident import Resident
from workbench.emulator.ptx.source import SourceMap
from workbench.emulator.sanitizer.watch import Lines, Stepper


class Stops:
    def __init__(self, stepper: Stepper, source: SourceMap, resident: Resident) -> None:
        self._stepper, self._source, self._resident = stepper, source, resident
        self._points = [
            (tuple(line for line in source.lines(point.instruction) if line.number in point.begins), point.barrier)
            for point in resident.program.stops
        ]
        self._armed = np.zeros(len(self._points), np.uint8)
        resident.cluster["stops"], resident.cluster["stepped_block"] = self._armed.ctypes.data, stepper.block

    def arm(self) -> None:
        """Enables the stops that the user has asked for."""
        while True:
            self._armed[:] = [self._stepper.stops_at(*point) for point in self._points]
            if self._armed.any() or not self._stepper.ask_again():
                return

    def pause_if_held(self) -> bool:
        warps = self._resident.warps
        held = np.flatnonzero(warps["held"])
        if len(held):
            self._stepper.pause(_PausedBlock(self._resident, self._source, int(held[0])))
            warps["released"][held], warps["held"] = warps["held_at"][held], 0
        return bool(len(held))


class _PausedBlock:
    def __init__(self, resident: Resident, source: SourceMap, warp: int) -> None:
        self._resident, self._source, self._rank = resident, source, warp // resident.warps_per_block
        program, first = resident.program, self._rank * resident.warps_per_block
        self._warps, held_at = slice(first, first + resident.warps_per_block), resident.warps["held_at"][warp]
        self.lines: Lines = source.lines(program.micro_ops[(held_at - program.words.ctypes.data) // 4].instruction)
        own = resident.warps[self._warps]
        self.active = self._per_thread(
            (own["held"] * (own["held_at"] == held_at))[:, None] >> np.arange(WARP_SIZE) & 1 > 0
        )

    def _per_thread(self, lanes: NDArray) -> NDArray:
        return lanes.ravel()[: self._resident.geometry.block.size].copy()

    def shared(self) -> dict[str, NDArray]:
        return {region.name: region.copy_of(0) for region in self._resident.shared_regions(self._source, self._rank)}

    def tensor_memory(self) -> NDArray | None:
        return next((region.copy_of(0).T for region in self._resident.tensor_regions(self._rank)), None)

    def values(self, line: int | None) -> dict[str, NDArray]:
        """The registers that a line writes, or all registers, in the order in which the program writes them."""
        return {
            result.name: self._per_thread(self._resident.lanes(result.slot, result.dtype)[self._warps])
            for result in self._resident.program.details().results
            if line is None or line in (x.number for x in self._source.lines(result.instruction))
        }
