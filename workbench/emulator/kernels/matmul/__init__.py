"""The layered matmul: batch, global, stage and tile, with the loaders and writers between them and memory.

A tile of your own is a subclass of `Tile`, or of a shipped one.
"""

from workbench.emulator.kernels.matmul.layouts import Window, per_lane
from workbench.emulator.kernels.matmul.tile import MmaTile, RegisterTile, Tile, VecMatTile

__all__ = ["MmaTile", "RegisterTile", "Tile", "VecMatTile", "Window", "per_lane"]
