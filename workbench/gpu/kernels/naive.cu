// out = lhs @ rhs + bias, with both operands contiguous along k; bit-equal to emulator/kernels/naive.py::naive.
// Order:  chain c of an output takes k = c, c + WIDTH, ... with fma, chain 0 from the bias; they add up from c = 0.
// Launch: blocks of (32, planes), a unit per output. No shared memory.
#include "axes.cuh"
#include "sums.cuh"

template <class Types, class Index, int WIDTH, int ACCESS, int RANK>
__global__ void naive(const typename Types::lhs* __restrict__ lhs, const typename Types::rhs* __restrict__ rhs,
                      const typename Types::bias* __restrict__ bias, typename Types::out* __restrict__ out, Index k,
                      Index count, Axes<Index, RANK, 4> outputs) {
  static_assert(WIDTH % ACCESS == 0, "a load must not straddle two rounds of the chains");
  using Accumulator = typename Types::accumulator;
  const Index index = (Index(blockIdx.x) * blockDim.y + threadIdx.y) * PLANE + threadIdx.x;
  if (index >= count) return;
  const auto at = outputs.offsets(index);

  Accumulator acc[WIDTH] = {};
  if constexpr (!SAME<typename Types::bias, void>) acc[0] = cast<Accumulator>(bias[at.of[2]]);
  for (Index base = 0; base < k; base += WIDTH) {
#pragma unroll
    for (int first = 0; first < WIDTH; first += ACCESS) {
      const Index position = base + first;
      if (position >= k) break;
      const auto a = *reinterpret_cast<const Vector<typename Types::lhs, ACCESS>*>(lhs + (at.of[0] + position));
      const auto b = *reinterpret_cast<const Vector<typename Types::rhs, ACCESS>*>(rhs + (at.of[1] + position));
#pragma unroll
      for (int i = 0; i < ACCESS; ++i)
        acc[first + i] = multiply_add(cast<Accumulator>(a.at[i]), cast<Accumulator>(b.at[i]), acc[first + i]);
    }
  }
  Accumulator total = acc[0];
  if (WIDTH > 1) {
    total = 0;
#pragma unroll
    for (int chain = 0; chain < WIDTH; ++chain) total += acc[chain];
  }
  out[at.of[3]] = rounded<typename Types::out>(total);
}
