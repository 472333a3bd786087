import json
import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import DATA, FOR_HOPPER
from workbench.core.dtypes import BF16, F16, F32, FLOATS, INTEGERS
from workbench.core.layouts import Layout
from workbench.core.precision import Precision
from workbench.core.targets import H100, TARGETS
from workbench.ops.matmul.algorithms import select
from workbench.ops.matmul.blueprint import choices_of
from workbench.ops.matmul.schedules import SCHEDULES
from workbench.ops.matmul.schedules.persistent.limits import LAYERS
from workbench.testing.matmul_strategies import blueprints, precisions, suits

UNIT = wb.Blueprint()
MMA = wb.Blueprint(tile="mma", tile_size=(16, 16, 16), stage=(2, 2), partition=(1, 1, 2))
VECMAT = wb.Blueprint(tile="vecmat", tile_size=(1, 2, 64), stage=(1, 1), rhs_layout="col_major")
WGMMA = wb.Blueprint(schedule="persistent", **LAYERS, tile_size=(64, 64, 16), partition=(1, 1, 4), stage=(1, 1))
SPLIT = WGMMA.replace(schedule="split_bf16", rhs_layout="col_major", stages=3)
COMPACT = wb.Blueprint(schedule="compact")
SKINNY = wb.Blueprint(schedule="skinny", tile_size=(4, 64, 32), stage=(1, 1))
ALONG_K = MMA.replace(rhs_layout="col_major")


def plan(blueprint, dtypes=(F16, F16), **options):
    return wb.plan_matmul(np.ones((40, 24), dtypes[0]), np.ones((24, 40), dtypes[1]), blueprint=blueprint, **options)


@settings(max_examples=40)
@given(precisions().flatmap(blueprints))
def test_a_blueprint_survives_json_repr_and_pickle(blueprint):
    copies = (
        wb.Blueprint.from_json(blueprint.to_json()),
        eval(repr(blueprint), vars(wb)),
        pickle.loads(pickle.dumps(blueprint)),
    )
    assert {blueprint, *copies} == {blueprint}


def test_every_schedule_has_a_kernel():
    assert set(SCHEDULES) == set(choices_of("schedule"))


@pytest.mark.parametrize(
    "blueprint",
    [WGMMA, SKINNY, COMPACT, UNIT.replace(schedule="direct"), wb.Blueprint(schedule="naive", tile_size=(1, 1, 2))],
    ids=lambda b: b.schedule,
)
def test_a_field_that_is_not_printed_changes_no_launch(blueprint):
    others = {"tile": "vecmat", "stage": (2, 16), "partition": (2, 2, 2), "stages": 3, "load_planes": 2, "occupancy": 2}
    others |= {"global_partition": (2, 1, 1), "global_order_width": 2}
    others |= {name: choices[-1] for name in vars(blueprint) if (choices := choices_of(name))}
    ignored = {name: value for name, value in others.items() if name not in blueprint.relevant}
    if blueprint is SKINNY:
        del ignored["lhs_layout"]  # which a rule holds to its default
    varied = blueprint.replace(**ignored)
    assert varied != blueprint
    assert repr(varied) == repr(blueprint)
    assert plan(varied).launches == plan(blueprint).launches


def test_a_stored_blueprint_still_loads():
    stored = (DATA / "blueprint-format-1.json").read_text("utf-8")
    assert wb.Blueprint.from_json(stored) == MMA.replace(sm_usage=(1, 4), out_dtype=F32)


@pytest.mark.parametrize(
    ("record", "error", "message"),
    [
        ([], ValueError, "holds no blueprint"),
        ({"format": 2}, ValueError, "has format 2"),
        ({"format": 1, "tiles": 3}, TypeError, "no field 'tiles'"),
    ],
)
def test_other_json(record, error, message):
    with pytest.raises(error, match=message):
        wb.Blueprint.from_json(json.dumps(record))


def test_equal_values_have_one_spelling():
    spelled = wb.Blueprint(
        tile_size=np.array([2, 2, 1]), stage=[8, 4], lhs_async=1, stages=np.int8(1), out_dtype="bf16"
    )
    assert (
        repr(spelled) == "Blueprint(tile_size=(2, 2, 1), out_dtype='bfloat16', stage=(8, 4), stages=1, lhs_async=True)"
    )


@pytest.mark.parametrize(
    "change",
    [
        *({"tile": "wmma"}, {"tile_size": (4, 4)}, {"tile_size": 4}, {"partition": (1, 0, 1)}, {"stage": (2.0, 2)}),
        *({"stages": 0}, {"occupancy": None}, {"lhs_swizzle": 16}, {"rhs_vector": 3}, {"rhs_order": "ordered"}),
        *({"sm_usage": (1, 0)}, {"lhs_async": "yes"}, {"lhs_loader": None}, {"schedule": np.ones(2)}),
    ],
    ids=str,
)
def test_a_bad_field_is_refused_at_once(change):
    with pytest.raises(wb.InvalidConfig, match=f"{next(iter(change))}=.* Use "):
        UNIT.replace(**change)


BROKEN = {
    "one output, as up to 32 chains": (UNIT.replace(schedule="naive"), F16),
    "made of 16x8x16 instructions": (MMA.replace(tile_size=(16, 12, 8)), F16),
    "made of 16x8x32 instructions": (ALONG_K, "int8"),
    "would round f32 operands": (ALONG_K, F32),
    "reads i8 along k": (MMA.replace(tile_size=(16, 8, 32)), "int8"),
    "reads f16 along k": (VECMAT.replace(lhs_layout="col_major"), F16),
    "vecmat tile has one row": (VECMAT.replace(tile_size=(2, 2, 64)), F16),
    r"\(1, 2, 256\) of f32": (VECMAT.replace(tile_size=(1, 2, 256)), F32),
    "each thread has its own": (UNIT.replace(writer="plane"), F16),
    "36 partitions for a thread each": (UNIT.replace(stage=(6, 6)), F16),
    "fetches the next column": (MMA.replace(partition_buffering="double"), F16),
    "has one buffer, but stages is 3": (MMA.replace(stages=3), F16),
    "two buffers or more": (MMA.replace(schedule="double", stages=1), F16),
    "every warp computes": (MMA.replace(load_planes=1), F16),
    "16 named barriers": (MMA.replace(schedule="specialized", stages=8), F16),
    "no other warp may read": (MMA.replace(schedule="ordered"), F16),
    "cannot load rhs": (MMA.replace(rhs_loader="ordered"), F16),
    "4 warps cannot share the 2": (MMA.replace(lhs_loader="ordered"), F16),
    "must divide the 4 adjacent elements of a tile": (UNIT.replace(rhs_vector=8), F16),
    "lhs_vector is 8 x f32": (UNIT.replace(tile_size=(4, 4, 8), lhs_vector=8), F32),
    "2 tiles and 64 vectors for 4 warps": (MMA.replace(partition=(1, 1, 1), lhs_loader="tilewise"), F16),
    "rhs is f16 and its stage is f32": (UNIT.replace(rhs_async=True), (F32, F16)),
    "4, 8 or 16 bytes, but a vector of lhs is 1 x f16": (UNIT.replace(lhs_async=True, lhs_vector=1), F16),
    "holds 16 blocks of 128 threads": (MMA.replace(occupancy=17), F16),
    r"245,760 bytes of shared memory \(5 x 49,152\)": (
        MMA.replace(tile_size=(64, 64, 16), partition=(1, 1, 4), stage=(2, 4), schedule="double", stages=5),
        BF16,
    ),
    "16 scratch tiles x 16,384": (MMA.replace(tile_size=(64, 64, 16), stage=(4, 4), out_dtype=F32), F16),
    "has no slices.*: skinny": (MMA.replace(slices=2), F16),
    "has no cluster.*: persistent": (SKINNY.replace(cluster=(2, 1)), F16),
    "the direct schedule has no split_k": (UNIT.replace(schedule="direct", split_k=2), F16),
    "up to 64 elements of each matrix": (UNIT.replace(schedule="direct", tile_size=(16, 8, 1)), F16),
    "rhs_loader='tma' needs the mbarriers": (MMA.replace(rhs_loader="tma"), F16),
    "through swizzled stages": (WGMMA.replace(lhs_swizzle=0, rhs_loader="cyclic"), F16),
    "writes through shared memory": (WGMMA.replace(writer="unit"), F16),
    "would round f32 operands to tf32": (WGMMA.replace(tile_size=(64, 64, 8), rhs_layout="col_major"), F32),
    "wgmma reads an rhs of f32 along k": (WGMMA.replace(tile_size=(64, 64, 8), tf32=True), F32),
    r"with n in \(64, 128, 192, 256\)": (WGMMA.replace(tile_size=(64, 96, 16), stage=(1, 2)), F16),
    "each load a multiple of 8 lines": (
        WGMMA.replace(tile_size=(64, 48, 16), rhs_layout="col_major", cluster=(4, 1)),
        F16,
    ),
    "an mma tile that sums two operands of f16": (COMPACT.replace(tile="mma"), F32),
    "a compact mma tile has up to 64x64": (COMPACT.replace(tile="mma", tile_size=(80, 4, 32), stage=(2, 1)), F16),
    "in the compact schedule a thread holds": (COMPACT.replace(tile_size=(16, 8, 1)), F16),
    "the adjacent rows of its partitions": (MMA.replace(lhs_loader="ordered", stage=(1, 1), interleaved=True), F16),
    "persistent schedule has two buffers": (WGMMA.replace(stages=1), F16),
    "split_bf16 needs a stage for each piece": (SPLIT.replace(stages=2), "float32"),
    "TMA feeds each warpgroup one wgmma tile": (SPLIT.replace(rhs_layout="row_major", partition=(2, 1, 4)), "float32"),
    "30 stages of 64x64x64 need": (SPLIT.replace(stages=30), "float32"),
    "1, 2 or 4 along an axis": (WGMMA.replace(cluster=(3, 1)), F16),
    "20 stages of 64x64x64 need": (WGMMA.replace(stages=20), F16),
    "a skinny tile has up to 16 rows": (SKINNY.replace(tile_size=(17, 8, 8)), F16),
    "all warps read the same rows": (SKINNY.replace(stage=(2, 2)), F16),
    "holds 32 blocks of 32 threads": (SKINNY.replace(occupancy=1000), F16),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_rule_is_named_with_a_change_that_works(rule):
    blueprint, dtypes = BROKEN[rule]
    dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes, dtypes)
    with pytest.raises(wb.InvalidConfig, match=rule) as caught:
        plan(blueprint, dtypes)
    cure = re.search(r"(?:Use|Pass) (.*?)(?:, or | or |; |\.$)", str(caught.value))[1].replace(" and ", ", ")
    assert plan(blueprint.replace(**eval(f"dict({cure})")), dtypes).launches


@pytest.mark.parametrize(
    ("blueprint", "dtype", "message"),
    [
        (MMA, "int32", "cannot make i32 of i32. Use the register tile"),
        (ALONG_K.replace(out_dtype="int64"), "int8", "cannot make i64 of i8"),
        (UNIT.replace(stage=(256, 1)), F16, "may count up to 255"),
        (UNIT.replace(partition=(5, 4, 1)), F16, "need 320 registers"),
        (MMA.replace(stage=(8, 4), schedule="specialized", load_planes=1), F16, "a block of 1,056 threads"),
        (SPLIT, "int8", "sums two operands of f32 in f32, but these are i8 x i8"),
        (SPLIT.replace(out_dtype="float64"), "float32", "but these are f32 x f32 in f64"),
        (SPLIT.replace(tile_size=(64, 160, 16), stage=(2, 1)), "float32", "its stretch's sums need 190 registers"),
        (UNIT.replace(tile=dict), F16, "does not say how many threads"),
    ],
)
def test_other_broken_rules(blueprint, dtype, message):
    with pytest.raises(wb.InvalidConfig, match=message):
        plan(blueprint, (dtype, dtype))


def test_rules_hold_for_an_empty_product_and_for_the_target():
    with pytest.raises(wb.InvalidConfig, match="one buffer"):
        wb.matmul(np.ones((0, 4)), np.ones((4, 4)), blueprint=UNIT.replace(stages=2))
    with pytest.raises(wb.InvalidConfig, match="but A10 allows 101,376"):
        plan(MMA.replace(partition=(1, 1, 8), schedule="double", stages=7), target="A10")


@pytest.mark.parametrize(
    ("changes", "load_planes"),
    [
        ({}, 4),
        ({"stage": (3, 1), "partition": (1, 1, 4)}, 4),  # 2 and 4 divide 12 and 4, and are as near to 3
        ({"stage": (1, 1), "partition": (1, 1, 4)}, 1),
        ({"tile_size": (32, 32, 32), "partition": (1, 1, 1), "lhs_loader": "tilewise"}, 2),
    ],
)
def test_load_planes_have_equal_shares(changes, load_planes):
    blueprint = MMA.replace(schedule="specialized", **changes)
    assert plan(blueprint).launches[-1].geometry.block == (32, np.prod(blueprint.stage) + load_planes, 1)


@settings(max_examples=150)
@given(
    st.tuples(*[st.sampled_from([0, 1, 2, 3, 17, 64, 1000, 4096, 70_001])] * 4),
    st.sampled_from([*FLOATS, *INTEGERS]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([*TARGETS, wb.Target("48 KB", 80, 1, 49_152), wb.Target("1 byte", 90, 7, 1)]),
)
def test_a_default_plan_is_valid_for_every_problem_and_target(extents, dtype, flags, target):
    (batch, m, n, k), (*transposed, tf32) = extents, flags
    shapes = (min(batch, 2**36 // max(m * n, m * k, 1)), m, k), (k, n)  # what a GPU could hold
    inputs = [
        Layout.dense(s, dtype, range(len(s))[::-1] if t else None) for s, t in zip(shapes, transposed, strict=True)
    ]
    named = [name for name in wb.algorithms() if suits(name, Precision.of(dtype, dtype), tf32=tf32)]
    named = [name for name in named if target.capability == 90 or name not in FOR_HOPPER]
    for algorithm in ["auto", *named * (target.shared_bytes > 1)]:
        planned = wb.Plan(select(inputs, target, algorithm, tf32=tf32), inputs, target)
        assert bool(planned.launches) == (planned.result.size > 0)
        if algorithm == "auto":
            scratch = sum(layout.distinct_bytes for layout in planned.schedule.scratch)
            assert scratch <= 2 * sum(layout.distinct_bytes for layout in (*inputs, planned.result))


@pytest.mark.parametrize("out_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int32"], ids=str)
@pytest.mark.parametrize("order", ["C", "F"])
def test_every_candidate_can_be_written_down_for_every_result(dtype, out_dtype, order):
    a = np.empty((300, 300), dtype, order)
    assert len(wb.tune(a, a, out_dtype=out_dtype, target=wb.Target("elsewhere", 90, 99, 200_000)).table) > 1


@pytest.mark.parametrize(("rows", "stride", "index"), [(2, 2**31, "uint32"), (3, 2**31, "int64"), (2, -8, "int64")])
def test_the_index_has_64_bits_only_if_it_must(rows, stride, index):
    inputs = Layout((rows, 8), (stride, 1), F16), Layout.dense((8, 8), F16)
    assert wb.Plan(MMA, inputs, H100).launches[-1].constants["C"].index == index


@pytest.mark.parametrize(
    ("blueprint", "dtypes", "target", "message"),
    [
        (WGMMA, (F16, F16), "A100", "needs sm_90, but A100 is sm_80"),
        (WGMMA, (F16, BF16), "H100", "but these are f16 x bf16"),
        (WGMMA.replace(stage=(5, 1)), (F16, F16), "H100", "TMA loads up to 256 lines"),
        (WGMMA.replace(tile_size=(64, 256, 16), stage=(3, 1)), (F16, F16), "H100", "needs 158 registers.* has 128"),
        (SKINNY, ("int8", "int8"), "H100", "takes two operands of one type"),
        (SKINNY.replace(tile_size=(1, 64, 256)), (F16, F16), "H100", "gives a lane 64 vectors"),
        (SKINNY.replace(slices=33), (F16, F16), "H100", "1,056 threads"),
        (SKINNY.replace(tile_size=(16, 64, 32), slices=32), (F16, F16), "A10", "but A10 allows"),
    ],
)
def test_the_limits_of_the_tuned_schedules(blueprint, dtypes, target, message):
    with pytest.raises(wb.InvalidConfig, match=message):
        plan(blueprint, dtypes, target=target)
