"""Triton and Gluon kernels to PTX, bound and specialised by Triton itself. Needs no driver and no torch.

This module holds all that we use of Triton's private names. It is imported only for a Triton kernel.
"""

import copy
import dataclasses
import linecache
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.compilers.triton_sources import Sources
from workbench.core.cache import digest
from workbench.core.dtypes import BF16, BOOL, F16, F32, F64, FP8, I32, I64, INTEGERS, DType, short_name
from workbench.core.errors import CompileError, InvalidConfig, PassedOver, Unavailable
from workbench.core.interrupts import uninterrupted
from workbench.core.layouts import Layout
from workbench.core.signature import POINTER, TENSOR_MAP, Buffer, Type, number_type, pointer_to
from workbench.core.tensor_maps import PADDED_FP4, SWIZZLES, Tiling

try:
    with uninterrupted():
        import triton
        from triton._C.libtriton import get_cache_invalidating_env_vars
        from triton.backends.compiler import GPUTarget
        from triton.backends.nvidia.compiler import CUDAOptions
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.experimental.gluon._runtime import GluonASTSource
        from triton.runtime import Autotuner, Heuristics, JITFunction
        from triton.runtime.errors import PTXASError
        from triton.runtime.jit import create_function_from_signature
except ImportError as error:
    raise Unavailable("Triton is not installed. It comes with this project's `triton` extra.") from error

OPTIONS = tuple(field.name for field in dataclasses.fields(CUDAOptions))
_TYPES: dict[str, DType] = {short_name(dtype): dtype for dtype in INTEGERS}
_TYPES |= {
    "fp16": F16,
    "bf16": BF16,
    "fp32": F32,
    "fp64": F64,
    "u1": BOOL,
    "i1": BOOL,
    "fp8e4nv": FP8[0],
    "fp8e5": FP8[1],
}


class RuledOut(CompileError, PassedOver):
    """A `tl.static_assert` or the assembler has refused one configuration, which Triton's tuner passes over."""


class Wrapped:
    """A `jit` function inside its `autotune` and `heuristics` wrappers."""

    def __init__(self, function: Any) -> None:
        self._wrappers = []  # outermost first
        while isinstance(function, Autotuner | Heuristics):
            self._wrappers.append(function)
            function = function.fn
        if not isinstance(function, JITFunction):
            cure = " Unset TRITON_INTERPRET." * (type(function).__name__ == "InterpretedFunction")
            raise TypeError(f"from_triton takes a function under @triton.jit, not a {type(function).__name__}.{cure}")
        self.function = function
        self.tuner: Any = next((wrapper for wrapper in self._wrappers if isinstance(wrapper, Autotuner)), None)

    @property
    def has_callbacks(self) -> bool:
        """Whether the wrappers run the user's code at each launch."""
        return any(
            isinstance(x, Heuristics) or x.early_config_prune or x.perf_model or any(y.pre_hook for y in x.configs)
            for x in self._wrappers
        )

    def pruned(self, positional: dict[str, Any], keywords: dict[str, Any]) -> list[Any]:
        """The configurations that the tuner would time; `[None]` if there is no tuner."""
        if not self.tuner or len(self.tuner.configs) == 1:
            return list(self.tuner.configs) if self.tuner else [None]
        tuner = copy.copy(self.tuner)  # Pruning reads the arguments from it.
        tuner.nargs = positional
        return list(tuner.prune_configs(self.keywords(positional, keywords, None)))

    def keywords(self, positional: dict[str, Any], keywords: dict[str, Any], config: Any) -> dict[str, Any]:
        """What the wrappers pass on under `config`, whose `pre_hook` this calls. With None, what reaches the tuner."""
        keywords = dict(keywords)
        for wrapper in self._wrappers:
            if isinstance(wrapper, Heuristics):
                for name, heuristic in wrapper.values.items():
                    keywords[name] = heuristic(positional | keywords)
            elif config is None:
                break
            else:
                own = config if wrapper is self.tuner else wrapper.configs[0]
                keywords = own.all_kwargs() | keywords
                if own.pre_hook:
                    own.pre_hook(positional | keywords)
        return keywords


@dataclasses.dataclass(frozen=True)
class _TensorForBinder:
    """All that Triton's binder asks of a tensor."""

    dtype: Any
    offset: int

    def data_ptr(self) -> int:
        return self.offset % 256


def _for_binder(name: str, value: Any, *, is_constexpr: bool) -> Any:
    if isinstance(value, tuple):
        items = [_for_binder(name, item, is_constexpr=is_constexpr) for item in value]
        return getattr(value, "_make", tuple)(items)
    if is_constexpr and isinstance(value, Buffer | list | dict | set):
        raise TypeError(f"parameter {name} is a tl.constexpr, which cannot be an array, a list or a dict. Use a tuple.")
    if isinstance(value, list):  # an array of pointers, as Triton's grouped GEMM takes
        return _TensorForBinder(I64, 8)
    if not isinstance(value, Buffer):
        return value.item() if isinstance(value, np.generic) else value
    if value.tiling:
        raise TypeError(f"parameter {name} was given a wb.TensorMap. Pass Triton's own TensorDescriptor.")
    if hasattr(value.wrapper, "block_shape"):
        return value.wrapper
    return _TensorForBinder((value.wrapper or value.layout).dtype, value.array.offset)


class Specialised(NamedTuple):
    """A kernel with the types, constants and options of one launch."""

    key: str
    source: Any
    options: Any
    target: Any
    files: Sequence[str]
    is_current: Callable[[], bool] | None  # a quick test that the code would still be the same, if there is one

    def compile(self) -> "TritonBinary":
        try:
            kernel = triton.compile(self.source, self.target, vars(self.options))
        except (triton.TritonError, RuntimeError) as error:  # Its later passes raise the second.
            kind = RuledOut if isinstance(error, CompileTimeAssertionFailure | PTXASError) else CompileError
            raise kind(f"{self.source.name} does not compile:\n{error}") from error
        return TritonBinary(kernel.asm["ptx"], kernel.metadata, self.source.signature, self.files)


class Binder:
    """Triton's binder for one function and architecture. It leaves the function's own caches alone."""

    def __init__(self, function: Any, capability: int) -> None:
        self._function, self._target = function, GPUTarget("cuda", capability, 32)
        self._backend = triton.compiler.make_backend(self._target)
        self._bind = create_function_from_signature(function.signature, function.params, self._backend)

    def specialise(self, values: Mapping[str, Any], options: Mapping[str, Any]) -> Specialised:
        """Specialises the kernel for `values`, which has every parameter's value, with a Buffer for each array."""
        function, knobs = self._function, triton.knobs
        options = {name: x.item() if isinstance(x, np.generic) else x for name, x in options.items()}
        for name in ("num_warps", "num_ctas"):
            if not isinstance(count := options.get(name, 1), int) or count < 1 or count & count - 1:
                raise InvalidConfig(f"{name} must be a power of two, not {count!r}.")
        options["debug"] = options.get("debug", function.debug) or knobs.runtime.debug
        options["instrumentation_mode"] = knobs.compilation.instrumentation_mode
        given = {x.name: _for_binder(x.name, values[x.name], is_constexpr=x.is_constexpr) for x in function.params}
        try:
            bound, specialisation, _ = self._bind(**given)
        except (TypeError, KeyError) as error:
            raise TypeError(
                f"a parameter of {function.__name__} that is no tl.constexpr takes an array of one of Triton's types, "
                f"a list of arrays, a tensor descriptor, a number, None, or a tuple of those. Triton says: {error}"
            ) from None
        try:
            parsed, signature, constants, attributes = function._pack_args(
                self._backend, options, bound, specialisation, options
            )
        except (ValueError, AssertionError) as error:
            raise InvalidConfig(f"Triton refuses the options of {function.__name__}: {error}") from None
        source = (GluonASTSource if function.is_gluon() else triton.compiler.ASTSource)(
            function, signature, constants, attributes
        )
        sources = Sources()
        code = digest(sources.fingerprint([function, signature, constants, attributes]))
        source.hash = lambda: code
        key = digest((code, parsed, sorted(get_cache_invalidating_env_vars().items())))
        return Specialised(key, source, parsed, self._target, list(sources.files), _watching(function, sources))


def _watching(function: Any, sources: Sources) -> Callable[[], bool] | None:
    if sources.readings is None:
        return None
    (readers, values), knobs = zip(*sources.readings.values(), strict=True), triton.knobs

    def settings() -> object:
        return knobs.runtime.debug, knobs.compilation.instrumentation_mode, get_cache_invalidating_env_vars()

    before = settings()
    return lambda: (
        all(map(operator.is_, map(operator.call, readers), values))
        and settings() == before
        and not function.pre_run_hooks
    )


def integer_traits(value: int) -> object:
    """All that Triton's binder asks of an integer."""
    return value == 1, value % 16 == 0, -(2**31) <= value < 2**31, value < 2**63


class TritonBinary(NamedTuple):
    ptx: str
    metadata: Any
    signature: Mapping[str, Any]
    files: Sequence[str]  # of the user's functions

    def texts(self, *, by_path: bool) -> dict[str, str]:
        """The text of each file. It goes by its bare name, unless that is ambiguous or `by_path` is set."""
        recorded, names = re.findall(r'^\s*\.file\s+\d+\s+"(.*)"', self.ptx, re.MULTILINE), [*map(Path, self.files)]

        def key(file: Path) -> str:
            # Triton's cache may hold the path that a file had on another day, and then only its end agrees.
            ends = (Path(*file.parts[at:]).as_posix() for at in range(len(file.parts)))
            is_clear = not by_path and [other.name for other in names].count(file.name) == 1
            found = (end for end in ends if any(f"/{path}".endswith(f"/{end}") for path in recorded))
            return file.name if is_clear else next(found, file.as_posix())

        return {key(file): "".join(linecache.getlines(str(file))) for file in names}

    def arguments(self, values: Mapping[str, Any]) -> Iterator[tuple[str, Type, Any]]:
        """The name, type and value of each parameter of the PTX, up to the scratch memory that Triton appends."""
        boxes = iter(getattr(self.metadata, "tensordesc_meta", None) or ())  # A kernel compiled from IR has none.

        def flattened(name: str, kind: Any, value: Any) -> Iterator[tuple[str, Type, Any]]:
            if isinstance(kind, tuple):
                for position, item in enumerate(kind):
                    yield from flattened(f"{name}[{position}]", item, value[position])
            elif kind.startswith("tensordesc"):
                yield from ((name, *part) for part in _descriptor(value, next(boxes, None)))
            elif kind.startswith("*") and type(value) is int:
                yield name, number_type(_TYPES["u64"]), value
            elif kind.startswith("*"):
                dtype = _TYPES.get(kind.lstrip("*k")) if isinstance(value, Buffer) and not value.wrapper else None
                yield name, POINTER if dtype is None else pointer_to(number_type(dtype)), value
            elif kind != "constexpr":
                yield name, number_type(_TYPES[kind]), value

        for name, kind in self.signature.items():
            yield from flattened(name, kind, values[name])


def _descriptor(buffer: Buffer, box: Mapping[str, Any] | None) -> Iterator[tuple[Type, Any]]:
    """A tensor map, and then its shape and strides. Before Hopper there is no `box`, and no tensor map."""
    given = buffer.wrapper
    shape, strides = tuple(map(int, given.shape)), tuple(map(int, given.strides))
    flags = [given.padding == "nan", *([given.round_f32_to_tf32] if hasattr(given, "round_f32_to_tf32") else [])]
    if box is None:
        yield POINTER, buffer
        yield from ((number_type(I64), count) for count in (*shape, *strides))
        yield from ((number_type(BOOL), flag) for flag in flags)
    elif box.get("is_im2col"):
        raise Unavailable(f"{buffer.name} is a descriptor for im2col copies, which are not modelled.")
    else:
        layout = Layout(shape, strides, buffer.layout.dtype, buffer.layout.alignment)
        narrow = PADDED_FP4 * box["fp4_padded"]
        tiling = Tiling(layout, tuple(box["block_size"]), SWIZZLES[box["swizzle"]], any(flags[1:]), flags[0], narrow)
        shape = tiling.in_elements()[0][::-1]
        yield TENSOR_MAP, dataclasses.replace(buffer, tiling=tiling, checks_gaps=False)
    yield from ((number_type(I32), extent) for extent in shape)
    yield from ((number_type(I64), stride) for stride in strides)
