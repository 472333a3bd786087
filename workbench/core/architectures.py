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


# Rules go by the PTX type of A, or by "instruction.type" where one instruction differs.
HOPPER_SUMS = {
    **dict.fromkeys(("f16", "bf16"), SumRule(block=16, kept_bits=25)),
    "tf32": SumRule(block=8, kept_bits=25),
    **dict.fromkeys(("e4m3", "e5m2"), SumRule(block=16, kept_bits=25, through_f16=True)),
    **dict.fromkeys(("wgmma.e4m3", "wgmma.e5m2"), SumRule(block=32, kept_bits=13, f32_cleared_bits=10)),
}


@dataclass(frozen=True, eq=False)
class Architecture:
    capability: int  # 90 for compute capability 9.0
    name: str  # for the compiler; the suffix "a" enables the instructions that later architectures lack
    resident_threads: int  # per SM
    resident_blocks: int  # per SM
    shared_bytes: int  # the most that one block may ask for
    largest_cluster: int = 1  # in blocks, with non-portable sizes allowed, as the `gpu` backend and Triton do
    features: tuple[Feature, ...] = ()
    registers: int = 65_536  # per SM, and the most that one block may have
    own_sums: Mapping[str, SumRule] | None = None  # its tensor cores' arithmetic; without it, Hopper's stands in

    def sum_rule(self, instruction: str, operand: str) -> SumRule | None:
        """The rule for "mma", "wmma" or "wgmma" on this type. Integers and f64 need none."""
        rules = self.own_sums or HOPPER_SUMS
        return rules.get(f"{instruction}.{operand}", rules.get(operand))


ARCHITECTURES = {
    row.capability: row
    for row in (
        Architecture(80, "sm_80", 2048, 32, 166_912),
        Architecture(86, "sm_86", 1536, 16, 101_376),
        Architecture(89, "sm_89", 1536, 24, 101_376),
        Architecture(90, "sm_90a", 2048, 32, 232_448, 16, ("clusters", "wgmma"), own_sums=HOPPER_SUMS),
        Architecture(100, "sm_100a", 2048, 32, 232_448, 16, ("clusters", "tcgen05")),
        Architecture(103, "sm_103a", 2048, 32, 232_448, 16, ("clusters", "tcgen05")),
        Architecture(120, "sm_120a", 1536, 24, 101_376, 8, ("clusters", "scaled_mma")),
    )
}
HOPPER = ARCHITECTURES[90]


@functools.cache
def architecture_of(capability: int) -> Architecture:
    """A capability that has no row gets the modest limits of the consumer cards of its time."""
    similar = ARCHITECTURES[86 if capability < HOPPER.capability else 120]
    return ARCHITECTURES.get(capability) or replace(similar, capability=capability, name=f"sm_{capability}")
