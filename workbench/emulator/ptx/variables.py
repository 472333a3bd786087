"""Gives variables their memory: a module's in regions that outlast launches, and a kernel's in shared memory."""

import collections
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from workbench.core.cxx import source_name
from workbench.core.dtypes import BF16, F16, F32, F64, DType, bits_type
from workbench.core.layouts import Layout, round_up
from workbench.emulator.machine.addresses import FUNCTIONS, NUMBER_SHIFT
from workbench.emulator.machine.memory import AddressRange, Region
from workbench.emulator.ptx import syntax
from workbench.emulator.ptx.syntax import TYPES, Float, Initial, NotUnderstood, Variable, unmodelled
from workbench.emulator.ptx.vm import state as s

# The gap between shared arrays. It exposes an overrun, and leaves banks and swizzles as they are on a GPU.
GUARD_BYTES = 1024


def literal_bits(literal: int | Float, dtype: DType) -> int:
    """The bits of a literal as an operand of this type.

    A float is converted to a float type, and keeps its bits in an untyped one.
    """
    if isinstance(literal, int) and dtype not in (F32, F64):
        return literal % (1 << 8 * dtype.itemsize)
    as_float = dtype if dtype in (F16, BF16) else F64 if dtype.itemsize == 8 else F32
    with np.errstate(all="ignore"):
        value = np.array(literal.value if isinstance(literal, Float) else literal).astype(as_float)
    return int(value.view(bits_type(as_float))) % (1 << 8 * dtype.itemsize)


def lay_out(variables: Iterable[Variable], start: int = 0) -> tuple[list[int], int]:
    """Places variables one after another. Returns their offsets, and the offset at which they end."""
    offsets = []
    for variable in variables:
        offsets.append(round_up(start, variable.alignment))
        start = offsets[-1] + variable.size
    return offsets, start


class LoadedModule:
    """A module and the memory of its variables. A variable gets memory once a kernel or the host names it."""

    def __init__(self, module: syntax.ParsedModule, reserve: Callable[[], AddressRange]) -> None:
        self.syntax = module
        self.allocations: dict[str, AddressRange] = collections.defaultdict(reserve)  # by the name of a variable
        self.functions = [function for function in module.functions.values() if not function.is_entry]
        # Modules with the same functions give them the same addresses. A call through another module's address faults.
        signature = zlib.crc32(repr([function.name for function in self.functions]).encode()) % 2**20
        self.first_function = FUNCTIONS << NUMBER_SHIFT | signature << 20

    def address(self, name: str) -> int:
        if name in self.syntax.variables:
            return self.allocations[name].address
        if (function := self.syntax.functions[name]).is_entry:
            return FUNCTIONS << NUMBER_SHIFT | 2**20 - 1  # Nothing can call a kernel.
        return self.first_function + self.functions.index(function)

    def regions(self) -> list[tuple[int, Region]]:
        return [(x.address, x.region) for x in list(self.allocations.values()) if x.region]

    def load(self, variable: Variable) -> Iterator[syntax.ParsedFunction]:
        """Gives memory to a variable and to all that its initialiser points to.

        Yields the functions that it points to.
        """
        due, seen = [variable], {variable}
        while due:
            variable = due.pop()
            for name in {value.symbol.text for value in variable.initial if isinstance(value, Initial)}:
                if name in self.syntax.functions:
                    yield self.syntax.functions[name]
                elif (other := self.syntax.variables.get(name)) is None or other.space == "shared":
                    raise NotUnderstood(variable.line, f"{variable.name} holds the address of {name}, which has none.")
                elif other not in seen:
                    seen.add(other)
                    due.append(other)
            if not self.allocations[variable.name].region:
                self.allocations[variable.name].region = self._region(variable)

    def variable(self, name: str) -> int:
        """The address of a variable that the host is about to read or write."""
        list(self.load(self.syntax.variables[name]))
        return self.address(name)

    def _region(self, variable: Variable) -> Region:
        if variable.external:
            raise unmodelled(variable.line, f"linking, which {variable.name} needs")
        dtype = TYPES[variable.type]
        data = np.zeros(variable.size // dtype.itemsize, bits_type(dtype))
        for position, value in enumerate(variable.initial):
            if isinstance(value, Initial):
                value = (self.address(value.symbol.text) + value.symbol.offset) >> 8 * (value.byte or 0)
            data[position] = literal_bits(value, dtype)
        data.flags.writeable = variable.space != "const"
        return Region(source_name(variable.name), "global", Layout.dense(data.shape, dtype), data)


class SharedArray(NamedTuple):
    name: str
    start: int
    size: int


class SharedMemory:
    """Where a kernel's shared arrays lie. All of its `extern` arrays are one dynamic array, after the static ones."""

    def __init__(self, variables: Collection[Variable]) -> None:
        static, dynamic = [x for x in variables if not x.external], [x for x in variables if x.external]
        offsets, end = lay_out(static, s.RESERVED_SHARED)
        guard = GUARD_BYTES if len(static) < 24 else 0  # With more gaps, addresses would not fit a matrix descriptor.
        starts = {x: offset + guard * (1 + n) for n, (x, offset) in enumerate(zip(static, offsets, strict=True))}
        self.static_arrays = [SharedArray(source_name(x.name), starts[x], x.size) for x in static]
        self.static_bytes = end - s.RESERVED_SHARED  # on a GPU, which leaves no gaps
        self.dynamic_name = source_name(dynamic[0].name) if dynamic else "dynamic_shared"
        self.dynamic_start = round_up(end, max([16, *(x.alignment for x in dynamic)])) + guard * (1 + len(static))
        self.starts = starts | dict.fromkeys(dynamic, self.dynamic_start)
