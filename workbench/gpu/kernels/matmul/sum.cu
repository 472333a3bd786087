// out = bias + the parts of a product whose K was split; bit-equal to emulator/kernels/matmul/sum.py::sum_parts.
// Order:  chain c takes parts c, c + CHAINS, ..., chain 0 from the bias; the chains add up from c = 0.
// Launch: blocks of (outputs, CHAINS). The parts are dense, one after another.
#include "axes.cuh"
#include "sums.cuh"

template <class Types, class Index, int OUTPUTS, int CHAINS, int RANK>
__global__ void __launch_bounds__(OUTPUTS* CHAINS)
    sum_parts(const typename Types::accumulator* __restrict__ parts, const typename Types::bias* __restrict__ bias,
              typename Types::out* __restrict__ out, Index part_count, Index count, Axes<Index, RANK, 2> outputs) {
  using Accumulator = typename Types::accumulator;
  const Index index = Index(blockIdx.x) * OUTPUTS + threadIdx.x;
  const u32 chain = threadIdx.y;
  if (index >= count) return;
  const auto at = outputs.offsets(index);

  Accumulator total = 0;
  if constexpr (!SAME<typename Types::bias, void>) {
    if (chain == 0) total = cast<Accumulator>(bias[at.of[0]]);
  }
#pragma unroll 8
  for (Index part = chain; part < part_count; part += CHAINS) total += parts[part * count + index];
  if constexpr (CHAINS > 1) {
    __shared__ Accumulator chains[CHAINS][OUTPUTS];
    chains[chain][threadIdx.x] = total;
    __syncthreads();  // every chain has been written
    if (chain > 0) return;
#pragma unroll
    for (u32 other = 1; other < CHAINS; ++other) total += chains[other][threadIdx.x];
  }
  out[at.of[1]] = rounded<typename Types::out>(total);
}
