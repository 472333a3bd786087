"""Planned launches with their parameters packed in advance, so that repeating them takes a few microseconds."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core.launch import Launch, Mapped, Operand
from workbench.gpu.device import Gpu
from workbench.gpu.driver import checked
from workbench.gpu.modules import configuration


class _Map:
    """A tensor map among a launch's parameters. It cannot be encoded before its address is known."""

    def __init__(self, gpu: Gpu, argument: Mapped, table: Any, position: int) -> None:
        self._gpu, self._table, self._position = gpu, table, position
        self.slot, self._tiling = argument
        self.address = -1
        self._encoded: Any = None

    def move_to(self, address: int) -> None:
        if self._encoded is None or self._gpu.cu.cuTensorMapReplaceAddress(self._encoded, address)[0]:
            self._encoded = self._gpu.encode(self._tiling, address)
            self._table[self._position] = self._encoded.getPtr()
        self.address = address


class Launcher:
    """Launches with everything prepared but the stream and the operands' addresses. For one thread's use."""

    def __init__(self, gpu: Gpu, launches: Sequence[Launch], functions: Sequence[Any], slots: int) -> None:
        """`functions` has the handle of each launch's kernel, whose module must stay loaded."""
        self.gpu = gpu
        self._launch_kernel = gpu.cu.cuLaunchKernelEx
        self._slots = (ctypes.c_uint64 * slots)()
        # Takes an address for each operand. For a scalar it takes the bits, of which the kernel reads the low ones.
        self.point_at = functools.partial(struct.Struct(f"{slots}Q").pack_into, memoryview(self._slots), 0)
        self._stream = -1
        self._memory: list[object] = []  # what the parameter tables point at
        self._maps: list[_Map] = []
        self.calls = [*map(self._prepare, launches, functions)]

    def _prepare(self, launch: Launch, function: Any) -> tuple[Any, Any, int]:
        table = (ctypes.c_void_p * len(launch.args))()
        for position, argument in enumerate(launch.args):
            if isinstance(argument, Operand):
                table[position] = ctypes.addressof(self._slots) + 8 * argument.slot
            elif isinstance(argument, Mapped):
                self._maps.append(_Map(self.gpu, argument, table, position))
            else:
                self._memory.append(value := np.array(argument))
                table[position] = value.ctypes.data
        self._memory.append(table)
        return configuration(self.gpu.cu, launch.geometry), function, ctypes.addressof(table)

    def launch(self, stream: int) -> None:
        if stream != self._stream:
            for config, _, _ in self.calls:
                config.hStream = stream
            self._stream = stream
        for tensor_map in self._maps:
            if (address := self._slots[tensor_map.slot]) != tensor_map.address:
                tensor_map.move_to(address)
        for config, function, table in self.calls:
            if self._launch_kernel(config, function, table, 0)[0]:
                # Another context, or none, is current. Asking first would slow down every launch.
                with self.gpu.entered():
                    checked(self._launch_kernel(config, function, table, 0))
