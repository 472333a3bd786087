"""The contents of the matmul explorer: a plan's numbers and picture, and what its Check and Time buttons do."""

import functools
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes

from workbench.bench.run import why_no_gpu_suites
from workbench.core.configs.persistent import PersistentConfig
from workbench.core.dtypes import F32, FLOATS, NDArray
from workbench.core.errors import Unavailable
from workbench.core.layouts import Layout
from workbench.core.stages import StageLayout
from workbench.core.targets import SECTOR_BYTES
from workbench.gpu.device import current_gpu
from workbench.gpu.graphs import input_sets
from workbench.ops.api import Plan
from workbench.testing.assertions import assert_same_bits, assert_within_bound
from workbench.testing.matmul_case import standing_of
from workbench.testing.oracles import as_tf32
from workbench.testing.trials import available_backends
from workbench.viz import style, traces
from workbench.viz.first_block import cut_inputs, order_of, trace_cube
from workbench.viz.levels import tiling
from workbench.viz.memory import banks, sectors, sectors_of, uncounted, wavefronts_of
from workbench.viz.ownership import layout
from workbench.viz.pages import Map, Picture, Row
from workbench.viz.plans import config_of, main_launch, matrices_of, running_blueprint, sizes_of
from workbench.viz.warps import pipeline
from workbench.viz.waves import cube_order, waves_of

_OTHER_GPUS = {
    "error bound": ["gpu is within the error bound; this card's tensor-core bits have not been recorded."],
    "left out": ["This machine's GPU cannot run the blueprint."],
}


def numbers_of(plan: Plan) -> dict[str, str]:
    launch, run = main_launch(plan), trace_cube(plan).run
    assert launch
    geometry, target = launch.geometry, plan.target
    resident = geometry.blocks_per_multiprocessor(target)
    a, b = (f"{x}, {'row-major (N)' if order_of(x) == 'C' else 'stored transposed (T)'}" for x in plan.inputs)
    others = f", in one of {len(plan.launches)} launches" * (len(plan.launches) > 1)
    numbers = {
        "problem": f"a is {a}; b is {b}",
        "blocks": f"{geometry.grid.size:,}, each of {geometry.block.size} threads{others}",
        "shared memory": f"{geometry.shared_bytes:,} of {target.shared_bytes:,} bytes",
        "occupancy": f"at most {resident * geometry.block.size / target.architecture.resident_threads:.0%}, "
        f"{style.counted(resident, 'block')} on an SM; Check counts the registers too",
    }
    try:
        fetched, operands = map(style.amount, (waves_of(plan).fetched.sum(), matrices_of(plan).read_bytes))
        numbers["traffic"] = f"the waves of blocks fetch {fetched} for operands of {operands}"
    except Unavailable as reason:
        numbers["traffic"] = str(reason)
    counts, loads = run.costs()[-1].counts, sectors_of(traces.records(run, op="load"))
    conflicts, coalescing = "No request to shared memory was traced.", "No load by a lane was traced."
    if "wavefronts" in counts:
        conflicts = f"{counts.get('conflicts', 0):,} in {counts['wavefronts']:,} wavefronts."
    if len(loads.trace):
        coalescing = f"Lanes ask for {loads.count_and_use[1]:.0%} of the bytes that their loads move."
    return numbers | {
        "trace": run.scope,
        "bank conflicts": conflicts + uncounted(run, "shared"),
        "coalescing": coalescing + uncounted(run, "global"),
    }


def picture_of(plan: Plan, side: str, step: int) -> Picture:
    block, config = trace_cube(plan), config_of(plan)
    maps = [owners for owners in block.owners(side, step) if owners.threads.size]
    rows = [Row(3.0, functools.partial(tiling, plan, step=step))] if config else []
    if isinstance(config, PersistentConfig):  # One thread has every element, so show the swizzle and the roles too.
        stage = getattr(config, side).stage
        lines = replace(stage, tile=(8, stage.run), tiles=(1, 1), layout="row_major")
        rows += [Row(2.4, *map(Map, maps[:1]), functools.partial(_swizzle, lines))]
        rows += [Row(2.6, functools.partial(pipeline, block.run))]
    elif maps:
        corners = (Map(replace(owners, title="its corner", remarks=()), close_up=True) for owners in maps)
        is_large = any(owners.close_up_shape != owners.threads.shape for owners in maps)
        rows += [Row(2.7, *map(Map, maps)), *[Row(2.7, *corners)] * is_large]
    if not config:
        rows += [Row(2.4, functools.partial(sectors, block.run))]
    last = [functools.partial(cube_order, plan)] if config else []
    last += [functools.partial(banks, block.run)] if len(wavefronts_of(block.run.trace).trace) else []
    alt = "the tiling, a stage's loads, the order of blocks and the banks"
    return Picture.of(alt, *rows, *[Row(3.8, *last)] * bool(last))


def _swizzle(lines: StageLayout, *, ax: Axes) -> None:
    layout(lines, show="bank", ax=ax).set(xlabel="element", ylabel="line of the stage")


def check(plan: Plan) -> str:
    """Runs a cut-down problem with random values on every available backend. Raises if anything is wrong."""
    blueprint, sizes = running_blueprint(plan), sizes_of(plan)
    turns = tuple(min(count, 2) for count in blueprint.global_partition)  # A block visits even the turns that it lacks.
    inputs = cut_inputs(plan, sizes.block_tile[:2] if sizes else (SECTOR_BYTES, SECTOR_BYTES))
    cut = Plan(blueprint.replace(global_partition=turns), inputs, plan.target)
    random = np.random.default_rng(0)

    def operand(layout: Layout) -> NDArray:
        values = random.standard_normal(layout.shape) if layout.dtype in FLOATS else random.integers(0, 9, layout.shape)
        return values.astype(layout.dtype, order_of(layout))

    a, b = map(operand, cut.inputs)
    own_parts = any(map(callable, vars(plan.blueprint).values()))
    backends = available_backends()[: 1 if own_parts else None]
    standing = standing_of(cut, current_gpu().target) if "gpu" in backends else "same bits"
    compared = [backend for backend in backends if backend != "gpu" or standing == "same bits"]
    first, *others = (cut(a, b, backend=backend, check=backend != "gpu") for backend in compared)
    for backend, result in zip(compared[1:], others, strict=True):
        assert_same_bits(result, first, (backend, compared[0]))
    if first.dtype in FLOATS:
        left, right = (as_tf32(x) if plan.blueprint.tf32 and x.dtype == F32 else x for x in (a, b))
        for result in (first, cut(a, b, backend="gpu")) if standing == "error bound" else (first,):
            assert_within_bound(result, left, right, 4 * a.shape[1] + 32)  # tensor cores truncate
    else:
        assert_same_bits(first, (a.astype(np.int64) @ b.astype(np.int64)).astype(first.dtype), (compared[0], "NumPy"))
    same = "give the same bits" if others else "ran"
    lines = [f"{', '.join(compared)} {same} on {cut.inputs[0]} @ {cut.inputs[1]}: correct, and no fault."]
    lines += [f"For so small a problem, global_partition was {turns}."] * (turns != blueprint.global_partition)
    lines += _OTHER_GPUS.get(standing, [])
    if "ptx" in backends:
        runs = cut.inspect(a, b, "ptx", trace=False, blocks=[0])
        lines += runs[cut.launches.index(main_launch(cut) or cut.launches[0])].heading()[1:]
    return "\n".join(lines)


def time(plan: Plan) -> str:
    """Times the plan beside cuBLAS, by CUDA graph replay over rotating inputs."""
    if reason := why_no_gpu_suites():
        raise Unavailable(f"nothing can be timed here: {reason}.")
    import torch

    from workbench.bench.timing import device_times

    def operand(layout: Layout) -> "torch.Tensor":
        values = torch.empty_strided(layout.shape, layout.strides, device="cuda").normal_()
        return values.to(getattr(torch, layout.dtype.name))

    matrices = matrices_of(plan)
    size = sum(layout.nbytes for layout in (*plan.inputs, plan.result))
    sets = [[operand(layout) for layout in plan.inputs] for _ in range(input_sets(size))]
    contenders = {"this blueprint": plan} | ({"cuBLAS": torch.matmul} if plan.inputs[0].dtype in FLOATS else {})
    calls = {name: functools.partial(lambda call, i: call(*sets[i]), call) for name, call in contenders.items()}
    operations = 2 * matrices.out.layout.size * matrices.k
    times = device_times(calls, len(sets), 3 + operations / 2e8)
    return "\n".join(f"{name}: {took:,.1f} µs, {operations / took / 1e6:,.1f} TFLOP/s" for name, took in times.items())
