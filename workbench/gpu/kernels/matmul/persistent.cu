// out = lhs @ rhs + bias on Hopper; bit-equal to emulator/kernels/matmul/persistent.py::persistent.
// Order:  that of the mma tile: tensor-core instructions in rising k, from the bias.
// Launch: blocks of (32, 4 * consumers + 1), in clusters, as many as the GPU holds. Each takes output tiles in
//         turn. The last plane loads, and runs ahead into the next tile while the warpgroups write this one.
#include "matmul/pipeline.cuh"

template <class C>
__global__ void __launch_bounds__(C::units, C::occupancy)
    persistent(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
               const BiasOf<C>* __restrict__ bias, typename C::out* __restrict__ out,
               const __grid_constant__ TensorMap out_map, Problem<typename C::index, C::rank> problem,
               typename C::index out_batch_stride) {
  constexpr u32 SUMS = C::partition * C::tile_n / 2;
  constexpr u32 PARTS = C::lhs::by_registers ? 2 : LINE_BYTES / 32;  // Two such groups of instructions are in flight.
  constexpr bool HAS_BIAS = !SAME<typename C::bias, void> && C::parts == 1;
  const auto sum = [&](f32* acc, Consumer<C>& consumer, OutputTile<C> tile) {
    if constexpr (HAS_BIAS) {
#pragma unroll
      for (u32 i = 0; i < SUMS; ++i) acc[i] = tile.bias_of(i, bias, problem);
    }
    u32 previous = 0;
#pragma unroll 1
    for (bool is_first = true; tile.steps > 0; --tile.steps, is_first = false, consumer.ring.advance()) {
      consumer.ring.wait();
#pragma unroll
      for (u32 part = 0; part < LINE_BYTES / 32; part += PARTS) {
        consumer.template multiply<PARTS, C::partition>(consumer.ring.stage, 0, part, acc,
                                                        HAS_BIAS || !is_first || part);
        commit_products();
        wait_for_products<1>();
        if (part == 0 && !is_first) consumer.release(previous);
      }
      previous = consumer.ring.stage;
    }
    finish_products<SUMS>(acc);
    consumer.release(previous);
  };
  pipeline<C>(lhs, rhs, bias, out, out_map, problem, out_batch_stride, sum);
}
