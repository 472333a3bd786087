"""Kernels on the CPU, with the bits of a GPU."""
