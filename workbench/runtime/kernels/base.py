"""The interface of every kernel. The kinds of kernel derive from it, so it imports them late."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.compilers.cuda import CudaSource
from workbench.core.checks import integer
from workbench.core.launch import Geometry, as_dim3
from workbench.core.targets import H100, Target
from workbench.runtime.backends import Backend, Code
from workbench.runtime.debugger import Control, Debugger
from workbench.runtime.options import Extents, Options
from workbench.runtime.runs import Run

if TYPE_CHECKING:
    from workbench.runtime.kernels.compiled import CudaKernel, PtxKernel
    from workbench.runtime.kernels.triton import TritonKernel

Text = str | bytes | os.PathLike[str]


class Kernel:
    name: str

    @staticmethod
    def from_spec(function: Callable[..., object]) -> "Kernel":
        """From a function of `(w, *arguments, **constants)`, written with `workbench.emulator.lanes`."""
        from workbench.runtime.kernels.spec import SpecKernel

        return SpecKernel(function)

    @staticmethod
    def from_cuda(
        source: Text, name: str | None = None, *, options: Sequence[str] = (), compiler: str = "auto"
    ) -> "CudaKernel":
        """From CUDA C++ text, or a Path to it. `name` is as in "gemv<8>", "ops::scale" or "scale(float*, int)".

        compiler: "nvrtc", "nvcc", or "auto" for nvcc where NVRTC refuses the source.
        """
        from workbench.runtime.kernels.compiled import CudaKernel

        if not isinstance(name, str | None):
            raise TypeError(f"name must be a kernel's name, not {name!r}. Flags go in options=.")
        return CudaKernel(_cuda_source(source, name, options, compiler))

    @staticmethod
    def names_in(source: Text, *, options: Sequence[str] = (), compiler: str = "auto") -> list[str]:
        """The kernels of a CUDA source, as `from_cuda` takes them. A template without an instance is "gemv<...>"."""
        return _cuda_source(source, None, options, compiler).kernels()

    @staticmethod
    def from_ptx(ptx: Text, name: str | None = None) -> "PtxKernel":
        """From PTX text, or a Path to it. `name` is an entry's, mangled or plain."""
        from workbench.runtime.kernels.compiled import PtxKernel

        return PtxKernel(Code(_read(ptx)[0], name))

    @staticmethod
    def from_triton(jit_function: Any) -> "TritonKernel":
        """From a `@triton.jit` function, also under `autotune` and `heuristics`. See its own `launch`."""
        from workbench.runtime.kernels.triton import TritonKernel

        return TritonKernel(jit_function)

    @staticmethod
    def from_numba(jit_function: Any) -> "Kernel":
        """From a `@numba.cuda.jit` function."""
        from workbench.runtime.kernels.numba import NumbaKernel

        return NumbaKernel(jit_function)

    def in_order(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """A launch's keywords, with those that name parameters in the parameters' order."""
        return dict(keywords)

    def launch(
        self,
        grid: Extents,
        block: Extents,
        *args: Any,
        shared_bytes: int = 0,
        cluster: Extents | None = None,
        cooperative: bool = False,
        backend: Backend | None = None,
        check: bool = True,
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

        These concern the CPU backends, which always check bounds and alignment:
        check: also report races, undefined values, divergent barriers and wrong member masks.
        allow: faults that become warnings, as a kind and its lines: {"race": [12]}.
        count: fill the run's `counters` and `by_line`.
        trace: fill the run's `trace`, for all blocks or for those listed.
        blocks: run these blocks alone, as coordinates or flat indices; with clusters, the clusters that hold them.
        seed: if not 0, shuffles the order of blocks and warps.
        budget: the steps after which a block of PTX counts as endless.
        target: the GPU to model.
        stepper: for `debug` to pass.
        """
        shape = None if cluster is None else as_dim3("cluster", cluster)
        sizes = as_dim3("grid", grid), as_dim3("block", block), integer("shared_bytes", shared_bytes)
        options = Options(backend, check, allow, count, trace, blocks, seed, budget, target, stepper)
        return self._launch(Geometry(*sizes, shape, bool(cooperative)), args, constants, options)

    def debug(self, *args: Any, in_block: Extents = 0, **keywords: Any) -> Debugger:
        """Takes what `launch` takes, and steps through the block `in_block` of that launch, on a CPU backend."""
        return Debugger(lambda control: self.launch(*args, stepper=control, **keywords), in_block)

    def _launch(self, geometry: Geometry, args: Sequence[Any], constants: dict[str, Any], options: Options) -> Run:
        raise TypeError("make a kernel with Kernel.from_spec, from_cuda, from_ptx, from_triton or from_numba.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__.removesuffix('Kernel').lower()} kernel {self.name}>"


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
