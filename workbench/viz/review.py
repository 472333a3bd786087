"""The contents of the explorer: a plan's numbers and pictures, and what its Check and Time buttons do."""

import functools
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from workbench.bench.run import why_no_gpu_suites
from workbench.core.dtypes import F32, FLOATS, NDArray
from workbench.core.errors import Unavailable
from workbench.core.layouts import Layout
from workbench.core.targets import SECTOR_BYTES
from workbench.gpu.device import current_gpu
from workbench.gpu.graphs import input_sets
from workbench.ops.api import Plan
from workbench.testing.assertions import assert_same_bits, assert_within_bound
from workbench.testing.matmul_case import standing_of
from workbench.testing.oracles import as_tf32
from workbench.testing.trials import available_backends
from workbench.viz import markup, style
from workbench.viz.blocks import cube_order, tiling, waves_of
from workbench.viz.first_block import order_of, trace_cube
from workbench.viz.memory import banks
from workbench.viz.ownership import draw_owners
from workbench.viz.plans import main_launch, matrices_of

# Each panel's (left, bottom, width, height). They are fixed because a layout engine would draw everything twice.
_PANELS = {
    "tiling": (0.01, 0.765, 0.98, 0.23),
    "source": (0.06, 0.56, 0.34, 0.175),
    "stage": (0.55, 0.56, 0.34, 0.175),
    "source, close up": (0.06, 0.29, 0.34, 0.21),
    "stage, close up": (0.55, 0.29, 0.34, 0.21),
    "order": (0.06, 0.04, 0.28, 0.17),
    "banks": (0.55, 0.04, 0.44, 0.17),
}
_OTHER_GPUS = {
    "error bound": ["gpu is within the error bound; tensor-core bits are verified for Hopper alone."],
    "left out": ["This machine's GPU cannot run the blueprint."],
}


def numbers_of(plan: Plan) -> dict[str, str]:
    launch, block = main_launch(plan), trace_cube(plan)
    counters, cut = block.run.counters, matrices_of(block.plan).k
    assert launch
    geometry, target = launch.geometry, plan.target
    resident = geometry.blocks_per_multiprocessor(target)
    conflicts = sum(count for name, count in counters.items() if name.endswith("_conflicts"))
    wavefronts = sum(count for name, count in counters.items() if name.endswith("_wavefronts"))
    others = f", in one of {len(plan.launches)} launches" * (len(plan.launches) > 1)
    numbers = {
        "blocks": f"{geometry.grid.size:,}, each of {geometry.block.size} threads{others}",
        "shared memory": f"{geometry.shared_bytes:,} of {target.shared_bytes:,} bytes",
        "occupancy": f"at most {resident * geometry.block.size / target.architecture.resident_threads:.0%}, "
        f"{style.counted(resident, 'block')} on an SM; Check counts the registers too",
        "bank conflicts": f"{conflicts:,} in {wavefronts:,} wavefronts: one block, traced with k = {cut:,}",
    }
    if moved := SECTOR_BYTES * counters["global_load_sectors"]:
        wanted = counters["global_load_bytes"] / moved
        numbers["coalescing"] = f"lanes ask for {wanted:.0%} of the bytes that loads move"
    try:
        operands = matrices_of(plan).read_bytes
        fetched = waves_of(plan).fetched.sum()
        numbers["traffic"] = f"the waves fetch {style.amount(fetched)} for operands of {style.amount(operands)}"
    except Unavailable as reason:
        numbers["traffic"] = str(reason)
    return numbers


def pictures_of(plan: Plan, side: str, step: int, *, hover: bool = True) -> str:
    figure, block = Figure((style.WIDTH, 10)), trace_cube(plan)
    panels = {name: figure.add_axes(place) for name, place in _PANELS.items()}
    tiling(plan, step=step, ax=panels["tiling"])
    maps = []
    for name, owners in zip(("source", "stage"), block.owners(side, step), strict=True):
        corner = replace(owners, title="its corner" + "; point at an element" * hover)
        maps.append((draw_owners(owners, panels[name]), owners))
        panels[name].set_xlabel("")
        if owners.threads.size:
            maps.append((draw_owners(corner, panels[f"{name}, close up"], close_up=True), corner))
        else:
            panels[f"{name}, close up"].remove()
    cube_order(plan, ax=panels["order"])
    banks(block.run, ax=panels["banks"])
    alt = "the tiling, a stage's loads, the order of blocks and the banks"
    return markup.picture(figure, alt, maps if hover else ())


def check(plan: Plan) -> str:
    """Runs a cut-down problem with random values on every available backend. Raises if anything is wrong."""
    cut = Plan(plan.blueprint, trace_cube(plan).plan.inputs, plan.target)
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
