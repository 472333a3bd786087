"""Source in, PTX out: NVRTC, nvcc, Triton and numba-cuda. None of them needs a GPU."""
