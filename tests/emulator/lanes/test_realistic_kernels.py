import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.emulator.lanes.support import launch
from workbench.emulator.lanes import f32, fma, i32, popc, u8, u32


def tiled_matmul(w, a, b, out, m, n, k, *, TILE):
    a_tile, b_tile = w.shared((TILE, TILE), f32), w.shared((TILE, TILE), f32)
    x, y = w.thread_idx.x, w.thread_idx.y
    row, column = w.block_idx.y * TILE + y, w.block_idx.x * TILE + x
    acc = w.zeros(f32)
    for base in range(0, k, TILE):
        a_tile[y, x] = b_tile[y, x] = 0
        with w.where((row < m) & (base + x < k)):
            a_tile[y, x] = a[row, base + x]
        with w.where((column < n) & (base + y < k)):
            b_tile[y, x] = b[base + y, column]
        w.sync()
        for i in range(TILE):
            acc = fma(a_tile[y, i], b_tile[i, x], acc)
        w.sync()
    with w.where((row < m) & (column < n)):
        out[row, column] = acc


@pytest.mark.parametrize(("m", "n", "k", "tile"), [(33, 20, 37, 16), (1, 1, 1, 16), (7, 1, 11, 5), (3, 4, 0, 8)])
def test_tiled_matmul(m, n, k, tile):
    rng = np.random.default_rng(0)
    a, b, out = rng.integers(-9, 9, (m, k)).astype(f32), rng.integers(-9, 9, (k, n)).astype(f32), np.empty((m, n), f32)
    launch(tiled_matmul, (-(-n // tile), -(-m // tile)), (tile, tile), a, b, wb.Out(out), m, n, k, TILE=tile)
    assert_array_equal(out, a @ b)


def test_a_tree_reduction_adds_in_the_trees_order():
    def kernel(w, x, out):
        partial, t = w.dynamic_shared(f32), w.unit
        partial[t] = x[w.position]
        half = w.block_dim.x // 2
        while half:
            w.sync()
            with w.where(t < half):
                partial[t] += partial[t + half]
            half //= 2
        with w.where(t == 0):
            out[w.cube] = partial[0]

    tree = x = np.random.default_rng(0).normal(size=(70, 256)).astype(f32)
    out = np.empty((70, 1), f32)
    launch(kernel, 70, 256, x, wb.Out(out), shared_bytes=1024)
    while tree.shape[1] > 1:
        tree = np.add(*np.hsplit(tree, 2))
    assert_array_equal(out, tree)


def test_a_block_scan_of_plane_scans():
    def plane_scan(w, value):
        for delta in (1, 2, 4, 8, 16):
            below = w.shuffle_up(value, delta)
            with w.where(w.lane >= delta):
                value += below
        return value

    def kernel(w, x):
        totals = w.shared(32, i32)
        value = plane_scan(w, x[w.position])
        with w.where(w.lane == 31):
            totals[w.plane] = value
        w.sync()
        with w.where(w.plane == 0):
            totals[w.lane] = plane_scan(w, totals[w.lane])  # the unwritten tail is never used
        w.sync()
        with w.where(w.plane > 0):
            value += totals[w.plane - 1]
        x[w.position] = value

    x = np.random.default_rng(0).integers(-99, 99, (3, 160), i32)
    expected = x.cumsum(axis=1)
    launch(kernel, 3, 160, x)
    assert_array_equal(x, expected)


def test_a_histogram_with_a_grid_stride_loop():
    def kernel(w, data, counts):
        bins = w.shared(256, u32)
        for i in w.range(w.unit, 256, w.block_dim.x):
            bins[i] = 0
        w.sync()
        for i in w.range(w.position, len(data), w.grid_dim.x * w.block_dim.x):
            bins.atomic_add(data[i], 1)
        w.sync()
        for i in w.range(w.unit, 256, w.block_dim.x):
            counts.atomic_add(i, bins[i])

    data, counts = np.random.default_rng(0).integers(0, 256, 5001, u8), np.zeros(256, u32)
    launch(kernel, 5, 100, data, counts, seed=3)
    assert_array_equal(counts, np.bincount(data))


def test_compaction_with_one_atomic_for_each_plane():
    def kernel(w, x, out, count):
        value, start = x[w.position], w.zeros(i32)
        kept = w.ballot(value > 0)
        with w.where(w.lane == 0):
            start[...] = count.atomic_add(0, popc(kept))
        at = w.shuffle(start, 0) + popc(kept & ((1 << w.lane) - 1))
        with w.where(value > 0):
            out[at] = value

    x, out, count = np.random.default_rng(0).integers(-9, 9, 200), np.zeros(200, int), np.zeros(1, i32)
    launch(kernel, 4, 50, x, out, count)
    assert_array_equal(np.sort(out[: count[0]]), np.sort(x[x > 0]))


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_a_producer_and_a_consumer_share_a_ring(stages):
    def kernel(w, x, out, *, STAGES):
        ring, turns = w.shared((STAGES, 32), i32), w.cube + 3
        FULL, EMPTY = 1, 1 + STAGES

        def consumer(w):
            total = w.zeros(i32)
            for turn in w.range(turns):
                w.sync(FULL + turn % STAGES, 64)
                total[...] = total * 3 + ring[turn % STAGES, w.lane]
                w.arrive(EMPTY + turn % STAGES, 64)
            out[w.cube, w.lane] = total

        def producer(w):
            for turn in w.range(turns):
                with w.where(turn >= STAGES):
                    w.sync(EMPTY + turn % STAGES, 64)
                ring[turn % STAGES, w.lane] = x[turn, w.lane]
                w.arrive(FULL + turn % STAGES, 64)

        w.roles(consumer, producer, by=w.plane)

    x, out = np.random.default_rng(0).integers(0, 9, (8, 32), i32), np.empty((6, 32), i32)
    launch(kernel, 6, 64, x, wb.Out(out), STAGES=stages)
    assert_array_equal(out, [np.polyval(x[:turns], 3) for turns in range(3, 9)])
