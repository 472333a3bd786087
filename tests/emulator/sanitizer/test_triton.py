"""The sanitizer on Triton, whose threads repeat each other where a block has fewer elements than there are threads."""

import importlib
import inspect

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
