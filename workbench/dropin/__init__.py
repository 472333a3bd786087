"""The emulated device as code that was written for a GPU sees it: Triton, torch, numba-cuda and CUDA host code."""
