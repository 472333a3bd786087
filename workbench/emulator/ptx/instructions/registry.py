"""Finds the function that lowers an opcode, and lists the instructions that the emulator refuses by name."""

import functools
from collections.abc import Callable

from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.scope import FunctionFrame, ProgramBuilder
from workbench.emulator.ptx.syntax import Instruction, NotUnderstood

Lowering = Callable[[Emitter], None]

HALVES = ("f16", "bf16", "f16x2", "bf16x2")
FLOATS = ("f32", "f64", *HALVES)
SIGNED = ("s32", "s16", "s64")
INTEGERS = ("u32", "u16", "u64", *SIGNED)
BITS = ("b32", "b16", "b64")
WORDS = ("u32", "s32", "u64", "s64")

_LOWERINGS: dict[tuple[str, bool], Lowering] = {}


def instruction(*names: str, on_floats: bool = False) -> Callable[[Lowering], Lowering]:
    """Registers the function that lowers the opcodes which start with one of these names. The longest name wins.

    For an opcode with a float type, a function registered `on_floats` is preferred.
    """

    def register(lowering: Lowering) -> Lowering:
        _LOWERINGS.update({(name, on_floats): lowering for name in names})
        return lowering

    return register


@functools.lru_cache(4096)
def _find(opcode: str) -> tuple[str, Lowering] | None:
    parts = opcode.split(".")
    for count in range(min(len(parts), 5), 0, -1):
        name = ".".join(parts[:count])
        if found := _LOWERINGS.get((name, any(part in (*FLOATS, "f32x2") for part in parts))) or _LOWERINGS.get(
            (name, False)
        ):
            return name, found
    return None


def lower_instruction(builder: ProgramBuilder, frame: FunctionFrame, statement: Instruction) -> None:
    if not (found := _find(statement.opcode)):
        raise NotUnderstood(statement.line, f"{statement.opcode} is not an instruction that the emulator knows.")
    name, lowering = found
    operation = Emitter(builder, frame, statement, name)
    lowering(operation)
    operation.finish()


def _refuse(what: str, *names: str) -> None:
    instruction(*names)(lambda op: op.refuse(what))


_refuse("textures", "tex", "tld4", "txq", "istypep")
_refuse("surfaces", "suld", "sust", "sured", "suq")
_refuse("this instruction of Blackwell's", "tcgen05.shift", "tcgen05.ld.red", "st.bulk")
_refuse("a sparse wgmma", "wgmma.mma_async.sp")
_refuse("memory shared between GPUs", "multimem")
_refuse("a stack that grows at run time", "alloca", "stacksave", "stackrestore")
_refuse("this scalar video instruction", "vshl", "vshr", "vmad", "vset")
