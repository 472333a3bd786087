"""`cp.async` and bulk copies share a warp's queue, but each kind and each lane has its own groups."""

import numpy as np
import pytest

import workbench as wb
from tests.ptx_harness import HEADER

# Each lane copies its own 16 bytes: from x into `loaded`, and from `stored`, which holds ones, to y.
LOAD = "cp.async.cg.shared.global [loaded], [x], 16;"
STORE = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [y], [stored], 16;"
COMMIT, COMMIT_BULK = "cp.async.commit_group;", "cp.async.bulk.commit_group;"
WAIT, WAIT_BULK = "cp.async.wait_group 0;", "cp.async.bulk.wait_group 0;"


def repeated(count, body):
    return f"{{ mov.u32 i, 0; again: {body} add.u32 i, i, 1; setp.lt.u32 p, i, {count}; @p bra again; }}"


def run(body, *, check=False):
    """Returns what each lane sees after `body`: whether its load has landed, and how many of its stores have."""
    text = f"""{HEADER}
    .visible .entry k(.param .u64 px, .param .u64 py, .param .u64 pseen) {{
      .shared .align 16 .b8 tiles[1024];
      .reg .b64 x, y, seen; .reg .b32 lane, loaded, stored, i, j; .reg .pred p, odd;
      mov.u32 lane, %tid.x; and.b32 i, lane, 1; setp.ne.u32 odd, i, 0;
      ld.param.u64 x, [px]; mad.wide.u32 x, lane, 16, x;
      ld.param.u64 y, [py]; mad.wide.u32 y, lane, 16, y;
      ld.param.u64 seen, [pseen]; mad.wide.u32 seen, lane, 8, seen;
      mov.u32 loaded, tiles; mad.lo.u32 loaded, lane, 16, loaded; add.u32 stored, loaded, 512;
      st.shared.u32 [loaded], 0; st.shared.v4.u32 [stored], {{1, 1, 1, 1}};
      fence.proxy.async;
      {body}
      ld.shared.u32 i, [loaded]; ld.global.u32 j, [y]; st.global.v2.u32 [seen], {{i, j}};
    }}"""
    y, seen = np.zeros((32, 4), "u4"), np.zeros((32, 2), "u4")
    wb.Kernel.from_ptx(text).launch(1, 32, np.ones_like(y), y, seen, backend="ptx", check=check)
    return seen.tolist()


@pytest.mark.parametrize(
    ("steps", "seen"),
    [
        ([COMMIT, COMMIT_BULK, WAIT], [1, 0]),
        ([COMMIT, COMMIT_BULK, WAIT_BULK], [0, 1]),
        ([COMMIT, WAIT, WAIT_BULK], [1, 0]),
        ([COMMIT_BULK, WAIT, WAIT_BULK], [0, 1]),
        ([COMMIT_BULK, "cp.async.wait_all;"], [1, 0]),
        ([COMMIT_BULK, STORE, COMMIT_BULK, COMMIT, "cp.async.bulk.wait_group 1;"], [0, 1]),
    ],
)
@pytest.mark.parametrize("issues", [LOAD + STORE, STORE + LOAD], ids=["load first", "store first"])
def test_a_commit_or_a_wait_covers_only_its_own_kind(issues, steps, seen):
    assert run(issues + "".join(steps)) == [seen] * 32


def test_a_commit_or_a_wait_covers_only_its_own_lanes():
    body = f"{LOAD} {STORE} @odd {COMMIT} {COMMIT_BULK} {WAIT} @!odd {WAIT_BULK}"
    assert run(body) == [[0, 1], [1, 0]] * 16


def test_the_sanitizer_knows_which_kind_a_wait_covers():
    issued = STORE + LOAD + COMMIT + COMMIT_BULK + WAIT_BULK
    assert run(issued + WAIT, check=True) == [[1, 1]] * 32
    with pytest.raises(wb.KernelFault, match="still in flight"):
        run(issued, check=True)


def test_bulk_copies_stay_queued_when_a_full_queue_ends_the_others_early():
    issued = repeated(70, LOAD + STORE + LOAD)
    assert run(issued) == [[1, 0]] * 32
    assert run(issued + COMMIT_BULK + WAIT_BULK) == [[1, 70]] * 32
