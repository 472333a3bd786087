"""Launching a Triton or Gluon kernel. This module imports Triton."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from workbench.compilers import triton
from workbench.core.errors import InvalidConfig, KernelWarning, PassedOver, warn
from workbench.core.launch import Dim3, Geometry, as_dim3
from workbench.core.layouts import Layout
from workbench.core.signature import POINTER, Buffer, Parameter
from workbench.core.targets import WARP_SIZE, Target
from workbench.gpu.device import Gpu
from workbench.runtime.arguments import buffers_in, describe_all, device_of, unwrapped
from workbench.runtime.arrays.base import NUMPY
from workbench.runtime.code import Code, Module
from workbench.runtime.kernels.compiled import Built, launch_built
from workbench.runtime.kernels.tuning import Rehearsal, Trial, unchanged
from workbench.runtime.options import Options, target_of
from workbench.runtime.repeats import Issued, Repeat, Repeats, repeat_of
from workbench.runtime.runs import Run


class _TooLarge(InvalidConfig, PassedOver):
    """A configuration needs more shared memory or registers than the target has."""


class Variant:
    """A kernel as Triton has compiled it for one set of types, constants and options."""

    def __init__(self, compiled: triton.TritonBinary, *, by_path: bool = False) -> None:
        self.compiled = compiled
        module = Module(compiled.ptx, None, compiled.texts(by_path=by_path), triton=True)
        self.code = Code(module, compiled.metadata.name)

    def geometry(self, programs: Dim3) -> Geometry:
        about = self.compiled.metadata
        cluster = Dim3(about.num_ctas) if about.num_ctas > 1 else None
        grid, block = programs._replace(x=programs.x * about.num_ctas), Dim3(WARP_SIZE * about.num_warps)
        return Geometry(grid, block, about.shared, cluster, about.launch_cooperative_grid, about.launch_pdl)

    def bind(
        self, geometry: Geometry, described: Mapping[str, Any], allocate: Callable[[str, int], Buffer]
    ) -> tuple[Built, list[Any]]:
        """The PTX's parameters and their values. `allocate` makes the scratch memory that Triton appends to them."""
        arguments = list(self.compiled.arguments(described))
        for kind in ("global", "profile"):
            size = geometry.grid.size * getattr(self.compiled.metadata, f"{kind}_scratch_size")
            arguments.append((f"{kind} scratch", POINTER, allocate(f"{kind} scratch", size) if size else None))
        parameters = [Parameter(name, declared) for name, declared, _ in arguments]
        return Built(self.code, parameters), [value for *_, value in arguments]


class Triton:
    def __init__(self, function: Any) -> None:
        self.wrapped = triton.Wrapped(function)
        self.function, self.name = self.wrapped.function, str(self.wrapped.function.__name__)
        self._binder = functools.cache(functools.partial(triton.Binder, self.function))
        self._variants: dict[tuple[str, int], Variant] = {}
        self._repeats, self._names = Repeats(), self.function.arg_names

    def launch(self, grid: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Run:
        names, values = self._names, (*args, *keywords.values())
        key = None if callable(grid) else grid, *keywords, *map(type, values)
        if run := self._repeats.run(key, (*values, grid)):
            return run
        given = [*names[: len(args)], *keywords]
        ours = [name for name in keywords if name not in names and name not in triton.OPTIONS]
        own = {name.removeprefix("launch_"): keywords.pop(name) for name in ours}
        config = own.pop("config", None) if self.wrapped.tuner else None
        if not (config is None or hasattr(config, "all_kwargs")):
            raise TypeError(f"config must be a triton.Config, such as one of the kernel's configs, not {config!r}.")
        if unknown := own.keys() - ({field.name for field in fields(Options)} - {"learn"}):
            raise TypeError(
                f"{min(unknown)} is no parameter of {self.name}({', '.join(names)}), no keyword of "
                f"launch, and none of Triton's options, such as num_warps and num_stages."
            )
        launch = _Launch(self, grid, args, keywords, Options(**own))
        if own.keys() <= {"backend", "check"}:
            launch.learn = functools.partial(self._learn, key, given, values, grid)
        return launch.run(config)

    def _learn(
        self,
        key: Hashable,
        given: Sequence[str],
        values: Sequence[Any],
        grid: Any,
        prepared: "_Prepared",
        issued: Issued,
        run: Run,
    ) -> None:
        """`given` names the values. A repeat also gets the grid, after them."""
        if not (prepared.is_current and not self.wrapped.has_callbacks and self._repeats.is_wanted(key)):
            return
        places = [given.index(x.name) if x.name in given else None for x in issued.arguments]
        repeat = repeat_of(issued, run, values, places, prepared.is_current, triton.integer_traits)
        if repeat and callable(grid):
            repeat = _with_grid(repeat, given, prepared.values, grid(prepared.values))
        self._repeats.add(key, repeat)

    def guarded(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Undoes what the hooks of a launch with these arguments write to its arrays."""
        configs = (*getattr(self.wrapped.tuner, "configs", ()), keywords.get("config"))
        if not (self.function.pre_run_hooks or any(getattr(config, "pre_hook", None) for config in configs)):
            return contextlib.nullcontext()
        given = dict(zip(self._names, args, strict=False)) | {x: keywords[x] for x in self._names if x in keywords}
        return unchanged(buffer.array for buffer in buffers_in(describe_all(given, given.values())))

    def bound(self, bind: Callable[..., Any], args: Iterable[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        names = self.function.arg_names
        keywords = {name: x for name, x in keywords.items() if name in names or name not in triton.OPTIONS}
        try:
            bound = bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"{self.name}({', '.join(names)}) cannot be launched so: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def variant(
        self, values: dict[str, Any], options: dict[str, Any], target: Target
    ) -> tuple[Variant, Callable[[], bool] | None]:
        specialised = self._binder(target.capability).specialise(values, options)
        if (key := (specialised.key, target.capability)) not in self._variants:
            self._variants[key] = Variant(specialised.compile())
        return self._variants[key], specialised.is_current


def _with_grid(repeat: Repeat, given: Sequence[str], values: Mapping[str, Any], extents: Any) -> Repeat:
    """Repeats a launch only if the caller's function gives the same grid. `values` has all the parameters."""
    others = {name: value for name, value in values.items() if name not in given}
    return lambda values: (
        repeat(values) if values[-1](others | dict(zip(given, values, strict=False))) == extents else None
    )


class _Prepared(NamedTuple):
    """A launch under one configuration, whose hooks have run."""

    variant: Variant
    values: dict[str, Any]  # of all parameters, as the caller's callbacks see them
    described: dict[str, Any]  # the same, with a Buffer for each array
    is_current: Callable[[], bool] | None


class _Launch:
    def __init__(
        self, kernel: Triton, grid: Any, args: Sequence[Any], keywords: dict[str, Any], options: Options
    ) -> None:
        self._kernel, self._grid, self._options = kernel, grid, options
        self.learn: Callable[[_Prepared, Issued, Run], None] | None = None
        self._given = kernel.bound(kernel.function.signature.bind_partial, args, keywords)
        self._positional = dict(zip(kernel.function.arg_names, map(unwrapped, args), strict=False))
        self._keywords = {name: unwrapped(value) for name, value in keywords.items()}
        self._arrays = self._described()
        self._where = options.where_to_run(kernel.name, device_of(list(self._arrays.values())))

    def _described(self) -> dict[str, Any]:
        described = zip(self._given, describe_all(self._given, self._given.values()), strict=True)
        return {name: value for name, value in described if any(buffers_in(value))}

    def run(self, config: Any) -> Run:
        wrapped, options = self._kernel.wrapped, self._options
        configs = [config] if config else wrapped.pruned(self._positional, self._keywords)
        is_tuned = not config and wrapped.tuner and len(wrapped.tuner.configs) > 1
        is_pinned = is_tuned and any(self._keywords.keys() & each.kwargs.keys() for each in configs)
        is_rehearsed = options.check and not options.stepper and not isinstance(self._where, Gpu)
        rehearsal = Rehearsal(wrapped.tuner, self._arrays) if is_tuned and not is_pinned and is_rehearsed else None
        first, prepared = self._first_that_fits(configs)
        options = replace(options, learn=functools.partial(self.learn, prepared)) if self.learn else options
        run, others = replace(self._issue(prepared, options), config=first), configs[configs.index(first) + 1 :]
        if is_tuned and not is_pinned:
            run = replace(
                run, other_configs=others, tuning_fault=self._rehearse(rehearsal, first, others) if rehearsal else ""
            )
        return run

    def _first_that_fits(self, configs: Sequence[Any]) -> tuple[Any, _Prepared]:
        """Passes over the configurations that Triton's tuner would. If none fits, the error is the last one's."""
        if not configs:
            raise InvalidConfig(f"pruning leaves {self._kernel.name} no configuration. Pass config=.")
        for config in configs[:-1]:
            with contextlib.suppress(PassedOver):
                return config, self._prepare(config)
        return configs[-1], self._prepare(configs[-1])

    def _prepare(self, config: Any) -> _Prepared:
        kernel, target = self._kernel, target_of(self._where)
        keywords = kernel.wrapped.keywords(self._positional, self._keywords, config)
        for hook in kernel.function.pre_run_hooks:
            hook(*self._positional.values(), **keywords)
        values = kernel.bound(kernel.function.signature.bind, self._positional.values(), keywords)
        if config:  # A hook may have written to an array that had to be copied.
            self._arrays = self._described()
        described = values | self._arrays
        variant, is_current = kernel.variant(
            described, {name: x for name, x in keywords.items() if name in triton.OPTIONS}, target
        )
        geometry = replace(variant.geometry(Dim3(1)), cluster=None, cooperative=False)
        try:
            geometry.validate(target, 0, variant.code.registers_if_limiting(geometry, target))
        except InvalidConfig as error:
            raise _TooLarge(str(error)) from None
        return _Prepared(variant, values, described, is_current)

    def _geometry(self, prepared: _Prepared) -> Geometry:
        grid = self._grid(prepared.values) if callable(self._grid) else self._grid
        return prepared.variant.geometry(as_dim3("grid", grid))

    def _issue(self, prepared: _Prepared, options: Options) -> Run:
        geometry, name = self._geometry(prepared), self._kernel.name
        if min(geometry.grid) == 0:  # Triton launches nothing.
            return Run(name, "gpu" if isinstance(self._where, Gpu) else "ptx", geometry.grid, geometry.block)
        built, values = prepared.variant.bind(geometry, prepared.described, self._scratch)
        return launch_built(name, built, geometry, values, options, self._where)

    def _scratch(self, name: str, size: int) -> Buffer:
        like = next((buffer.array for buffer in buffers_in(list(self._arrays.values()))), None)
        library, device = (like.library, like.device) if like and like.device is not None else (NUMPY, None)
        scratch = library.empty(Layout.dense((size,), np.dtype(np.uint8)), device)
        return Buffer(name, scratch.layout, scratch, is_scratch=True)

    def _rehearse(self, rehearsal: Rehearsal, first: Any, others: Sequence[Any]) -> str:
        """Does what the tuner would, once `first` has run alone. Says how that changes the result, if it does."""
        quiet = replace(self._options, count=False, trace=False)

        def trial_of(config: Any) -> Trial:
            prepared = self._prepare(config)

            def issue(check: bool) -> None:
                options = replace(quiet, check=check and quiet.check).within(self._geometry(prepared).grid)
                if options.blocks != []:
                    self._issue(prepared, options)

            return Trial(prepared.values | config.all_kwargs(), issue)

        if message := rehearsal.perform(self._kernel.name, first, others, trial_of):
            warn(KernelWarning(message))
        return message
