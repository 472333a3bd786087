"""The sanitizer on Triton, whose threads repeat each other where a block has fewer elements than there are threads."""

import importlib
import inspect
import math

import numpy as np
import pytest

import workbench as wb

pytest.importorskip("triton")
tritons = importlib.import_module("tests.emulator.sanitizer.tritons")


@pytest.mark.parametrize(("name", "grid"), [("reverse", 1), ("shift_in_place", 1), ("locked_sum", 4)])
def test_a_race_names_both_lines_and_a_barrier_mends_it(name, grid):
    function = getattr(tritons, name)
    kernel, (text, first) = wb.Kernel.from_triton(function), inspect.getsourcelines(function.fn)

    def launch(**options):
        kernel.launch(grid, np.arange(256, dtype="i4"), np.zeros(256, "i4"), np.zeros(256, "i4"), **options)

    with pytest.raises(wb.KernelFault, match=r"race.* Put tl.debug_barrier\(\) between") as raised:
        launch(MENDED=False)
    assert set(raised.value.lines) == {number for number, line in enumerate(text, first) if line.endswith("# !\n")}
    for seed in range(4):
        launch(MENDED=True, seed=seed)


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("size", [1, 16, 64])
def test_threads_that_repeat_a_load_do_not_race_with_the_one_that_writes(size, atomic):
    kernel = wb.Kernel.from_triton(tritons.drain)
    for seed in range(4):
        x, y = np.arange(1, 1 + 2 * size, dtype="i4"), np.empty(2 * size, "i4")
        kernel.launch(2, x, wb.Out(y), SIZE=size, ATOMIC=atomic, seed=seed)
        assert (x.any(), y.tolist()) == (False, [*range(1, 1 + 2 * size)])


def test_a_repeated_load_does_not_race_with_a_second_write():
    kernel = wb.Kernel.from_triton(tritons.write_twice)
    for seed in range(4):
        kernel.launch(1, x := np.ones(64, "i4"), np.ones(64, "i4"), 20_000, seed=seed)
        assert (x == 20_001).all()


def test_a_branch_on_a_repeated_load_counts_only_if_the_author_wrote_it():
    wb.Kernel.from_triton(tritons.squash).launch(1, x := np.ones(32, "f4"))
    np.testing.assert_allclose(x, math.erf(math.tanh(1)), 1e-6)
    with pytest.raises(wb.KernelFault, match="race"):
        wb.Kernel.from_triton(tritons.count_down).launch(1, np.ones(1, "i4"), np.zeros(128, "i4"))


def test_copies_of_a_sum_may_differ_by_a_rounding():
    x, weights = np.split(np.random.default_rng(0).random(80, "f4"), [16])
    wb.Kernel.from_triton(tritons.weighted_rows).launch(1, x, weights, y := np.zeros(16, "f4"), num_warps=1)
    np.testing.assert_allclose(y, (x[:, None] + weights[:32]) @ weights[32:], 1e-5)


def test_the_waits_of_a_dot_are_not_the_authors():
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 64, 64)).astype("float8_e4m3fn")
    wb.Kernel.from_triton(tritons.promoted_dot).launch(1, a, b, c := np.zeros((64, 64), "f4"))
    assert (c == a.astype("f4") @ b.astype("f4")).all()


def test_one_warp_loads_before_it_stores():
    x, kernel = np.arange(256, dtype="i4"), wb.Kernel.from_triton(tritons.shift_in_place)
    kernel.launch(1, x, np.zeros(256, "i4"), np.zeros(256, "i4"), MENDED=False, num_warps=1)
    kernel.launch(1, expected := np.arange(256, dtype="i4"), np.zeros(256, "i4"), np.zeros(256, "i4"), MENDED=True)
    assert (x == expected).all()


@pytest.mark.parametrize(
    ("rows", "in_place", "kind"),
    [
        ((0, 0, 64, 64), False, None),
        ((0, 150, 64, 64), False, None),  # The edge clips the second tile.
        ((0, 128, 64, 64), True, None),
        ((0, 0, 64, 63), False, "race"),  # The two stores share one row.
        ((0, 103, 40, 64), True, "race"),  # The second load takes the first row of the first store.
        ((0, 130, 64, -67), True, "race"),  # The second store takes the last row of the first load.
        ((0, 0, 137, 64), False, "uninitialized"),  # The second load takes the first undefined row.
    ],
)
def test_whole_rows_of_a_box_are_judged_as_their_pieces_are(rows, in_place, kind):
    """A counted launch has no shortcut for rows."""
    kernel = wb.Kernel.from_triton(tritons.move_tiles)

    def outcome(**options):
        x, y = np.arange(2 * 256 * 64, dtype="f4").reshape(2, 256, 64)
        kernel.launch(1, y, wb.Out(x[200:]), 256, 256, 0, 0)  # It stores nothing, so these rows stay undefined.
        try:
            kernel.launch(2, x, x if in_place else y, *rows, **options)
        except wb.KernelFault as fault:
            return fault.kind, str(fault)
        return None, x.tobytes() + y.tobytes()

    assert outcome() == outcome(count=True)
    assert outcome()[0] == kind
