// Written for CUDA 12.
#include <cuda/std/array>

#include "check.h"

__global__ void largest(int* x) { x[0] = cub::Max()(x[0], x[1]); }

int main() {
  int* x;
  struct cudaDeviceProp card;
  OK(cudaGetDeviceProperties(&card, 0));
  EXPECT(card.clockRate > 0 && card.deviceOverlap && card.computeMode == cudaComputeModeDefault && card.major == 9);
  OK(cudaMallocManaged(&x, 8));
  x[0] = 3, x[1] = 7;
  OK(cudaMemAdvise(x, 8, cudaMemAdviseSetReadMostly, 0));
  largest<<<1, 1>>>(x);
  OK(cudaMemPrefetchAsync(x, 8, cudaCpuDeviceId));
  OK(cudaThreadSynchronize());
  return x[0];
}
