"""Draws the README's pictures."""

import io

import matplotlib.pyplot as plt
import numpy as np

import workbench as wb
from scripts.notebooks import ROOT, compact
from workbench import viz

OPERAND = np.empty((8192, 8192), "f2")


def planned(**changes):
    blueprint = wb.plan_matmul(OPERAND, OPERAND, algorithm="double_mma").blueprint
    return wb.plan_matmul(OPERAND, OPERAND, blueprint=blueprint.replace(**changes))


def swizzle():
    plans = {"no swizzle": planned(lhs_swizzle=0), "128-byte swizzle": planned(lhs_swizzle=128)}
    for ax, plan in viz.compare(plans, height=7.2):
        (panel := ax.figure).delaxes(ax)
        above, below = panel.subplots(2)
        viz.stage(plan, close_up=True, ax=above)
        viz.banks(viz.trace_cube(plan).run, op="load", ax=below)


def cube_orders():
    for ax, order in viz.compare({"row by row": "row_major", "zigzag, in bands": "swizzle_row"}, height=4.4):
        viz.cube_order(planned(global_order=order, global_order_width=16), ax=ax)


if __name__ == "__main__":
    for name, draw in {"swizzle": swizzle, "cube-orders": cube_orders}.items():
        draw()
        plt.savefig(png := io.BytesIO(), dpi=150)
        (ROOT / "docs" / "pictures" / f"{name}.png").write_bytes(compact(png.getvalue()))
