import numpy as np
import pytest

import workbench as wb
from tests.ptx_harness import HEADER


def test_short_rows_of_an_initialiser_run_together_as_on_a_gpu(compiled_backend):
    kernel = wb.Kernel.from_ptx(f"""{HEADER}
    .global .align 16 .u32 table[2][2] = {{{{1}}, {{2}}}};
    .entry copy(.param .u64 out) {{
      .reg .b64 %at; .reg .b32 %v<4>;
      ld.param.u64 %at, [out];
      ld.global.v4.u32 {{%v0, %v1, %v2, %v3}}, [table];
      st.global.v4.u32 [%at], {{%v0, %v1, %v2, %v3}};
    }}""")
    out = np.full(4, 7, np.uint32)
    kernel.launch(1, 1, out, backend=compiled_backend)
    assert out.tolist() == [1, 2, 0, 0]


def test_a_grid_that_counts_while_it_waits_shares_one_budget():
    kernel = wb.Kernel.from_cuda("__global__ void wait(volatile int* p) { int n = 0; while (!p[0]) ++n; p[1] = n; }")
    with pytest.raises(wb.KernelFault) as raised:
        kernel.launch(1000, 32, np.zeros(2, np.int32), budget=10**7)
    assert raised.value.kind == "budget"


def test_more_state_than_the_emulator_holds_is_refused():
    kernel = wb.Kernel.from_cuda(
        "__global__ void big(int* p) { volatile int own[100000]; own[p[0]] = 1; p[1] = own[p[2]]; }"
    )
    with pytest.raises(wb.Unavailable, match="smaller local arrays"):
        kernel.launch(8, 1024, np.zeros(3, np.int32), cluster=8)


def test_a_grid_too_large_to_shuffle_is_refused():
    with pytest.raises(wb.Unavailable, match="blocks="):
        wb.Kernel.from_cuda("__global__ void nothing() {}").launch(2**31 - 1, 1, seed=1)
