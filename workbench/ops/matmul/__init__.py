"""The matmul planner: from the operands' layouts to kernel launches. It is pure, and needs no GPU.

1. `problem.py` checks the shapes and types.
2. `algorithms.py` asks the kernels in `schedules/` for candidate blueprints, and takes the cheapest by `costs.py`.
3. `launches.py` arranges the operands as the blueprint says (`matrices.py`), and lets its kernel add the launches.
"""
