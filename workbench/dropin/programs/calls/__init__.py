"""The functions of CUDA, cuBLAS and cuRAND that are served, in a module for each family."""

import re

from workbench.core.errors import Unavailable
from workbench.dropin.programs.calls import (
    allocation,
    blas,
    blas_lt,
    copies,
    device,
    driver,
    graphs,
    launches,
    modules,
    random,
    streams,
    tensor_maps,
)
from workbench.dropin.programs.calls.registry import CALLS, Call

FAMILIES = allocation, blas, blas_lt, copies, device, driver, graphs, launches, modules, random, streams, tensor_maps


def find_call(symbol: str) -> tuple[str, Call]:
    """The name that the user wrote, and what serves it. The headers add suffixes for versions and default streams."""
    name = re.sub(r"(_v2)?(_ptsz|_ptds)?$", "", symbol)
    if name not in CALLS:
        raise Unavailable(f"the emulator does not model {name}. docs/cuda-programs.md lists the calls that it serves.")
    return name, CALLS[name]
