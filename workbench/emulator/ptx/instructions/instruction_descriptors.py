"""Decodes the instruction descriptor of `tcgen05.mma`, a value that a kernel makes at run time."""

import functools
from typing import NamedTuple

import numpy as np

from workbench.core.architectures import Architecture
from workbench.core.dtypes import U32, DType, NDArray
from workbench.emulator.arithmetic.tensor import TensorOp, tensor_core
from workbench.emulator.ptx.stop import StoppedWarp
from workbench.emulator.ptx.syntax import TYPES
from workbench.emulator.ptx.vm.tensor_products import PRODUCT

_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
# For each kind, the types of A and B by their codes.
KINDS = {"f16": {0: "f16", 1: "bf16"}, "tf32": {2: "tf32"}, "i8": {0: "u8", 1: "s8"}, "f8f6f4": _NARROW}
KINDS |= {"mxf8f6f4": _NARROW, "mxf4": {1: "fp4"}, "mxf4nvf4": {1: "fp4"}}
_RESULTS = {"f16": ("f16", "f32"), "bf16": ("f32",), "tf32": ("f32",), "u8": ("s32",), "s8": ("s32",)}
_BITS = {"e2m3": 6, "e3m2": 6, "e2m1": 4}
_SIGNS = {"fp4": 0x88, "e2m1": 0x20, "e2m3": 0x20, "e3m2": 0x20}


class Form(NamedTuple):
    """What the instruction itself says. `scales` is how many each row has, or 0."""

    kind: str
    blocks: int
    scales: int
    has_a_descriptor: bool
    halves_d: bool
    architecture: Architecture

    @property
    def element(self) -> DType:
        return TYPES[{"f16": "u16", "tf32": "u32"}.get(self.kind, "u8")]


def decode_at(form: Form, descriptor: int, decoded: int, warp: StoppedWarp) -> None:
    """Fills the register `decoded` from the register `descriptor`."""
    value, *others = {int(warp.register(descriptor, U32)[lane]) for lane in warp.lanes}
    try:
        if others:
            raise NotImplementedError("lanes that issue different products at once")
        warp.register(decoded, TYPES["s64"])[: PRODUCT.itemsize // 8] = _decode(form, value)
    except ValueError as error:
        raise warp.fault(
            "trap", f"the instruction descriptor {value:#010x} is not valid: {error}.", warp.lanes[0]
        ) from None
    except NotImplementedError as error:
        raise warp.unmodelled(str(error)) from None


@functools.lru_cache(1024)
def _decode(form: Form, descriptor: int) -> NDArray:
    def field(first: int, width: int = 1) -> int:
        return descriptor >> first & (1 << width) - 1

    types, scales, size = KINDS[form.kind], form.scales, form.element.itemsize
    a, b = (types.get(field(first, 3), "") for first in (7, 10))
    d = "f32" if scales else ("f16", "f32", "s32", "")[field(4, 2)]
    m, n, a_k_major, b_k_major = 16 * field(24, 5), 8 * field(17, 6), not field(15), not field(16)
    scale_bytes, by_powers = (field(29, 2), field(4, 2)) if scales else (0, 0), bool(field(23))
    heights = (128 * form.blocks, 128) if scales else (64 * form.blocks, 128 * form.blocks)
    step = 8 * form.blocks * (2 if size == 1 and not b_k_major else 1)
    rules = {
        f"its types of A and B must be among those of .kind::{form.kind}": a and b and (size == 1 or a == b),
        f".{a} does not add up in the type of D that it names": d in _RESULTS.get(a, ("f16", "f32")),
        f"M must be {' or '.join(map(str, sorted({*heights})))}, not {m}": m in heights,
        f"N must be a multiple of {step} up to 256, not {n}": n in range(step, 257, step),
        "it must not be marked as sparse, nor set reserved bits": not descriptor & (0x4C if scales else 0x20800044),
        "packed fp4 cannot be transposed": a != "fp4" or (a_k_major and b_k_major),
        "an A in tensor memory cannot be transposed": form.has_a_descriptor or a_k_major,
        "integers cannot be negated": d != "s32" or not field(13, 2),
        "only .kind::mxf4nvf4 with blocks of 16 takes ue4m3 scales": by_powers or scales in (0, 4),
        f"a line's {scales} scales must start at a multiple of {scales} in their cell": not any(
            byte % scales for byte in scale_bytes if scales
        ),
    }
    if broken := next((rule for rule, holds in rules.items() if not holds), None):
        raise ValueError(broken)
    if (scales and (field(31) or m // form.blocks < 128)) or (form.halves_d and d != "f32"):
        raise NotImplementedError("a scaled product with K = 96 or 64 rows in a block, or scale-input-d on f16 sums")
    rule, depth = form.architecture.sum_rule("tcgen05", a), 32 // size
    op = TensorOp(a, b, d, depth, rule, d == "s32" and bool(field(3)), scales, "ue8m0" if by_powers else "ue4m3")
    said = {"descriptor": descriptor, "core": tensor_core(op).address, "scales": scales}
    said |= {"rows": m // form.blocks, "columns": n // form.blocks, "multiply_adds": m * n * depth * (1 + (a == "fp4"))}
    said |= {"a_bits": _BITS.get(a, 8 * size), "b_bits": _BITS.get(b, 8 * size)}
    said |= {
        "a_k_major": a_k_major,
        "b_k_major": b_k_major,
        "a_scale_byte": scale_bytes[0],
        "b_scale_byte": scale_bytes[1],
    }
    said["a_sign"] = (field(13) ^ field(14)) * _SIGNS.get(a, 1 << 8 * size - 1)
    return np.array([said[name] for name in PRODUCT.names or ()], np.int64)
