"""The persistent, skinny, direct and compact schedules, and the ways to arrange a problem."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.emulator.kernels.samples import sample
from workbench.core.dtypes import F16, F32
from workbench.ops.matmul.schedules.persistent.limits import COLUMNS, LAYERS
from workbench.testing.assertions import assert_same_bits
from workbench.testing.cases import check_case
from workbench.testing.matmul_case import MatmulCase
from workbench.testing.values import View

SAMPLE = sample("tuned", 36)
WGMMA = wb.Blueprint(schedule="persistent", **LAYERS, tile_size=(64, 64, 16), partition=(1, 1, 4), stage=(1, 1))
SKINNY = wb.Blueprint(schedule="skinny", tile_size=(4, 16, 64), stage=(1, 2), slices=2, rhs_layout="col_major")
SCHEDULES = {"persistent", "skinny", "direct", "compact"}
BY_COLUMNS = View((1, 0))


def result_of(case, backend="spec"):
    ((_, result),) = case.results(backend)
    return result


def test_the_sample_reaches_every_schedule():
    assert set().union(*(case.layers.get("schedule", ()) for case in SAMPLE)) >= SCHEDULES  # and fallbacks
    assert set().union(*(case.layers["with"] for case in SAMPLE)) >= {"split K", "transposed", "cluster", "bias"}


@pytest.mark.parametrize("case", SAMPLE, ids=range(len(SAMPLE)))
def test_the_twins_agree_within_the_error_bound(compiled_backend, case):
    check_case(case, ["spec", compiled_backend])


@pytest.mark.parametrize("case", [case for case in SAMPLE if case.recipe.schedule != "skinny"])
def test_the_bits_are_those_of_the_portable_layers(case):
    plain = wb.Blueprint(split_k=case.recipe.split_k, tf32=case.recipe.tf32)
    if case.recipe.tile != "register":
        plain = plain.replace(tile="mma", tile_size=(16, 16, 32), stage=(2, 2), rhs_layout="col_major")
    assert_same_bits(result_of(case), result_of(replace(case, recipe=plain)))


@pytest.mark.parametrize(
    ("changes", "n", "out_view"),
    [
        ({"cluster": (2, 2), "lhs_layout": "col_major"}, 136, None),
        ({"cluster": (2, 1), "stage": (2, 1), "tile_size": (64, 128, 16), "stages": 3}, 131, None),
        ({"cluster": (1, 2), "stage": (1, 2), "partition": (2, 1, 4), "rhs_layout": "col_major"}, 264, BY_COLUMNS),
        ({"tile_size": (64, 96, 16), "rhs_layout": "col_major", "split_k": 2}, 200, View(padding=8)),
        ({"cluster": (2, 4), "tile_size": (64, 48, 16), "rhs_layout": "col_major", "transposed": True}, 200, None),
        ({"tile_size": (64, 80, 16), "rhs_layout": "col_major"}, 131, View((1, 0), padding=1)),
    ],
    ids=["2x2", "odd n", "out by columns", "split", "transposed", "odd columns"],
)
def test_a_persistent_cube_takes_several_blocks(compiled_backend, changes, n, out_view):
    shapes, blueprint = ((2, 136, 200), (200, n)), WGMMA.replace(**changes)
    out_view = out_view and replace(out_view, order=(0, *(1 + axis for axis in out_view.order or (0, 1))))
    case = MatmulCase("bfloat16", "bfloat16", *shapes, blueprint, multiprocessors=4, out_view=out_view)
    check_case(replace(case, bias_type="float32", bias_shape=(n,)), ["spec", compiled_backend])


PAIRED = MatmulCase("bfloat16", "bfloat16", (136, 200), (200, 136), WGMMA.replace(cluster=(2, 1)), "float32")
IN_PARTS = [replace(PAIRED, recipe=blueprint.replace(split_k=2)) for blueprint in (WGMMA, SKINNY)]


@pytest.mark.parametrize("case", [PAIRED, *IN_PARTS, *SAMPLE[:12]], ids=range(15))
def test_the_ptx_keeps_to_the_manuals_letter(case):
    assert_same_bits(case.plan()(*case.arrays()[:2], backend="ptx", check="strict"), result_of(case))


@pytest.mark.parametrize("columns", COLUMNS)
def test_every_width_of_wgmma_in_either_layout(compiled_backend, columns):
    blueprint = WGMMA.replace(tile_size=(64, columns, 16), cluster=(2, 1))
    case = MatmulCase("float16", "float16", (72, 72), (72, columns + 8), blueprint)
    turned = replace(case, recipe=blueprint.replace(rhs_layout="col_major"), out_view=BY_COLUMNS)
    for each in (case, replace(turned, out_type="float32" if columns % 32 else None)):
        check_case(each, ["spec", compiled_backend])


@pytest.mark.parametrize("n", [13, 24])
def test_lines_that_a_short_operand_leaves_unloaded_reach_no_output(compiled_backend, n):
    blueprint = WGMMA.replace(rhs_layout="col_major")
    check_case(MatmulCase("float16", "float16", (3, 19, 136), (3, 136, n), blueprint), ["spec", compiled_backend])


@pytest.mark.parametrize(("dtype", "vector"), [("bfloat16", 8), ("float32", 4), ("int64", 2)])
@pytest.mark.parametrize("layout", ["row_major", "col_major"])
def test_skinny_reads_any_alignment_to_the_same_bits(compiled_backend, dtype, vector, layout):
    """K has whole chunks, which are shifted into place, and a last one that is read by elements."""
    size = (11, 8 * vector if layout == "row_major" else 16, 8 * vector)
    blueprint, stored = SKINNY.replace(tile_size=size, rhs_layout=layout, split_k=2), (0, 1)
    stored = stored if layout == "row_major" else stored[::-1]
    case = MatmulCase(dtype, dtype, (11, 309), (309, 77), blueprint, b_view=View(stored))
    for views in ({}, {"a_view": BY_COLUMNS, "b_view": View(stored, (-1, 1) if stored[1] else (1, -1), offset=3)}):
        assert_same_bits(result_of(replace(case, **views), compiled_backend), result_of(case))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_skinny_can_be_batch_invariant_in_either_layout(dtype):
    a, b = MatmulCase(dtype, dtype, (17, 100), (100, 24)).arrays()
    calls = [(a[:m], weights) for m in (1, 17) for weights in (b, np.asfortranarray(b))]
    assert len({wb.matmul(*call, algorithm="skinny", batch_invariant=True)[0].tobytes() for call in calls}) == 1


def test_a_persistent_cube_has_room_for_its_loading_plane():
    crowded = WGMMA.replace(tile_size=(64, 32, 16), stage=(4, 2), rhs_layout="col_major")
    with pytest.raises(wb.InvalidConfig, match=r"has 8 warpgroups, but a block has room for 7\. Use a smaller stage"):
        wb.plan_matmul(np.ones((1, 1), F16), np.ones(1, F16), blueprint=crowded)


@pytest.mark.parametrize("parts", [3, 8, 9, 33])
def test_parts_add_up_alike_in_a_cluster_and_through_memory(compiled_backend, parts):
    case = MatmulCase("float16", "float16", (3, 64 * parts - 8), (64 * parts - 8, 40), SKINNY.replace(split_k=parts))
    case = replace(case, b_view=BY_COLUMNS, out_type="float32", bias_type="float16", bias_shape=(40,))
    assert len(case.plan().launches) == (1 if parts <= 8 else 2)
    check_case(case, ["spec", compiled_backend])


@pytest.mark.parametrize(
    ("parts", "changes", "out_view"),
    [
        (2, {"stage": (2, 1), "tile_size": (64, 128, 16)}, None),
        (3, {"tile_size": (64, 80, 16), "rhs_layout": "col_major"}, View((0, 2, 1))),
        (5, {"partition": (2, 1, 4), "transposed": True}, View(padding=1)),
        (8, {}, None),
    ],
)
@pytest.mark.parametrize("out_type", ["float32", "bfloat16"])
def test_a_cluster_adds_up_the_parts_of_a_persistent_split(compiled_backend, parts, changes, out_view, out_type):
    k, blueprint = 64 * parts - 8, WGMMA.replace(split_k=parts, **changes)
    case = MatmulCase("bfloat16", "bfloat16", (2, 72, k), (k, 88), blueprint, out_type, out_view=out_view)
    case = replace(case, bias_type="float32", bias_shape=(72, 88))
    assert case.plan().launches[-1].geometry.cluster.x == parts
    check_case(case, ["spec", compiled_backend])


@pytest.mark.parametrize(
    ("changes", "multiprocessors"),
    [({"split_k": 9}, 132), ({"stages": 13}, 132), ({"cluster": (2, 1)}, 132), ({}, 2)],
    ids=["too many parts", "no room for an inbox", "multicast", "several waves"],
)
def test_otherwise_a_second_launch_adds_them_to_the_same_bits(compiled_backend, changes, multiprocessors):
    blueprint = WGMMA.replace(split_k=3).replace(**changes)
    case = MatmulCase("float16", "float16", (72, 576), (576, 64), blueprint, multiprocessors=multiprocessors)
    assert case.plan().launches[-1].kernel == "matmul.sum.sum_parts"
    check_case(case, ["spec", compiled_backend])


def test_skinny_sums_that_fill_shared_memory_take_a_second_launch():
    blueprint = SKINNY.replace(tile_size=(12, 72, 8), stage=(1, 1), slices=32, split_k=8)
    plan = wb.plan_matmul(np.ones((12, 1024)), np.ones((72, 1024)).T, blueprint=blueprint)
    assert plan.launches[-1].kernel == "matmul.sum.sum_parts"


def test_a_cluster_whose_last_run_of_outputs_is_short(compiled_backend):
    blueprint = SKINNY.replace(tile_size=(3, 16, 64), stage=(1, 1), split_k=3)
    check_case(MatmulCase("float16", "float16", (3, 192), (192, 16), blueprint), ["spec", compiled_backend])


CORNERS = {  # in which a planted fault got past the sample
    "three slices and three parts": (1536, 64, {"slices": 3, "split_k": 3}, {}),
    "shifted along n": (256, 61, {}, {"a_view": View(offset=1), "b_view": View(offset=3)}),
    "shifted up to the end": (256, 16, {"rhs_layout": "col_major"}, {"b_view": View((1, 0), offset=3)}),
    "more parts than chains": (10240, 16, {"rhs_layout": "col_major", "split_k": 40}, {"bias_type": "float32"}),
}


@pytest.mark.parametrize("name", CORNERS)
def test_skinny_corners(compiled_backend, name):
    k, n, changes, fields = CORNERS[name]
    blueprint = wb.Blueprint(schedule="skinny", tile_size=(3, 16 if n == 16 else 64, 64), stage=(1, 1), **changes)
    case = MatmulCase("bfloat16", "bfloat16", (3, k), (k, n), blueprint, "float32", **fields)
    check_case(case, ["spec", compiled_backend])


def compact(tile, tile_size, sharers, turns):
    return wb.Blueprint(schedule="compact", tile=tile, tile_size=tile_size, stage=(sharers, 1), partition=(turns, 1, 1))


COMPACT = {  # the blueprint, the shapes, and other fields of the case
    "odd matrices": (compact("mma", (32, 24, 16), 2, 3), (7, 17, 9), (7, 9, 33), {}),
    "swizzled": (compact("mma", (16, 16, 16), 4, 2), (5, 32, 64), (5, 64, 32), {"b_view": View((0, 2, 1))}),
    "deep and misaligned": (compact("mma", (16, 8, 16), 2, 2), (9, 3, 48), (9, 48, 5), {"a_view": View(offset=1)}),
    "rows of a tall one": (compact("mma", (16, 8, 16), 3, 1), (2, 101, 6), (2, 6, 6), {"out_type": "float32"}),
    "strided out": (compact("mma", (16, 8, 16), 1, 2), (3, 5, 4), (3, 4, 6), {"out_view": View(padding=1)}),
    "many pieces": (compact("register", (4, 4, 4), 32, 4), (11, 16, 16), (11, 16, 16), {"out_view": View(offset=3)}),
    "broadcast": (compact("register", (3, 3, 3), 32, 1), (3, 70, 3, 3), (3, 1, 3, 3), {"b_view": View(offset=5)}),
    "rows by units": (compact("register", (2, 3, 2), 32, 2), (301, 3), (3, 5), {"a_view": View(padding=1)}),
    "fewer than a piece": (compact("register", (1, 1, 1), 32, 1), (1, 2), (2, 1), {"a_view": View(offset=1)}),
    "bytes": (compact("register", (2, 2, 4), 32, 1), (19, 3, 7), (19, 7, 5), {"a_type": "int8", "b_type": "int8"}),
}


@pytest.mark.parametrize("bias_type", [None, "int8"])
@pytest.mark.parametrize("name", COMPACT)
def test_compact_cubes_move_exactly_their_share(compiled_backend, name, bias_type):
    blueprint, a_shape, b_shape, fields = COMPACT[name]
    case = MatmulCase("bfloat16", "bfloat16", a_shape, b_shape, blueprint, bias_type=bias_type)
    case = replace(case, bias_shape=(*a_shape[:-1], b_shape[-1]), **fields)
    assert [launch.kernel for launch in case.plan().launches] == ["matmul.compact.compact"]
    check_case(case, ["spec", compiled_backend])


@pytest.mark.parametrize("blueprint", [compact("mma", (16, 8, 16), 2, 1), compact("register", (4, 4, 4), 32, 1)])
@pytest.mark.parametrize(
    ("k", "view"),
    [(8, View(padding=40)), (8, View(steps=(1, -1, 1))), (0, View()), (8192, View())],
    ids=["gaps", "reversed", "empty", "too large"],
)
def test_what_is_not_compact_runs_as_the_plain_kernel(compiled_backend, blueprint, k, view):
    case = MatmulCase("float16", "float16", (2, 8, k), (2, k, 8), blueprint, a_view=view)
    assert "matmul.compact.compact" not in [launch.kernel for launch in case.plan().launches]
    check_case(case, ["spec", compiled_backend])


def test_a_direct_product_that_underflows_is_plus_zero(backend):
    tiny, blueprint = np.full((1, 4), 1e-30, F32), wb.Blueprint(schedule="direct", tile_size=(1, 1, 4))
    assert_same_bits(wb.matmul(tiny, -tiny.T, blueprint=blueprint, backend=backend), np.zeros((1, 1), F32))


def test_a_split_adds_the_bias_and_then_its_parts_in_turn(backend):
    (a, b), bias = MatmulCase("float32", "float32", (5, 180), (180, 6), cancelling=False).arrays(), np.float32(0.1)
    parts = [wb.matmul(a[:, k : k + 64], b[k : k + 64], algorithm="direct") for k in (0, 64, 128)]
    result = wb.matmul(a, b, bias=bias, blueprint=wb.Blueprint(split_k=3), backend=backend)
    assert_same_bits(result, sum(parts, bias))
    assert (result != wb.matmul(a, b, bias=bias, algorithm="direct")).any()


@pytest.mark.parametrize("blueprint", [WGMMA, WGMMA.replace(split_k=2), SKINNY.replace(split_k=2)], ids=str)
def test_k_of_zero_gives_the_bias(backend, blueprint):
    a, b = np.ones((2, 3, 0), F16), np.ones((0, 2), F16)
    assert (wb.matmul(a, b, bias=[1, 2], blueprint=blueprint, backend=backend, check=True) == [1, 2]).all()


def test_tma_rounds_to_tf32_as_the_mma_tile_does(backend):
    bits = np.arange(2**19, dtype=np.uint32)[::-4099, None] << 13 | np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF])
    a = np.append(bits, np.uint32([0x7F7FFFFF, 0x7F800000, 0x7F800001, 0xFF7FF000, 0x1000, 0x3000])).view(F32)[:, None]
    one, options = np.ones((1, 1), F32), {"tf32": True}
    expected = wb.matmul(a, one, algorithm="simple_mma", **options)
    assert_same_bits(wb.matmul(a, one, algorithm="persistent_wgmma", backend=backend, **options), expected)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "m", "n"),
    [((6, 5, 32), (32, 8), 30, 8), ((2, 4, 1, 32), (2, 1, 32, 8), 4, 8), ((5, 32), (7, 32, 1), 5, 7)],
)
def test_broadcast_batches_fold_without_a_copy(backend, a_shape, b_shape, m, n):
    a, b = MatmulCase("bfloat16", "bfloat16", a_shape, b_shape).arrays()
    plan = wb.plan_matmul(a, b, algorithm="direct")
    folded = wb.plan_matmul(a, b, blueprint=plan.blueprint.replace(folded=True))
    ((*_, tiles),) = (launch.args for launch in folded.launches)
    assert (tiles["m"], tiles["n"]) == (m, n)
    assert_same_bits(folded(a, b, backend=backend), plan(a, b))
    assert wb.plan_matmul(a, b).blueprint.folded


@pytest.mark.parametrize(
    "changes",
    [{}, {"partition": (2, 1, 4), "cluster": (1, 2)}, {"stage": (2, 1), "split_k": 2, "stages": 3}],
    ids=["plain", "two tiles", "two warpgroups"],
)
def test_an_lhs_of_tf32_that_lies_across_k_goes_through_registers_to_the_same_bits(compiled_backend, changes):
    packing = WGMMA.replace(tile_size=(64, 48, 8), tf32=True, rhs_layout="col_major", **changes)
    case = MatmulCase("float32", "float32", (140, 204), (204, 100), packing, a_view=BY_COLUMNS, b_view=BY_COLUMNS)
    in_place = replace(case, recipe=packing.replace(lhs_layout="col_major"))
    assert ("packing" in case.layers["with"], "packing" in in_place.layers["with"]) == (True, False)
    check_case(in_place, ["spec", compiled_backend])
    assert_same_bits(result_of(in_place), result_of(case))
