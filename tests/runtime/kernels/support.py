import pytest

import workbench as wb
from workbench.compilers.nvcc import require_nvcc

STORE = "__global__ void store(int* out) { *out = VALUE; }"


def why_no_nvcc():
    try:
        require_nvcc()
    except wb.Unavailable as error:
        return str(error)
    return ""


needs_nvcc = pytest.mark.skipif(bool(why_no_nvcc()), reason=why_no_nvcc())
each_compiler = pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)])
