"""The registers, memory and barriers of one resident cluster, which the clusters of a launch use in turn.

In a launch without clusters, each block is a cluster of its own.
"""

import collections
from typing import Any

import numpy as np

from workbench.core import tensor_memory
from workbench.core.dtypes import I64, POISON, U32, DType, NDArray
from workbench.core.errors import Unavailable
from workbench.core.launch import Geometry
from workbench.core.layouts import Layout, ceil_div, round_up
from workbench.core.targets import WARP_SIZE, Target
from workbench.emulator.emulation import REVERSED, reordered
from workbench.emulator.machine.memory import Region
from workbench.emulator.ptx.program import Program
from workbench.emulator.ptx.scope import Fixed
from workbench.emulator.ptx.source import SourceMap
from workbench.emulator.ptx.special import SPECIAL_REGISTERS, ThreadPlace
from workbench.emulator.ptx.variables import SharedArray
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.bulk import RECORD_BYTES
from workbench.emulator.sanitizer.events.state import LANE_BYTES
from workbench.emulator.sanitizer.monitor import Monitor

MAX_RESIDENT_BYTES = 2**31  # for one cluster


def _aligned(shape: tuple[int, ...]) -> NDArray:
    size = int(np.prod(shape))
    raw = np.zeros(size + 64 + s.NEARBY_BYTES, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].reshape(shape)


def _addresses(array: NDArray) -> NDArray:
    """The address of each item along the first axis."""
    addresses: NDArray = array.ctypes.data + np.arange(len(array)) * array.strides[0]
    return addresses


class Resident:
    def __init__(self, program: Program, geometry: Geometry, target: Target) -> None:
        self.program, self.geometry = program, geometry
        blocks, self.warps_per_block = geometry.cluster_shape.size, ceil_div(geometry.block.size, WARP_SIZE)
        count = blocks * self.warps_per_block
        self.size = count * (2 * program.register_bytes + WARP_SIZE * program.local_bytes)
        if self.size > MAX_RESIDENT_BYTES:
            raise Unavailable(
                f"the registers and local memory of {blocks * geometry.block.size:,} threads take {self.size:,} bytes "
                f"in the emulator, which allows {MAX_RESIDENT_BYTES:,}. Use fewer threads or smaller local arrays."
            )
        self.shared_arrays = [
            *[SharedArray("the reserved shared memory", 0, s.RESERVED_SHARED)] * ("reserved" in program.features),
            *program.shared.static_arrays,
            SharedArray(program.shared.dynamic_name, program.shared.dynamic_start, geometry.shared_bytes),
        ]
        self.registers = _aligned((count, round_up(program.register_bytes, 64)))
        shared_end = max(array.start + array.size if array.size else 0 for array in self.shared_arrays)
        self.shared = _aligned((blocks, round_up(max(shared_end, s.RESERVED_SHARED), 64)))
        self.local = _aligned((count, WARP_SIZE * program.local_bytes))
        self._cells = _aligned((blocks, tensor_memory.BYTES * ("tensor memory" in program.features)))
        has_bulk = "bulk" in program.features
        self._queues = np.empty(
            (count, s.QUEUE_LENGTH if has_bulk else s.MAX_COPIES * ("copies" in program.features)), s.COPY
        )
        self._bulk = np.empty((s.MAX_BULK + 1) * RECORD_BYTES * has_bulk, np.uint8)  # with one spare record
        self._barriers = np.zeros((blocks, s.BARRIERS), s.BARRIER)
        self._pages = self._page_table()
        self.warps, self.blocks = np.zeros(count, s.WARP), np.zeros(blocks, s.BLOCK)
        self._cluster = np.zeros(1, s.CLUSTER)
        self.cluster: Any = self._cluster[0]
        self.address = self._cluster.ctypes.data
        self.warp_addresses = _addresses(self.warps)
        self._order = self.warp_addresses.copy()
        self._link()
        self._parameter_slots = [(fixed, slot) for fixed, slot in program.fixed.items() if fixed.source == "parameter"]
        ranks = np.arange(count)[:, None] // self.warps_per_block
        threads = np.arange(count * WARP_SIZE).reshape(count, WARP_SIZE) % (self.warps_per_block * WARP_SIZE)
        self._place = ThreadPlace(geometry, target, program.shared.static_bytes, ranks, threads)
        self.registers[...] = POISON
        for fixed, slot in program.fixed.items():
            if fixed.source != "parameter":
                dtype = np.dtype(f"u{fixed.size}")
                self.lanes(slot, dtype)[...] = np.asarray(self._value(fixed)).astype(dtype)
        self.registers[:, program.shadow or program.register_bytes :] = 0
        self._fresh_registers = self.registers.copy()

    def lanes(self, slot: int, dtype: DType) -> NDArray:
        """A view of one register, with a row for each warp."""
        return self.registers[:, slot : slot + WARP_SIZE * dtype.itemsize].view(dtype)

    def _value(self, fixed: Fixed) -> Any:
        key = fixed.key
        if fixed.source == "special":
            return SPECIAL_REGISTERS[key](self._place)
        if fixed.source == "shared":
            return self._place.rank << s.RANK_SHIFT | self.program.shared.starts[key]
        if fixed.source == "variable":
            return np.uint64(self.program.module.address(key))
        return np.uint64(self.program.frame_sizes[key] if fixed.source == "frame" else key)

    def _page_table(self) -> NDArray:
        pages = np.zeros(s.PAGES, s.PAGE)
        for array in reversed(self.shared_arrays):
            covered = pages[array.start >> s.PAGE_SHIFT : ceil_div(array.start + array.size, 1 << s.PAGE_SHIFT)]
            if array.size:  # Arrays without guard bytes between them may share a page.
                covered["start"], covered["stop"] = array.start, np.maximum(covered["stop"], array.start + array.size)
        return pages

    def _link(self) -> None:
        """Fills in the addresses and sizes by which native code finds everything."""
        warps, blocks, cluster, program = self.warps, self.blocks, self.cluster, self.program
        warps["rank"], warps["index"] = np.divmod(np.arange(len(warps)), self.warps_per_block)
        warps["registers"], warps["local"] = _addresses(self.registers), _addresses(self.local)
        warps["copies"], cluster["bulk"] = _addresses(self._queues), self._bulk.ctypes.data
        warps["block"], warps["cluster"] = _addresses(blocks)[warps["rank"]], self.address
        warps["pages"], warps["local_size"] = self._pages.ctypes.data, program.local_bytes
        blocks["warps"], blocks["barriers"] = self.warp_addresses[:: self.warps_per_block], _addresses(self._barriers)
        blocks["x"], blocks["y"], blocks["z"] = self.geometry.cluster_shape.unravel(np.arange(len(blocks)))
        cluster["code"], cluster["entry"] = program.words.ctypes.data, program.start
        cluster["order"] = self._order.ctypes.data
        cluster["blocks"], cluster["block_count"] = blocks.ctypes.data, len(blocks)
        cluster["warps_per_block"], cluster["threads"] = self.warps_per_block, self.geometry.block.size
        cluster["shared"], cluster["shared_size"] = self.shared.ctypes.data, self.shared.shape[1]
        cluster["tensor_memory"] = self._cells.ctypes.data if self._cells.size else 0

    def prepare(self, parameters: NDArray, regions: NDArray, queue: int, seed: int) -> None:
        """Resets it for a launch.

        Nothing from an earlier launch shows, even to a kernel that reads what it never wrote.
        """
        self.registers[...] = self._fresh_registers
        self.local[:, : WARP_SIZE * self.program.local_bytes * (not self.program.recursive)] = POISON
        for fixed, slot in self._parameter_slots:
            value = parameters[fixed.key : fixed.key + fixed.size].tobytes()
            self.registers[:, slot : slot + WARP_SIZE * fixed.size] = np.frombuffer(value * WARP_SIZE, np.uint8)
        self.warps["regions"], self.warps["region_count"] = regions.ctypes.data, len(regions)
        self._order[:] = reordered(self.warp_addresses, seed)
        cluster = self.cluster
        cluster["queue"], cluster["current"], cluster["pending"], cluster["progress"] = queue, -1, 0, 0
        cluster["most_cancels"] = 0 if seed == REVERSED else 2 + seed % 7

    def shared_regions(self, source: SourceMap, rank: int) -> list[Region]:
        regions, names = [], collections.Counter[str]()
        for name, start, size in self.shared_arrays:
            layout, host = source.shared_layout(name, size), self.shared[rank, start : start + size]
            names[name] += 1
            name += f"#{names[name]}" * (names[name] > 1)  # Several functions may each have an array of this name.
            typed = layout or Layout.dense((size,), host.dtype)
            regions.append(Region(name, "shared", typed, host, start, untyped=not layout))
        regions[0].in_step = not regions[0].offset
        return [region for region in regions if region.stop]

    def tensor_regions(self, rank: int) -> list[Region]:
        """The block's tensor memory, if the kernel has any. Its first axis is the column."""
        layout = Layout.dense((tensor_memory.COLUMNS, tensor_memory.ROWS), U32)
        return [Region("tensor memory", "tensor", layout, self._cells[rank].view(U32))] if self._cells.size else []

    def watch_with(self, monitor: Monitor, source: SourceMap) -> None:
        """Registers its warps and memory with a monitor. Call it after `prepare`."""
        program, check = self.program, monitor.watch.check
        self._watched = monitor.warps(1)
        self.warps["watched"], self.warps["shadow"] = self._watched.addresses, program.shadow
        self._marks = [_aligned(memory.shape if check else (0, 0)) for memory in (self.shared, self.local, self._cells)]
        shared_marks, local_marks, cell_marks = (marks.ctypes.data * check for marks in self._marks)
        self.cluster["marks"], self.cluster["to_tensor_marks"] = (
            shared_marks,
            check and cell_marks - self._cells.ctypes.data,
        )
        for rank in range(len(self.blocks)):
            for region in self.shared_regions(source, rank):
                monitor.areas.add(region, check and shared_marks + region.address - self.shared.ctypes.data, rank)
            for region in self.tensor_regions(rank):
                monitor.areas.add(region, check and cell_marks + rank * tensor_memory.BYTES, rank)
        if check:
            self.lanes(program.shadow + s.LOCATED, I64)[...] = monitor.state["marks"] + LANE_BYTES * np.arange(
                WARP_SIZE
            )
        if program.local_bytes:
            layout, copies = Layout.dense((program.local_bytes,), self.local.dtype), len(self.warps) * WARP_SIZE
            local = Region("local memory", "local", layout, self.local, 0, program.local_bytes, copies, untyped=True)
            monitor.areas.add(local, local_marks)
            self.warps["local_marks"] = _addresses(self._marks[1]) if check else 0
        monitor.areas.publish()

    def block_index(self, rank: int) -> tuple[int, int, int]:
        x, y, z = self.registers[rank * self.warps_per_block, s.BLOCK_INDEX :].view(np.uint32)[:96:32].tolist()
        return x, y, z

    def fingerprint(self) -> int:
        """A hash of the state. If it repeats while nothing makes progress, the cluster is in a loop."""
        waits = self.warps[["live", "blocked", "parked", "cluster_waiting", "clock"]].tolist()
        return hash((self.registers.tobytes(), self.shared.tobytes(), *waits))
