"""Test data that several files share."""

import json
import re
from pathlib import Path

import numpy as np

from workbench.core.dtypes import FLOATS, bits_type, short_name

FOR_HOPPER = ("persistent_wgmma", "split_bf16", "split_f16", "scaled_wgmma")  # the algorithms that need sm_90
ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
TYPES = {short_name(dtype): dtype for dtype in FLOATS}


def golden(name):
    return json.loads((DATA / "golden" / f"{name}.json").read_text("utf-8"))


def from_hex(text, dtype):
    bits = bits_type(dtype)
    return np.frombuffer(bytes.fromhex(text), bits.newbyteorder(">")).astype(bits).view(dtype)


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def snake_case(name):
    """How this package spells a name of the golden data."""
    return re.sub("(?<=.)([A-Z])", r"_\1", name).lower()


def stored_by(kernel, backend="ptx", dtype=np.int32):
    """What one thread of a kernel with one parameter writes there."""
    kernel.launch(1, 1, out := np.zeros(1, dtype), backend=backend)
    return out[0]
