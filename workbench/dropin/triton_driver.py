"""A driver for Triton. Triton binds, specialises, compiles and caches as on a GPU, and hands each launch to us."""

import contextvars
import copy
import itertools
import re
import struct
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import triton
from triton._C.libtriton import nvidia
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, _allocation
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources, PTXASError

from workbench.compilers.triton import TritonBinary
from workbench.compilers.triton_sources import Sources
from workbench.core.dtypes import I64, U64
from workbench.core.errors import KernelFault, PassedOver
from workbench.core.launch import Dim3
from workbench.core.signature import Buffer
from workbench.core.targets import WARP_SIZE
from workbench.dropin import properties
from workbench.dropin.ledger import Ledger, seeing_host_memory
from workbench.dropin.settings import TUNING
from workbench.dropin.streams import STREAMS
from workbench.runtime.arguments import buffers_in, describe, is_tritons, same_kind
from workbench.runtime.kernels.compiled import launch_built
from workbench.runtime.kernels.triton import Variant
from workbench.runtime.kernels.tuning import Rehearsal, Trial
from workbench.runtime.options import Options
from workbench.runtime.runs import Run

_PROPERTIES = {
    "max_shared_mem": "MaxSharedMemoryPerBlockOptin",
    "max_num_regs": "MaxRegistersPerBlock",
    "multiprocessor_count": "MultiProcessorCount",
    "warpSize": "WarpSize",
    "sm_clock_rate": "ClockRate",
    "mem_clock_rate": "MemoryClockRate",
    "mem_bus_width": "GlobalMemoryBusWidth",
}
_BY_INDUCTOR = re.compile(r"triton_\w{3}_fused")  # Here Inductor writes Triton for tensors on the host too.
_is_repeat = contextvars.ContextVar("whether the launch repeats one that has been checked", default=False)


def install(ledger: Ledger) -> None:
    triton.runtime.driver.set_active(_Driver(ledger))
    triton.knobs.compilation.store_binary_only = False
    nvidia.cublas.CublasLt = _CublasLt

    def leave_untimed(tuners: Any) -> None:
        """A project's subclass may have a `run` of its own, which may or may not call Triton's."""
        run = tuners.run

        def run_untimed(tuner: Any, /, *args: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if "_bench" in vars(tuner):
                return run(tuner, *args, **keywords)
            return _Tuning(ledger, tuner, args, keywords).run(run)

        tuners.run = run_untimed

    leave_untimed(Autotuner)
    Autotuner.__init_subclass__ = classmethod(leave_untimed)
    # Made-up timings must not reach the cache on disk, which a real GPU would read.
    Autotuner.check_disk_cache = lambda tuner, key, configs, benchmark: benchmark()


class _CublasLt:
    """Triton's tutorials and tests compare with cuBLAS through this class. It takes B transposed."""

    def __init__(self, workspace: Any) -> None:
        pass

    def matmul(self, a: Any, b: Any, c: Any) -> None:
        c.copy_(a.float() @ b.float().T)

    def gemm(self, a: Any, b: Any, c: Any, d: Any, alpha: float, beta: float) -> None:
        d.copy_(alpha * (a.float() @ b.float().T) + beta * c.float())


class _Driver(CudaDriver):  # type: ignore[misc]
    def __init__(self, ledger: Ledger) -> None:
        self._target, self.utils = ledger.settings.target, self
        self.launcher_cls = lambda source, metadata: _Launcher(ledger, source, metadata)

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._target.capability, WARP_SIZE)

    def get_device_capability(self, device: int = 0) -> tuple[int, int]:
        return divmod(self._target.capability, 10)

    def get_current_device(self, *_: object) -> int:
        return 0

    get_current_stream = set_current_device = unload_module = set_printf_fifo_size = get_current_device

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {name: properties.attribute(self._target, f"cudaDevAttr{long}") for name, long in _PROPERTIES.items()}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """A module, a function, the registers of a thread, its spills, and the most threads that a block can have."""
        # EIATTR_REGCOUNT is attribute 0x2F of .nv.info, whose eight bytes are a symbol's index and its count.
        found = re.findall(rb"\x04\x2f\x08\x00.{4}(.\0{3})", cubin, re.DOTALL)
        registers = max((struct.unpack("<I", count)[0] for count in found), default=1)
        return name, name, registers, 0, self._target.most_threads(registers)

    def get_empty_cache_for_benchmark(self) -> Any:
        return sys.modules["torch"].empty(1, device="cuda")


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _described(name: str, value: Any, *, takes_host: bool = False) -> Any:
    """Triton does not tell autograd what a kernel writes, so a tensor goes as its `data`."""

    def detached(value: Any) -> Any:
        if isinstance(value, tuple):
            return same_kind(value, [*map(detached, value)])
        if _is_tensor(value):
            from workbench.dropin.residence import place_of

            if place_of(value) not in ("device", "pinned") and value.data_ptr() and not takes_host:
                raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
            return value.data
        if _is_tensor(getattr(value, "base", None)) and is_tritons(value):
            value = copy.copy(value)
            value.base = detached(value.base)
        elif hasattr(value, "data_ptr"):  # Triton takes any object that has this method.
            return value.data_ptr()
        return value

    return describe(name, detached(value), strided=True)


def _narrowed(kind: Any, value: Any) -> Any:
    """Triton passes an integer for a `tl.int1` as a byte, of which the kernel reads the lowest bit."""
    return bool(value & 1) if kind in ("i1", "u1") and isinstance(value, int) else value


def _pointed_to(described: Sequence[Any]) -> list[Buffer]:
    """The tensors whose `data_ptr()` is among these arguments, or in one of their tables."""
    tables = [x.array.host.reshape(-1).view(U64) for x in buffers_in(list(described)) if x.layout.dtype in (I64, U64)]
    numbers = np.concatenate([np.array([x for x in described if type(x) is int and x >= 2**16], U64), *tables])
    if "torch" not in sys.modules or not numbers.size:
        return []
    from workbench.dropin.residence import pointed_to

    return [describe("a tensor that a pointer leads to", tensor) for tensor in pointed_to(numbers)]


class _Launcher:
    """What Triton calls in place of `cuLaunchKernel`. There is one for each compiled variant."""

    def __init__(self, ledger: Ledger, source: Any, metadata: Any) -> None:
        sources = Sources()
        sources.fingerprint([getattr(source, "fn", None), getattr(source, "constants", None)])
        ptx = Path(get_cache_manager(metadata.hash).get_file(f"{source.name[:150]}.ptx")).read_text("utf-8")
        signature = {str(name): kind for name, kind in source.signature.items()}
        compiled = TritonBinary(ptx, metadata, signature, list(sources.files))
        self._ledger, self._variant = ledger, Variant(compiled, by_path=True)

    def __call__(self, x: int, y: int, z: int, stream: int, function: Any, packed: Any, about: Any, *rest: Any) -> None:
        __tracebackhide__ = True
        on_enter, on_exit, *values = rest
        if on_enter is not None:
            on_enter(about)
        if min(x, y, z) > 0:
            self._launch(Dim3(int(x), int(y), int(z)), values, stream)
        if on_exit is not None:
            on_exit(about)

    def _launch(self, programs: Dim3, values: Sequence[Any], stream: int) -> None:
        __tracebackhide__ = True
        variant, target = self._variant, self._ledger.settings.target
        geometry, metadata, name = variant.geometry(programs), variant.compiled.metadata, variant.compiled.metadata.name
        if len(values) != (count := len(variant.compiled.signature)):
            raise TypeError(f"{name} takes {count} arguments, constants included, but was given {len(values)}.")
        size = geometry.grid.size * metadata.global_scratch_size
        scratch = _allocation._allocator.get()(size, metadata.global_scratch_align, stream) if size else None
        with seeing_host_memory():
            kinds = variant.compiled.signature
            given = zip(kinds.items(), map(_narrowed, kinds.values(), values), strict=True)
            takes_host = bool(_BY_INDUCTOR.match(name))
            described = {
                key: x if kind == "constexpr" else _described(key, x, takes_host=takes_host) for (key, kind), x in given
            }
            built, arguments = variant.bind(
                geometry, described, lambda name, _: replace(_described(name, scratch), is_scratch=True)
            )
            reachable = _pointed_to(arguments)

            def issue(options: Options) -> Run:
                return launch_built(name, built, geometry, arguments, options, target, reachable=reachable)

            if _is_repeat.get():
                self._ledger.repeat(name, issue)
            else:
                buffers = itertools.chain(buffers_in(list(arguments)), reachable)
                STREAMS.launch(name, issue, STREAMS.now(), (buffer.array for buffer in buffers))


class _Unfit(PassedOver):
    pass


class _Tuning:
    """One call of an autotuned kernel. Nothing is timed: the first configuration that fits wins."""

    def __init__(self, ledger: Ledger, tuner: Any, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        self._ledger, self._tuner, self._args, self._keywords = ledger, tuner, args, keywords
        self._values = dict(zip(tuner.arg_names, args, strict=False)) | keywords
        self._configs: list[Any] = []  # the winner, and those after it
        self._rehearsal: Rehearsal | None = None

    def run(self, tuners_run: Any) -> Any:
        __tracebackhide__ = True
        tuner, ledger = self._tuner, self._ledger
        tuner._bench = self._rank
        try:
            result = tuners_run(tuner, *self._args, **self._keywords)
        finally:
            vars(tuner).pop("_bench", None)
        if self._rehearsal:
            (first, *others), function = self._configs, tuner.base_fn
            if not ledger.settings.all_configs:
                ledger.findings.untried[function.__name__], others = len(others), []
            if message := self._rehearsal.perform(function.__name__, first, others, self._trial):
                place = function.__code__.co_filename, function.__code__.co_firstlineno
                fault = KernelFault(f"{TUNING}: {message}", "tuning", place[1:], (0, 0, 0), (0, 0, 0), (place,))
                ledger.report(function.__name__, fault)
        return result

    def _rank(self, *_: Any, config: Any, **keywords: Any) -> list[float]:
        """Takes the place of the tuner's timing of a configuration."""
        if conflicts := keywords.keys() & config.kwargs.keys():
            raise ValueError(f"Conflicting meta-parameters: {', '.join(conflicts)}. The tuner sets them.")
        if not self._configs:
            try:
                self._trial(config)
            except _Unfit:
                return [float("inf")] * 3
            if self._ledger.settings.check and not (keywords.get("warmup") or triton.knobs.runtime.interpret):
                with seeing_host_memory():
                    arrays = {name: _described(name, x) for name, x in self._values.items() if name != "grid"}
                self._rehearsal = Rehearsal(self._tuner, arrays)
        self._configs.append(config)
        return [float(len(self._configs))] * 3

    def _trial(self, config: Any) -> Trial:
        keywords, values = self._keywords | config.all_kwargs(), self._values | config.all_kwargs()
        if config.pre_hook:  # It may set a descriptor's block shape, which the compiler needs.
            config.pre_hook(values)
        try:
            compiled = self._tuner.fn.run(*self._args, **keywords | {"warmup": True})
            # Asking for `run` tests its resources, but just once. Triton's interpreter compiles nothing.
            if compiled and not isinstance(compiled.run, _Launcher):
                raise _Unfit
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
            raise _Unfit from None

        def issue(check: bool) -> None:
            token = _is_repeat.set(not check)
            try:
                self._tuner.fn.run(*self._args, **keywords)
            finally:
                _is_repeat.reset(token)

        return Trial(values, issue)
