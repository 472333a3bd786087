"""The calls with which nvcc's code registers a file's kernels and variables, and those that find a variable."""

import ctypes

from workbench.compilers.binary import c_text
from workbench.dropin.programs.calls.registry import load, serves, store
from workbench.dropin.programs.context import Context, Function, Unit
from workbench.dropin.programs.linker import link
from workbench.dropin.programs.memory import Allocation
from workbench.dropin.programs.status import Status, require
from workbench.runtime.backends import emulator

_PTX = 1  # the kind of an entry in a fat binary


def _ptx_in(wrapper: int) -> str:
    """A file without device code may have no PTX."""
    _magic, _version, binary = load(wrapper, "iiP")
    _magic, _version, header_size, size = load(binary, "IHHQ")
    entry, ptx = binary + header_size, ""
    while entry < binary + header_size + size:
        kind, _version, entry_header_size, entry_size = load(entry, "HHIQ")
        if kind == _PTX:
            ptx = c_text(ctypes.string_at(entry + entry_header_size, entry_size))
        entry += entry_header_size + entry_size
    return ptx


@serves("__cudaRegisterFatBinary", needs_device=False)
def register_binary(context: Context, wrapper: int) -> int:
    """Returns the handle of the file: its number, from 1."""
    context.units.append(Unit(_ptx_in(wrapper)))
    return len(context.units)


@serves("__cudaRegisterLinkedBinary", needs_device=False)
def register_linked_binary(context: Context, callback: int, wrapper: int, count: int) -> None:
    """After the last of `count` files they become one unit, and each callback registers its file's names in that."""
    context.unlinked[callback] = _ptx_in(wrapper)
    if len(context.unlinked) == count:
        context.units.append(Unit(link([*context.unlinked.values()])))
        for register in map(ctypes.CFUNCTYPE(None, ctypes.c_void_p), context.unlinked):
            register(len(context.units))


@serves("__cudaRegisterFatBinaryEnd", "__cudaUnregisterFatBinary", "__cudaInitModule", needs_device=False)
def keep_binary(context: Context) -> None:
    """A file is loaded when it is first used, and stays for as long as the program."""


@serves("__cudaRegisterFunction", needs_device=False)
def register_function(context: Context, unit: int, address: int, _: int, name: int) -> None:
    context.functions[address] = Function(context.units[unit - 1], ctypes.string_at(name).decode())


@serves("__cudaRegisterVar", needs_device=False)
def register_variable(context: Context, unit: int, address: int, _: int, name: int) -> None:
    context.variables[address] = context.units[unit - 1], ctypes.string_at(name).decode()


@serves("__cudaRegisterManagedVar", needs_device=False)
def register_managed_variable(context: Context, unit: int, pointer: int, _: int, name: int) -> None:
    """Host code reaches the variable through a pointer, so the device too must know it by its address on the host."""
    owner, symbol = context.units[unit - 1], ctypes.string_at(name).decode()
    loaded = owner.module.on(emulator())
    loaded.variable(symbol)
    placed, owner.has_managed = loaded.allocations[symbol], True
    placed.address = context.memory.add(Allocation("variable", placed.region.address, placed.region))
    context.variables[placed.address] = owner, symbol
    store(pointer, "P", placed.address)


def variable(context: Context, symbol: int) -> Allocation:
    require(symbol in context.variables, Status.INVALID_SYMBOL)
    unit, name = context.variables[symbol]
    loaded = unit.module.on(emulator())
    if (address := loaded.variable(name)) not in context.memory.live:
        context.memory.add(Allocation("variable", address, loaded.allocations[name].region))
    return context.memory.live[address]


@serves("cudaGetSymbolAddress")
def symbol_address(context: Context, out: int, symbol: int) -> None:
    store(out, "P", variable(context, symbol).address)


@serves("cudaGetSymbolSize")
def symbol_size(context: Context, out: int, symbol: int) -> None:
    store(out, "N", len(variable(context, symbol).span))
