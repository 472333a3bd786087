"""Runs PTX instructions over arrays of operands, given and returned as bits.

A form is PTX with `=type` in place of each result and `$type` of each source: "testp.finite.f32 =pred, $f32".
"""

import functools
import itertools
import re

import numpy as np

import workbench as wb
from workbench.core.targets import as_target
from workbench.emulator.ptx.syntax import TYPES


def header(target):
    return f".version 8.8\n.target {as_target(target).arch}\n.address_size 64\n"


HEADER = header("H100")
_PLACE = re.compile(r"([=$])(\w+)")


def operand_types(opcode, count):
    """The result's type and those of `count` sources, for the instructions that name them all."""
    name, *modifiers = opcode.split(".")
    types = [modifier for modifier in modifiers if modifier in TYPES]
    return [
        types[0],
        *["u32" if position and name in ("shl", "shr", "bfe") else types[-1] for position in range(count)],
    ]


def types_in(form, role):
    """Of the results, if `role` is "=", or of the sources, if it is "$"."""
    return [name for sign, name in _PLACE.findall(form) if sign == role]


def size_of(name):
    return 1 if name == "pred" else TYPES[name].itemsize


def form_ptx(form, target="H100"):
    places, loads, stores = _PLACE.findall(form), [], []
    for i, (role, name) in enumerate(places):
        size = size_of(name)
        address = f"ld.param.u64 %at, [p{i}]; mad.wide.u32 %at, %index, {size}, %at;"
        if name == "pred":
            loads.append(f".reg .pred %v{i};")
            load = f"ld.global.u8 %flag, [%at]; setp.ne.u32 %v{i}, %flag, 0;"
            store = f"selp.u32 %flag, 1, 0, %v{i}; st.global.u8 [%at], %flag;"
        else:
            loads.append(f".reg .b{8 if name == 'e2m1x2' else max(8 * size, 16)} %v{i};")
            load, store = f"ld.global.b{8 * size} %v{i}, [%at];", f"st.global.b{8 * size} [%at], %v{i};"
        if role == "$":
            loads += [address, load]
        else:
            stores += [address, store]
    numbers = itertools.count()
    return f"""{header(target)}
    .visible .entry one({", ".join(f".param .u64 p{i}" for i in range(len(places)))}) {{
      .reg .b64 %at; .reg .b32 %index, %thread, %flag;
      mov.u32 %index, %ctaid.x; mov.u32 %thread, %tid.x; mad.lo.u32 %index, %index, 128, %thread;
      {" ".join(loads)}
      {_PLACE.sub(lambda _: f"%v{next(numbers)}", form)};
      {" ".join(stores)}
    }}"""


@functools.lru_cache(1)
def _kernel(form, target):
    return wb.Kernel.from_ptx(form_ptx(form, target))


def run_form(form, operands, backend="ptx", target="H100"):
    """An array for each result."""
    count, sources, places = len(operands[0]), iter(operands), _PLACE.findall(form)
    blocks = -(-count // 128)
    arrays = [
        np.resize(np.asarray(next(sources) if role == "$" else 0).astype(f"u{size_of(name)}"), 128 * blocks)
        for role, name in places
    ]
    _kernel(form, target).launch(blocks, 128, *arrays, backend=backend, check=False, target=target)
    return [array[:count] for array, (role, _) in zip(arrays, places, strict=True) if role == "="]


def run_instruction(opcode, result_type, types, operands, backend="ptx"):
    return run_form(f"{opcode} ={result_type}, " + ", ".join(f"${name}" for name in types), operands, backend)[0]
