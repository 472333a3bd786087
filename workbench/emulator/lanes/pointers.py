"""A spec kernel's pointers into global, shared and local memory, with checked loads, stores, copies and atomics."""

import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from workbench.core.dtypes import FLOATS, I32, I64, U32, U64, DType, NDArray, bits_type, short_name
from workbench.core.fragments import matrices_fragment
from workbench.core.layouts import VECTOR_BYTES
from workbench.core.targets import WARP_SIZE
from workbench.emulator.arithmetic.atomics import atomic_update
from workbench.emulator.arithmetic.meaning import held_as
from workbench.emulator.lanes.frames import kernel_frames, name_after_variable, result_is_used
from workbench.emulator.lanes.mbarriers import MBarrier
from workbench.emulator.lanes.promotion import lane_type
from workbench.emulator.lanes.state import Flow, current_flow, union
from workbench.emulator.lanes.value import Operand, Value, as_value, derived
from workbench.emulator.machine.boxes import Load
from workbench.emulator.machine.memory import Region, gather, read_modify_write, scatter
from workbench.emulator.sanitizer.events import state as m

Index: TypeAlias = Operand | tuple[Operand, ...]

_WIDE_INTEGERS = {I32, U32, I64, U64}


def _atomic_method(operation: str) -> Callable[["Pointer", Index, Operand], Value]:
    def atomic(self: "Pointer", index: Index, value: Operand) -> Value:
        """Updates `self[index]` atomically, and returns its old value. Lanes go in the order of their indices."""
        return self._atomic(operation, index, value)

    return atomic


class Pointer:
    """`p[i]` counts elements as in CUDA, so a negative index goes backwards. `p[i, j]` follows the array's shape."""

    __array_ufunc__ = None  # so that NumPy leaves `np.int32(1) + p` to `__radd__`

    def __init__(self, region: Region, dtype: DType | None = None, byte: Value | None = None, how: int = 0) -> None:
        self._region, self._how = region, how
        self.dtype = lane_type(region.layout.dtype) if dtype is None else dtype
        layout = region.layout
        self.shape, self.strides, self.size = layout.shape, layout.strides, layout.size
        if self.dtype.itemsize != layout.dtype.itemsize:
            self.size = layout.nbytes // self.dtype.itemsize
            self.shape, self.strides = (self.size,), (1,)
        self._bits = bits_type(self.dtype)
        self._byte = byte  # from the region's element 0

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # a null pointer is None

    def __add__(self, elements: Operand) -> "Pointer":
        step = self._offset(elements).astype(I64) * self.dtype.itemsize
        return Pointer(self._region, self.dtype, step if self._byte is None else self._byte + step, self._how)

    __radd__ = __add__

    def __iadd__(self, elements: Operand) -> "Pointer":
        """Advances the pointer in the active lanes, and leaves it in the others."""
        byte = as_value(0 if self._byte is None else self._byte, I64)
        byte += self._offset(elements).astype(I64) * self.dtype.itemsize
        return Pointer(self._region, self.dtype, byte, self._how)

    def __isub__(self, elements: Operand) -> "Pointer":
        return self.__iadd__(-self._offset(elements).astype(I64))

    def __sub__(self, elements: Operand) -> "Pointer":
        return self + -self._offset(elements).astype(I64)

    def view(self, dtype: Any) -> "Pointer":
        """The same address with another element type."""
        return Pointer(self._region, lane_type(dtype), self._byte, self._how)

    @property
    def volatile(self) -> "Pointer":
        """The same address, for a flag: its loads and stores do not race with each other or with atomics."""
        return Pointer(self._region, self.dtype, self._byte, m.STRONG | m.SIGNALS)

    def __getitem__(self, index: Index) -> Value:
        data, marks = self._read(current_flow(), index, 1, self._how)
        return derived(data[0], (), None if marks is None else marks[0])

    def __setitem__(self, index: Index, value: Operand) -> None:
        self.store(index, [value])

    def load(self, index: Index, count: int) -> list[Value]:
        """Loads `count` adjacent elements in one access of 1, 2, 4, 8 or 16 bytes, aligned to its size."""
        data, marks = self._read(current_flow(), index, operator.index(count), self._how)
        return [derived(row, (), None if marks is None else marks[position]) for position, row in enumerate(data)]

    def _read(
        self, flow: Flow, index: Index, count: int, how: int, lanes: NDArray | None = None
    ) -> tuple[NDArray, NDArray | None]:
        """Loads `count` elements for each lane. Returns a row for each element, and likewise their undefined marks."""
        chunk = flow.chunk
        addresses, stray = self._locate(flow, "load of", index, count, lanes=lanes, forgiving=True)
        bits = np.empty((count, len(addresses)), self._bits)
        gather(addresses, bits)
        chunk.reads += 1
        marks = chunk.watcher.load(addresses, bits, how, stray) if chunk.watcher else None
        shape = count, *chunk.shape
        return bits.view(self.dtype).reshape(shape), None if marks is None else marks.reshape(shape)

    def store(self, index: Index, values: Sequence[Operand]) -> None:
        """Stores adjacent elements in one access. Values convert to the pointer's type, as in C."""
        flow = current_flow()
        addresses, _ = self._locate(flow, "store to", index, len(values), write=True)
        converted = [as_value(value, self.dtype) for value in values]
        bits = np.empty((len(values), *flow.chunk.shape), self._bits)
        for row, value in zip(bits, converted, strict=True):
            row[...] = value.data.view(bits.dtype)
        rows = bits.reshape(len(values), -1)
        if watcher := flow.chunk.watcher:
            watcher.count(flow.active)
            watcher.store(addresses, rows, [value.undefined for value in converted], self._how)
        scatter(addresses, rows)

    def copy_async(
        self, index: Index, source: "Pointer", source_index: Index, count: int, present: Operand | None = None
    ) -> None:
        """`cp.async` of `count` elements from global memory. With `present`, zeros follow that many."""
        flow, size = current_flow(), self._copied_size(source)
        if (width := size * operator.index(count)) not in (4, 8, 16):
            raise ValueError(f"copy_async moves 4, 8 or 16 bytes, not {count} x {short_name(self.dtype)}.")
        read = as_value(count if present is None else present, I32)
        flow.require_defined(read.undefined, m.TO_OPERAND)
        lengths = flow.chunk.spread(np.clip(read.data, 0, count) * size) * flow.active
        targets, _ = self._locate(flow, "copy to", index, count, write=True)
        sources, stray = np.zeros_like(targets), ""
        for length in (np.flatnonzero(np.bincount(lengths.ravel())[1:]) + 1).tolist():
            found, why = source._locate(
                flow, "copy of", source_index, count, lanes=lengths == length, length=length, forgiving=True
            )
            sources, stray = sources + found, stray or why
        flow.count_instruction()
        flow.chunk.copies.issue(targets, sources, lengths.ravel(), width, stray)

    def copy_bulk(self, index: Index, source: "Pointer", source_index: Index, count: int, barrier: MBarrier) -> None:
        """`cp.async.bulk` from global memory, by each active lane. Its bytes count toward the mbarrier's phase."""
        flow, size = current_flow(), self._copied_size(source)
        if (length := size * operator.index(count)) % VECTOR_BYTES or length <= 0:
            raise ValueError(f"copy_bulk moves a multiple of 16 bytes, not {count} x {short_name(self.dtype)}.")
        targets, _ = self._locate(flow, "copy to", index, VECTOR_BYTES // size, write=True, length=length)
        sources, _ = source._locate(flow, "copy of", source_index, VECTOR_BYTES // size, length=length)
        ends = {lane: (int(targets[lane]), int(sources[lane])) for lane in np.flatnonzero(targets).tolist()}
        copies = {lane: Load.of_bytes(to, at, length) for lane, (to, at) in ends.items()}
        barrier.start_copies(flow, copies)

    def tiles(self, flow: Flow, index: Index, length: int) -> tuple[NDArray, NDArray]:
        """Checks the destination of a TMA load of `length` bytes.

        Returns each lane's host address, and its byte offset in the block's array.
        """
        if self._region.space != "shared":
            raise TypeError(f"a box goes to shared memory, not to {self!r}.")
        count = VECTOR_BYTES // self.dtype.itemsize
        addresses, _ = self._locate(flow, "copy to", index, count, write=True, length=length)
        offsets = (addresses - self._region.address) % self._region.pitch
        if (skewed := (addresses != 0) & (offsets % 128 != 0)).any():
            what = f"a box goes to {self!r} at an address that is not a multiple of 128 bytes."
            raise flow.chunk.fault("misaligned", what, skewed.argmax())
        return addresses, offsets

    def load_for_tensor_cores(self, index: Index) -> tuple[NDArray, NDArray | None]:
        """Loads 16 bytes for each lane as `wgmma` does, which counts as bytes but not as a request. See `_read`."""
        return self._read(current_flow(), index, VECTOR_BYTES // self.dtype.itemsize, m.BYTES_ONLY)

    def _copied_size(self, source: "Pointer") -> int:
        size = self.dtype.itemsize
        if (self._region.space, source._region.space, source.dtype.itemsize) != ("shared", "global", size):
            raise TypeError(f"a copy goes from global to shared memory, unconverted: not {source!r} to {self!r}.")
        return size

    def load_matrices(self, index: Index, count: int, transposed: bool = False) -> list[Value]:
        """`ldmatrix`, where lanes 8m to 8m + 7 point to the 16-byte rows of matrix m.

        Each lane gets 4 bytes of each.
        """
        flow, per_word = current_flow(), 4 // self.dtype.itemsize
        if self._region.space != "shared" or count not in (1, 2, 4) or not per_word or (transposed and per_word != 2):
            raise ValueError(
                "load_matrices reads 1, 2 or 4 matrices from shared memory, of elements of up to 32 bits, and "
                f"transposes those of 16. It was given {count} of {self!r}."
            )
        flow.require_whole_warps("load_matrices")
        flow.sync_lanes()
        data, marks = self._read(flow, index, 4 * per_word, m.MATRIX, flow.active & (np.arange(WARP_SIZE) < 8 * count))
        flow.sync_lanes()
        fragment = matrices_fragment(count, per_word, transposed)

        def handed_out(elements: NDArray, value: int) -> NDArray:
            rows, columns = fragment(np.arange(WARP_SIZE), np.full(WARP_SIZE, value))
            return np.ascontiguousarray(elements.transpose(1, 2, 3, 0)[:, :, rows, columns])

        values = range(count * per_word)
        return [derived(handed_out(data, i), (), None if marks is None else handed_out(marks, i)) for i in values]

    atomic_add, atomic_min, atomic_max, atomic_exch = map(_atomic_method, ("add", "min", "max", "exch"))
    atomic_and, atomic_or, atomic_xor, atomic_inc, atomic_dec = map(_atomic_method, ("and", "or", "xor", "inc", "dec"))

    def atomic_sub(self, index: Index, value: Operand) -> Value:
        return self._atomic("add", index, -as_value(value, self.dtype))

    def atomic_cas(self, index: Index, expected: Operand, value: Operand) -> Value:
        return self._atomic("cas", index, expected, value)

    def _atomic(self, operation: str, index: Index, *operands: Operand) -> Value:
        flow, region, held = current_flow(), self._region, held_as(self.dtype)
        if region.space == "local":
            raise TypeError(f"the GPU has no atomics on local memory, such as {region.name}. Use `+=` and its like.")
        meaning = atomic_update(operation, self.dtype, in_global_memory=region.space == "global")
        addresses, _ = self._locate(flow, f"atomic {operation} on", index, 1, write=True)
        values = [as_value(operand, self.dtype) for operand in operands]
        old, marks = np.zeros(len(addresses), held), None
        if watcher := flow.chunk.watcher:
            marks = watcher.load(addresses, old[None], m.atomic(used=result_is_used(), on_floats=self.dtype in FLOATS))
            marks = None if marks is None else marks.reshape(flow.chunk.shape)
            undefined = union(values[0].undefined, values[-1].undefined)
            flow.require_defined(undefined if operation == "exch" else union(undefined, marks), m.TO_ATOMIC)
        b, c = (flow.chunk.spread(value.data).view(held).ravel() for value in (values[0], values[-1]))
        read_modify_write(meaning)(addresses, b, c, old)
        flow.chunk.reads += 1
        return derived(old.view(self.dtype).reshape(flow.chunk.shape), (), marks)

    def _offset(self, index: Index | slice | EllipsisType) -> Value:
        if isinstance(index, tuple):
            if len(index) != len(self.shape):
                raise TypeError(f"{self!r} takes one flat index, or one for each axis, not {len(index)}.")
            # A row's stride is its length even if there is one row only, so that a second row is out of bounds.
            whole = max(self.size, 1)
            strides = [stride if n > 1 else whole for n, stride in zip(self.shape, self.strides, strict=True)]
            terms = (self._offset(i).astype(I64) * stride for i, stride in zip(index, strides, strict=True))
            return sum(terms, as_value(0, I64))
        if index is Ellipsis or isinstance(index, slice):
            raise TypeError(f"a lane reaches one element of {self!r} by index, or a vector with .load and .store.")
        value = as_value(index)
        if value.dtype in FLOATS:
            raise TypeError(f"an index must be an integer, not {short_name(value.dtype)}.")
        return value if value.dtype.itemsize >= 4 else value.astype(I32)

    def _locate(
        self,
        flow: Flow,
        verb: str,
        index: Index,
        count: int,
        *,
        write: bool = False,
        lanes: NDArray | None = None,
        length: int | None = None,
        forgiving: bool = False,
    ) -> tuple[NDArray, str]:
        """Checks an access, and returns each lane's host address.

        The access has `length` bytes, by default those of `count` elements, and is always aligned for `count` elements.
        `lanes` may narrow the active lanes. A `forgiving` access may be out of bounds if the sanitizer allows that, and
        the second result then describes the violation.
        """
        lanes = flow.active if lanes is None else lanes
        if self._region.unnamed:
            name_after_variable(self._region, kernel_frames())
        scale = self.dtype.itemsize
        width = scale * count
        if width < 1 or VECTOR_BYTES % width:
            raise ValueError(f"one access moves 1, 2, 4, 8 or 16 bytes, not {count} x {short_name(self.dtype)}.")
        offset = index if type(index) is Value and index.data.dtype in _WIDE_INTEGERS else self._offset(index)
        if self._byte is not None:
            offset, scale = self._byte + offset.astype(I64) * scale, 1
        if offset.undefined is not None:
            flow.require_defined(offset.undefined * lanes, m.TO_ADDRESS)
        if flow.chunk.suspect_loops:
            flow.chunk.fingerprint(offset.data)
        spread = flow.chunk.spread(offset.data)
        addresses, violation = self._region.locate(spread, scale, length or width, width, lanes, write=write)
        if violation is None:
            return addresses, ""
        watcher, what = flow.chunk.watcher, f"{verb} {violation.reason}"
        if forgiving and violation.kind == "out_of_bounds" and watcher and watcher.monitor.watch.forgives:
            return addresses, what
        raise flow.chunk.fault(violation.kind, what, violation.lane)

    def __iter__(self) -> Any:
        raise TypeError(f"{self!r} cannot be iterated over. Load its elements by index.")

    def __repr__(self) -> str:
        return f"{self._region.name} ({self._region.space} {self._region.layout})"


Global = Pointer  # for a kernel's signature
