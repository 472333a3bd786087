"""A warp as Python sees it after the native loop has stopped, to run an instruction in Python or to raise a fault."""

import functools
import sys
from dataclasses import dataclass

import numpy as np

from workbench.core.dtypes import DType, NDArray
from workbench.core.errors import FaultKind, KernelFault, Unavailable
from workbench.core.targets import WARP_SIZE
from workbench.emulator.machine.addresses import LOCAL, NUMBER_SHIFT, SHARED, host_bytes
from workbench.emulator.machine.boxes import Copy, plain_copy
from workbench.emulator.machine.faults import kernel_fault
from workbench.emulator.machine.mbarriers import complete_bytes, phase_of
from workbench.emulator.ptx.micro_ops import MicroOp
from workbench.emulator.ptx.resident import Pending, Resident
from workbench.emulator.ptx.source import SourceMap
from workbench.emulator.ptx.space import AddressSpace, describe_unmapped
from workbench.emulator.ptx.syntax import Instruction, as_signed
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.memory import locate_for_python
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.batches import bulk_copy, one_event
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

    def memory(
        self, lane: int, address: int, size: int, alignment: int, space: int, *, write: bool = False, ends_only: int = 0
    ) -> NDArray:
        """Checks an access, and returns its bytes on the host.

        With `ends_only`, only that many bytes at each end are checked. They must be in the same array, and gaps between
        them do not count.
        """
        if not size:
            return np.empty(0, np.uint8)
        warp, signed = int(self._resident.warp_addresses[self._index]), as_signed(address)
        last = signed + size - ends_only
        host = locate_for_python(warp, lane, signed, ends_only or size, alignment, space, write)
        if host and ends_only and self._context.space.nearest(last) is not self._context.space.nearest(signed):
            raise self.fault("out_of_bounds", f"an access spans {size:,} bytes, far more than its array.", lane)
        if not host or (ends_only and not locate_for_python(warp, lane, last, ends_only, 1, space, write)):
            raise self.reported_fault()
        if write:
            self._resident.cluster["progress"] = 1
        return host_bytes(host, size)

    def start_bulk_copy(self, lane: int, copy: Copy, mbarrier: NDArray | None, tensor_map: NDArray | None) -> None:
        """Queues a copy, and tells the monitor of its start and later of its end.

        `tensor_map` holds the bytes of the copy's map, if the kernel can change them.
        """
        resident, effects, monitor = self._resident, self.micro_op.effects, self._context.monitor
        pieces, tensor_map = monitor and copy.pieces(), tensor_map if monitor else None
        how, is_stored = m.ASYNC_PROXY | (m.STRONG | m.ATOMIC) * bool(effects.operation), False
        by_signal = m.BY_SIGNAL * (mbarrier is not None)

        def finish(*, source_only: bool = False) -> None:
            nonlocal is_stored
            if pieces and is_stored:
                return self._tell_copy(lane, pieces, how | m.SETTLES)
            if pieces:
                self._tell_mbarrier(m.SIGNAL, mbarrier)
                self._tell_copy(lane, pieces, how | m.COMPLETES | by_signal | m.LINGERS * source_only)
                self._count_map_users(lane, tensor_map, -1, m.COMPLETES | by_signal)
            copy.carry_out()
            is_stored = True
            if mbarrier is not None and not complete_bytes(mbarrier.ctypes.data, copy.size):
                what = "this copy's mbarrier is not initialised, or counts too many bytes."
                raise self.fault("uninitialized", what, lane)

        if pieces:
            self._count_map_users(lane, tensor_map, 1, m.PENDING)
            self._tell_copy(lane, pieces, how | m.PENDING)
            # Whoever waits for the copy is also ordered after what came before it.
            self._tell_mbarrier(m.ARRIVE, mbarrier, 1 << lane, self.micro_op.site << 8)
        resident.cluster["pending"] = 1
        if mbarrier is None:
            return self._join_bulk_group(lane, finish)
        resident.when_idle.append(finish)
        if tensor_map is not None:
            self._join_for_map(lane, tensor_map)

    def _join_for_map(self, lane: int, tensor_map: NDArray) -> None:
        """A copy that signals an mbarrier joins a bulk group too, but only with the read of its tensor map."""
        queue, is_read = self._queue, False

        def finish(*, source_only: bool = False) -> None:
            nonlocal is_read
            if not is_read:
                self._tell_map(lane, tensor_map, m.COMPLETES)
            is_read = True

        if not (
            queue["source"][(queue["owner"] == WARP_SIZE + lane) & (queue["group"] == 0)] == tensor_map.ctypes.data
        ).any():
            self._join_bulk_group(lane, finish, tensor_map.ctypes.data)

    @property
    def _queue(self) -> NDArray:
        queue: NDArray = self._resident.queues[self._index][: self._warp["copy_count"]]
        return queue

    def _join_bulk_group(self, lane: int, finish: Pending, source: int = 0) -> None:
        resident = self._resident
        queue, count = resident.queues[self._index], int(self._warp["copy_count"])
        if count + WARP_SIZE >= len(queue):  # A `cp.async` cannot grow the queue, so leave room for one.
            queue = resident.queues[self._index] = np.resize(queue, 2 * (count + WARP_SIZE))
            self._warp["copies"] = queue.ctypes.data
        # Keys sort by lane and then by time, and lie above the host addresses of the queue's other copies.
        key = WARP_SIZE + lane << 57 | int(resident.cluster["steps"])
        queue[count], resident.bulk_copies[self._index][key] = (key, WARP_SIZE + lane, 0, source, 0, 0, 0), finish
        self._warp["copy_count"] = count + 1

    def finish_bulk_copies(self) -> None:
        """Carries out the copies that a wait has just taken out of the queue."""
        copies = self._resident.bulk_copies[self._index]
        for key in sorted(copies.keys() - self._queue["to"].tolist()):
            copies.pop(key)()

    def read_bulk_sources(self, groups_left: int) -> None:
        """Runs `wait_group.read` under a monitor. The copies stay in the queue, with `present` set, for a full wait."""
        queue, owners = self._queue, sum(1 << lane for lane in self.lanes) << WARP_SIZE
        covered = (np.uint64(owners) >> queue["owner"].astype(np.uint64) & 1 != 0) & (queue["group"] > groups_left)
        due = covered & (queue["present"] == 0)
        queue["present"][due] = 1
        for key in sorted(queue["to"][due].tolist()):
            self._resident.bulk_copies[self._index][key](source_only=True)

    def write(self, lane: int, target: NDArray, source: NDArray) -> None:
        """Copies bytes at once, and tells the monitor. They are not counted."""
        if self._context.monitor:
            self._tell_copy(lane, plain_copy(target, source).pieces(), m.UNSEEN)
        target[...] = source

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

    def _tell_mbarrier(self, what: int, mbarrier: NDArray | None, c: int = 0, d: int = 0) -> None:
        if mbarrier is not None:
            gate = m.mbarrier_gate(mbarrier.ctypes.data - self._resident.shared.ctypes.data)
            self.tell(what, gate, phase_of(int(mbarrier.view(np.int64)[0])), c, d)

    def _tell_copy(self, lane: int, pieces: tuple[NDArray, NDArray, int], how: int) -> None:
        bulk_copy(self._warp["watched"], lane, *pieces, how, self.micro_op.site)
        self.review()

    def _tell_map(self, lane: int, tensor_map: NDArray, how: int) -> None:
        _, sources, width = plain_copy(tensor_map, tensor_map).pieces()
        self._tell_copy(lane, (0 * sources, sources, width), how | m.ASYNC_PROXY | m.TENSOR_MAP | m.UNSEEN)

    def _count_map_users(self, lane: int, tensor_map: NDArray | None, change: int, how: int) -> None:
        """The shadow memory has one record for all of a lane's copies with a map, so only the last to end is told."""
        if tensor_map is not None:
            in_use, key = self._resident.maps_in_use, (self._index, lane, tensor_map.ctypes.data)
            in_use[key] += change
            if change > 0 or not in_use[key]:
                self._tell_map(lane, tensor_map, how)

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
        return self.fault(*_FAULTS[fault], lane)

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
        violation = region.violation(0, byte, width, None if width <= 16 else 16)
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
    s.BAD_JUMP: ("out_of_bounds", "a jump or call goes to no label or function. Check the index or the pointer."),
}
