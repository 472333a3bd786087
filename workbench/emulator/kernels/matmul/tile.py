"""The tile layer: acc += lhs @ rhs on fragments in registers; the twin of gpu/kernels/matmul/tile.cuh."""

import abc
import itertools
from typing import Any, ClassVar

from workbench.core.configs.layered import LayeredConfig
from workbench.core.dtypes import F32, F64
from workbench.core.fragments import accumulator_fragment
from workbench.core.targets import WARP_SIZE as PLANE
from workbench.emulator.kernels.matmul.layouts import Window, per_lane, widest
from workbench.emulator.kernels.sums import multiply_add
from workbench.emulator.lanes import Value, Warp
from workbench.emulator.lanes.tensor_cores import mma, to_tf32


class Tile(abc.ABC):
    """Multiplies one tile in registers. Each unit holds OUTPUTS of its outputs, in runs of RUN adjacent columns."""

    units: ClassVar[int]  # how many units compute one tile: 1 or 32
    RUN = 1
    CHAINS = 1  # adjacent accumulators per output; the first starts from the bias

    def __init__(self, w: Warp, C: LayeredConfig) -> None:
        self.w, self.T, self.Accumulator = w, C.element, C.accumulator
        self.M, self.N, self.K = C.tile_size
        self.OUTPUTS = self.M * self.N // self.units

    def holds_outputs(self, lane: Value) -> Value | bool:
        return True

    @abc.abstractmethod
    def place(self, lane: Value, output: int) -> tuple[Any, Any]:
        """The (row, column) in the tile of one of a lane's outputs."""

    @abc.abstractmethod
    def load(self, window: Window, LINES: int) -> Any:
        """A fragment: this unit's share of M rows of lhs, or of N columns of rhs, for K steps."""

    @abc.abstractmethod
    def multiply(self, lhs: Any, rhs: Any, acc: list[Value]) -> None:
        """acc += lhs @ rhs, for two fragments from `load`. It replaces the items of `acc`."""

    def result(self, acc: list[Value], output: int) -> Value:
        """Adds +0. Zeros that pad K turn a sum of -0 into +0, so this keeps the bits the same at any stage depth."""
        return acc[output] + 0


class RegisterTile(Tile):
    """One unit computes the tile. Each output is a chain of fma in rising k."""

    units = 1

    def __init__(self, w: Warp, C: LayeredConfig) -> None:
        super().__init__(w, C)
        self.RUN = self.N

    def place(self, lane: Value, output: int) -> tuple[Any, Any]:
        return divmod(output, self.N)

    def load(self, window: Window, LINES: int) -> dict[tuple[int, int], Value]:
        """Returns the elements by (k, line)."""
        VECTOR = widest(self.T, self.K if window.K_MAJOR else LINES)
        fragment = {}
        for k in range(0, self.K, VECTOR if window.K_MAJOR else 1):
            for line in range(0, LINES, 1 if window.K_MAJOR else VECTOR):
                for i, value in enumerate(window.load(line, k, VECTOR)):
                    fragment[(k + i, line) if window.K_MAJOR else (k, line + i)] = value.astype(self.Accumulator)
        return fragment

    def multiply(self, lhs: Any, rhs: Any, acc: list[Value]) -> None:
        for k in range(self.K):
            for output in range(self.OUTPUTS):
                acc[output] = multiply_add(lhs[k, output // self.N], rhs[k, output % self.N], acc[output])


class VecMatTile(Tile):
    """One plane computes one row. Each lane multiplies one vector along k, and shuffles add up each component."""

    units = PLANE

    def __init__(self, w: Warp, C: LayeredConfig) -> None:
        super().__init__(w, C)
        self.OUTPUTS, self.RUN, self.CHAINS = self.N, self.N, self.K // PLANE

    def holds_outputs(self, lane: Value) -> Value | bool:
        return lane == 0

    def place(self, lane: Value, output: int) -> tuple[Any, Any]:
        return 0, output

    def load(self, window: Window, LINES: int) -> list[list[Value]]:
        own = window.moved(0, self.w.lane * self.CHAINS)
        return [own.load(line, 0, self.CHAINS) for line in range(LINES)]

    def multiply(self, lhs: Any, rhs: Any, acc: list[Value]) -> None:
        for column in range(self.N):
            for chain in range(self.CHAINS):
                total = lhs[0][chain].astype(self.Accumulator) * rhs[column][chain].astype(self.Accumulator)  # no fma
                for distance in (1, 2, 4, 8, 16):  # neighbours first: the customary order gives other bits
                    total = total + self.w.shuffle_xor(total, distance)
                acc[column * self.CHAINS + chain] += total

    def result(self, acc: list[Value], output: int) -> Value:
        return sum(acc[output * self.CHAINS : (output + 1) * self.CHAINS], self.w.zeros(self.Accumulator))


class MmaTile(Tile):
    """One plane computes the tile with 16 x 8 mma instructions in rising k, fed by ldmatrix. In f64 they act as fma."""

    units = PLANE
    RUN = 2

    def __init__(self, w: Warp, C: LayeredConfig) -> None:
        super().__init__(w, C)
        self.HALF = 16 // self.T.itemsize  # the depth along k of one ldmatrix matrix
        self.DEPTH = 2 * self.HALF  # the depth of one mma instruction

    def place(self, lane: Value, output: int) -> tuple[Any, Any]:
        instruction, value = divmod(output, 4)
        row, column = per_lane(accumulator_fragment(16), lane, value)
        return instruction // (self.N // 8) * 16 + row, instruction % (self.N // 8) * 8 + column

    def load(self, window: Window, LINES: int) -> list[list[Value]]:
        """For each step of DEPTH, the values in the order that the instructions take them."""
        by_elements = self.T == F64 or (self.T == F32 and not window.K_MAJOR)  # ldmatrix transposes only 16 bits
        return (self.load_elements if by_elements else self.load_by_matrices)(window, LINES)

    def load_elements(self, window: Window, LINES: int) -> list[list[Value]]:
        own = window.moved(self.w.lane // 4, self.w.lane % 4)
        if self.T == F64:
            return [[own.load(line, k)[0] for line in range(0, LINES, 8)] for k in range(0, self.K, self.DEPTH)]
        height = 16 if window.IS_LHS else 8
        places = [*itertools.product(range(0, LINES, height), (0, self.HALF), range(0, height, 8))]
        return [
            [to_tf32(own.load(line + down, k + along)[0]) for line, along, down in places]
            for k in range(0, self.K, self.DEPTH)
        ]

    def load_by_matrices(self, window: Window, LINES: int) -> list[list[Value]]:
        COUNT = 2 if LINES % 16 else 4
        matrix, row = self.w.lane // 8 % COUNT, self.w.lane % 8
        down, along = (matrix % 2, matrix // 2) if window.IS_LHS else (matrix // 2, matrix % 2)
        own = window.moved(8 * down + row * window.K_MAJOR, self.HALF * along + row * (not window.K_MAJOR))
        fragment = []
        for k in range(0, self.K, self.DEPTH):
            values = []
            for line in range(0, LINES, 4 * COUNT):
                values += own.shared.load_matrices(own.address(line, k), COUNT, transposed=not window.K_MAJOR)
            fragment.append([to_tf32(value) for value in values] if self.T == F32 else values)
        return fragment

    def multiply(self, lhs: Any, rhs: Any, acc: list[Value]) -> None:
        A, B = self.HALF, self.HALF // 2  # a lane's values for one instruction
        for rows, columns in zip(lhs, rhs, strict=True):
            for instruction in range(self.OUTPUTS // 4):
                down, across = divmod(instruction, self.N // 8)
                c = slice(4 * instruction, 4 * instruction + 4)
                acc[c] = mma(rows[A * down :][:A], columns[B * across :][:B], acc[c])


TILES: dict[str, type[Tile]] = {"register": RegisterTile, "vecmat": VecMatTile, "mma": MmaTile}
