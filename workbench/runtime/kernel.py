"""`Kernel`: a user's own spec, CUDA, PTX, Triton or numba-cuda kernel."""

import contextlib
import functools
import os
import pkgutil
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from workbench.compilers.cuda import CudaSource
from workbench.core.checks import integer
from workbench.core.errors import PassedOver, Unavailable
from workbench.core.launch import Geometry, as_dim3
from workbench.core.targets import H100, Target
from workbench.core.tracebacks import hiding_frames
from workbench.emulator.sanitizer.watch import Check
from workbench.emulator.timing.card import as_card
from workbench.runtime.backends import Backend
from workbench.runtime.debugger import Control, Debugger
from workbench.runtime.estimates import Estimate, in_sequence
from workbench.runtime.graph_breaks import outside_graphs
from workbench.runtime.kernels import compiled
from workbench.runtime.kernels.numba import Numba
from workbench.runtime.kernels.spec import Spec
from workbench.runtime.options import Extents, Options
from workbench.runtime.repeats import Issued, Repeats, repeat_of
from workbench.runtime.runs import Run

Text = str | bytes | os.PathLike[str]


class Kernel:
    name: str
    _launcher: compiled.Compiled | Numba | Spec | None = None
    _repeats: Repeats | None = None
    _recipe: tuple[Callable[..., "Kernel"], tuple[Any, ...]]  # what makes it again

    @staticmethod
    @hiding_frames
    @outside_graphs
    def from_spec(function: Callable[..., object]) -> "Kernel":
        """From a function of `(w, *arguments, **constants)`, written with `workbench.emulator.lanes`."""
        return SpecKernel(function)

    @staticmethod
    @hiding_frames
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
    @hiding_frames
    @outside_graphs
    def all_from_cuda(
        source: Text, names: Sequence[str], *, options: Sequence[str] = (), compiler: str = "auto"
    ) -> "list[CudaKernel]":
        """As `from_cuda`, for several kernels that share the file's `__device__` and `__constant__` variables."""
        if isinstance(names, str) or not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"names must be a list of kernels' names, not {names!r}.")
        return cuda_kernels([_cuda_source(source, name, options, compiler) for name in names])

    @staticmethod
    @hiding_frames
    @outside_graphs
    def names_in(source: Text, *, options: Sequence[str] = (), compiler: str = "auto") -> list[str]:
        """The kernels of a CUDA source, as `from_cuda` takes them. A template without an instance is "gemv<...>"."""
        return _cuda_source(source, None, options, compiler).kernels()

    @staticmethod
    @hiding_frames
    @outside_graphs
    def from_ptx(ptx: Text, name: str | None = None) -> "PtxKernel":
        """From PTX text, or a Path to it. `name` is an entry's, mangled or plain."""
        kernel = PtxKernel(compiled.from_ptx(text := _read(ptx)[0], name))
        kernel._recipe = Kernel.from_ptx, (text, name)
        return kernel

    @staticmethod
    @hiding_frames
    @outside_graphs
    def from_triton(jit_function: Any) -> "TritonKernel":
        """From a `@triton.jit` or `@gluon.jit` function, also under `autotune` and `heuristics`."""
        return TritonKernel(jit_function)

    @staticmethod
    @hiding_frames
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

    @hiding_frames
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
        instead: Callable[..., None] | None = None,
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
        stepper, instead: for `debug` and `estimate` to pass.
        """
        key = None
        if (
            self._repeats
            and not (constants or count or stepper or instead)
            and trace is False
            and blocks is None
            and allow is None
        ):
            key = grid, block, shared_bytes, cluster, cooperative, dependent, backend, *map(type, args)
            if run := self._repeats.run(key, args):
                return run
        if self._launcher is None:
            raise TypeError("make a kernel with Kernel.from_spec, from_cuda, from_ptx, from_triton or from_numba.")
        shape = None if cluster is None else as_dim3("cluster", cluster)
        sizes = as_dim3("grid", grid), as_dim3("block", block), integer("shared_bytes", shared_bytes)
        learn = functools.partial(self._learn, key, args) if key else None
        watching = check, allow, count, trace, blocks, seed, budget, target, stepper
        options = Options(backend, *watching, learn=learn, instead=instead)
        geometry = Geometry(*sizes, shape, bool(cooperative), bool(dependent))
        return self._launcher.launch(geometry, args, constants, options)

    def _learn(self, key: Hashable, args: Sequence[Any], issued: Issued, run: Run) -> None:
        raise NotImplementedError

    def debug(self, *args: Any, in_block: Extents = 0, **keywords: Any) -> Debugger:
        """Takes what `launch` takes, and steps through the block `in_block` of that launch, on a CPU backend."""
        return Debugger(lambda control: self.launch(*args, stepper=control, **keywords), in_block)

    @hiding_frames
    @outside_graphs
    def estimate(self, *args: Any, **keywords: Any) -> Estimate:
        """Takes what `launch` takes, and predicts its time on a GPU. It needs no GPU, and changes no array.

        target: "H100", "H200", or a `wb.Card` that `workbench calibrate` has measured.
        warm: the data starts in L2 if it fits there. By default it starts in DRAM.
        """
        from workbench.runtime.estimator import estimate_launch

        warm, found = bool(keywords.pop(self.keyword("warm"), False)), list[Estimate]()
        card = as_card(keywords.get(self.keyword("target"), H100))
        estimate_on_card = functools.partial(estimate_launch, card=card, warm=warm)
        run = self._rehearse(args, keywords, lambda *launch: found.append(estimate_on_card(*launch)))
        estimate = found[0] if found else in_sequence(self.name, card.name, [], warm=warm)
        return replace(estimate, kernel=self.name, config=run.config)

    def _rehearse(self, args: Sequence[Any], keywords: Mapping[str, Any], instead: Callable[..., None]) -> Run:
        """Checks and compiles a launch for the keywords' card, and passes it to `instead`."""
        target = as_card(keywords.get(self.keyword("target"), H100)).target
        ours = {"target": target, "backend": "ptx", "check": False, "count": False, "trace": False, "instead": instead}
        return self.launch(*args, **{**keywords, **{self.keyword(name): value for name, value in ours.items()}})

    def __reduce__(self) -> tuple[Any, ...]:
        """A kernel that a decorator has made, and a function under `jit`, are pickled by their names."""
        make, (function,) = self._recipe
        python = getattr(function, "py_func", function)
        while hasattr(python, "fn"):
            python = python.fn
        name = f"{python.__module__}:{getattr(python, '__qualname__', '')}"
        with contextlib.suppress(ValueError, ImportError, AttributeError):
            if (found := pkgutil.resolve_name(name)) is self:
                return pkgutil.resolve_name, (name,)
            if found is function and function is not python:
                return _from_named, (make, name)
        return self._recipe

    def __repr__(self) -> str:
        return f"<{type(self).__name__.removesuffix('Kernel').lower()} kernel {self.name}>"


class SpecKernel(Kernel):
    def __init__(self, function: Callable[..., object]) -> None:
        self._launcher, self._recipe = Spec(function), (SpecKernel, (function,))
        self.name, self.function, self.__doc__ = self._launcher.name, function, function.__doc__

    def estimate(self, *args: Any, **keywords: Any) -> NoReturn:
        raise Unavailable(
            f"{self.name} is a spec kernel, which has no machine code to time. Estimate its CUDA or Triton twin."
        )


class NumbaKernel(Kernel):
    def __init__(self, function: Any) -> None:
        self._launcher, self._recipe = Numba(function), (NumbaKernel, (function,))
        self.name, self.function = self._launcher.name, function


class PtxKernel(Kernel):
    _launcher: compiled.Compiled

    def __init__(self, launcher: compiled.Compiled) -> None:
        self._launcher, self.name, self.variables = launcher, launcher.name, launcher.variables
        code, self.parameters, _ = launcher.first
        self.ptx, self._repeats = code.module.ptx, Repeats()

    def _learn(self, key: Hashable, args: Sequence[Any], issued: Issued, run: Run) -> None:
        def update_variables() -> bool:
            self.variables.go_to(issued.code.module, issued.gpu)
            return True

        if self._repeats and self._repeats.is_wanted(key):
            places = [*range(len(args)), *[None] * (len(issued.arguments) - len(args))]
            self._repeats.add(key, repeat_of(issued, run, args, places, update_variables if self.variables else None))

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy has the values that Python has assigned to the variables, and not what launches have left."""
        return *self._recipe, self.variables.assigned

    def __setstate__(self, assigned: Mapping[str, Any]) -> None:
        self.variables.assigned.update(assigned)


class CudaKernel(PtxKernel):
    def __init__(self, launcher: compiled.Compiled, source: CudaSource) -> None:
        super().__init__(launcher)
        self.source, self.compiler, self._recipe = source, source.compiler, (_cuda_kernel, source.arguments)


class TritonKernel(Kernel):
    def __init__(self, function: Any) -> None:
        from workbench.runtime.kernels.triton import Triton

        self._triton, self._recipe = Triton(function), (TritonKernel, (function,))
        self.name, self.function = self._triton.name, self._triton.function
        self.configs = list(getattr(self._triton.wrapped.tuner, "configs", ()))

    @hiding_frames
    @outside_graphs
    def launch(self, grid: Any, *args: Any, **keywords: Any) -> Run:
        """Takes the constexprs, Triton's options such as num_warps, and the keywords of a CUDA kernel's launch.

        A keyword that names one of the kernel's parameters is that parameter, and `launch_seed=` or the like then
        gives ours. `grid` may be a function of all the parameters.
        Nothing is timed. Under `autotune`, the result is that of `config`, or else of the first configuration that is
        not pruned and fits. A checked launch without `config` also checks each other one that the tuner would run.
        """
        return self._triton.launch(grid, args, keywords)

    @hiding_frames
    @outside_graphs
    def estimate(self, *args: Any, **keywords: Any) -> Estimate:
        """Under `autotune` and without `config`, this is the first of `rank`, since the tuner would choose that."""
        return self.rank(*args, **keywords)[0]

    @hiding_frames
    @outside_graphs
    def rank(self, *args: Any, **keywords: Any) -> list[Estimate]:
        """Takes what `estimate` takes. Estimates each configuration that the tuner would time, the fastest first."""
        with self._triton.guarded(args[1:], keywords):
            launch = {name: value for name, value in keywords.items() if name != self.keyword("warm")}
            others = self._rehearse(args, launch, lambda *_: None).other_configs
            estimates = [Kernel.estimate(self, *args, **keywords)]
            for config in others:
                with contextlib.suppress(PassedOver):
                    estimates.append(Kernel.estimate(self, *args, **keywords | {self.keyword("config"): config}))
        return sorted(estimates, key=lambda estimate: estimate.microseconds)

    def keyword(self, name: str) -> str:
        return f"launch_{name}" if name in self.function.arg_names else name

    def in_order(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: keywords[name] for name in self.function.arg_names if name in keywords} | dict(keywords)


def cuda_kernels(sources: Sequence[CudaSource]) -> list[CudaKernel]:
    """Kernels of one text, in one module."""
    return [CudaKernel(launcher, source) for launcher, source in zip(compiled.from_cuda(sources), sources, strict=True)]


def _from_named(make: Callable[[Any], Kernel], name: str) -> Kernel:
    return make(pkgutil.resolve_name(name))


def _cuda_kernel(*arguments: Any) -> CudaKernel:
    return cuda_kernels([CudaSource(*arguments)])[0]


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
