"""The special registers that stay the same throughout a launch.

Those that vary, such as %ctaid and %clock, are in emitter.py.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.core.dtypes import NDArray
from workbench.core.launch import Geometry
from workbench.core.layouts import ceil_div, round_up
from workbench.core.targets import WARP_SIZE, Target
from workbench.emulator.machine.addresses import WORKSPACE, base_address
from workbench.emulator.ptx.vm import state as s


class ThreadPlace(NamedTuple):
    """What special registers are computed from. `rank` and `thread` broadcast to (a cluster's warps, 32 lanes)."""

    geometry: Geometry
    target: Target
    static_shared: int
    rank: NDArray
    thread: NDArray


def _vector(name: str, values: Callable[[ThreadPlace], Any]) -> dict[str, Callable[[ThreadPlace], Any]]:
    return {f"{name}.{letter}": lambda p, axis=axis: values(p)[axis] for axis, letter in enumerate("xyz")}  # type: ignore[misc]


SPECIAL_REGISTERS: dict[str, Callable[[ThreadPlace], Any]] = {
    **_vector("%tid", lambda p: p.geometry.block.unravel(p.thread)),
    **_vector("%ntid", lambda p: p.geometry.block),
    **_vector("%nctaid", lambda p: p.geometry.grid),
    **_vector("%nclusterid", lambda p: p.geometry.clusters),
    **_vector("%cluster_ctaid", lambda p: p.geometry.cluster_shape.unravel(p.rank)),
    **_vector("%cluster_nctaid", lambda p: p.geometry.cluster_shape),
    "%cluster_ctarank": lambda p: p.rank,
    "%cluster_nctarank": lambda p: p.geometry.cluster_shape.size,
    "%is_explicit_cluster": lambda p: p.geometry.cluster is not None,
    "%laneid": lambda p: p.thread % WARP_SIZE,
    "%nwarpid": lambda p: p.target.architecture.resident_threads // WARP_SIZE,
    "%nsmid": lambda p: p.target.multiprocessors,
    "%gridid": lambda p: 1,
    "%lanemask_eq": lambda p: 1 << p.thread % WARP_SIZE,
    "%lanemask_lt": lambda p: (1 << p.thread % WARP_SIZE) - 1,
    "%lanemask_le": lambda p: (2 << p.thread % WARP_SIZE) - 1,
    "%lanemask_ge": lambda p: -1 << p.thread % WARP_SIZE,
    "%lanemask_gt": lambda p: -2 << p.thread % WARP_SIZE,
    "%clock_hi": lambda p: 0,
    "%globaltimer_hi": lambda p: 0,
    "%dynamic_smem_size": lambda p: p.geometry.shared_bytes,
    "%total_smem_size": lambda p: round_up(p.static_shared + p.geometry.shared_bytes, 128),
    "%reserved_smem_offset_begin": lambda p: 0,
    "%reserved_smem_offset_0": lambda p: 0,
    "%reserved_smem_offset_1": lambda p: 64,
    "%reserved_smem_offset_end": lambda p: s.RESERVED_SHARED,
    "%reserved_smem_offset_cap": lambda p: s.RESERVED_SHARED,
    # PTX has no names for a warp's index in its block, and for the block's count of warps.
    "warp": lambda p: p.thread // WARP_SIZE,
    "warps": lambda p: ceil_div(p.geometry.block.size, WARP_SIZE),
    # Cooperative groups find the workspace of a grid-wide barrier in these two.
    **{f"%envreg{number}": lambda p: 0 for number in range(32)},
    "%envreg1": lambda p: base_address(WORKSPACE) >> 32 if p.geometry.cooperative else 0,
    "%envreg2": lambda p: base_address(WORKSPACE) if p.geometry.cooperative else 0,
}
