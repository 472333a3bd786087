// The fastest plain read, or copy, that we know: the floors come from its time.
// Launch: 1-D blocks; a thread takes UNROLL pieces of 16 bytes, and the grid covers the buffer exactly.
#include "types.cuh"

template <int UNROLL, bool COPY>
__global__ void stream(const uint4* source, uint4* out) {
  const u64 first = u64(blockIdx.x) * blockDim.x * UNROLL + threadIdx.x;
  uint4 pieces[UNROLL];
#pragma unroll
  for (int i = 0; i < UNROLL; ++i) pieces[i] = source[first + i * blockDim.x];
  u32 mix = 0;
#pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    if (COPY) out[first + i * blockDim.x] = pieces[i];
    mix ^= pieces[i].x ^ pieces[i].y ^ pieces[i].z ^ pieces[i].w;
  }
  if (!COPY && mix == 0x5eed5eed) out->x = mix;  // almost never true, but it keeps the loads alive
}
