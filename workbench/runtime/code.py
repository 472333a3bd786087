"""A kernel's PTX, as both devices load it, and what a GPU would refuse of it."""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.compilers.assembler import assemble
from workbench.compilers.binary import Binary
from workbench.core.cxx import source_name
from workbench.core.dtypes import NDArray
from workbench.core.errors import CompileError, InvalidConfig, Unavailable
from workbench.core.launch import Geometry
from workbench.core.layouts import round_up
from workbench.core.targets import MAX_REGISTERS, WARP_SIZE, Target
from workbench.emulator.emulation import Emulation
from workbench.emulator.ptx import syntax
from workbench.emulator.ptx.entry import find_entry
from workbench.emulator.ptx.outlines import known_pointer_uses, outline
from workbench.emulator.ptx.pointers import PointerUses
from workbench.emulator.ptx.source import SourceMap
from workbench.gpu.device import Gpu
from workbench.gpu.driver import DEFAULT_STREAM
from workbench.runtime.backends import Device, device_for

if TYPE_CHECKING:
    from workbench.emulator.ptx.program import Program


class Module:
    """PTX with its variables, of which each device has a copy for as long as this object lives.

    binary: what the compiler's own assembler made of it, if that ran.
    texts: of its source files, for reports.
    triton: whether Triton compiled it.
    """

    def __init__(
        self, ptx: str, binary: Binary | None = None, texts: Mapping[str, str] = {}, *, triton: bool = False
    ) -> None:
        self.ptx, self.texts, self.triton = ptx, texts, triton
        self._binary = binary if binary and binary.cubin else None
        self._assembled: dict[str, Binary] = {}
        self._loaded: dict[Device, Any] = {}
        self._loading = threading.Lock()

    @functools.cached_property
    def syntax(self) -> syntax.ParsedModule:
        with self.judged():
            return outline(self.ptx)

    @functools.cached_property
    def is_huge(self) -> bool:
        return bool(re.search(r"\.reg\b[^;]*<\d{7}", self.ptx))

    def assembled(self, arch: str) -> Binary:
        if not self._binary and arch not in self._assembled:
            self._assembled[arch] = assemble(self.ptx, arch)
        return self._binary or self._assembled[arch]

    def on(self, device: Device) -> Any:
        with self._loading:
            if device not in self._loaded:
                is_gpu = isinstance(device, Gpu)
                self._loaded[device] = device.load(self.assembled(device.target.arch).cubin if is_gpu else self.syntax)  # type: ignore[arg-type, union-attr]
        return self._loaded[device]

    def read(self, symbol: str, device: Device) -> NDArray:
        data = np.empty(self.syntax.variables[symbol].size, np.uint8)
        device.copy(data.ctypes.data, self.on(device).variable(symbol), data.size, DEFAULT_STREAM)
        return data

    def write(self, symbol: str, data: NDArray, device: Device) -> None:
        if data.size != self.syntax.variables[symbol].size:
            raise ValueError(f"{source_name(symbol)} has another size on this target. Give it one size on all.")
        device.copy(self.on(device).variable(symbol), data.ctypes.data, data.size, DEFAULT_STREAM)

    @contextlib.contextmanager
    def judged(self) -> Iterator[None]:
        """Where the emulator cannot read the PTX, the assembler says whether the PTX or the emulator is at fault."""
        try:
            yield
        except syntax.NotUnderstood as error:
            target = re.search(r"\.target\s+(sm_([89]\d|1\d\d)[af]?)\b", self.ptx)
            try:
                self.assembled(target[1] if target else "sm_80")
            except (CompileError, Unavailable):
                raise CompileError(str(error)) from None
            text = " ".join("".join(self.ptx.split("\n")[error.line - 1 : error.line]).split())[:120]
            what = f"`{text}`, although the assembler accepts it ({error.what.rstrip('.')})"
            raise syntax.unmodelled(error.line, what, error.source) from None


class Attributes(NamedTuple):
    """What a driver tells of a loaded kernel."""

    registers: int
    shared_bytes: int  # the static part
    local_bytes: int
    constant_bytes: int
    most_threads: int


class Code:
    """One kernel of a module. `name` is its mangled or plain name; None will do if the module has one kernel."""

    def __init__(self, module: Module, name: str | None) -> None:
        self.module, self._name = module, name

    @functools.cached_property
    def entry(self) -> syntax.ParsedFunction:
        return find_entry(self.module.syntax, self._name)

    @property
    def symbol(self) -> str:
        return self.entry.name

    @functools.cached_property
    def source(self) -> SourceMap:
        module = self.module
        return SourceMap(module.syntax, self.entry, {"PTX": module.ptx, **module.texts}, triton=module.triton)

    @functools.cached_property
    def pointer_uses(self) -> PointerUses:
        return known_pointer_uses(self.module.syntax, self.entry)

    def program(self, how: Emulation) -> "Program":
        loaded = self.module.on(device_for(how))
        with self.module.judged():
            program: Program = loaded.program(
                self.symbol, how.target.architecture, how.watch, triton=self.module.triton
            )
        return program

    def registers(self, target: Target) -> int:
        """Returns one thread's register count, or 0 if there is no assembler to ask."""
        try:
            return self.module.assembled(target.arch).registers(self.symbol)
        except Unavailable:
            return 0

    def attributes(self, how: Emulation) -> Attributes:
        registers = self.registers(target := how.target)
        threads = target.most_threads(registers)
        return Attributes(
            registers,
            self.program(how).shared.static_bytes,
            self.module.assembled(target.arch).stack_bytes(self.symbol),
            sum(variable.size for variable in self.module.syntax.variables.values() if variable.space == "const"),
            min(threads, math.prod(self.entry.directives.get("maxntid", [threads]))),
        )

    def registers_if_limiting(self, geometry: Geometry, target: Target) -> int:
        """Asking also has the assembler refuse PTX that a GPU would. A small block fits at any count, so it is not
        asked again about Triton's, nor about PTX that declares so many registers that it would take minutes.
        """
        fits = not geometry.cooperative and geometry.block.size * MAX_REGISTERS <= target.architecture.registers
        return 0 if fits and (self.module.triton or self.module.is_huge) else self.registers(target)

    def require_launchable(self, geometry: Geometry, where: Emulation | Gpu) -> None:
        target = where.target
        if isinstance(where, Gpu):
            static_shared = self.module.on(where).static_shared(self.symbol)
        else:
            static_shared = self.program(where).shared.static_bytes
            if not target.can_run(arch := self.module.syntax.arch):
                raise InvalidConfig(
                    f"{source_name(self.symbol)} was compiled for {arch}, which {target.name} cannot run. "
                    f"Compile it for {target.arch}, or pass another target=."
                )
        geometry.validate(target, static_shared, self.registers_if_limiting(geometry, target))

    def resources(self, geometry: Geometry, how: Emulation) -> dict[str, float]:
        """What the assembler makes of it; nothing if this machine's cannot assemble it."""
        try:
            binary, static_shared = self.module.assembled(how.target.arch), self.program(how).shared.static_bytes
        except (CompileError, Unavailable):
            return {}
        registers, (stored, loaded) = binary.registers(self.symbol), binary.spills(self.symbol)
        blocks = geometry.blocks_per_multiprocessor(how.target, static_shared, registers)
        return {
            "registers": registers,
            "spill_store_bytes": stored,
            "spill_load_bytes": loaded,
            "shared_bytes": static_shared + geometry.shared_bytes,
            "blocks_per_multiprocessor": blocks,
            "occupancy": blocks * round_up(geometry.block.size, WARP_SIZE) / how.target.architecture.resident_threads,
        }
