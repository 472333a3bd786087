"""What softmax.cu computes, to the bit."""

import operator

import workbench as wb
from workbench.emulator.lanes import exp2, f32, maximum

THREADS, WARPS = 128, 4
LOG2_E = 1.442695


def reduce(w, value, partial, combine):
    for step in (16, 8, 4, 2, 1):
        value = combine(value, w.shuffle_xor(value, step))
    with w.where(w.lane == 0):
        partial[w.plane] = value
    w.sync()
    value = partial[0]
    for warp in range(1, WARPS):
        value = combine(value, partial[warp])
    w.sync()
    return value


@wb.Kernel.from_spec
def softmax(w, x, y, n):
    partial, row = w.shared(WARPS, f32), w.cube

    most = x[row, 0]
    for i in w.range(w.unit, n, THREADS):
        most[...] = maximum(most, x[row, i])
    most = reduce(w, most, partial, maximum)

    total = w.zeros(f32)
    for i in w.range(w.unit, n, THREADS):
        total += exp2((x[row, i] - most) * LOG2_E)
    total = reduce(w, total, partial, operator.add)

    for i in w.range(w.unit, n, THREADS):
        y[row, i] = exp2((x[row, i] - most) * LOG2_E) / total
