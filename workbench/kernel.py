"""`Kernel`: a user's own kernel, and the wrappers that say more about its arguments."""

import inspect
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.arrays import Array, as_array, common_device
from workbench.backends import Backend, choose_backend, on_host
from workbench.plan.dtypes import FLOATS, INTEGERS, DType, short_name
from workbench.plan.errors import InvalidConfig, Unavailable
from workbench.plan.launch import Dim3, Geometry, as_dim3
from workbench.plan.targets import H100, Target, as_target


@dataclass(frozen=True)
class Out:
    """An argument whose old contents are undefined: they are overwritten with poison, and using them is a fault."""

    array: Any


@dataclass(frozen=True)
class Strided:
    """A view that is not contiguous, for a kernel that takes strides. Its gaps are out of bounds."""

    array: Any


@dataclass(frozen=True)
class Run:
    """A finished launch. Its results are in the arrays that it was given."""

    kernel: str
    backend: Backend
    grid: Dim3
    block: Dim3


@dataclass(frozen=True)
class _ArrayArgument:
    name: str
    array: Array
    undefined: bool


class Kernel:
    def __init__(self, function: Callable[..., object]) -> None:
        if not callable(function) or inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(f"a spec kernel is a plain function of (w, *arguments), not {function!r}.")
        self.function = function
        self.name: str = getattr(function, "__name__", "kernel")
        self.__doc__ = function.__doc__
        self._signature = inspect.signature(function)

    @classmethod
    def from_spec(cls, function: Callable[..., object]) -> "Kernel":
        """A kernel from a function of `(w, *arguments, **constants)`, written with `workbench.emulator.lanes`."""
        return cls(function)

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: Any,
        shared_bytes: int = 0,
        backend: Backend | None = None,
        check: bool = True,
        blocks: Iterable[int | Sequence[int]] | None = None,
        seed: int = 0,
        target: Target | str = H100,
        **constants: Any,
    ) -> Run:
        """Run the kernel, which writes into its array arguments.

        check: track undefined values. Bounds and alignment are checked always.
        blocks: run these blocks alone, given as coordinates or flat indices.
        seed: if not 0, shuffles the order of the blocks.
        """
        from workbench.emulator.lanes.launch import launch_spec, parameter_names
        from workbench.emulator.machine.memory import Argument, poison

        target = as_target(target)
        geometry = Geometry(as_dim3("grid", grid), as_dim3("block", block), operator.index(shared_bytes))
        geometry.validate(target)
        cubes = None if blocks is None else sorted({_flat_block(geometry.grid, which) for which in blocks})
        try:
            self._signature.bind(None, *args, **constants)
        except TypeError as error:
            raise TypeError(f"{self.name}{self._signature} was launched with {len(args)} arguments: {error}") from None
        names = parameter_names(self.function, len(args))
        described = [_describe(name, self._as_declared(name, arg)) for name, arg in zip(names, args, strict=True)]
        found = list(_arrays_in(described))
        arrays = [argument.array for argument in found]
        if choose_backend(backend, common_device(arrays, [argument.name for argument in found])) != "spec":
            raise Unavailable(f"{self.name} is a spec kernel, which runs on the CPU alone. Pass backend='spec'.")

        written = [position for position, array in enumerate(arrays) if array.writable]
        with on_host(arrays, written) as local:
            bound = {}
            for argument, array in zip(found, local, strict=True):
                assert array.host is not None
                if argument.undefined:
                    poison(array.host)
                bound[id(argument)] = Argument(array.host, array.layout, array.offset, argument.undefined)
            values = _substitute(described, bound)
            launch_spec(self.function, geometry, values, constants, target=target, check=check, cubes=cubes, seed=seed)
        for position in written:
            arrays[position].mark_written()
        return Run(self.name, "spec", geometry.grid, geometry.block)

    def _as_declared(self, name: str, arg: Any) -> Any:
        """A number takes the type that its parameter is annotated with, such as `alpha: f32`."""
        declared = getattr(self._signature.parameters.get(name), "annotation", None)
        if isinstance(declared, str):  # postponed annotations
            declared = getattr(self.function, "__globals__", {}).get(declared)
        if not (isinstance(declared, type) and issubclass(declared, np.generic)):
            return arg
        dtype: DType = np.dtype(declared)
        fits = dtype in FLOATS and isinstance(arg, numbers.Real | np.generic)
        if dtype in INTEGERS and isinstance(arg, numbers.Integral):
            fits = np.iinfo(dtype).min <= int(arg) <= np.iinfo(dtype).max
        if not fits:
            raise TypeError(f"parameter {name} of {self.name} is {short_name(dtype)}, which cannot hold {arg!r}.")
        return declared(arg)

    def __repr__(self) -> str:
        return f"<spec kernel {self.name}>"


def _flat_block(grid: Dim3, which: int | Sequence[int]) -> int:
    x, y, z = grid.unravel(which) if isinstance(which, numbers.Integral) else (*which, 0, 0)[:3]  # type: ignore[misc]
    flat: int = (z * grid.y + y) * grid.x + x
    if grid.unravel(flat) != (x, y, z) or (isinstance(which, numbers.Integral) and flat != which):
        raise InvalidConfig(f"blocks names {which!r}, which is not in the grid {grid}.")
    return flat


def _describe(name: str, arg: Any) -> Any:
    """The argument with each array in it described and checked."""
    if isinstance(arg, tuple | list):
        return _like(arg, [_describe(f"{name}[{position}]", item) for position, item in enumerate(arg)])
    wrappers = set()
    while isinstance(arg, Out | Strided):
        wrappers.add(type(arg))
        arg = arg.array
    is_array = any(hasattr(arg, hook) for hook in ("__dlpack__", "__cuda_array_interface__", "__array__"))
    if not wrappers and (not is_array or isinstance(arg, np.generic | type)):
        return arg
    array = as_array(arg, name)
    if Strided not in wrappers and not array.layout.is_contiguous:
        raise ValueError(
            f"{name} is a view that is not contiguous ({array.layout}), and a kernel gets a bare address. "
            f"Pass a contiguous copy, or wb.Strided({name}) if the kernel takes strides."
        )
    if array.original is not None and not array.original.flags.c_contiguous:
        raise ValueError(
            f"{name} is not contiguous, and is byte-swapped or not aligned to its elements, so no strides describe it "
            f"to a kernel. Pass numpy.ascontiguousarray({name})."
        )
    if Out in wrappers and not array.writable:
        raise ValueError(f"{name} is read-only, so it cannot be a wb.Out.")
    return _ArrayArgument(name, array, Out in wrappers)


def _arrays_in(arg: Any) -> Iterator[_ArrayArgument]:
    if isinstance(arg, _ArrayArgument):
        yield arg
    elif isinstance(arg, tuple | list):
        for item in arg:
            yield from _arrays_in(item)


def _substitute(arg: Any, replacements: dict[int, Any]) -> Any:
    if isinstance(arg, tuple | list):
        return _like(arg, [_substitute(item, replacements) for item in arg])
    return replacements.get(id(arg), arg)


def _like(container: Any, items: list[Any]) -> Any:
    return getattr(container, "_make", type(container))(items)
