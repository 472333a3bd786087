"""`Kernel`: a user's own spec, CUDA, PTX, Triton or numba-cuda kernel."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.compilers.cuda import CudaSource
from workbench.core.checks import integer
from workbench.core.launch import Geometry, as_dim3
from workbench.core.targets import H100, Target
from workbench.emulator.sanitizer.watch import Check
from workbench.runtime.backends import Backend
from workbench.runtime.debugger import Control, Debugger
from workbench.runtime.graph_breaks import outside_graphs
from workbench.runtime.kernels import compiled
from workbench.runtime.kernels.numba import Numba
from workbench.runtime.kernels.spec import Spec
from workbench.runtime.options import Extents, Options
from workbench.runtime.runs import Run

Text = str | bytes | os.PathLike[str]


class Kernel:
    name: str
    _launcher: compiled.Compiled | Numba | Spec | None = None

    @staticmethod
    @outside_graphs
    def from_spec(function: Callable[..., object]) -> "Kernel":
        """From a function of `(w, *arguments, **constants)`, written with `workbench.emulator.lanes`."""
        return SpecKernel(function)

    @staticmethod
    @outside_graphs
    def from_cuda(
        source: Text, name: str | None = None, *, options: Sequence[str] = (), compiler: str = "auto"
    ) -> "CudaKernel":
        """From CUDA C++ text, or a Path to it. `name` is as in "gemv<8>", "ops::scale" or "scale(float*, int)".

        compiler: "nvrtc", "nvcc", or "auto" for nvcc where NVRTC refuses the source.
        """
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a kernel's name, not {name!r}. Flags go in options=.")
        return cuda_kernels([_cuda_source(source, name, options, compiler)])[0]

    @staticmethod
    @outside_graphs
    def all_from_cuda(
        source: Text, names: Sequence[str], *, options: Sequence[str] = (), compiler: str = "auto"
    ) -> "list[CudaKernel]":
        """As `from_cuda`, for several kernels that share the file's `__device__` and `__constant__` variables."""
        if isinstance(names, str) or not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"names must be a list of kernels' names, not {names!r}.")
        return cuda_kernels([_cuda_source(source, name, options, compiler) for name in names])

    @staticmethod
    @outside_graphs
    def names_in(source: Text, *, options: Sequence[str] = (), compiler: str = "auto") -> list[str]:
        """The kernels of a CUDA source, as `from_cuda` takes them. A template without an instance is "gemv<...>"."""
        return _cuda_source(source, None, options, compiler).kernels()

    @staticmethod
    @outside_graphs
    def from_ptx(ptx: Text, name: str | None = None) -> "PtxKernel":
        """From PTX text, or a Path to it. `name` is an entry's, mangled or plain."""
        return PtxKernel(compiled.from_ptx(_read(ptx)[0], name))

    @staticmethod
    @outside_graphs
    def from_triton(jit_function: Any) -> "TritonKernel":
        """From a `@triton.jit` or `@gluon.jit` function, also under `autotune` and `heuristics`."""
        return TritonKernel(jit_function)

    @staticmethod
    @outside_graphs
    def from_numba(jit_function: Any) -> "Kernel":
        """From a `@numba.cuda.jit` function."""
        return NumbaKernel(jit_function)

    def keyword(self, name: str) -> str:
        """How to spell one of `launch`'s own keywords for this kernel, whose parameters may have the same name."""
        return name

    def in_order(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """A launch's keywords, with those that name parameters in the parameters' order."""
        return dict(keywords)

    @outside_graphs
    def launch(
        self,
        grid: Extents,
        block: Extents,
        *args: Any,
        shared_bytes: int = 0,
        cluster: Extents | None = None,
        cooperative: bool = False,
        dependent: bool = False,
        backend: Backend | None = None,
        check: Check = True,
        allow: Mapping[str, int | Iterable[int]] | None = None,
        count: bool = False,
        trace: bool | Iterable[Extents] = False,
        blocks: Iterable[Extents] | None = None,
        seed: int = 0,
        budget: int | None = None,
        target: Target | str = H100,
        stepper: Control | None = None,
        **constants: Any,
    ) -> Run:
        """Run the kernel, which writes into its array arguments. `grid` counts blocks, with or without clusters.

        dependent: a programmatic dependent launch, which may start before the previous kernel has ended.

        These concern the CPU backends, which always check bounds and alignment:
        check: also report races, undefined values, divergent barriers and wrong member masks. "strict" adds what
            breaks only the letter of the PTX manual.
        allow: faults that become warnings, as a kind and its lines: {"race": [12]}.
        count: fill the run's `counters` and `by_line`.
        trace: fill the run's `trace`, for all blocks or for those listed.
        blocks: run these blocks alone, as coordinates or flat indices; with clusters, the clusters that hold them.
        seed: -1 reverses the order of blocks and warps, and any other but 0 shuffles it.
        budget: the steps after which a block of PTX counts as endless.
        target: the GPU to model.
        stepper: for `debug` to pass.
        """
        if self._launcher is None:
            raise TypeError("make a kernel with Kernel.from_spec, from_cuda, from_ptx, from_triton or from_numba.")
        shape = None if cluster is None else as_dim3("cluster", cluster)
        sizes = as_dim3("grid", grid), as_dim3("block", block), integer("shared_bytes", shared_bytes)
        options = Options(backend, check, allow, count, trace, blocks, seed, budget, target, stepper)
        return self._launcher.launch(
            Geometry(*sizes, shape, bool(cooperative), bool(dependent)), args, constants, options
        )

    def debug(self, *args: Any, in_block: Extents = 0, **keywords: Any) -> Debugger:
        """Takes what `launch` takes, and steps through the block `in_block` of that launch, on a CPU backend."""
        return Debugger(lambda control: self.launch(*args, stepper=control, **keywords), in_block)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.removesuffix('Kernel').lower()} kernel {self.name}>"


class SpecKernel(Kernel):
    def __init__(self, function: Callable[..., object]) -> None:
        self._launcher = Spec(function)
        self.name, self.function, self.__doc__ = self._launcher.name, function, function.__doc__


class NumbaKernel(Kernel):
    def __init__(self, function: Any) -> None:
        self._launcher = Numba(function)
        self.name, self.function = self._launcher.name, function


class PtxKernel(Kernel):
    _launcher: compiled.Compiled

    def __init__(self, launcher: compiled.Compiled) -> None:
        self._launcher, self.name, self.variables = launcher, launcher.name, launcher.variables
        code, self.parameters, _ = launcher.build(H100.arch)
        self.ptx = code.module.ptx


class CudaKernel(PtxKernel):
    def __init__(self, launcher: compiled.Compiled, compiler: str) -> None:
        super().__init__(launcher)
        self.compiler = compiler


class TritonKernel(Kernel):
    def __init__(self, function: Any) -> None:
        from workbench.runtime.kernels.triton import Triton

        self._triton = Triton(function)
        self.name, self.function = self._triton.name, self._triton.function
        self.configs = list(getattr(self._triton.wrapped.tuner, "configs", ()))

    @outside_graphs
    def launch(self, grid: Any, *args: Any, **keywords: Any) -> Run:
        """Takes the constexprs, Triton's options such as num_warps, and the keywords of a CUDA kernel's launch.

        A keyword that names one of the kernel's parameters is that parameter, and `launch_seed=` or the like then
        gives ours. `grid` may be a function of all the parameters.
        Nothing is timed. Under `autotune`, the result is that of `config`, or else of the first configuration that is
        not pruned and fits. A checked launch without `config` also checks each other one that the tuner would run.
        """
        return self._triton.launch(grid, args, keywords)

    def keyword(self, name: str) -> str:
        return f"launch_{name}" if name in self.function.arg_names else name

    def in_order(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: keywords[name] for name in self.function.arg_names if name in keywords} | dict(keywords)


def cuda_kernels(sources: Sequence[CudaSource]) -> list[CudaKernel]:
    """Kernels of one text, in one module."""
    return [
        CudaKernel(launcher, source.compiler)
        for launcher, source in zip(compiled.from_cuda(sources), sources, strict=True)
    ]


def _cuda_source(source: Text, name: str | None, options: Sequence[str], compiler: str) -> CudaSource:
    text, path = _read(source)
    file, folder = (path.name, path.absolute().parent) if path else ("kernel.cu", None)
    return CudaSource(text, file, name, options, folder, compiler)


def _read(source: Text) -> tuple[str, Path | None]:
    path = None
    if isinstance(source, os.PathLike):
        source = (path := Path(source)).read_bytes()
    if isinstance(source, bytes):
        source = source.decode("utf-8", "replace")
    elif not isinstance(source, str):
        raise TypeError(f"a kernel's source is text or a Path, not {type(source).__name__}.")
    elif re.fullmatch(r"[^\n{]*\.(cu|cuh|h|hpp|cpp|ptx)", source):
        raise TypeError(
            f"{source!r} looks like a file's name, but a str is the text itself. Pass pathlib.Path({source!r})."
        )
    text = source.removeprefix("\ufeff").rstrip("\0")  # NVRTC's own PTX ends in a NUL
    if "\0" in text:  # the compilers would stop there
        raise ValueError(
            f"{path or 'the source'} has NUL characters, as UTF-16 and binaries do. Save it as UTF-8 text."
        )
    return re.sub(r"\r\n?", "\n", text), path
