"""cuTensorMapEncodeTiled, and the calls through which programs find it without linking the driver."""

import ctypes

from workbench.core.dtypes import BF16, F32, F64, DType
from workbench.core.errors import InvalidConfig, Unavailable
from workbench.core.layouts import VECTOR_BYTES, Layout, alignment_of
from workbench.core.tensor_maps import ELEMENT_TYPES, FP4, NARROW_BITS, SWIZZLES, Tiling
from workbench.dropin.programs.calls.registry import Int, load, serves, store
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.status import Failure, Status, require

# By the values of CUtensorMapDataType. Those that flush to zero are not modelled.
_TF32 = 11
_TYPES: dict[int, DType] = {**dict(enumerate(ELEMENT_TYPES[:8])), 8: F64, 9: BF16, _TF32: F32}
_TYPES |= dict.fromkeys(NARROW_BITS, ELEMENT_TYPES[0])
# By the values of CUtensorMapSwizzle: its span, and the bytes that it moves as one.
_SWIZZLES = {**{mode: (span, 16) for mode, span in enumerate(SWIZZLES)}, 4: (128, 32), 6: (128, 64)}
_FAILS = "cuTensorMapEncodeTiled fails:"


@serves("cuTensorMapEncodeTiled", needs_device=False)
def encode_tiled(
    context: Context,
    out: int,
    element: Int,
    rank: Int,
    address: int,
    extents: int,
    strides: int,
    box: int,
    steps: int,
    interleave: Int,
    swizzle: Int,
    promotion: Int,
    fill: Int,
) -> None:
    """The driver's arrays list the fastest axis first. Its CUDA_ERROR_INVALID_VALUE has the runtime's number."""
    require(1 <= rank <= 5, why=f"{_FAILS} the rank must be from 1 to 5, not {rank}.")
    unmodelled = {
        f"the data type {element}": element not in _TYPES,
        f"the swizzle {swizzle}": swizzle not in _SWIZZLES,
        "an interleaved layout": interleave,
        "element strides other than 1": set(load(steps, f"{rank}I")) != {1},
    }
    if what := next(filter(unmodelled.get, unmodelled), None):
        raise Unavailable(f"the emulator does not model a tensor map with {what}.")
    dtype, pitches = _TYPES[element], load(strides, f"{rank - 1}Q")[::-1] if rank > 1 else ()
    are_aligned = not any(pitch % VECTOR_BYTES for pitch in pitches)
    require(are_aligned, why=f"{_FAILS} the strides {pitches} must be multiples of 16 bytes. Pad the rows.")
    in_elements = (*(pitch // dtype.itemsize for pitch in pitches), 1)
    narrow, (span, atom_bytes) = element * (element in NARROW_BITS), _SWIZZLES[swizzle]
    is_supported = context.target.capability >= 100 or (not narrow and atom_bytes == 16)
    require(is_supported, why=f"{_FAILS} elements of under 8 bits and wide swizzles need sm_100 or later.")
    (extent, *outer), (row, *rows) = load(extents, f"{rank}Q"), load(box, f"{rank}I")
    layout = Layout((*outer[::-1], extent * NARROW_BITS.get(narrow, 8) // 8), in_elements, dtype, alignment_of(address))
    try:
        tiling = Tiling(
            layout, (*rows[::-1], row >> (narrow == FP4)), span, element == _TF32, bool(fill), narrow, atom_bytes
        )
    except InvalidConfig as error:
        raise Failure(Status.INVALID_VALUE, f"{_FAILS} {error}") from None
    store(out, "128s", tiling.descriptor(address))


@serves("cudaGetDriverEntryPoint", needs_device=False)
def entry_point(context: Context, name: int, out: int, flags: int, result_out: int) -> None:
    require(name)
    if (function := ctypes.string_at(name).decode(errors="replace")) != "cuTensorMapEncodeTiled":
        raise Unavailable(f"the emulator does not model {function}. Of the driver, it has cuTensorMapEncodeTiled.")
    store(out, "P", context.encode_tensor_map)
    if result_out:
        store(result_out, "i", 0)


@serves("cudaGetDriverEntryPointByVersion", needs_device=False)
def entry_point_by_version(context: Context, name: int, out: int, version: Int, flags: int, result_out: int) -> None:
    entry_point(context, name, out, flags, result_out)
