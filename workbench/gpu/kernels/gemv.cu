// out = lhs @ rhs, with both operands contiguous along k; bit-equal to its namesake in emulator/kernels/gemv.py.
// Order:  chain c of an output takes k = c, c + WIDTH, ... with fma in f32; the chains add up from c = 0.
#include "axes.cuh"

// Launch: blocks of (32, WARPS), a lane per chain; x counts groups of columns, y and z the rows. No shared memory.
template <class T, class Index, int WARPS, int WIDTH, int RANK>
__global__ void gemv_ordered(const T* __restrict__ lhs, const T* __restrict__ rhs, T* __restrict__ out, Index k,
                             Index n, Index rhs_stride, Index out_stride, Index row_count, Axes<Index, RANK, 3> rows) {
  static_assert(PLANE % WIDTH == 0, "an output's chains must not straddle two warps");
  const Index row = Index(blockIdx.z) * gridDim.y + blockIdx.y;
  if (row >= row_count) return;
  const auto at = rows.offsets(row);
  const u32 lane = threadIdx.x;
  const u32 chain = lane % WIDTH;
  const Index column = (Index(blockIdx.x) * WARPS + threadIdx.y) * (PLANE / WIDTH) + lane / WIDTH;
  const Index line = at.of[1] + column * rhs_stride;

  f32 acc = 0;
  for (Index base = 0; base < k; base += WIDTH) {
    const Index position = base + chain;
    if (column < n && position < k)
      acc = fmaf(cast<f32>(lhs[at.of[0] + position]), cast<f32>(rhs[line + position]), acc);
  }
  f32 total = acc;
  if (WIDTH > 1) {
    total = 0;
#pragma unroll
    for (int source = 0; source < WIDTH; ++source) total += __shfl_sync(ALL_LANES, acc, lane - chain + source);
  }
  if (column < n && chain == 0) out[at.of[2] + column * out_stride] = cast<T>(total);
}
