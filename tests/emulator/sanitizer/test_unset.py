"""Variables that nothing has set: faults where they are used, and none where a kernel just carries them."""

import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require

HEADERS = {
    "cub::": "#include <cub/block/block_load.cuh>\n#include <cub/block/block_store.cuh>\n",
    "half": "#include <cuda_fp16.h>\n",
}


def launch(body, n=50, **keywords):
    require("ptx")
    headers = "".join(text for word, text in HEADERS.items() if word in body)
    headers += "".join(
        f"#include <cub/block/block_{x}.cuh>\n" for x in ("scan", "reduce") if f"Block{x.title()}" in body
    )
    text = f"__global__ void k(const float* x, float* y, int n) {{ [[maybe_unused]] int t = threadIdx.x;\n{body} }}"
    x, y = np.arange(256, dtype="f4"), np.zeros(256, "f4")
    wb.Kernel.from_cuda(f"{headers}#line 1\n{text}" if headers else text).launch(2, 64, x, y, n, blocks=[1], **keywords)
    return y


FAULTY = {
    "a sum": "float s; for (int i = 0; i < n; ++i) s += x[i];\ny[t] = s;",
    "a maximum": "float m; for (int i = 0; i < n; ++i) if (x[i] > m) m = x[i];\ny[t] = m;",
    "times zero": "float s; for (int i = 0; i < n; ++i) s = s * x[i] + 1;\ny[t] = s;",
    "set in a branch": "float v; if (t < n) v = x[t]; v += __shfl_xor_sync(~0u, v, 16);\nif (t < n) y[t] = v;",
    "through shared memory": "__shared__ float s[64]; float v; if (t < n) v = x[t]; s[t] = v; __syncthreads();\n"
    "y[t] = s[63 - t];",
    "into an atomic": "float s; for (int i = 0; i < n; ++i) s += x[i];\natomicAdd(y, s);",
    "an index": "float s; for (int i = 0; i < n; ++i) s += x[i];\ny[int(s) & 7] = 1;",
    "a condition": "float m; for (int i = 0; i < n; ++i) m = fmaxf(m, x[i]);\nif (m > 4) y[t] = 1;",
    "a loop": "float v; if (t < n) v = x[t]; __syncthreads();\nwhile (v > 64) v /= 2;\nif (t < n) y[t] = v;",
}


@pytest.mark.parametrize("body", FAULTY.values(), ids=FAULTY)
def test_it_is_a_fault_where_it_is_used(body):
    with pytest.raises(wb.KernelFault, match="a variable that nothing has set") as caught:
        launch(body)
    assert (caught.value.kind, caught.value.lines[-1]) == ("uninitialized", 3)
    with pytest.warns(wb.KernelWarning):
        launch(body, allow={"uninitialized": [3]})


X = np.arange(50)
CORRECT = {
    "guarded twice": ("float v; if (t < n) v = x[t]; __syncthreads(); if (t < n) y[t] = 2 * v;", 2 * X),
    "carried from the round before": (
        "float last, s = 0; for (int i = 0; i < n; ++i) { if (i) s += last; last = x[i]; } if (t < n) y[t] = s;",
        np.full(50, X[:-1].sum()),
    ),
    "from the one lane that has it": (
        "float v; if (t % 32 == 0) v = x[t]; v = __shfl_sync(~0u, v, 0); if (t < n) y[t] = v;",
        X // 32 * 32,
    ),
    "staged and dropped": (
        "__shared__ float4 s[16]; float4 v; if (4 * t < n) v = ((const float4*)x)[t]; if (t < 16) s[t] = v;"
        "__syncthreads(); if (t < n) y[t] = ((float*)s)[t];",
        X,
    ),
    "half a pair": (
        "half2 h; if (t < n) h.x = x[t]; if (t > n) h.y = x[t]; __syncthreads(); h = h + h; if (t < n) y[t] = h.x;",
        2 * X,
    ),
    "through a function that branches": (
        "float v; if (t < n) v = x[t]; __syncthreads();\nv = sinf(v);\n__syncthreads(); if (t < n) y[t] = v < 2;",
        np.ones(50),
    ),
    "a ragged scan": (
        "float v[4]; cub::LoadDirectBlocked(t, x, v, n); cub::BlockScan<float, 64>().InclusiveSum(v, v);"
        "cub::StoreDirectBlocked(t, y, v, n);",
        X.cumsum(),
    ),
    "a ragged reduction": (
        "float v; if (t < n) v = x[t]; v = cub::BlockReduce<float, 64>().Sum(v, n); if (t == 0) y[0] = v;",
        [X.sum()],
    ),
}


@pytest.mark.parametrize(("body", "expected"), CORRECT.values(), ids=CORRECT)
def test_it_may_be_carried(body, expected):
    assert launch(body).tolist() == [*expected, *[0] * (256 - len(expected))]
