#include <cstdio>

extern __device__ int table[2];
__device__ int looked_up(int index);

template <typename T>
__device__ __noinline__ T squared(T x) {
  return x * x;
}
