"""The layers, over the whole space of blueprints, and with a user's own parts."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.emulator.kernels.samples import sample
from workbench.emulator.kernels.matmul import RegisterTile, Tile
from workbench.emulator.lanes import fma
from workbench.testing.assertions import assert_same_bits
from workbench.testing.cases import check_case
from workbench.testing.matmul_case import MatmulCase

SAMPLE = sample("layered", 40)
DRAWN = pytest.mark.parametrize("case", SAMPLE, ids=range(len(SAMPLE)))


def test_the_sample_reaches_every_layer():
    def reached(layer):
        return set().union(*(case.layers.get(layer, ()) for case in SAMPLE))

    assert reached("tile") == {"register", "vecmat", "mma"}
    assert reached("schedule") == {"simple", "double", "ordered", "specialized"}
    assert reached("loader") >= {"cyclic", "strided", "tilewise", "ordered", "async cyclic", "async strided"}
    assert reached("partition buffering") == {"single", "double", "deferred"}
    assert reached("swizzle") == {"0", "32", "64", "128"}
    assert reached("writer") == {"plane", "unit"}
    assert reached("cube_count") == {"from_problem", "flattened", "sm", "spread"}
    assert reached("global partition") == {"row_major", "col_major"}


@DRAWN
def test_the_twins_agree_within_the_error_bound(compiled_backend, case):
    check_case(case, ["spec", compiled_backend])


def bytes_moved(trace):
    """For each kind of access to each array, a sorted list of (block, thread, byte). Accesses may differ in width."""
    moved = {}
    for array in set(np.unique(trace["array"])) - {""}:
        within = trace[trace["array"] == array]
        for op in np.unique(within["op"]):
            records = within[within["op"] == op]
            starts, sizes = (records["block"] * 1024 + records["thread"] << 32) + records["byte"], records["size"]
            moved[op, array] = np.sort(np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))
    return moved


@DRAWN
def test_the_twins_move_the_same_bytes_through_the_same_lanes_and_write_each_output_once(case):
    (a, b, *_), plan = case.arrays(), case.plan()
    runs = [plan.inspect(a, b, backend=backend, count=False) for backend in ("spec", "ptx")]
    assert [len(launches) for launches in runs] == [len(plan.launches)] * 2
    if plan.result.size:
        is_split = case.recipe.split_k > 1  # then the spec ends a short last part with steps of zeros, in shared memory
        spec, ptx = (
            [
                bytes_moved(run.trace[(run.trace["space"] == "global") | (not is_split)])
                for run in launches[-1 - is_split :]
            ]
            for launches in runs
        )
        np.testing.assert_equal(spec, ptx)
        written = np.sort(spec[-1]["store", "out"] % 2**32)
        np.testing.assert_array_equal(written, np.arange(plan.result.size * plan.result.dtype.itemsize))


@DRAWN
def test_only_the_tile_and_the_split_decide_the_bits(case):
    """Against the plainest blueprint with the same kind of tile."""
    drawn = case.plan().blueprint
    plain = {
        "register": wb.Blueprint(),
        "vecmat": wb.Blueprint(tile_size=(1, 1, drawn.tile_size[2]), stage=(1, 1)),
        "mma": wb.Blueprint(tile_size=(16, 8, 32), stage=(1, 1)),
    }[drawn.tile].replace(tile=drawn.tile, tf32=drawn.tf32, split_k=drawn.split_k, rhs_layout="col_major")
    ((_, first),), ((_, second),) = case.results("spec"), replace(case, recipe=plain).results("spec")
    assert_same_bits(first, second)


def test_cubes_swizzled_over_an_oblong(compiled_backend):
    blueprint = wb.Blueprint(cube_count="flattened", global_order="swizzle_row", global_order_width=2)
    check_case(MatmulCase("float32", "float32", (64, 8), (8, 96), blueprint), ["spec", compiled_backend])


def test_copies_that_do_not_divide_evenly_among_the_tiles_along_k(compiled_backend):
    blueprint = wb.Blueprint(tile_size=(3, 4, 4), stage=(8, 4), partition=(1, 1, 2), schedule="double", stages=3)
    blueprint = blueprint.replace(lhs_async=True, rhs_async=True, lhs_vector=2)
    case = MatmulCase("float32", "float32", (24, 40), (40, 16), blueprint)
    assert case.plan().launches[-1].constants["C"].lhs.tasks == 3
    check_case(case, ["spec", compiled_backend])


@pytest.mark.parametrize("partition_k", [1, 2])
def test_padding_does_not_decide_the_sign_of_zero(backend, partition_k):
    tiny, blueprint = np.full((1, 4), 1e-30, np.float32), wb.Blueprint(partition=(1, 1, partition_k))
    assert_same_bits(wb.matmul(tiny, -tiny.T, blueprint=blueprint, backend=backend), np.zeros((1, 1), np.float32))


A, B = MatmulCase("float32", "float32", (37, 21), (21, 45)).arrays()


def backwards(unit, task, units, slots):
    return np.where(unit + task * units < slots, slots - 1 - unit - task * units, slots)


def diagonal(row, column, rows, columns):
    return np.argsort(np.argsort((row + column).ravel(), kind="stable")).reshape(rows, columns)


class Diagonals(Tile):
    """A plane for 32 x 32 outputs: each lane takes a row, and starts it on the diagonal."""

    units = 32

    def place(self, lane, output):
        return lane, (lane + output) % 32

    def load(self, window, LINES):
        return [window.load(self.w.lane, k)[0] for k in range(self.K)]

    def multiply(self, lhs, rhs, acc):
        for a, b in zip(lhs, rhs, strict=True):
            acc[:] = [fma(a, self.w.shuffle(b, (self.w.lane + i) % 32), c) for i, c in enumerate(acc)]


OWN = {
    "lhs loader backwards": wb.Blueprint(lhs_loader=backwards, schedule="specialized", lhs_async=True),
    "rhs stage order diagonal": wb.Blueprint(rhs_order=diagonal, partition=(1, 2, 3), rhs_swizzle=64),
    "tile Diagonals": wb.Blueprint(tile=Diagonals, tile_size=(32, 32, 4), stage=(2, 1), schedule="double"),
}


@pytest.mark.parametrize("part", OWN)
def test_a_part_of_your_own_runs_on_the_spec_alone(part):
    assert_same_bits(wb.matmul(A, B, blueprint=OWN[part], check=True), wb.matmul(A, B))
    with pytest.raises(wb.Unavailable, match=f"the {part} is Python code"):
        wb.matmul(A, B, blueprint=OWN[part], backend="ptx")
    with pytest.raises(wb.Unavailable, match=f"{part.split()[-1]} is Python code"):
        OWN[part].to_json()


def test_a_loader_of_your_own_shows_in_the_trace():
    (run,) = wb.plan_matmul(A, B, blueprint=wb.Blueprint(lhs_loader=backwards)).inspect(A, B, blocks=[0])
    loads = run.trace[(run.trace["array"] == "a") & (run.trace["byte"] == 0)]
    assert loads["thread"].tolist() == [31]  # of 32 slots, the first is the last one's


class Unfused(RegisterTile):
    def multiply(self, lhs, rhs, acc):
        for k in range(self.K):
            acc[:] = [c + lhs[k, i // self.N] * rhs[k, i % self.N] for i, c in enumerate(acc)]


def test_a_tile_of_your_own_decides_the_bits():
    expected = np.add.accumulate(A[:, :, None] * B, axis=1)[:, -1]
    assert_same_bits(wb.matmul(A, B, blueprint=wb.Blueprint(tile=Unfused)), expected)
    assert (expected != wb.matmul(A, B)).any()


@pytest.mark.parametrize(
    ("loader", "kind"),
    [
        (lambda unit, task, units, slots: unit + 1, "uninitialized"),
        (lambda unit, task, units, slots: unit - 1, "out_of_bounds"),
    ],
)
def test_the_sanitizer_checks_a_loader_of_your_own(loader, kind):
    with pytest.raises(wb.KernelFault) as caught:
        wb.matmul(A, B, blueprint=wb.Blueprint(lhs_loader=loader), check=True)
    assert caught.value.kind == kind
