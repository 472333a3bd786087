"""A kernel's `__device__` and `__constant__` variables, from Python."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from workbench.compilers.names import is_users
from workbench.core.cxx import full_name
from workbench.core.dtypes import BOOL, FLOATS, INTEGERS, DType, NDArray, short_name
from workbench.core.layouts import Shape
from workbench.core.signature import Type
from workbench.runtime.arrays import as_array
from workbench.runtime.backends import Device, emulator
from workbench.runtime.code import Module

Place = tuple[Module, Device]


class Variables(Mapping[str, NDArray]):
    """Each backend has its own copy. An assignment reaches them all, and a read sees that of the latest launch.

    A struct, and any variable of bare PTX, reads as bytes and takes an array with as many.
    """

    def __init__(self, module: Module, describe: Callable[[str], tuple[Type, Shape, bool]] | None = None) -> None:
        self._module, self._describe = module, describe and functools.cache(describe)
        self._latest: Place | None = None
        self.assigned: dict[str, NDArray] = {}
        self._due: dict[Place, dict[str, NDArray]] = {}

    def go_to(self, module: Module, device: Device) -> None:
        """Makes the module's copy on this device the current one, and gives it the assignments that it has missed."""
        self._latest = (module, device)
        due = self._due.setdefault(self._latest, dict(self.assigned))
        for name, data in list(due.items()):
            if symbol := _symbols(module).get(name):  # Another architecture's code may lack it.
                module.write(symbol, data, device)
            due.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)

    def __contains__(self, name: object) -> bool:
        return name in self._own

    def __repr__(self) -> str:
        return f"<variables: {', '.join(self) or 'none'}>"

    def __getitem__(self, name: str) -> NDArray:
        """A read-only copy of the variable's value."""
        element, shape, _ = self._declared(name)
        module, device = self._latest or (self._module, emulator())
        self.go_to(module, device)
        data = module.read(_symbols(module)[name], device)
        data.flags.writeable = False
        if element.dtype is None or element.kind == "pointer":
            return data.reshape(*shape, element.size)
        return data.view(element.dtype).reshape(shape)

    def __setitem__(self, name: str, value: Any) -> None:
        element, shape, is_const = self._declared(name)
        if is_const:
            raise TypeError(f"{name} is const, so the compiler may have built its value into the code. Drop the const.")
        if element.kind == "pointer":
            raise TypeError(
                f"{name} holds an address, which only a kernel can give it. Pass the array to one that stores it."
            )
        given = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else as_array(value, name).host
        if given is None:
            raise TypeError(f"the value for {name} is on a GPU. Pass an array on the host.")
        if element.dtype is not None:
            given = _converted(name, given, element.dtype, shape)
        elif isinstance(value, int | float | list | tuple) or given.dtype.hasobject:
            raise TypeError(f"{name} is a struct, or has no source to give its type. Pass a NumPy array or scalar.")
        if given.nbytes != (size := self._size(name)):
            raise ValueError(f"{name} has {size:,} bytes, but its value has {given.nbytes:,}. Check types and padding.")
        self.assigned[name] = data = np.frombuffer(given.tobytes(), np.uint8)
        for due in self._due.values():
            due[name] = data

    @functools.cached_property
    def _own(self) -> dict[str, str]:
        return _symbols(self._module)

    def _size(self, name: str) -> int:
        return self._module.syntax.variables[self._own[name]].size

    def _declared(self, name: str) -> tuple[Type, Shape, bool]:
        if name not in self:
            raise KeyError(f"no variable is named {name}. The kernel's file has: {', '.join(self) or 'none'}.")
        return self._describe(name) if self._describe else (Type("struct", self._size(name), 1), (), False)


def _symbols(module: Module) -> dict[str, str]:
    """The symbols of a module's variables, by their names in the source. A function's static ones are left out."""
    variables = (x for x in module.syntax.variables.values() if x.space != "shared" and not x.external)
    names = {full_name(variable.name): variable.name for variable in variables if not variable.name.startswith("_ZZ")}
    return {name: symbol for name, symbol in names.items() if is_users(name)}


def _converted(name: str, given: NDArray, dtype: DType, shape: Shape) -> NDArray:
    """Converts a value to a variable's type and shape. Floats are rounded, and integers must fit."""
    what = f"{name} is {short_name(dtype)}{''.join(f'[{extent}]' for extent in shape)}"
    if given.dtype not in (BOOL, *INTEGERS, *(FLOATS if dtype in FLOATS else ())):
        raise TypeError(f"{what}, which cannot hold {given.dtype}.")
    with np.errstate(over="ignore"):
        converted = given.astype(dtype)
    if dtype not in FLOATS and (converted != given).any():
        raise TypeError(f"{what}, and {given[converted != given][0]} is outside its range.")
    if given.ndim and given.shape != shape and not (1 in (given.ndim, len(shape)) and given.size == np.prod(shape)):
        raise ValueError(f"{what}, but its value has the shape {given.shape}. Give all its elements, or one number.")
    return converted if given.ndim else np.full(shape, converted)
