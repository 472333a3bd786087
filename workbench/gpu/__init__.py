"""The CUDA side: kernels, the compiler, which needs no GPU, and the runtime, which does."""
