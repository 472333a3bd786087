"""What all GPUs of one compute capability have in common: limits, instruction set and tensor-core arithmetic.

To add an architecture, add a row to `ARCHITECTURES`. The named cards are in `targets.py`.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

# Families of instructions beyond sm_80's. "clusters" includes TMA and bulk copies, which came with them.
Feature = Literal["clusters", "wgmma", "tcgen05", "scaled_mma"]


class SumRule(NamedTuple):
    """How a tensor core adds floating-point products to its accumulator.

    It takes `block` products at a time. They and the accumulator are aligned to the largest exponent among them,
    truncated to `kept_bits` bits of fraction, added exactly, and rounded once. f16 results round to nearest even.
    """

    block: int
    kept_bits: int
    f32_floor: int = -133  # the least exponent that terms are aligned to, for an f32 accumulator
    f16_floor: int = -21  # the same for an f16 accumulator
    f32_rounding: Literal["rz", "rn"] = "rz"
    f32_cleared_bits: int = 0  # low bits of an f32 result that are always zero
    through_f16: bool = False  # True if the assembler converts fp8 operands, and runs two f16 instructions


# Rules go by the PTX type of A, or by "instruction.type" where one instruction differs. "fp4" is for the instructions
# that pack two elements in a byte, and whose `block` is made of four exact sums of 16 products.
_FP8, _FP6_AND_FP4 = ("e4m3", "e5m2"), ("e2m3", "e3m2", "e2m1")
_AMPERE = SumRule(block=8, kept_bits=24, f32_floor=-132, f16_floor=-20)
_AMPERE_SUMS = {"f16": _AMPERE, "bf16": _AMPERE, "tf32": _AMPERE._replace(block=4)}
_ADA_SUMS = _AMPERE_SUMS | dict.fromkeys(_FP8, _AMPERE._replace(block=16, kept_bits=13, f32_cleared_bits=10))
_HOPPER_SUMS = {
    **dict.fromkeys(("f16", "bf16"), SumRule(block=16, kept_bits=25)),
    "tf32": SumRule(block=8, kept_bits=25),
    **dict.fromkeys(_FP8, SumRule(block=16, kept_bits=25, through_f16=True)),
    **{f"wgmma.{name}": SumRule(block=32, kept_bits=13, f32_cleared_bits=10) for name in _FP8},
}
_NARROW_SUMS = dict.fromkeys((*_FP8, *_FP6_AND_FP4), SumRule(block=32, kept_bits=25))
_NARROW_SUMS["fp4"] = SumRule(block=64, kept_bits=35, f32_floor=-139)
_SM_100_SUMS = _HOPPER_SUMS | {f"tcgen05.{name}": rule for name, rule in _NARROW_SUMS.items()}
_SM_120_SUMS = _HOPPER_SUMS | _NARROW_SUMS


@dataclass(frozen=True, eq=False)
class Architecture:
    capability: int  # 90 for compute capability 9.0
    name: str  # for the compiler; the suffix "a" enables the instructions that later architectures lack
    resident_threads: int  # per SM
    resident_blocks: int  # per SM
    shared_bytes: int  # the most that one block may ask for
    sums: Mapping[str, SumRule]  # its tensor cores' arithmetic
    largest_cluster: int = 1  # in blocks, with non-portable sizes allowed, as the `gpu` backend and Triton do
    features: tuple[Feature, ...] = ()
    registers: int = 65_536  # per SM, and the most that one block may have
    is_recorded: bool = True  # whether recordings from a card confirm the sums of its `mma`

    def sum_rule(self, instruction: str, operand: str) -> SumRule | None:
        """The rule for "mma", "wmma", "wgmma" or "tcgen05" on this type. Integers and f64 need none."""
        return self.sums.get(f"{instruction}.{operand}", self.sums.get(operand))


ARCHITECTURES = {
    row.capability: row
    for row in (
        Architecture(80, "sm_80", 2048, 32, 166_912, _AMPERE_SUMS),
        Architecture(86, "sm_86", 1536, 16, 101_376, _AMPERE_SUMS),
        Architecture(89, "sm_89", 1536, 24, 101_376, _ADA_SUMS),
        Architecture(90, "sm_90a", 2048, 32, 232_448, _HOPPER_SUMS, 16, ("clusters", "wgmma")),
        Architecture(100, "sm_100a", 2048, 32, 232_448, _SM_100_SUMS, 16, ("clusters", "tcgen05")),
        Architecture(103, "sm_103a", 2048, 32, 232_448, _SM_100_SUMS, 16, ("clusters", "tcgen05"), is_recorded=False),
        Architecture(120, "sm_120a", 1536, 24, 101_376, _SM_120_SUMS, 8, ("clusters", "scaled_mma"), is_recorded=False),
    )
}
HOPPER = ARCHITECTURES[90]


@functools.cache
def architecture_of(capability: int) -> Architecture:
    """A capability that has no row gets the modest limits of the consumer cards of its time."""
    similar = ARCHITECTURES[86 if capability < HOPPER.capability else 120]
    unknown = replace(similar, capability=capability, name=f"sm_{capability}", is_recorded=False)
    return ARCHITECTURES.get(capability, unknown)
