"""Runs one PTX instruction over arrays of operands, given and returned as bits."""

import functools

import numpy as np

import workbench as wb
from workbench.emulator.ptx.syntax import TYPES

HEADER = ".version 8.7\n.target sm_90a\n.address_size 64\n"


def operand_types(opcode, count):
    """The result's type and those of `count` sources, for the instructions that name them all."""
    name, *modifiers = opcode.split(".")
    types = [modifier for modifier in modifiers if modifier in TYPES]
    return [
        types[0],
        *["u32" if position and name in ("shl", "shr", "bfe") else types[-1] for position in range(count)],
    ]


@functools.lru_cache(1)
def _kernel(opcode, types):
    names = [f"%v{position}" for position in range(len(types))]
    bits = [8 * TYPES[name].itemsize for name in types]
    places = [f"ld.param.u64 %at, [p{i}]; mad.wide.u32 %at, %index, {size // 8}, %at;" for i, size in enumerate(bits)]
    loads = [f"{places[i]} ld.global.b{bits[i]} {names[i]}, [%at];" for i in range(1, len(types))]
    return wb.Kernel.from_ptx(f"""{HEADER}
    .visible .entry one({", ".join(f".param .u64 p{i}" for i in range(len(types)))}) {{
      .reg .b64 %at; .reg .b32 %index, %thread;
      {" ".join(f".reg .b{max(size, 16)} {name};" for name, size in zip(names, bits, strict=True))}
      mov.u32 %index, %ctaid.x; mov.u32 %thread, %tid.x; mad.lo.u32 %index, %index, 128, %thread;
      {" ".join(loads)}
      {opcode} {", ".join(names)};
      {places[0]} st.global.b{bits[0]} [%at], %v0;
    }}""")


def run_instruction(opcode, result_type, types, operands, backend="ptx"):
    count = len(operands[0])
    blocks = -(-count // 128)
    result, *sources = (
        np.resize(np.asarray(values).astype(f"u{TYPES[name].itemsize}"), 128 * blocks)
        for name, values in zip((result_type, *types), (0, *operands), strict=True)
    )
    _kernel(opcode, (result_type, *types)).launch(blocks, 128, result, *sources, backend=backend, check=False)
    return result[:count]
