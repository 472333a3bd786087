import dataclasses
import html
import re
import socket

import pytest
from IPython.display import display

import workbench as wb
from tests.viz.support import click, operands, tips
from workbench.bench.run import why_no_gpu_suites
from workbench.emulator.kernels.matmul import RegisterTile
from workbench.ops.matmul.blueprint import choices_of
from workbench.viz import review
from workbench.viz.explorer import Explorer
from workbench.viz.first_block import trace_cube


def view(explorer):
    return html.unescape(explorer.page.html)


def conflicts(explorer):
    return int(re.search(r">([\d,]+) in [\d,]+ wavefronts", view(explorer))[1].replace(",", ""))


def plan_of(algorithm):
    return wb.plan_matmul(*operands(256, 256, 256, "f2"), algorithm=algorithm)


@pytest.fixture
def explorer():
    return wb.explore(512, 512, 512, "f16", algorithm="double_mma")


@pytest.fixture
def undrawn(monkeypatch):
    """Saves the time of the pictures, and of compiling each choice for its estimate."""
    monkeypatch.setattr(Explorer, "_with_estimate", lambda self, page, estimate: page)
    monkeypatch.setattr(review, "picture_of", lambda *_: None)


def test_it_opens_on_a_kernel_whose_threads_load_unless_it_has_a_problem(undrawn):
    assert [wb.explore(*sizes).controls["algorithm"].value for sizes in ((), (64,))] == ["double_mma", "auto"]


def test_a_control_changes_the_blueprint_the_numbers_and_the_code(explorer):
    assert conflicts(explorer) == 0
    explorer.controls["lhs_swizzle"].value = "0"
    counters = trace_cube(explorer.plan).run.counters
    assert conflicts(explorer) == counters["shared_load_bank_conflicts"] > 0
    assert explorer.controls["algorithm"].value == "custom"
    exec(explorer.code, names := {"wb": wb})
    assert names["blueprint"] == explorer.blueprint
    assert explorer.blueprint.lhs_swizzle == 0
    assert explorer.code in view(explorer)
    explorer.controls["algorithm"].value = "double_mma"
    assert (explorer.controls["lhs_swizzle"].value, conflicts(explorer)) == ("128", 0)


def test_stepping_moves_along_k(explorer):
    explorer.set(step=2, operand="rhs")
    depth = explorer.plan.launches[-1].constants["C"].block_tile.k
    assert tips(explorer.page)[0].startswith(f"b[{2 * depth}, 0:8]: warp 0, lane 0\nlands at byte 0")


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"stages": 999}, "bytes of shared memory"),
        ({"tile_size": "16, 8"}, "3 positive integers"),
        ({"stage": "<b>"}, "stage='<b>' is not valid"),
        ({"partition": "{[]}"}, "is not valid"),
        ({"out_dtype": "nonsense"}, "nonsense"),
        ({"m": 0}, "1 or more"),
        ({"dtype": "f32"}, "tf32"),
    ],
)
def test_an_invalid_choice_shows_its_rule_and_can_be_undone(explorer, change, rule):
    valid = explorer.blueprint
    explorer.set(**change)
    assert rule in view(explorer)
    assert not explorer.page.picture
    assert "'<b>'" not in explorer.page.html
    assert explorer.blueprint == valid
    click(explorer, "Undo")
    assert (explorer.blueprint, explorer.controls["algorithm"].value) == (valid, "double_mma")
    assert explorer.page.picture


@pytest.mark.parametrize(
    ("algorithm", "change"),
    [
        ("double_mma", {"schedule": "simple"}),
        ("double_mma", {"schedule": "ordered"}),
        ("double_mma", {"schedule": "persistent"}),
        ("double_mma", {"tile": "register"}),
        ("double_mma", {"tile": "wgmma"}),
        ("double_mma", {"schedule": "split_bf16"}),
        ("double_mma", {"dtype": "f32"}),
        ("persistent_wgmma", {"schedule": "double"}),
        ("persistent_wgmma", {"target": "A100"}),
    ],
    ids=str,
)
def test_a_choice_that_needs_another_change_is_offered_it(algorithm, change, undrawn):
    explorer = wb.explore(algorithm=algorithm)
    explorer.set(**change)
    assert "does not work" in view(explorer)
    cure, *_, undo = explorer.offers
    assert undo == "Undo"
    click(explorer, cure)
    assert "does not work" not in view(explorer)
    assert {name: explorer.controls[name].value for name in change} == change


def test_an_ignored_order_is_named_and_its_cure_offered(undrawn):
    explorer = wb.explore(blueprint=wb.Blueprint(global_order="swizzle_col"))
    assert "global_order=swizzle_col is ignored" in view(explorer)
    click(explorer, "Set cube_count=flattened")
    assert "ignored" not in view(explorer)


def test_a_transposed_plan_keeps_the_users_problem():
    explorer = wb.explore(16, 4096, 4096, blueprint=wb.Blueprint(transposed=True, lhs_layout="col_major"))
    assert "problem\n16 x 4096 x 4096" in [text.get_text() for text in explorer.page.picture.figure.axes[0].texts]
    assert tips(explorer.page)[0].startswith("b[0, 0:4]")
    assert "on bf16[16, 32] @ bf16[32, 32]: correct" in explorer.check()


def test_numbers_are_given_for_what_is_counted_alone():
    numbers = {name: review.numbers_of(plan_of(name)) for name in ("direct", "persistent_wgmma")}
    assert numbers["direct"]["bank conflicts"] == "No request to shared memory was traced."
    assert 0 < int(re.search(r"(\d+)%", numbers["direct"]["coalescing"])[1]) <= 100
    assert all("not counted" in numbers["persistent_wgmma"][name] for name in ("bank conflicts", "coalescing"))


def test_the_outputs_show_the_work_and_then_its_end(explorer, published, monkeypatch):
    def outputs():
        _, text, picture, _ = published
        return text["text/html"], picture.get("image/png")

    def interrupted(*_):
        seen.append(outputs())
        raise KeyboardInterrupt

    display(explorer)
    seen = [outputs()]
    with monkeypatch.context() as patch:
        patch.setattr(review, "picture_of", interrupted)
        with pytest.raises(KeyboardInterrupt):
            explorer.set(lhs_swizzle=0)
    (_, first), (working, blank), (stopped, nothing) = *seen, outputs()
    assert "Working" in working
    assert "Stopped" in stopped
    assert (len(blank) < len(first) / 20, nothing) == (True, None)
    click(explorer, "Draw again")
    assert outputs()[0] == explorer.page.html
    assert outputs()[1] not in (first, blank, None)


def test_a_block_of_many_tiles_is_traced_and_checked_for_few(undrawn):
    explorer = wb.explore(dtype="f32", blueprint=wb.Blueprint(global_partition=(255, 255, 255)))
    assert "it stops after one output tile" in view(explorer)
    assert "global_partition was (2, 2, 2)" in explorer.check()


@pytest.mark.parametrize("algorithm", ["auto", *wb.algorithms()])
def test_every_algorithm_is_drawn_at_full_size_without_operands_or_sockets(algorithm, monkeypatch):
    def small(plan, a, b, *args, **options):
        assert a.nbytes + b.nbytes < 2**24  # a whole operand would take 2**33
        return inspect(plan, a, b, *args, **options)

    inspect = wb.Plan.inspect
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr(wb.Plan, "inspect", small)
    explorer = wb.explore(2**16, 2**16, 2**16, "f32" if algorithm == "split_f16" else "bf16", algorithm=algorithm)
    assert explorer.page.picture


def test_only_the_fields_that_the_schedule_reads_are_offered(undrawn, explorer):
    def offered():
        return {name for name in vars(wb.Blueprint()) if explorer.controls[name].layout.display != "none"}

    assert {"lhs_swizzle", "global_order_width"} <= offered()
    assert not offered() & {"slices", "cluster", "sm_usage", "load_planes"}
    explorer.set(algorithm="persistent_wgmma")
    assert offered() & {"cluster", "tile", "lhs_loader", "lhs_swizzle"} == {"cluster"}
    explorer.set(schedule="direct", tile_size=(2, 2, 2), split_k=2)
    assert offered() == {"schedule", "tile_size", "out_dtype", "transposed", "folded"}
    assert explorer.blueprint == wb.Blueprint(schedule="direct", tile_size=(2, 2, 2))
    assert "split_k=2 is ignored: the direct schedule does not read it" in view(explorer)


def test_the_menus_have_the_blueprints_own_choices(undrawn, explorer):
    for field in dataclasses.fields(wb.Blueprint):
        assert getattr(explorer.controls[field.name], "options", ()) == tuple(map(str, choices_of(field.name)))
    assert {"cyclic", "tilewise"} < set(explorer.controls["rhs_loader"].options)


@pytest.mark.parametrize(("dtype", "algorithm"), [("f16", "simple_mma"), ("int8", "naive")])
def test_check_runs_the_backends(dtype, algorithm, undrawn):
    assert "correct, and no fault" in wb.explore(33, 20, 70, dtype, layouts="NT", algorithm=algorithm).check()


def test_check_finds_a_wrong_tile(undrawn):
    class Forgetful(RegisterTile):
        def multiply(self, lhs, rhs, acc):
            acc[:] = [value * 0 for value in acc]
            super().multiply(lhs, rhs, acc)

    explorer = wb.explore(64, 64, 64, "f32", blueprint=wb.Blueprint(tile=Forgetful))
    explorer.set(stage=(4, 8))
    assert explorer.blueprint.tile is Forgetful
    with pytest.raises(AssertionError, match="outside the error bound"):
        explorer.check()


def test_time_needs_a_gpu_or_says_why_not(undrawn, explorer):
    if why_no_gpu_suites():
        with pytest.raises(wb.Unavailable, match="nothing can be timed here"):
            explorer.time()
    else:
        assert re.fullmatch(r"this blueprint: .* TFLOP/s\ncuBLAS: .*", explorer.time())


@pytest.mark.parametrize(
    "options",
    [{"dtype": "c8"}, {"dtype": "half a float"}, {"layouts": "X"}, {"algorithm": "best"}, {"m": 1.5}, {"k": -1}],
)
def test_wrong_arguments_are_errors(options):
    with pytest.raises((TypeError, wb.InvalidConfig), match=rf"\b{next(iter(options))}\b"):
        wb.explore(**options)
