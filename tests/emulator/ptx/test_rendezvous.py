import numpy as np

import workbench as wb
from tests.ptx_harness import HEADER


def test_lanes_meet_at_shuffles_on_the_two_sides_of_a_branch(compiled_backend):
    kernel = wb.Kernel.from_ptx(f"""{HEADER}
    .entry swap(.param .u64 out) {{
      .reg .b64 %at; .reg .b32 %lane, %low, %high, %got; .reg .pred %upper;
      mov.u32 %lane, %tid.x; add.u32 %low, %lane, 100; add.u32 %high, %lane, 200;
      setp.ge.u32 %upper, %lane, 16;
      @%upper bra UPPER;
      shfl.sync.bfly.b32 %got, %low, 16, 31, 0xffffffff;
      bra JOIN;
    UPPER:
      shfl.sync.bfly.b32 %got, %high, 16, 31, 0xffffffff;
    JOIN:
      ld.param.u64 %at, [out]; mad.wide.u32 %at, %lane, 4, %at;
      st.global.u32 [%at], %got;
    }}""")
    kernel.launch(1, 32, out := np.zeros(32, np.uint32), backend=compiled_backend)
    assert out.tolist() == [*range(216, 232), *range(100, 116)]
