"""`wb.Scaled`, a quantised operand of matmul, and `wb.quantise`, which makes one."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import ml_dtypes
import numpy as np

from workbench.core.checks import is_positive
from workbench.core.dtypes import BF16, F16, F32, FLOATS, FP8, FP8_NAMES, I4, I8, U8, DType, NDArray
from workbench.core.layouts import Layout, Shape, broadcast_shapes, ceil_div
from workbench.runtime.arrays import as_array
from workbench.runtime.transfers import beside, on_host

_VALUES = ("float8_e4m3fn", "float8_e5m2", "int8", "float16", "bfloat16")
_SCALES = ("float32", "float16", "bfloat16")


class Form(NamedTuple):
    """What a `Scaled` knows beside its arrays."""

    block: tuple[int, int]
    extents: tuple[int, int]  # the rows and columns, which count 4-bit values one by one
    packed: int | None  # -2 or -1

    @property
    def counts(self) -> tuple[int, int]:
        """How many blocks there are along each axis."""
        return ceil_div(self.extents[0], self.block[0]), ceil_div(self.extents[1], self.block[1])

    def __str__(self) -> str:
        return f"in blocks of {self.block} of {self.extents}" + f" 4-bit values, packed={self.packed}" * bool(
            self.packed
        )

    def as_matrices(self, scales: Shape) -> Shape:
        """The shape of some scales, with the axes that one scale, or a single row or column of them, may leave out."""
        return scales if len(scales) > 1 else (*scales, 1, 1)[:2][:: -1 if self.counts[0] == 1 else 1]


@dataclass(frozen=True, kw_only=True)
class ScalesLayout(Layout):
    """The layout of a call's input that holds scales. It says whose they are, so that plans need only layouts."""

    of: str
    form: Form

    def __str__(self) -> str:
        return f"{super().__str__()} for blocks of {self.form.block}" + " of 4-bit values" * bool(self.form.packed)


class Scaled:
    """An operand of `matmul` that stands for each value times the scale of its block.

    values: (..., rows, columns) of e4m3, e5m2, int8, f16 or bf16.
    scales: f32, f16 or bf16, one for each block. The last blocks along an axis may be smaller.
    block: (rows, columns). You may leave it out for one scale, or for scales of shape (rows, 1) or (1, columns).
    packed: the axis along which each byte of `values` holds two signed 4-bit integers, the first in its low half.
    extent: how many of them that axis has, if its last byte is half empty.
    """

    def __init__(
        self,
        values: Any,
        scales: Any,
        block: Sequence[int] | None = None,
        *,
        packed: int | None = None,
        extent: int | None = None,
    ) -> None:
        if _type_name(values) == "int4" and packed is None:  # NumPy gives each of these a byte.
            values = values.astype(I8)
        if isinstance(scales, (int, float, list, tuple)) and hasattr(values, "new_tensor"):  # torch can trace this.
            scales = values.new_empty(()).float().new_tensor(scales)
        elif isinstance(scales, (numbers.Real, np.generic, list, tuple)):
            scales = _beside(np.asarray(scales).astype(F32, casting="same_kind"), values)
        _check_types(_type_name(values), _type_name(scales), is_packed=packed is not None)
        shape, given = tuple(map(int, values.shape)), tuple(map(int, scales.shape))
        extents, packed = _extents(shape, packed, extent)
        self.values, self.scales = values, scales
        self.form = Form(_block(block, extents, given), extents, packed)
        matrices = self.form.as_matrices(given)
        # One scale may also stand for an axis that is empty.
        pairs = zip(matrices[-2:], self.form.counts, strict=True)
        fits = all(own == count or (own == 1 and count == 0) for own, count in pairs)
        if not fits or broadcast_shapes(matrices[:-2], shape[:-2]) != shape[:-2]:
            raise ValueError(
                f"values of shape {self.shape} in blocks of {self.block} need scales of shape "
                f"{(*shape[:-2], *self.form.counts)}, but these have {given}. Pass those, or another block."
            )

    @classmethod
    def of(cls, values: Any, scales: Any, form: Form) -> Self:
        """An operand with the blocks and the packing of another."""
        return cls(values, scales, form.block, packed=form.packed, extent=form.packed and form.extents[form.packed])

    @property
    def block(self) -> tuple[int, int]:
        return self.form.block

    @property
    def shape(self) -> Shape:
        return (*self.values.shape[:-2], *self.form.extents)

    @property
    def mT(self) -> Self:
        """The transposed matrices, as views. Weights that are stored as (N, K) multiply as `matmul(x, w.mT)`."""
        scales = self.scales.swapaxes(-1, -2) if len(self.scales.shape) > 1 else self.scales
        block, extents, packed = self.form
        return self.of(self.values.swapaxes(-1, -2), scales, Form(block[::-1], extents[::-1], packed and -3 - packed))

    @property
    def T(self) -> Self:
        if len(self.shape) > 2:
            raise ValueError(f".T would reverse all axes of {self.shape}. Use .mT, which transposes each matrix.")
        return self.mT

    def dequantise(self) -> Any:
        """Each value times its scale, in f32, as an array of the values' kind. It is computed on the host."""
        values, scales, (block, extents, packed) = _fetched(self.values), _fetched(self.scales), self.form
        if packed:
            values = _unpacked(values, packed)[..., : extents[0], : extents[1]]
        spread = _spread(scales.reshape(self.form.as_matrices(scales.shape)), block, extents)
        with np.errstate(all="ignore"):
            return _beside(values.astype(F32) * spread.astype(F32), self.values)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a Scaled is a factor of matmul, and no array. Use its dequantise(), or its values and scales.")

    def __repr__(self) -> str:
        kind = "int4" if self.form.packed else _type_name(self.values)
        return f"Scaled({kind}{list(self.shape)}, {_type_name(self.scales)} scales, block={self.block})"


def flattened(a: Any, b: Any, *more: Any) -> tuple[Any, ...]:
    """A call's operands as plain arrays, with any scales last."""
    values = (x.values if isinstance(x, Scaled) else x for x in (a, b))
    return *values, *more, *(x.scales for x in (a, b) if isinstance(x, Scaled))


def _type_name(array: Any) -> str:
    """This is quicker than describing the array, and torch.compile can trace it."""
    if not hasattr(array, "dtype"):
        raise TypeError(f"Scaled takes arrays, which have a type, not a {type(array).__name__}. Use wb.quantise.")
    return array.dtype.name if isinstance(array.dtype, np.dtype) else str(array.dtype).rpartition(".")[2]


def _check_types(values: str, scales: str, *, is_packed: bool) -> None:
    if is_packed and values not in ("uint8", "int8"):
        raise TypeError(f"packed values are bytes, but these are {values}. View them as uint8, packed axis last.")
    if not is_packed and values not in _VALUES:
        cure = "If each byte holds two 4-bit values, pass packed=axis" if values == "uint8" else "Use wb.quantise"
        raise TypeError(f"the values are {values}, but Scaled takes {', '.join(_VALUES)}. {cure}.")
    if scales not in _SCALES:
        raise TypeError(f"the scales are {scales}, but Scaled takes {', '.join(_SCALES)}. Convert them to float32.")


def _extents(shape: Shape, packed: int | None, extent: int | None) -> tuple[tuple[int, int], int | None]:
    """The rows and columns of the values, and the packed axis counted from the end."""
    if len(shape) < 2:
        raise ValueError(
            f"the values have shape {shape}, but Scaled takes matrices. Reshape them to a row or a column."
        )
    if packed is None:
        if extent is not None:
            raise TypeError("extent counts 4-bit values. Pass it with packed=axis.")
        return (shape[-2], shape[-1]), None
    if isinstance(packed, bool) or packed not in (-2, -1, len(shape) - 2, len(shape) - 1):
        raise ValueError(f"packed is {packed!r}, but must be one of the last two axes. Use -1 or -2.")
    axis = packed - len(shape) if packed >= 0 else packed
    most = 2 * shape[axis]
    if extent is not None and not most - 1 <= extent <= most:
        raise ValueError(f"extent is {extent!r}, but {shape[axis]} bytes hold {most} values or one fewer.")
    count = most if extent is None else int(extent)
    return ((count, shape[-1]) if axis == -2 else (shape[-2], count)), axis


def _block(block: Any, extents: tuple[int, int], scales: Shape) -> tuple[int, int]:
    if block is None:
        counts = (1, 1) if scales in ((), (1,)) else scales[-2:]
        if len(counts) < 2 or any(count not in (1, n) for count, n in zip(counts, extents, strict=True)):
            raise ValueError(
                f"scales of shape {scales} do not show which of {extents} values each one is for. "
                "Pass block=(rows, columns)."
            )
        block = [max(n, 1) if count == 1 else 1 for count, n in zip(counts, extents, strict=True)]
    if not isinstance(block, list | tuple) or len(block) != 2 or not all(map(is_positive, block)):
        raise ValueError(f"block={block!r} is not valid. Use two positive integers: (rows, columns).")
    return int(block[0]), int(block[1])


def quantise(
    array: Any, dtype: Any = "e4m3", block: Sequence[int] | None = None, *, scale_dtype: Any = "f32"
) -> Scaled:
    """Rounds matrices to "e4m3", "e5m2", "int8" or packed "int4". It works on the host, and returns to their device.

    block: the (rows, columns) that share a scale; by default a whole matrix. Each block's largest magnitude becomes the
    type's largest value. Values lie contiguous along a block of one row or column, and otherwise as the array does.
    """
    to, scale_type = _named(dtype, "dtype", (*FP8, I8, I4)), _named(scale_dtype, "scale_dtype", (F32, F16, BF16))
    source, x = as_array(untracked(array), "the array"), _fetched(array)
    if x.ndim < 2 or x.dtype not in FLOATS:
        raise TypeError(f"quantise takes matrices of f16, bf16, f32 or f64, not {source.layout}.")
    extents = x.shape[-2], x.shape[-1]
    block, x = _block(block, extents, ()), x.astype(np.promote_types(F32, x.dtype))
    largest = abs(x)
    for axis in (-2, -1):
        largest = np.maximum.reduceat(largest, np.arange(0, extents[axis], block[axis]), axis)
    most = float(ml_dtypes.finfo(to).max if to in FP8 else ml_dtypes.iinfo(to).max)
    limits = ml_dtypes.finfo(scale_type)
    if not (largest / most <= float(limits.max)).all():
        raise ValueError(f"the array holds {largest.max()}, which no {scale_type} scale brings into range. Replace it.")
    # A subnormal scale has few bits, so it is rounded up, which keeps its block in range.
    step, wanted = float(limits.smallest_subnormal), largest.astype(np.float64) / most
    rounded_up = np.maximum(np.ceil(wanted / step), 1) * step
    scales = np.where(wanted < float(limits.smallest_normal), rounded_up, wanted).astype(scale_type)
    x /= _spread(scales.astype(x.dtype), block, extents)
    x.clip(-most, most, out=x)
    values = x.astype(to) if to in FP8 else np.rint(x, out=x).astype(I8)

    is_transposed = source.layout.axis_order[-1] == x.ndim - 2 if min(block) > 1 or max(block) == 1 else block[0] > 1
    along = -2 if is_transposed else -1
    stored = _beside(_packed(values, along) if to == I4 else values, array, transposed=is_transposed)
    packed, extent = (along, extents[along]) if to == I4 else (None, None)
    # A warp reads the scales of neighbouring lines together, so those are adjacent.
    return Scaled(stored, _beside(scales, array, transposed=not is_transposed), block, packed=packed, extent=extent)


def _named(requested: Any, role: str, choices: Sequence[DType]) -> DType:
    short = FP8_NAMES | {F32: "f32", F16: "f16", BF16: "bf16"}
    name = getattr(requested, "__name__", str(requested)).removeprefix("torch.")
    for dtype in choices:
        if name in (dtype.name, short.get(dtype)):
            return dtype
    listed = ", ".join(repr(short.get(dtype, dtype.name)) for dtype in choices)
    raise TypeError(f"{role}={requested!r} is not supported. Use one of {listed}.")


def untracked(array: Any) -> Any:
    return array.detach() if getattr(array, "requires_grad", False) else array


def _beside(values: NDArray, like: Any, *, transposed: bool = False) -> Any:
    copy = beside(values, as_array(untracked(like), "the array"), transposed=transposed)
    return copy.to(like.device) if hasattr(like, "is_cuda") else copy  # An emulated GPU's tensors lie on the host.


def _fetched(array: Any) -> NDArray:
    with on_host([as_array(untracked(array), "the array")], written=[]) as (local,):
        return np.asarray(local.host)


def _spread(scales: NDArray, block: tuple[int, int], extents: tuple[int, int]) -> NDArray:
    """The scale of each element."""
    return scales.take(np.arange(extents[0]) // block[0], -2).take(np.arange(extents[1]) // block[1], -1)


def _packed(values: NDArray, axis: int) -> NDArray:
    halves = np.moveaxis(values, axis, 0).view(U8) & 15
    pairs = halves[::2].copy()
    pairs[: len(halves) // 2] |= halves[1::2] << 4
    return np.moveaxis(pairs, 0, axis)


def _unpacked(pairs: NDArray, axis: int) -> NDArray:
    signed, shape = pairs.view(I8), list(pairs.shape)
    shape[axis] *= 2
    return np.stack([signed << 4 >> 4, signed >> 4], axis).reshape(shape)
