"""The work of the skinny schedule."""

import math

from workbench.core.layouts import VECTOR_BYTES, ceil_div
from workbench.core.targets import PLANE, REGISTERS, Target
from workbench.ops.matmul import skinny
from workbench.ops.matmul.matrices import Matrices, by_lines, has_whole_vectors
from workbench.ops.matmul.scheme import LINE_BYTES, Scheme
from workbench.ops.matmul.work.common import Work, resident_cubes, short_runs, waves_of


def skinny_work(scheme: Scheme, x: Matrices, target: Target) -> Work:
    b, size = scheme.blueprint, scheme.types.stage.itemsize
    (rows, columns, depth), planes, vector = b.tile_size, b.stage[1] * b.slices, VECTOR_BYTES // size
    cluster = x.parts if skinny.meets_in_cluster(b, x, target) else 1
    cubes = x.block_counts(rows, columns * b.stage[1]).size
    units = target.clusters(cluster) * cluster
    along = "k" if b.rhs_layout == "col_major" else "n"
    aligned = has_whole_vectors(by_lines(x.rhs.layout, b.rhs_layout), vector)
    lhs_aligned, steps = has_whole_vectors(x.lhs.layout, vector), depth // (skinny.GROUP * vector)
    loads, lhs_loads = columns * depth // (vector * PLANE), steps * (ceil_div(rows, 8) if size == 2 else rows)
    sums = columns // skinny.GROUPS * (4 if size == 2 else rows * size // 4)
    registers = 34 + sums + 4.5 * loads * (1 if aligned else 1.8) + 3 * lhs_loads * (1 if lhs_aligned else 1.5)
    registers = min(registers, REGISTERS // (PLANE * planes * b.occupancy))
    waves = waves_of(cubes, units * resident_cubes(target, planes, registers, skinny.shared_bytes(scheme, cluster)))
    own, turns = ceil_div(cubes, units), ceil_div(x.share, depth * b.slices)
    chunks = own * b.stage[1] * x.share / depth
    products = 0 if size == 2 else loads * vector * rows * size // 4
    outputs = rows * columns * b.stage[1]
    ragged = x.lines(b)[1].byte_strides[-2] % LINE_BYTES > 0  # then neighbouring cubes read parts of the same lines
    shared = ragged * (along == "n") * x.rhs.layout.distinct_bytes / units / b.stage[1]
    return {
        "start": {
            "launch": 1,
            "step at an edge": steps * (not (aligned and lhs_aligned)) * (x.k % depth > 0),
            "sum of a part": waves * sums * (b.split_k > 1),
        },
        "loads": {
            f"{'aligned' if aligned else 'shifted'} along {along}": chunks * loads,
            "line of lhs": chunks * steps * min(rows, x.m) * (size == 2),
            "fma": chunks * products,
            "plane": own * planes,
            "sum": own * (outputs * b.slices / PLANE + planes * sums * (size > 2)),
        },
        "latency": {
            "wave": waves,
            "wave of clusters": waves * (cluster > 1),
            "turn": waves * turns,
            "load in a turn": waves * turns * (loads + lhs_loads) * (1 if aligned else 3),
            "output": waves * outputs / (planes * PLANE),
            "byte of a burst": x.rhs.layout.distinct_bytes / units * planes * loads,  # its planes all wait at once
        },
        "memory": {
            **short_runs(x.rhs.layout, target, size * (depth * b.slices if along == "k" else columns * b.stage[1])),
            "byte off a cache line, between clusters": shared * math.log2(cluster),
            "cluster in the way": own * math.log2(cluster),
            "tail": min(waves - 1, 1) * x.share * columns * b.stage[1] * size,
        },
    }
