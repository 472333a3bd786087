"""The real device, through the CUDA driver, and the CUDA twins of the shipped kernels."""
