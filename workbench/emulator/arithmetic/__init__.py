"""The arithmetic of PTX instructions for a single lane, bit for bit as the H100 computes it.

Both CPU backends use these functions, which is why they agree. numba compiles them.
"""
