"""The matmul planner: from the operands' layouts to kernel launches. It is pure, and needs no GPU.

1. `problem.py` checks the shapes and types.
2. `algorithms.py` asks the kernels in `schedules/` for candidate blueprints, and takes the cheapest by `costs.py`.
3. `launches.py` arranges the operands as the blueprint says (`matrices.py`), and lets its kernel add the launches.

Three words have two meanings here:

- A blueprint's `schedule` names a kernel. A `Schedule` object is the list of launches that one call makes.
- A blueprint's `stage` counts the partitions of a block along m and n. Its `stages` counts the buffers in shared
  memory, each of which holds the operands for one step along k.
- A *line* of a matrix is a row if it is row-major, and otherwise a column. `LINE_BYTES` is the size of a cache line.

Variables named `b` hold a blueprint. A type's `words` is how many 32-bit registers one value takes.
"""
