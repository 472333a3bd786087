"""Where variables lie: a module's in regions that outlive launches, a kernel's in its blocks' shared memory."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.cxx import source_name
from workbench.core.dtypes import BF16, F16, F32, F64, DType, NDArray, bits_type
from workbench.core.layouts import Layout, round_up
from workbench.emulator.machine.memory import Region, host_bytes
from workbench.emulator.ptx import syntax
from workbench.emulator.ptx.syntax import TYPES, Float, Initial, Variable, malformed, unmodelled
from workbench.emulator.ptx.vm import state as s

_ORIGIN = 2**38  # of element 0 in its region: an index far below 0 still belongs to it
GUARD_BYTES = 1024  # between shared arrays. An overrun then shows, and banks and swizzles stay as they were


def region_address(number: int, offset: int = 0) -> int:
    """The kernel's address of a region's element 0, which lies `offset` bytes from an aligned place."""
    return (number << s.REGION_SHIFT) + _ORIGIN + offset % 256


def literal_bits(literal: int | Float, dtype: DType) -> int:
    """A float is converted to a float type, and gives its bits to an untyped one."""
    if isinstance(literal, int) and dtype not in (F32, F64):
        return literal % (1 << 8 * dtype.itemsize)
    as_float = dtype if dtype in (F16, BF16) else F64 if dtype.itemsize == 8 else F32
    with np.errstate(all="ignore"):
        value = np.array(literal.value if isinstance(literal, Float) else literal).astype(as_float)
    return int(value.view(bits_type(as_float))) % (1 << 8 * dtype.itemsize)


def lay_out(variables: Iterable[Variable], start: int = 0) -> tuple[list[int], int]:
    """The offsets of variables one after another, and where they end."""
    offsets = []
    for variable in variables:
        offsets.append(round_up(start, variable.alignment))
        start = offsets[-1] + variable.size
    return offsets, start


class LoadedModule:
    """A module and the memory of its variables. A variable gets memory once a kernel names it."""

    def __init__(self, module: syntax.Module) -> None:
        self.syntax = module
        self.regions: dict[int, Region] = {}
        self._numbers = {name: number for number, name in enumerate(module.variables, s.FIRST_VARIABLE)}
        self._function_numbers = {f: number for number, f in enumerate(module.functions.values(), 1)}  # 0 is null
        self.first_argument = s.FIRST_VARIABLE + len(module.variables)

    def address(self, name: str) -> int:
        if name in self._numbers:
            return region_address(self._numbers[name])
        return s.FUNCTIONS << s.REGION_SHIFT | self._function_numbers[self.syntax.functions[name]]

    def load(self, variable: Variable) -> Iterator[syntax.Function]:
        """Gives memory to a variable and all that it points to, and yields the functions among those."""
        due, seen = [variable], {variable}
        while due:
            variable = due.pop()
            for name in {value.symbol.text for value in variable.initial if isinstance(value, Initial)}:
                if name in self.syntax.functions:
                    yield self.syntax.functions[name]
                elif (other := self.syntax.variables.get(name)) is None or other.space == "shared":
                    raise malformed(variable.line, f"{variable.name} holds the address of {name}, which has none.")
                elif other not in seen:
                    seen.add(other)
                    due.append(other)
            if self._numbers[variable.name] not in self.regions:
                self.regions[self._numbers[variable.name]] = self._region(variable)

    def bytes_of(self, name: str) -> NDArray:
        """A variable's memory, which the host may write even if kernels may not."""
        list(self.load(variable := self.syntax.variables[name]))
        return host_bytes(self.regions[self._numbers[name]].address, variable.size)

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


def lay_out_shared(static: Sequence[Variable], dynamic_alignment: int) -> tuple[list[SharedArray], int, int]:
    """The static arrays, where the dynamic one starts, and how many bytes the static ones take on a GPU."""
    offsets, end = lay_out(static, s.RESERVED_SHARED)
    guard = GUARD_BYTES if len(static) < 24 else 0  # more would not fit in a matrix descriptor's address
    arrays = [
        SharedArray(source_name(variable.name), offset + guard * (1 + position), variable.size)
        for position, (variable, offset) in enumerate(zip(static, offsets, strict=True))
    ]
    return arrays, round_up(end, dynamic_alignment) + guard * (1 + len(static)), end - s.RESERVED_SHARED
