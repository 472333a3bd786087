"""The compile-time constants of the shipped kernels, as frozen records.

A planner in `ops` fills one in for each launch. The spec kernel reads the record itself. The CUDA kernel gets a struct
with a member for each field and property, which `compilers/shipped.py` writes. Names here are those of the twins: a
cube is a thread block, a plane is a warp, and a unit is a thread.
"""
