"""The layered kernel, which runs on sm_80 and later. A blueprint chooses its tile, stage, global and batch layers.

Its four schedules (simple, double, ordered and specialized) differ in the global layer's loop over k.
"""

from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.kernel import MatmulKernel
from workbench.ops.matmul.schedules.layered import candidates, launch, rules, work

KERNEL = MatmulKernel(
    fields=vars(Blueprint()).keys() - {"slices", "cluster"},
    algorithms=candidates.ALGORITHMS,
    candidates=candidates.candidates,
    rules=rules.rules,
    launch=launch.launch,
    work=work.work,
    prices="layered",
    packing=launch.packing,
)
