"""Pointers into global, shared and local memory: loads, stores and atomics, each one checked."""

import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from workbench.emulator.arithmetic.atomics import atomic_update
from workbench.emulator.arithmetic.meaning import held_as
from workbench.emulator.lanes.promotion import lane_type
from workbench.emulator.lanes.state import Flow, current_flow
from workbench.emulator.lanes.value import Operand, Value, as_value, derived, merge_undefined
from workbench.emulator.machine.memory import Region, Violation, gather, read_modify_write, scatter
from workbench.plan.dtypes import FLOATS, I32, I64, U32, U64, DType, NDArray, bits_type, short_name
from workbench.plan.fragments import lhs_fragment, tiled
from workbench.plan.fragments import transposed as transposed_fragment
from workbench.plan.layouts import VECTOR_BYTES
from workbench.plan.targets import PLANE

Index: TypeAlias = Operand | tuple[Operand, ...]

_WIDE_INTEGERS = {I32, U32, I64, U64}


class Pointer:
    """`p[i]` counts elements as in CUDA, so a negative index goes backwards. `p[i, j]` follows the array's shape."""

    def __init__(self, region: Region, dtype: DType | None = None, byte: Value | None = None) -> None:
        self._region = region
        self.dtype = lane_type(region.layout.dtype) if dtype is None else dtype
        layout = region.layout
        self.shape, self.strides, self.size = layout.shape, layout.strides, layout.size
        if self.dtype.itemsize != layout.dtype.itemsize:
            self.size = layout.size * layout.dtype.itemsize // self.dtype.itemsize
            self.shape, self.strides = (self.size,), (1,)
        self._bits = bits_type(self.dtype)
        self._byte = byte  # from the region's element 0

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # a null pointer is None

    def __add__(self, elements: Operand) -> "Pointer":
        step = self._offset(elements).astype(I64) * self.dtype.itemsize
        return Pointer(self._region, self.dtype, step if self._byte is None else self._byte + step)

    __radd__ = __add__

    def __iadd__(self, elements: Operand) -> "Pointer":
        """Moves the active lanes alone."""
        byte = as_value(0 if self._byte is None else self._byte, I64)
        byte += self._offset(elements).astype(I64) * self.dtype.itemsize
        return Pointer(self._region, self.dtype, byte)

    def __isub__(self, elements: Operand) -> "Pointer":
        return self.__iadd__(-self._offset(elements).astype(I64))

    def __sub__(self, elements: Operand) -> "Pointer":
        return self + -self._offset(elements).astype(I64)

    def view(self, dtype: Any) -> "Pointer":
        """The same address with another element type."""
        return Pointer(self._region, lane_type(dtype), self._byte)

    def __getitem__(self, index: Index) -> Value:
        flow, addresses, data = self._read(index, 1)
        unwritten = None if self._region.unwritten is None else self._unwritten(flow, addresses, 1)[0]
        return derived(data.reshape(flow.chunk.shape), (), unwritten)

    def __setitem__(self, index: Index, value: Operand) -> None:
        self.store(index, [value])

    def load(self, index: Index, count: int) -> list[Value]:
        """`count` adjacent elements in one access, which must be aligned to its size: 1, 2, 4, 8 or 16 bytes."""
        flow, addresses, data = self._read(index, count := operator.index(count))
        marks = [None] * count if self._region.unwritten is None else self._unwritten(flow, addresses, count)
        return [derived(row.reshape(flow.chunk.shape), (), mark) for row, mark in zip(data, marks, strict=True)]

    def _read(self, index: Index, count: int) -> tuple[Flow, NDArray, NDArray]:
        flow = current_flow()
        addresses = self._locate(flow, "load of", index, count, write=False)
        bits = np.empty((count, len(addresses)), self._bits)
        gather(addresses, bits)
        flow.chunk.reads += 1
        return flow, addresses, bits.view(self.dtype)

    def store(self, index: Index, values: Sequence[Operand]) -> None:
        """Adjacent elements in one access. Values convert to the pointer's type, as in C."""
        flow, region = current_flow(), self._region
        addresses = self._locate(flow, "store to", index, len(values), write=True)
        converted = [as_value(value, self.dtype) for value in values]
        bits = np.empty((len(values), *flow.chunk.shape), self._bits)
        for row, value in zip(bits, converted, strict=True):
            if region.space == "global":
                flow.require_defined(value.undefined, f"the value stored to {region.name}")
            row[...] = value.data.view(bits.dtype)
        scatter(addresses, bits.reshape(len(values), -1))
        if region.unwritten is not None:
            for row, value in zip(bits, converted, strict=True):
                row[...] = 0 if value.undefined is None else (value.undefined != 0) * ~bits.dtype.type(0)
            scatter(region.shadow(addresses), bits.reshape(len(values), -1))

    def copy_async(
        self, index: Index, source: "Pointer", source_index: Index, count: int, present: Operand | None = None
    ) -> None:
        """`cp.async` of `count` elements from global memory. With `present`, so many are read, and zeros follow."""
        flow, size = current_flow(), self.dtype.itemsize
        if (self._region.space, source._region.space, source.dtype.itemsize) != ("shared", "global", size):
            raise TypeError(f"copy_async goes from global to shared memory, unconverted: not {source!r} to {self!r}.")
        if (width := size * operator.index(count)) not in (4, 8, 16):
            raise ValueError(f"copy_async moves 4, 8 or 16 bytes, not {count} x {short_name(self.dtype)}.")
        read = as_value(count if present is None else present, I32)
        flow.require_defined(read.undefined, "the length of a copy")
        lengths = flow.chunk.spread(np.clip(read.data, 0, count) * size) * flow.active
        targets = self._locate(flow, "copy to", index, count, write=True)
        sources = np.zeros_like(targets)
        for length in np.flatnonzero(np.bincount(lengths.ravel())[1:]) + 1:
            sources += source._locate(flow, "copy of", source_index, count, lanes=lengths == length, length=length)
        flow.chunk.copies.issue(targets, sources, lengths.ravel(), width)
        if self._region.unwritten is not None:
            scatter(self._region.shadow(targets), np.zeros((width, len(targets)), np.uint8))

    def load_matrices(self, index: Index, count: int, transposed: bool = False) -> list[Value]:
        """`ldmatrix`: lanes 8m to 8m + 7 name the rows of matrix m, of 16 bytes each, and every lane gets 4 of each."""
        flow, per_word = current_flow(), 4 // self.dtype.itemsize
        if self._region.space != "shared" or count not in (1, 2, 4) or not per_word or (transposed and per_word != 2):
            raise ValueError(
                "load_matrices reads 1, 2 or 4 matrices from shared memory, of elements of up to 32 bits, and "
                f"transposes those of 16. It was given {count} of {self!r}."
            )
        flow.require_whole_planes("load_matrices")
        naming = flow.active & (np.arange(PLANE) < 8 * count)
        addresses = self._locate(flow, "load of", index, 4 * per_word, lanes=naming)
        bits = np.empty((4 * per_word, len(addresses)), self._bits)
        gather(addresses, bits)
        flow.chunk.reads += 1
        marks = [None] * len(bits) if self._region.unwritten is None else self._unwritten(flow, addresses, len(bits))
        undefined = None
        if any(mark is not None for mark in marks):
            undefined = np.stack([np.zeros(flow.chunk.shape, np.uint16) if m is None else m for m in marks])
        one = lhs_fragment(8, per_word)
        fragment = tiled(transposed_fragment(one) if transposed else one, per_word, (8, 0), count)
        rows, columns = fragment(*np.indices((PLANE, count * per_word)))

        def handed_out(elements: NDArray, value: int) -> NDArray:
            by_plane = elements.reshape(len(bits), *flow.chunk.shape).transpose(1, 2, 3, 0)
            return np.ascontiguousarray(by_plane[:, :, rows[:, value], columns[:, value]])

        return [
            derived(
                handed_out(bits, value).view(self.dtype),
                (),
                None if undefined is None else handed_out(undefined, value),
            )
            for value in range(count * per_word)
        ]

    def atomic_add(self, index: Index, value: Operand) -> Value:
        """Like every atomic, this returns the old value. Lanes take their turns in the order of their indices."""
        return self._atomic("add", index, value)

    def atomic_sub(self, index: Index, value: Operand) -> Value:
        return self._atomic("add", index, -as_value(value, self.dtype))

    def atomic_min(self, index: Index, value: Operand) -> Value:
        return self._atomic("min", index, value)

    def atomic_max(self, index: Index, value: Operand) -> Value:
        return self._atomic("max", index, value)

    def atomic_and(self, index: Index, value: Operand) -> Value:
        return self._atomic("and", index, value)

    def atomic_or(self, index: Index, value: Operand) -> Value:
        return self._atomic("or", index, value)

    def atomic_xor(self, index: Index, value: Operand) -> Value:
        return self._atomic("xor", index, value)

    def atomic_inc(self, index: Index, limit: Operand) -> Value:
        return self._atomic("inc", index, limit)

    def atomic_dec(self, index: Index, limit: Operand) -> Value:
        return self._atomic("dec", index, limit)

    def atomic_exch(self, index: Index, value: Operand) -> Value:
        return self._atomic("exch", index, value)

    def atomic_cas(self, index: Index, expected: Operand, value: Operand) -> Value:
        return self._atomic("cas", index, expected, value)

    def _atomic(self, operation: str, index: Index, *operands: Operand) -> Value:
        flow, region, held = current_flow(), self._region, held_as(self.dtype)
        if region.space == "local":
            raise TypeError(f"the GPU has no atomics on local memory, such as {region.name}. Use `+=` and its like.")
        meaning = atomic_update(operation, self.dtype, in_global_memory=region.space == "global")
        addresses = self._locate(flow, f"atomic {operation} on", index, 1, write=True)
        values = [as_value(operand, self.dtype) for operand in operands]
        undefined = merge_undefined(values[0].undefined, values[-1].undefined)
        unwritten = None if region.unwritten is None else self._unwritten(flow, addresses, 1)[0]
        if operation != "exch":
            undefined = merge_undefined(undefined, unwritten)
        elif unwritten is not None:  # only the first lane at an address finds its old contents
            first = np.zeros(len(addresses), bool)
            first[np.unique(addresses, return_index=True)[1]] = True
            unwritten = unwritten * first.reshape(flow.chunk.shape)
        flow.require_defined(undefined, f"the atomic {operation} on {region.name}")
        old = np.zeros(len(addresses), held)
        b, c = (flow.chunk.spread(value.data).view(held).ravel() for value in (values[0], values[-1]))
        read_modify_write(meaning)(addresses, b, c, old)
        if region.unwritten is not None:
            scatter(region.shadow(addresses), np.zeros((1, len(addresses)), bits_type(held)))
        flow.chunk.reads += 1
        return derived(old.view(self.dtype).reshape(flow.chunk.shape), (), unwritten)

    def _unwritten(self, flow: Flow, addresses: NDArray, count: int) -> list[NDArray | None]:
        shadow = np.empty((count, len(addresses)), self._bits)
        gather(self._region.shadow(addresses), shadow)
        what = f"an element of {self._region.name} that holds no defined value. Write it first"
        return [flow.chunk.mark(row.reshape(flow.chunk.shape) != 0, "uninitialized", what) for row in shadow]

    def _offset(self, index: Index | slice | EllipsisType) -> Value:
        if isinstance(index, tuple):
            if len(index) != len(self.shape):
                raise TypeError(f"{self!r} takes one flat index, or one for each axis, not {len(index)}.")
            # A row's stride is its length even if there is one row only, so that a second row is out of bounds.
            strides = [
                stride if n > 1 else max(self.size, 1) for n, stride in zip(self.shape, self.strides, strict=True)
            ]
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
    ) -> NDArray:
        """`lanes` may be fewer than those that are active, and `length` fewer bytes than `count` elements have."""
        lanes = flow.active if lanes is None else lanes
        scale = self.dtype.itemsize
        width = scale * count
        if width < 1 or VECTOR_BYTES % width:
            raise ValueError(f"one access moves 1, 2, 4, 8 or 16 bytes, not {count} x {short_name(self.dtype)}.")
        offset = index if type(index) is Value and index.data.dtype in _WIDE_INTEGERS else self._offset(index)
        if self._byte is not None:
            offset, scale = self._byte + offset.astype(I64) * scale, 1
        if offset.undefined is not None:
            flow.require_defined(offset.undefined * lanes, f"the address in {self._region.name}")
        if flow.chunk.tapers:
            flow.chunk.tape(offset.data)
        try:
            return self._region.locate(
                flow.chunk.spread(offset.data), scale, length or width, width, lanes, write=write
            )
        except Violation as violation:
            raise flow.chunk.fault(violation.kind, f"{verb} {violation.reason}", violation.lane) from None

    def __iter__(self) -> Any:
        raise TypeError(f"{self!r} cannot be iterated over. Load its elements by index.")

    def __repr__(self) -> str:
        return f"{self._region.name} ({self._region.space} {self._region.layout})"


Global = Pointer  # for a kernel's signature
