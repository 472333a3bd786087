"""What `auto` picks, and how well the cost model ranks."""

import statistics
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests import sweeps
from workbench.bench.matmul_cases import FAMILIES, TimedMatmul
from workbench.core.layouts import Layout
from workbench.core.targets import H100
from workbench.ops.matmul.algorithms import estimated, ranked, request_for, select
from workbench.ops.matmul.schedules import on_tensor_cores

SOME = [case for cases in FAMILIES.values() for case in cases[:: 1 + len(cases) // 9]]


def plan(case, **options):
    return wb.plan_matmul(*case.blanks(), **case.options | options)


@pytest.mark.parametrize(
    ("case", "schedule"),
    [
        (TimedMatmul(4096, 4096, 4096), "persistent"),
        (TimedMatmul(4095, 4095, 4095, "tf32"), "persistent"),
        (TimedMatmul(4096, 4096, 4096, "float32"), "split_bf16"),
        (TimedMatmul(4096, 128, 4096, "float32"), "split_bf16"),
        (TimedMatmul(4096, 64, 4096, "float32"), "double"),
        (TimedMatmul(4, 4097, 4095, layouts="NT"), "skinny"),
        (TimedMatmul(4097, 4, 4095, layouts="NT"), "skinny"),
        (TimedMatmul(4, 4, 4, a_batch=(65536,), b_batch=(65536,)), "direct"),
        (TimedMatmul(17, 33, 9, a_batch=(4096,), b_batch=(4096,)), "compact"),
    ],
    ids=str,
)
def test_each_family_gets_its_kernel(case, schedule):
    assert plan(case).blueprint.schedule == schedule


def test_a_deep_product_is_split_and_states_its_scratch():
    deep = plan(TimedMatmul(16, 16, 2**20, layouts="TN"))
    assert deep.blueprint.split_k >= 64
    assert f"scratch: f32[{deep.blueprint.split_k}, 16, 16]" in str(deep)


def test_a_plan_says_why():
    case = TimedMatmul(4096, 4096, 4096)
    assert "bound by tensor cores; the double schedule would take" in (chosen := plan(case)).why
    assert f"why: {chosen.why}" in str(chosen)
    assert plan(case, blueprint=chosen.blueprint).why.startswith("you gave the blueprint; about")


@pytest.mark.parametrize("layouts", ["NN", "NT"])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("algorithm", ["skinny", "persistent_wgmma"])
def test_an_algorithm_names_the_types_that_it_does_not_take(algorithm, dtype, layouts):
    with pytest.raises(wb.InvalidConfig, match=f"but these are i{dtype[3:]} x i{dtype[3:]}"):
        plan(TimedMatmul(20, 24, 150, dtype, layouts), algorithm=algorithm)


@pytest.mark.parametrize("case", SOME, ids=str)
def test_other_targets_get_portable_kernels(case):
    portable = plan(case, target="A10")
    assert portable.blueprint.schedule not in ("persistent", "split_bf16")
    assert not any(launch.geometry.cluster for launch in portable.launches)


@pytest.mark.parametrize("case", SOME, ids=str)
def test_every_batch_invariant_candidate_sums_one_chain(case):
    request = request_for(plan(case).inputs, H100, None, True, case.dtype == "tf32")
    for blueprint, _ in ranked("auto", replace(request, thorough=True)):
        assert blueprint.split_k == 1
        assert blueprint.schedule in ("double", "persistent", "direct", "compact")
        assert on_tensor_cores(request.sizes(blueprint)) == (case.dtype != "float32")


@pytest.mark.parametrize("case", SOME, ids=str)
def test_an_address_plays_no_part(case):
    shifted = [np.lib.stride_tricks.as_strided(x.ravel("K")[1:], x.shape, x.strides) for x in case.blanks()]
    assert wb.plan_matmul(*shifted, **case.options).blueprint == plan(case).blueprint


def blank(shape, strides, dtype):
    return Layout(shape, strides, np.dtype(dtype))


def planned(a, b, target=H100, **options):
    return wb.Plan(select([a, b], target, **options), [a, b], target)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8"])
@pytest.mark.parametrize("step", [-1, 2])
def test_what_is_broadcast_along_k_is_not_spelled_out(dtype, step, batch_invariant):
    a, b = blank((4096, 4096), (step, 0), dtype), blank((4096, 16), (16, 1), dtype)
    chosen = planned(a, b, batch_invariant=batch_invariant)
    own = sum(layout.distinct_bytes for layout in (a, b, chosen.result))
    assert sum(layout.distinct_bytes for layout in chosen.schedule.scratch) <= 2 * own
    assert dtype == "i1" or chosen.blueprint.schedule != "direct"


def test_the_scratch_limit_leaves_room_to_pack_misaligned_operands():
    a, b = (replace(Layout.dense(shape, np.dtype("f2")), alignment=2) for shape in ((192, 1024), (1024, 1000)))
    chosen = planned(a, b, out_dtype="f8")
    assert sum(layout.nbytes for layout in chosen.schedule.scratch) <= 2 * (a.nbytes + b.nbytes + chosen.result.nbytes)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("types", [("f2", "f2"), ("f2", "i1"), ("f4", "f4"), ("f8", "f8")])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 48, 17), (33, 1, 17), (0, 0, 0), (2, 2, 2**32 + 16)])
def test_compact_plans_any_problem_and_leaves_deep_ones_to_its_twin(m, n, k, types, batch_invariant):
    a, b = blank((m, k), (0, 0), types[0]), blank((k, n), (0, 0), types[1])
    launches = planned(a, b, algorithm="compact", batch_invariant=batch_invariant, tf32=True).launches
    assert any("compact" in launch.kernel for launch in launches) == (k == 17)


def test_a_compact_blueprint_is_refused_where_its_twin_would_be():
    a, tiny = blank((4, 4), (4, 1), "f2"), wb.Target("tiny", 90, 4, 1024)
    with pytest.raises(wb.InvalidConfig, match="1,280 bytes of shared memory"):
        planned(
            a, a, tiny, blueprint=wb.Blueprint(schedule="compact", tile="mma", tile_size=(16, 24, 16), stage=(2, 1))
        )


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
def test_batch_invariance_needs_next_to_no_shared_memory(dtype):
    a, b = blank((65, 100), (100, 1), dtype), blank((100, 512), (512, 1), dtype)
    chosen = planned(a, b, wb.Target("small", 80, 16, 8192), batch_invariant=True).blueprint
    assert (chosen.split_k, chosen.tile == "mma" or dtype != "f2") == (1, True)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (blank((1, 2**32 - 8), (0, 1), "f2"), blank((2**32 - 8,), (1,), "f2")),
        (blank((2**31, 16), (16, 1), "f2"), blank((16, 64), (64, 1), "f2")),
        (blank((2**16, 1, 1, 16), (16, 0, 0, 1), "f2"), blank((2**16, 16, 1), (16, 1, 0), "f2")),
    ],
    ids=["k", "m", "blocks"],
)
def test_the_persistent_schedule_keeps_to_what_32_bits_count(a, b):
    with pytest.raises(wb.InvalidConfig, match="counts lines and tiles up to 2,147,479,552"):
        planned(a, b, algorithm="persistent_wgmma")
    assert planned(a, b, batch_invariant=True).launches


def test_a_skinny_tile_beyond_row_2_to_the_32_gets_a_wide_index():
    skinny = wb.Blueprint(schedule="skinny", tile_size=(7, 8, 32), stage=(1, 1), rhs_layout="col_major")
    a, b = blank((2**32 - 1, 1), (1, 0), "f2"), blank((1,), (0,), "f2")
    assert planned(a, b, blueprint=skinny).launches[-1].constants["C"].index == np.int64


def first_timed_choice(case, times):
    """A sweep did not time every candidate, so this is the cheapest one that it did."""
    request = request_for(plan(case).inputs, H100, batch_invariant=False, **case.options)
    return min(times, key=lambda blueprint: estimated(blueprint, request))


def test_the_models_first_choice_on_sweeps_that_it_was_not_fitted_to():
    """Recorded on an H100 or an H200."""
    fitted, held_out = (sweeps.load(sweeps.FOLDER / f"{name}.json.gz") for name in ("fitted", "held-out"))
    assert not {sweep.case for sweep in fitted} & {sweep.case for sweep in held_out}
    regrets = [times[first_timed_choice(case, times)] / min(times.values()) for case, times in held_out]
    assert statistics.geometric_mean(regrets) < 1.05
    assert sum(regret > 1.2 for regret in regrets) <= len(regrets) / 75
