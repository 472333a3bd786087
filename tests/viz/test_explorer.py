import dataclasses
import html
import re
import socket
import tracemalloc

import pytest

import workbench as wb
from workbench.bench.run import why_no_gpu_suites
from workbench.emulator.kernels.matmul import RegisterTile
from workbench.ops.matmul.blueprint import choices_of
from workbench.viz.first_block import trace_cube


def view(explorer):
    return html.unescape(explorer.view.value)


def conflicts(explorer):
    return int(re.search(r">([\d,]+) in [\d,]+ wavefronts", view(explorer))[1].replace(",", ""))


@pytest.fixture
def explorer():
    return wb.explore(512, 512, 512, "f16", algorithm="double_mma")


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
    assert f'data-tip="b[{2 * depth}, 0:8]: warp 0, lane 0\nlands at byte 0' in view(explorer)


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
    before, valid = {name: explorer.controls[name].value for name in change}, explorer.blueprint
    explorer.set(**change)
    assert rule in view(explorer)
    assert "<img" not in view(explorer)
    assert "'<b>'" not in explorer.view.value
    assert explorer.blueprint == valid
    explorer.set(**before)
    assert "<img" in view(explorer)


@pytest.mark.parametrize("algorithm", ["auto", *wb.algorithms()])
def test_every_algorithm_is_drawn_at_full_size_without_operands_or_sockets(algorithm, monkeypatch):
    explorer = wb.explore(16, 16, 16, algorithm="naive")
    if algorithm.startswith("split"):
        explorer.set(dtype="f32")
    monkeypatch.setattr(socket, "socket", None)
    tracemalloc.start()
    explorer.set(m=2**16, n=2**16, k=2**16, algorithm=algorithm)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**29  # an operand would take 2**33
    assert "<img" in view(explorer)


def test_only_the_fields_that_the_schedule_reads_are_offered(explorer):
    def offered():
        return {name for name in vars(wb.Blueprint()) if explorer.controls[name].layout.display != "none"}

    assert offered() == vars(wb.Blueprint()).keys() - {"slices", "cluster"}
    explorer.set(schedule="direct", tile_size=(2, 2, 2), split_k=2)
    assert offered() == {"schedule", "tile_size", "out_dtype", "transposed", "folded"}
    assert explorer.blueprint == wb.Blueprint(schedule="direct", tile_size=(2, 2, 2))


def test_the_menus_have_the_blueprints_own_choices(explorer):
    for field in dataclasses.fields(wb.Blueprint):
        assert getattr(explorer.controls[field.name], "options", ()) == tuple(map(str, choices_of(field.name)))
    assert {"cyclic", "tilewise"} < set(explorer.controls["rhs_loader"].options)


@pytest.mark.parametrize(("dtype", "algorithm"), [("f16", "simple_mma"), ("int8", "naive")])
def test_check_runs_the_backends(dtype, algorithm):
    assert "correct, and no fault" in wb.explore(33, 20, 70, dtype, layouts="NT", algorithm=algorithm).check()


def test_check_finds_a_wrong_tile():
    class Forgetful(RegisterTile):
        def multiply(self, lhs, rhs, acc):
            acc[:] = [value * 0 for value in acc]
            super().multiply(lhs, rhs, acc)

    explorer = wb.explore(64, 64, 64, "f32", blueprint=wb.Blueprint(tile=Forgetful))
    explorer.set(stage=(4, 8))
    assert explorer.blueprint.tile is Forgetful
    with pytest.raises(AssertionError, match="outside the error bound"):
        explorer.check()


def test_time_needs_a_gpu_or_says_why_not(explorer):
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
