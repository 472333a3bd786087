"""The `spec` backend: the per-lane values, masks, shuffles, barriers and pointers that spec kernels are written in.

A spec kernel is a Python function written for one thread. It is called once for a whole chunk of blocks, with NumPy
arrays that hold a number for each lane, so all lanes run in lockstep and a branch is a mask. In its interface a cube is
a block, a plane is a warp, and a unit is a thread. See docs/spec-kernels.md.
"""

import numpy as np
from ml_dtypes import bfloat16

from workbench.emulator.lanes.pointers import Global, Pointer
from workbench.emulator.lanes.value import Value, clz, exp2, fma, maximum, minimum, popc, rsqrt, select, sqrt
from workbench.emulator.lanes.warp import Warp

f16, bf16, f32, f64 = np.float16, bfloat16, np.float32, np.float64
i8, i16, i32, i64 = np.int8, np.int16, np.int32, np.int64
u8, u16, u32, u64 = np.uint8, np.uint16, np.uint32, np.uint64

__all__ = [
    "Global",
    "Pointer",
    "Value",
    "Warp",
    "bf16",
    "clz",
    "exp2",
    "f16",
    "f32",
    "f64",
    "fma",
    "i8",
    "i16",
    "i32",
    "i64",
    "maximum",
    "minimum",
    "popc",
    "rsqrt",
    "select",
    "sqrt",
    "u8",
    "u16",
    "u32",
    "u64",
]
