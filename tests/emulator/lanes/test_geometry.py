import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.emulator.lanes.support import fault_of, launch, per_thread


@pytest.mark.parametrize(("grid", "block"), [((3, 4, 2), (5, 3, 7)), ((300, 1, 2), (1, 1, 1)), ((2, 9, 1), (8, 2, 64))])
def test_every_thread_knows_its_place(grid, block):
    def kernel(w, out):
        cube, unit = w.block_idx, w.thread_idx
        for i, value in enumerate([cube.z, cube.y, cube.x, unit.z, unit.y, unit.x, w.cube, w.unit, w.plane, w.lane]):
            out[i, w.position] = value
        out[10, w.position] = w.index

    places = np.indices(grid[::-1] + block[::-1]).reshape(6, -1)
    cube, unit = np.divmod(np.arange(places.shape[1]), np.prod(block))
    out = np.full((11, places.shape[1]), -1)
    launch(kernel, grid, block, out)
    planes = -(-np.prod(block) // 32)
    assert_array_equal(out, [*places, cube, unit, unit // 32, unit % 32, cube * planes + unit // 32])


def test_lanes_past_a_partial_plane_do_not_exist():
    count = np.zeros(1, np.int32)
    launch(lambda w, count: count.atomic_add(0, 1), 3, 37, count)
    assert count[0] == 111
    assert_array_equal(per_thread(lambda w: w.active_mask(), block=37), [2**32 - 1] * 32 + [31] * 5)


def test_flat_indices_widen_in_a_huge_grid():
    def kernel(w, out):
        out[w.unit] = w.position

    out = np.zeros(64, np.int64)
    launch(kernel, (2**31 - 1, 3), 64, out, blocks=[(5, 2)])
    assert_array_equal(out, (2 * (2**31 - 1) + 5) * 64 + np.arange(64))


@pytest.mark.parametrize("seed", [0, 1])
def test_a_huge_grid_takes_little_memory(seed):
    tracemalloc.start()
    try:
        assert fault_of(lambda w: w.trap(), (2**31 - 1, 65535), 32, seed=seed, check=False).kind == "trap"
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("blocks_at_once", [1, 3, 256])
@pytest.mark.parametrize("check", [False, True])
def test_results_do_not_depend_on_which_cubes_run_together(monkeypatch, blocks_at_once, check):
    monkeypatch.setattr("workbench.emulator.lanes.launch.CHUNK_BLOCKS", blocks_at_once)

    def kernel(w, out, base):
        with w.where(w.cube == 2):
            w.exit()
        base += w.cube
        tile = w.shared(40, int)
        tile[w.unit] = base
        for _ in w.range(w.cube):
            w.sync()
            other = tile[39 - w.unit]
            w.sync()
            tile[w.unit] = other + 1
        out[w.cube, w.unit] = tile[w.unit]

    out = np.zeros((7, 40), np.int32)
    launch(kernel, 7, 40, out, np.int32(10), check=check)
    assert_array_equal(out, np.repeat([10, 12, 0, 16, 18, 20, 22], 40).reshape(7, 40))
