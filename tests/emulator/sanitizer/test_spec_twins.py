"""The corpus's planted faults in spec kernels, and idioms that only spec kernels have."""

import inspect

import numpy as np
import pytest

import workbench as wb
from tests.corpus import NAMES, Case
from workbench.emulator.lanes import f32, fma, i32, select


def plane_sum(w, value):
    for distance in 1, 2, 4, 8, 16:
        value = value + w.shuffle_xor(value, distance)
    return value


def barrier_in_branch(w, x, y, n, *, BUG):
    tile, t, v = w.shared(64, i32), w.unit, w.zeros(i32)
    with w.where(t < n):
        tile[t] = x[t]
        if BUG:
            w.sync()  # !
    w.sync()
    with w.where(t < n):
        v[...] = tile[n - 1 - t]
    y[t] = plane_sum(w, v * t)


def blocks_add_unguarded(w, x, total, *, BUG):
    part = plane_sum(w, x[w.position])
    with w.where(w.unit == 0):
        if BUG:
            total[0] += part  # !
        else:
            total.atomic_add(0, part)


def cp_async_short_wait(w, x, y, rounds, *, BUG):
    stage, t, acc = w.shared((2, 64), i32), w.unit, w.zeros(i32)
    stage.copy_async((0, t), x, t, 1)
    w.commit_copies()
    for i in range(rounds):
        if i + 1 < rounds:
            stage.copy_async((~i & 1, t), x, (i + 1) * 64 + t, 1)  # !
        if i + 1 < rounds or not BUG:
            w.commit_copies()
        w.wait_copies(1)
        w.sync()
        acc += stage[i & 1, 63 - t]  # !
        w.sync()
    y[t] = acc


def expect_too_many_bytes(w, x, y, n, *, BUG):
    tile, barrier = w.shared(64, i32), w.mbarrier(1)
    with w.where(w.unit == 0):
        barrier.arrive(256 if BUG else 4 * n)
        tile.copy_bulk(0, x, 0, n, barrier)
    barrier.wait(0)  # !
    y[w.unit] = tile[w.unit % n]


def misaligned_float4(w, x, y, pitch, *, BUG):
    at = w.cube * pitch + w.unit * 4
    a, b, c, d = x.load(at, 4) if BUG else (x[at + i] for i in range(4))  # !
    y[w.position] = a + b + c + d


def no_syncwarp(w, x, y, *, BUG):
    part, t = w.shared(32, i32), w.unit
    part[t] = x[w.position]
    w.sync_plane()
    for half in 16, 8, 4, 2, 1:
        with w.where(t < half):
            part[t] = part[t] + part[t + half]  # !
        if not BUG:
            w.sync_plane()
    with w.where(t == 0):
        y[w.cube] = part[0]


def read_past_end(w, x, slope, n, *, BUG):
    i = w.position
    with w.where(i < n):
        here = x[i]
        slope[i] = x[select(i + 1 < n + BUG, i + 1, i)] - here  # !


def reverse_no_barrier(w, x, y, *, BUG):
    tile = w.shared(128, i32)
    tile[w.unit] = x[w.position]  # !
    if not BUG:
        w.sync()
    y[w.position] = tile[127 - w.unit]  # !


def shared_overrun(w, x, y, *, BUG):
    tile, weight, t = w.shared(64, f32), w.shared(64, f32), w.unit
    tile[t] = x[t]
    weight[t] = 1.0 + t
    w.sync()
    right = tile[t + 1 if BUG else (t + 1) % 64]  # !
    y[t] = right * weight[63 - t]


def shared_tail_unwritten(w, x, sums, n, *, BUG):
    part, t = w.shared(64, f32), w.unit
    if not BUG:
        part[t] = 0
    with w.where(w.position < n):
        part[t] = x[w.position]
    for half in 32, 16, 8, 4, 2, 1:
        w.sync()
        with w.where(t < half):
            part[t] += part[t + half]  # !
    with w.where(t == 0):
        sums[w.cube] = part[0]


def shuffle_from_absent_lane(w, x, total, n, *, BUG):
    with w.where(w.unit >= n):
        w.exit()
    v = x[w.unit]
    for d in 16, 8, 4, 2, 1:
        other = w.shuffle_down(v, d)  # !
        v += other if BUG else select(w.unit + d < n, other, 0)
    with w.where(w.unit == 0):
        total[0] = v


def tile_overwritten(w, a, x, y, k, *, BUG):
    chunk, acc = w.shared(64, f32), w.zeros(f32)
    for k0 in range(0, k, 64):
        chunk[w.unit] = x[k0 + w.unit]  # !
        w.sync()
        for j in range(64):
            acc[...] = fma(a[w.position + k0 + j], chunk[j], acc)  # !
        if not BUG:
            w.sync()
    y[w.position] = acc


def marked_lines(function):
    lines, first = inspect.getsourcelines(function)
    return {number for number, line in enumerate(lines, first) if line.endswith("# !\n")}


def assert_reported(function, kind, launch):
    with pytest.raises(wb.KernelFault) as raised:
        launch(wb.Kernel.from_spec(function), BUG=True)
    assert raised.value.kind == kind, raised.value
    assert marked_lines(function) <= set(raised.value.lines), raised.value
    launch(wb.Kernel.from_spec(function), BUG=False)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("bug_")])
def test_a_planted_fault_has_the_kind_that_it_has_in_cuda(name):
    case = Case(name)
    assert_reported(globals()[name.removeprefix("bug_")], case.fault["kind"], case.launch)
    case.assert_recorded_outputs()


def last_cube(w, x, y, zeros, *, BUG):
    last = w.shared(1, i32)
    y[w.position] = x[w.unit]  # !
    w.fence("block" if BUG else "gpu")
    w.sync()
    with w.where(w.unit == 0):
        last[0] = zeros.atomic_add(0, 1) == w.grid_dim.x - 1
    w.sync()
    with w.where(last[0] != 0):
        zeros[1 + w.unit] = y[w.unit]  # !


def count_read_early(w, x, y, zeros, *, BUG):
    with w.where(w.unit == 0):
        zeros.atomic_add(0, 1)  # !
    with w.where((w.position == 128 * (w.grid_dim.x - 1)) & BUG):
        y[0] = zeros[0]  # !


def neighbours_in_place(w, x, y, zeros, *, BUG):
    zeros[w.position] = zeros[w.position + BUG] + w.position  # !


def half_planes(w, x, y, zeros, *, BUG):
    tile = w.shared(128, i32)
    tile[w.unit] = x[w.unit]  # !
    for half in range(2):
        with w.where(w.lane // 16 == half):
            w.sync_plane()
    y[w.position] = tile[w.unit ^ (16 if BUG else 15)]  # !


def stage_refilled(w, x, y, zeros, *, BUG):
    stage, full, empty = w.shared(96, i32), w.mbarrier(1), w.mbarrier(64 if BUG else 96)

    def produce(w):
        for i in range(2):
            empty.wait(~i & 1)
            with w.where(w.unit == 0):
                full.arrive(384)
                stage.copy_bulk(0, x, 4 * i, 96, full)  # !

    def consume(w):
        for i in range(2):
            full.wait(i & 1)
            y[w.position] = stage[127 - w.unit]  # !
            with w.where((w.plane != 2) | (not BUG)):
                empty.arrive()

    w.roles(produce, consume, by=w.plane > 0)


def stored_before_exit(w, x, y, zeros, *, BUG):
    tile = w.shared(128, i32)
    tile[w.unit] = x[w.unit]  # !
    with w.where(w.unit >= 64):
        w.exit()
    if not BUG:
        w.sync()
    y[w.position] = tile[127 - w.unit]  # !


@pytest.mark.parametrize(
    "function", [last_cube, count_read_early, neighbours_in_place, half_planes, stage_refilled, stored_before_exit]
)
@pytest.mark.parametrize("cubes", [3, 150])  # in one chunk, and in two
def test_a_race_is_reported_and_its_repair_is_not(function, cubes):
    def launch(kernel, **constants):
        y = wb.Out(np.empty(128 * cubes, "i4"))
        kernel.launch(cubes, 128, np.arange(128, dtype="i4"), y, np.zeros(128 * cubes + 1, "i4"), **constants)

    assert_reported(function, "race", launch)
