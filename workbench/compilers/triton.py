"""Triton kernels to PTX, specialised on their arguments as a real launch would. Needs no driver and no torch."""

import copy
import functools
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import BF16, BOOL, F16, F32, F64, INTEGERS, DType, integer_type, short_name
from workbench.core.errors import CompileError, InvalidConfig, Unavailable
from workbench.core.signature import POINTER, Buffer, Parameter, Type

OPTIONS = (
    "num_warps",
    "num_stages",
    "num_ctas",
    "maxnreg",
    "enable_fp_fusion",
    "enable_reflect_ftz",
    "sanitize_overflow",
    "launch_cooperative_grid",
    "launch_pdl",
    "debug",
)
_NAMES: dict[DType, str] = {
    **{dtype: short_name(dtype) for dtype in INTEGERS},
    F16: "fp16",
    BF16: "bf16",
    F32: "fp32",
    F64: "fp64",
    BOOL: "u1",
    np.dtype("float8_e4m3fn"): "fp8e4nv",
    np.dtype("float8_e5m2"): "fp8e5",
}
_TYPES = {name: dtype for dtype, name in _NAMES.items()} | {"i1": BOOL}


class StaticAssertion(CompileError):
    """A `tl.static_assert` failed, which rules out one configuration."""


class Argument(NamedTuple):
    """What the compiler learns of one argument."""

    name: str
    type: str  # in Triton's words; "constexpr" if it is folded in
    constant: Any = None
    constant_type: Any = None  # since 1 == 1.0 == True
    divisible: bool = False  # by 16

    @property
    def parameter(self) -> Parameter:
        if self.type.startswith("*"):
            return Parameter(self.name, POINTER)
        dtype = _TYPES[self.type]
        return Parameter(
            self.name, Type("integer" if dtype.kind in "iub" else "float", dtype.itemsize, dtype.itemsize, dtype)
        )


class Compiled(NamedTuple):
    ptx: str
    entry: str
    warps: int
    cluster: int
    shared_bytes: int
    scratch_bytes: int  # of global memory, for each block


def wrappers_and_kernel(function: Any) -> tuple[list[Any], Any]:
    """Its `autotune` and `heuristics` wrappers, outermost first, and the `jit` function inside them."""
    try:
        from triton.runtime import Autotuner, Heuristics, JITFunction
    except ImportError as error:
        raise Unavailable("Triton is not installed. It comes with this project's `triton` extra.") from error
    wrappers = []
    while isinstance(function, Autotuner | Heuristics):
        wrappers.append(function)
        function = function.fn
    if not isinstance(function, JITFunction):
        cure = " Unset TRITON_INTERPRET." * (type(function).__name__ == "InterpretedFunction")
        raise TypeError(f"from_triton takes a function under @triton.jit, not a {type(function).__name__}.{cure}")
    return wrappers, function


class Choice(NamedTuple):
    """The keywords that wrappers come to for a launch, and the configurations' hooks to call before it."""

    keywords: dict[str, Any]
    hooks: tuple[Callable[[], object], ...] = ()


def choices(wrappers: Sequence[Any], positional: dict[str, Any], so_far: Choice, config: Any) -> Iterator[Choice]:
    """One for each configuration that `autotune` would time, or for `config` alone. The caller's keywords win."""
    if not wrappers:
        yield so_far
        return
    (wrapper, *inner), keywords = wrappers, dict(so_far.keywords)
    if not hasattr(wrapper, "configs"):
        for name, heuristic in wrapper.values.items():
            keywords[name] = heuristic(positional | keywords)
        yield from choices(inner, positional, so_far._replace(keywords=keywords), config)
        return
    tuner = copy.copy(wrapper)  # pruning reads the arguments from it
    tuner.nargs = positional
    for each in [config] if config else tuner.prune_configs(keywords) if len(tuner.configs) > 1 else tuner.configs:
        tuned = each.all_kwargs() | keywords
        hooks = [functools.partial(each.pre_hook, positional | tuned)] if each.pre_hook else []
        yield from choices(inner, positional, Choice(tuned, (*so_far.hooks, *hooks)), config)


def specialise(function: Any, values: Mapping[str, Any]) -> tuple[Argument, ...]:
    return tuple(_specialise(parameter, values[parameter.name]) for parameter in function.params)


def _constant(name: str, value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_constant(name, item) for item in value)
    if isinstance(value, Buffer) or not isinstance(value, Hashable):
        raise TypeError(f"parameter {name} is a tl.constexpr, which cannot be an array, a list or a dict. Use a tuple.")
    return value.item() if isinstance(value, np.generic) else value


def _type_of(constant: Any) -> Any:
    return tuple(map(_type_of, constant)) if isinstance(constant, tuple) else type(constant)


def _specialise(parameter: Any, value: Any) -> Argument:
    name, freely = parameter.name, not parameter.do_not_specialize
    by_alignment = freely and not parameter.do_not_specialize_on_alignment
    if parameter.is_constexpr or value is None:
        value = _constant(name, value)
        return Argument(name, "constexpr", value, _type_of(value))
    if isinstance(value, Buffer) and not value.tiling and value.layout.dtype in _NAMES:
        pointer = parameter.annotation_type or f"*{'k' * parameter.is_const}{_NAMES[value.layout.dtype]}"
        return Argument(name, pointer, divisible=by_alignment and value.layout.alignment == 16)
    if isinstance(value, list):  # an array of pointers, as Triton's grouped GEMM takes
        return Argument(name, parameter.annotation_type or "*i64")
    if isinstance(value, bool | np.bool_):
        return Argument(name, parameter.annotation_type or "u1")
    if isinstance(value, numbers.Integral):
        declared = parameter.annotation_type or _NAMES[integer_type(int(value))]
        if value == 1 and freely and not parameter.annotation_type:
            return Argument(name, "constexpr", 1, int)
        return Argument(name, declared, divisible=by_alignment and declared[0] in "iu" and int(value) % 16 == 0)
    if isinstance(value, numbers.Real) or (isinstance(value, np.generic) and value.dtype == BF16):
        return Argument(name, parameter.annotation_type or "fp32")
    raise TypeError(
        f"parameter {name} takes an array, a list of arrays, a number or None, unless it is a tl.constexpr."
    )


def compile_triton(
    function: Any, arguments: Sequence[Argument], options: Mapping[str, Any], capability: int
) -> Compiled:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler.errors import CompileTimeAssertionFailure

    for name in ("num_warps", "num_ctas"):
        if not isinstance(count := options.get(name, 1), int) or count < 1 or count & count - 1:
            raise InvalidConfig(f"{name} must be a power of two, not {count!r}.")
    source = triton.compiler.ASTSource(
        function,
        {argument.name: argument.type for argument in arguments},
        {argument.name: argument.constant for argument in arguments if argument.type == "constexpr"},
        {(position,): [["tt.divisibility", 16]] for position, argument in enumerate(arguments) if argument.divisible},
    )
    try:
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"debug": bool(function.debug), **options})
    except (triton.TritonError, RuntimeError) as error:  # its later passes raise the second
        kind = StaticAssertion if isinstance(error, CompileTimeAssertionFailure) else CompileError
        raise kind(f"{function.__name__} does not compile:\n{error}") from error
    about = kernel.metadata
    return Compiled(
        kernel.asm["ptx"], about.name, about.num_warps, about.num_ctas, about.shared, about.global_scratch_size
    )
