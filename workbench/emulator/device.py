"""The emulated device. Its memory and modules outlast a launch, and it has the same methods as the real GPU.

Work runs to its end as soon as it is issued. That order is valid for any streams, so there is never anything to wait
for.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence

from workbench.core.architectures import Architecture
from workbench.core.dtypes import NDArray
from workbench.core.launch import Geometry
from workbench.core.tensor_maps import Tiling
from workbench.emulator.emulation import Emulation
from workbench.emulator.machine.addresses import FIRST_ALLOCATION, NUMBER_LIMIT, NUMBER_SHIFT, base_address, host_bytes
from workbench.emulator.machine.memory import AddressRange, Region
from workbench.emulator.ptx import syntax
from workbench.emulator.ptx.executor import Execution
from workbench.emulator.ptx.program import Program
from workbench.emulator.ptx.saving import program_of
from workbench.emulator.ptx.source import SourceMap
from workbench.emulator.ptx.space import MappedRegion
from workbench.emulator.ptx.variables import LoadedModule
from workbench.emulator.ptx.variants import Variant
from workbench.emulator.sanitizer.watch import Observations, Watch


class EmulatedDevice:
    def __init__(self) -> None:
        self._allocations = weakref.WeakValueDictionary[int, AddressRange]()
        self._next_number, self._lock = FIRST_ALLOCATION, threading.Lock()
        self._published = weakref.WeakSet[LoadedModule]()  # modules that may have stored their variables' addresses

    def reserve(self) -> AddressRange:
        """Reserves a range of addresses without memory. Eight million others are handed out before it is reused."""
        with self._lock:
            while True:
                number = self._next_number
                self._next_number = number + 1 if number + 1 < NUMBER_LIMIT else FIRST_ALLOCATION
                if number not in self._allocations:
                    self._allocations[number] = allocation = AddressRange(base_address(number))
                    return allocation

    def upload(self, data: bytes, stream: int, name: str) -> AddressRange:
        """Allocates memory that holds these bytes. Reports call it `name`."""
        allocation = self.reserve()
        allocation.region = Region.of_bytes(name, bytearray(data))
        return allocation

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        """Copies bytes. Each address is either a host address or in an allocation that has memory."""
        self._bytes_at(to, size)[:] = self._bytes_at(source, size)

    def _bytes_at(self, address: int, size: int) -> NDArray:
        if address >> NUMBER_SHIFT < FIRST_ALLOCATION:
            return host_bytes(address, size)
        allocation = self._allocations[address >> NUMBER_SHIFT]
        assert allocation.region
        return host_bytes(allocation.region.address, allocation.region.stop)[address - allocation.address :][:size]

    def tensor_map(self, tiling: Tiling, address: int) -> bytes:
        return tiling.descriptor(address)

    def load(self, module: syntax.ParsedModule) -> "EmulatedModule":
        return EmulatedModule(module, self.reserve)

    def variables(self, module: LoadedModule, *, publish: bool, with_published: bool) -> list[MappedRegion]:
        """The module variables that a kernel of `module` may reach.

        Pass `publish` if the kernel may store their addresses. Kernels that pass `with_published` can then reach them
        too.
        """
        with self._lock:
            if publish:
                self._published.add(module)
            modules = {module, *self._published} if with_published else {module}
        return [mapped for each in modules for mapped in each.regions()]


class EmulatedModule(LoadedModule):
    """A module with its kernels, each of which is lowered when it is first launched."""

    def __init__(self, module: syntax.ParsedModule, reserve: Callable[[], AddressRange]) -> None:
        super().__init__(module, reserve)
        self._programs: dict[tuple[str, Architecture, Variant | None], Program] = {}
        self._lowering = threading.Lock()

    def program(self, entry: str, architecture: Architecture, watch: Watch, *, triton: bool) -> Program:
        with self._lowering:
            if (key := (entry, architecture, Variant.of(watch, triton=triton))) not in self._programs:
                self._programs[key] = program_of(self, *key)
        return self._programs[key]

    def launch(
        self,
        program: Program,
        geometry: Geometry,
        arguments: Sequence[bytes],
        memory: Sequence[MappedRegion],
        how: Emulation,
        source: SourceMap,
        registers: Callable[[], int],
    ) -> Observations:
        return Execution(program, geometry, arguments, memory, how, source, registers).run()


@functools.cache
def get_device() -> EmulatedDevice:
    return EmulatedDevice()
