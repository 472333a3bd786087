"""The persistent schedule, for Hopper: one warp loads with TMA, and warpgroups multiply with wgmma.

The grid has as many blocks as the GPU holds at once, and each computes output tiles in turn. A line is a row of lhs or
a column of rhs.
"""

from dataclasses import replace

from workbench.ops.matmul.kernel import MatmulKernel
from workbench.ops.matmul.schedules.persistent import candidates, launch, limits, rules, work

KERNEL = MatmulKernel(
    fields=(
        *limits.LAYERS,
        *("tf32", "partition", "stage", "stages", "lhs_layout", "rhs_layout", "writer"),
        *("split_k", "cluster", "global_order", "global_order_width", "occupancy"),
    ),
    fixed=limits.LAYERS,
    algorithms={
        "persistent_wgmma": lambda request: candidates.recipe(replace(request, batch_invariant=True))
    },  # K stays whole
    candidates=candidates.candidates,
    rules=rules.rules,
    launch=launch.launch,
    work=work.work,
    prices="persistent",
    packing=launch.packing,
    sums_in_cluster=limits.sums_in_cluster,
    fallback=launch.fallback,
    for_spec=lambda blueprint: blueprint.replace(cluster=(1, 1)),
)
