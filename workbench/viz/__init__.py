"""Figures of traces, counters, layouts and timings. Each draws on `ax`, or on new axes, and returns them."""

from workbench.testing.distances import ulp_distance
from workbench.viz.accuracy import ulps
from workbench.viz.counters import heat
from workbench.viz.display import hover
from workbench.viz.first_block import loading, stage, trace_cube
from workbench.viz.levels import tiling
from workbench.viz.measurements import Results, results
from workbench.viz.memory import banks, sectors
from workbench.viz.ownership import fragment, lanes, layout, tensor_memory
from workbench.viz.speed import Point, peers, roofline, sweep
from workbench.viz.style import compare
from workbench.viz.verdicts import judge
from workbench.viz.warps import pipeline, shuffles
from workbench.viz.waves import cube_order, waves_of

__all__ = [
    "Point",
    "Results",
    "banks",
    "compare",
    "cube_order",
    "fragment",
    "heat",
    "hover",
    "judge",
    "lanes",
    "layout",
    "loading",
    "peers",
    "pipeline",
    "results",
    "roofline",
    "sectors",
    "shuffles",
    "stage",
    "sweep",
    "tensor_memory",
    "tiling",
    "trace_cube",
    "ulp_distance",
    "ulps",
    "waves_of",
]
