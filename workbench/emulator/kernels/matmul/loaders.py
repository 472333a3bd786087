"""The loaders, which fill a stage from global memory; the twin of gpu/kernels/matmul/loaders.cuh.

A function in core/stages.py says which unit moves which vector. A user's loader or tiling order can take its place.
"""

from typing import NamedTuple

from workbench.core.configs.layered import InputConfig, LayeredConfig
from workbench.core.layouts import ceil_div
from workbench.emulator.kernels.matmul.layouts import Matrix, buffer_of, per_lane
from workbench.emulator.lanes import Global, Value, Warp, i32, maximum, minimum, select


class Task(NamedTuple):
    """One vector load for each unit that `has` one: from (row, column) in the matrix to `offset` in the buffer."""

    has: Value
    row: Value
    column: Value
    offset: Value


class Reader:
    """One unit's share of loading one operand.

    `fetch` starts a step's loads. Those that are not cp.async land in registers, and `deposit` stores them to the
    stage.
    """

    def __init__(self, w: Warp, C: LayeredConfig, INPUT: InputConfig, matrix: Matrix, steps: int, unit: Value) -> None:
        self.w, self.C, self.INPUT, self.steps, self.shared = w, C, INPUT, steps, w.dynamic_shared(C.element)
        self.BY_ROWS = INPUT.stage.layout == "row_major"
        one = w.full(1, C.index)
        self.matrix = matrix._replace(column_stride=one) if self.BY_ROWS else matrix._replace(row_stride=one)
        self.tasks = [self._task(per_lane(INPUT.slot, unit, task)) for task in range(INPUT.tasks)]
        self.held: dict[int, list[Value]] = {}

    def _task(self, slot: Value) -> Task:
        INPUT = self.INPUT
        offset = minimum(slot, INPUT.slots - 1) * INPUT.vector
        row, column = per_lane(INPUT.stage.source, offset)
        return Task(slot < INPUT.slots, row, column, per_lane(INPUT.stage.swizzled, offset))

    def fetch(self, step: int, part: int = 0, PARTS: int = 1) -> None:
        """Starts one of PARTS shares of a step's loads. Does nothing for a step beyond K."""
        INPUT = self.INPUT
        SHARE = ceil_div(INPUT.tasks, PARTS)
        tasks = range(INPUT.tasks if step < self.steps else 0)[part * SHARE :][:SHARE]
        if tasks:
            matrix, k, is_lhs = self.matrix, step * self.C.block_tile.k, INPUT.stage.ident == "lhs"
            window = matrix.from_(0, minimum(matrix.columns, k)) if is_lhs else matrix.from_(minimum(matrix.rows, k), 0)
        for number in tasks:
            task = self.tasks[number]
            source, present = window.at(task.row, task.column), self._present(window, task)
            with self.w.where(task.has):
                if INPUT.asynchronous:
                    to = buffer_of(INPUT, step) + task.offset
                    self.shared.copy_async(to, window.data, source, INPUT.vector, present)
                else:
                    self.held[number] = self._load(window.data, source, present)

    def _present(self, window: Matrix, task: Task) -> Value:
        """How many elements of a task's vector lie in the matrix."""
        INPUT, stage = self.INPUT, self.INPUT.stage
        rows = minimum(window.rows, stage.rows).astype(i32) - task.row
        columns = minimum(window.columns, stage.columns).astype(i32) - task.column
        lines, along = (rows, columns) if self.BY_ROWS else (columns, rows)
        present = maximum(minimum(along, INPUT.vector), 0) if INPUT.check_along else self.w.full(INPUT.vector)
        return select(lines > 0, present, 0) if INPUT.check_lines else present

    def _load(self, data: Global, source: Value, present: Value) -> list[Value]:
        INPUT = self.INPUT
        values = [self.w.zeros(INPUT.dtype) for _ in range(INPUT.vector)]
        for along in range(0, INPUT.vector, INPUT.access):
            with self.w.where(along < present) as taken:
                for i, value in enumerate(data.load(source + along, INPUT.access) if taken else (), along):
                    values[i][...] = value
        return values

    def deposit(self, step: int) -> None:
        for task, values in self.held.items():
            with self.w.where(self.tasks[task].has):
                self.shared.store(buffer_of(self.INPUT, step) + self.tasks[task].offset, values)
        self.held.clear()
