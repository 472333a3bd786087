"""A warp as Python sees it after the native loop has stopped, to run an instruction in Python or to raise a fault."""

import functools
import sys
from dataclasses import dataclass

import numpy as np

from workbench.core.dtypes import DType, NDArray
from workbench.core.errors import FaultKind, KernelFault, Unavailable
from workbench.core.targets import WARP_SIZE
from workbench.emulator.machine import boxes
from workbench.emulator.machine.addresses import LOCAL, NUMBER_SHIFT, SHARED, host_bytes
from workbench.emulator.machine.faults import kernel_fault
from workbench.emulator.ptx.micro_ops import MicroOp
from workbench.emulator.ptx.resident import Resident
from workbench.emulator.ptx.source import SourceMap
from workbench.emulator.ptx.space import AddressSpace, describe_unmapped
from workbench.emulator.ptx.syntax import Instruction, as_signed
from workbench.emulator.ptx.vm import bulk, tensor_memory
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.memory import locate_for_python
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.batches import one_event
from workbench.emulator.sanitizer.monitor import Monitor
from workbench.emulator.sanitizer.watch import Lines


@dataclass
class LaunchContext:
    """What a stopped warp needs to know about its launch."""

    space: AddressSpace
    source: SourceMap
    monitor: Monitor | None = None
    prints: int = 0
    printed: int = 0  # The calls of printf that have been shown. A launch that starts again does not repeat them.


@functools.lru_cache(1024)
def lanes_in(mask: int) -> tuple[int, ...]:
    return tuple(lane for lane in range(WARP_SIZE) if mask >> lane & 1)


class StoppedWarp:
    def __init__(self, resident: Resident, context: LaunchContext, warp: int, pc: int, mask: int) -> None:
        self._resident, self._context, self._index = resident, context, warp
        self._warp = resident.warps[warp]
        self._pc, self.lanes = pc, lanes_in(mask)

    @property
    def micro_op(self) -> MicroOp:
        program = self._resident.program
        return program.in_python.get(self._pc) or program.micro_ops[self._pc]

    def serve(self) -> None:
        """Does what a handler has trapped for."""
        op = self._resident.program.in_python.get(self._pc)
        (op.in_python if op and op.in_python else StoppedWarp.review)(self)

    def same_warp(self, other: "StoppedWarp") -> bool:
        return self._resident is other._resident and self._index == other._index

    def register(self, slot: int, dtype: DType) -> NDArray:
        return self._resident.registers[self._index, slot : slot + WARP_SIZE * dtype.itemsize].view(dtype)

    def read(self, slot: int, dtype: DType, lane: int) -> int:
        """One lane's value of a register. The sanitizer reports it if it is undefined."""
        if self._warp["tainted"]:
            marks = self.register(slot + self._resident.program.shadow, dtype)[lane : lane + 1]
            if mark := int(marks.view(np.uint8).max()):
                self.tell(m.NOTE, m.UNDEFINED | m.TO_ADDRESS << 8, self.micro_op.site, lane, mark)
        return int(self.register(slot, dtype)[lane])

    def print(self, text: str) -> None:
        context = self._context
        context.prints += 1
        if context.monitor and context.monitor.held:
            context.monitor.held.printed = True
        if context.prints > context.printed:
            sys.stdout.write(text)
            context.printed = context.prints

    def memory(self, lane: int, address: int, size: int, alignment: int, space: int) -> NDArray:
        """Checks a load, and returns its bytes on the host."""
        warp = int(self._resident.warp_addresses[self._index])
        if not (host := locate_for_python(warp, lane, as_signed(address), size, alignment, space, False)):
            raise self.reported_fault()
        return host_bytes(host, size)

    # The monitor.

    def review(self) -> None:
        """Lets the monitor raise what native code has found."""
        if (monitor := self._context.monitor) and monitor.state["attention"]:
            monitor.review(lambda: self._bad_address(int(self._warp["stray_address"]))[1])
            # Python must then hear when the cluster ends.
            self._resident.cluster["pending"] |= monitor.held is not None

    def tell(self, what: int, a: int, b: int, c: int = 0, d: int = 0) -> None:
        if self._context.monitor:
            one_event(self._warp["watched"], what, a, b, c, d)
            self.review()

    # Messages.

    def unmodelled(self, what: str) -> Unavailable:
        return self._resident.program.module.syntax.refusal(self.micro_op.instruction, what)

    def fault(self, kind: FaultKind, what: str, lane: int, others: tuple[Instruction, ...] = ()) -> KernelFault:
        resident = self._resident
        lines = [line for each in (self.micro_op.instruction, *others) for line in self.source_lines(each)]
        thread = resident.geometry.block.unravel(int(self._warp["index"]) * WARP_SIZE + lane)
        return kernel_fault(kind, what, lines, resident.block_index(int(self._warp["rank"])), thread)

    def source_lines(self, instruction: Instruction) -> Lines:
        return self._context.source.lines(instruction)

    def reported_fault(self) -> KernelFault:
        """The fault that a handler recorded with `fail`."""
        fault, lane = int(self._warp["fault"]), int(self._warp["fault_lane"])
        if fault == s.BAD_ADDRESS:
            return self.fault(*self._bad_address(int(self._warp["fault_address"])), lane)
        if fault == s.BAD_BOX:
            return self._bad_box(int(self._warp["fault_address"]), int(self._warp["fault_width"]), lane)
        if fault == s.BAD_CELLS:
            kind, what = _BAD_CELLS[int(self._warp["fault_space"])]
            row, column = divmod(int(self._warp["fault_address"]), 2**16)
            said = {"count": self._warp["fault_width"], "quarter": self._warp["index"] % 4 * 32}
            return self.fault(kind, what.format(row=row, column=column, **said), lane)
        return self.fault(*_FAULTS[fault], lane)

    def _bad_box(self, address: int, why: int, lane: int) -> KernelFault:
        if why == boxes.UNMODELLED:
            raise self.unmodelled("tensor maps that interleave, skip elements, store padded ones or have this swizzle")
        box = host_bytes(address, boxes.BOX.itemsize).view(boxes.BOX)[0]
        axes = host_bytes(address + boxes.BOX.itemsize, box["axes"] * boxes.AXIS.itemsize).view(boxes.AXIS)
        kind, what = _BAD_BOXES[why]
        said = {"box": box, "corner": axes["corner"].tolist(), "operation": self.micro_op.effects.operation}
        return self.fault(kind, what.format(**said), lane)

    def _bad_address(self, address: int) -> tuple[FaultKind, str]:
        width = int(self._warp["fault_width"])
        space, write = divmod(int(self._warp["fault_space"]), 2)
        verb, number = "store to" if write else "load of", address >> NUMBER_SHIFT
        if space == s.IN_LOCAL or (space == s.GENERIC and number == LOCAL):
            return self._bad_local(verb, address - (number << NUMBER_SHIFT) * (space == s.GENERIC), width)
        if space in (s.IN_SHARED, s.IN_CLUSTER) or (space == s.GENERIC and number == SHARED):
            return self._bad_shared(verb, address % 2**32, width)
        if (mapped := self._context.space.nearest(address)) is None:
            place = describe_unmapped(address)
            return "out_of_bounds", f"{verb} {width} bytes at {address % 2**64:#x}, which is {place}."
        byte, region = address - mapped[0], mapped[1]
        if write and not region.host.flags.writeable:
            return "out_of_bounds", f"{verb} {region.name}, which is a read-only array."
        violation = region.violation(
            0, byte, width, width if self.micro_op.effects.action == "locate" else min(width, 16)
        )
        return violation.kind, f"{verb} {violation.reason}"

    def _bad_local(self, verb: str, offset: int, width: int) -> tuple[FaultKind, str]:
        program = self._resident.program
        if 0 <= offset <= program.local_bytes - width:
            return "misaligned", f"{verb} {width} bytes at byte {offset} of local memory, which is not aligned to them."
        if program.recursive and 0 <= offset - program.local_bytes + width < 2 * max(program.frame_sizes.values()):
            return "budget", f"the calls have used up a thread's {program.local_bytes:,} bytes of stack. Do they end?"
        what = f"{verb} byte {offset:,} of local memory, of which a thread has {program.local_bytes:,}."
        return "out_of_bounds", what

    def _bad_shared(self, verb: str, address: int, width: int) -> tuple[FaultKind, str]:
        rank, offset = divmod(address, 2**s.RANK_SHIFT)
        if rank >= len(self._resident.blocks):
            return "out_of_bounds", f"{verb} the shared address {address:#x}, which is in no block of this cluster."
        arrays = self._resident.shared_arrays
        array = min(
            arrays, key=lambda a: max(a.start - offset, offset - a.start - a.size + 1, 0) + 2**24 * (not a.size)
        )
        byte, layout = offset - array.start, self._context.source.shared_layout(array.name, array.size)
        what, size = f"{verb} {width} bytes at byte {byte:,} of {array.name}", f"{array.size:,} bytes"
        if layout and array.size:
            what = f"{verb} {width} bytes at {array.name}[{byte // layout.dtype.itemsize}]"
            size += f", as {layout}"
        if not 0 <= byte <= array.size - width:
            cure = "Check the index" + ", and the launch's shared_bytes" * (array is arrays[-1])
            return "out_of_bounds", f"{what}, but {array.name} has {size}. {cure}."
        if offset % min(width, 16) or rank in (0, self._warp["rank"]):
            return "misaligned", f"{what}, which is not aligned as this instruction needs. Use __align__."
        return "out_of_bounds", f"{what} in block {rank} of the cluster, which needs a .shared::cluster access."


_FAULTS: dict[int, tuple[FaultKind, str]] = {
    s.BAD_BARRIER: (
        "divergent_barrier",
        "a barrier needs a number from 0 to 15, the same in a whole warp, and a multiple of 32 threads.",
    ),
    s.BAD_MBARRIER: (
        "uninitialized",
        "this mbarrier is not initialised, or a count has left the range 0 to 2**20 - 1.",
    ),
    s.BAD_SIGNAL: ("uninitialized", "this copy's mbarrier is not initialised, or counts too many bytes."),
    s.COLUMNS_HELD: ("trap", "the block exits while it holds tensor memory. Free it with tcgen05.dealloc."),
    s.BAD_JUMP: ("out_of_bounds", "a jump or call goes to no label or function. Check the index or the pointer."),
}
_BAD_BOXES: dict[int, tuple[FaultKind, str]] = {
    boxes.NO_MAP: ("trap", "this copy has {box[axes]} coordinates, but no tensor map of that rank."),
    boxes.MISALIGNED: ("misaligned", "a box starts at {corner}, which is not a multiple of 16 bytes."),
    boxes.NEGATIVE_CORNER: (
        "out_of_bounds",
        "this tensor store's box starts at {corner}, but only a load's may start below 0. Clamp the corner.",
    ),
    boxes.TOO_LARGE: ("out_of_bounds", "a box of {box[size]:,} bytes does not fit in shared memory."),
    bulk.MAP_IN_LOCAL: (
        "trap",
        "this copy's tensor map is in local memory. Pass it as const __grid_constant__, and do not copy it.",
    ),
    bulk.MAP_IN_SHARED: (
        "trap",
        "this copy's tensor map is in shared memory. Copy it to global memory with tensormap.cp_fenceproxy.",
    ),
    bulk.ODD_SIZE: ("misaligned", "a bulk copy of {box[size]} bytes, which is not a multiple of 16."),
    bulk.BEYOND_ARRAY: ("out_of_bounds", "an access spans {box[reach]:,} bytes, far more than its array."),
    bulk.NO_REDUCTION: ("trap", "the GPU has no atomic {operation} on the elements of this copy."),
}
_BAD_CELLS: dict[int, tuple[FaultKind, str]] = {
    tensor_memory.NO_PEER: ("trap", "this instruction is for a pair of blocks. Launch with clusters of an even size."),
    tensor_memory.BAD_ROWS: (
        "out_of_bounds",
        "this access cannot start at row {row} of tensor memory. Check its address.",
    ),
    tensor_memory.OTHER_QUARTER: (
        "out_of_bounds",
        "this access is at row {row} of tensor memory, but this warp reaches only the 32 rows from {quarter} on. "
        "Add (warp % 4 * 32) << 16 to the address.",
    ),
    tensor_memory.NOT_ALLOCATED: (
        "out_of_bounds",
        "of the {count} columns of tensor memory from column {column} on, some are not allocated or are already freed.",
    ),
    tensor_memory.BAD_COUNT: ("trap", "tensor memory comes in a power of two from 32 to 512 columns, not {count}."),
    tensor_memory.RELINQUISHED: ("trap", "this block has given up its permit to allocate. Relinquish it later."),
    tensor_memory.NOT_UNIFORM: ("trap", "all 32 lanes of a warp must run this instruction, with the same operands."),
    tensor_memory.SCALES_DIFFER: (
        "trap",
        "this product's scales differ between the quarters of tensor memory. Give all four the same, as .warpx4 does.",
    ),
    tensor_memory.BAD_DESCRIPTOR: (
        "trap",
        "a shared-memory descriptor needs 1 in bits 46 to 48, 0 in bit 52, and 0, 1, 2, 4 or 6 from bit 61 on.",
    ),
}
