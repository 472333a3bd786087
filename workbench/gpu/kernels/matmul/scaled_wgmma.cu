// out = lhs @ rhs + bias for quantised operands on Hopper; bit-equal to emulator/kernels/matmul/scaled_wgmma.py.
// Order:  tensor cores sum each stretch of k from zero, and the sum is promoted with the scales that change along k.
//         Last, the total times the other scales is added to the bias.
// Launch: that of persistent.cu, with a whole warpgroup to load.
#include "matmul/pipeline.cuh"
#include "matmul/promotion.cuh"
#include "matmul/scales.cuh"

template <class C>
__global__ void __launch_bounds__(C::units, C::occupancy)
    scaled_wgmma(const __grid_constant__ TensorMap lhs, const __grid_constant__ TensorMap rhs,
                 const BiasOf<C>* __restrict__ bias, typename C::out* __restrict__ out,
                 const __grid_constant__ TensorMap out_map, Problem<typename C::index, C::rank> problem,
                 typename C::index out_batch_stride, const ScaleOf<typename C::lhs_scales>* __restrict__ lhs_scales,
                 const ScaleOf<typename C::rhs_scales>* __restrict__ rhs_scales,
                 ScalePlaces<typename C::index, C::scales_rank> places) {
  using Index = typename C::index;
  using Sum = If<SAME<typename C::element, i8>, i32, f32>;
  constexpr u32 N = C::tile_n, TILES = C::partition, STRETCH = C::lhs_scales::stretch;
  constexpr u32 STRETCHES = C::lhs_scales::stretches, PARTS = STRETCH * sizeof(typename C::element) / 32;
  constexpr u32 AT_ONCE = C::lhs::by_registers ? 2 : PARTS;

  const auto of_rows = [&](Index matrix, Index row) {
    return scales_of<typename C::lhs_scales>(0, lhs_scales, places, matrix, row, problem.m, problem.k);
  };
  const auto of_columns = [&](Index matrix, Index column) {
    return scales_of<typename C::rhs_scales>(1, rhs_scales, places, matrix, column, problem.n, problem.k);
  };

  const auto fetch_scales = [&](const OutputTile<C>& tile, u32 stage, u32 k) {
    of_rows(tile.matrix, tile.row).template fetch<PLANE>(threadIdx.x, stage, k);
    of_columns(tile.matrix, tile.column).template fetch<PLANE>(threadIdx.x, stage, k);
  };

  const auto sum = [&](f32* result, Consumer<C>& consumer, OutputTile<C> tile) {
    const u32 row = consumer.own_row(), column = consumer.own_column();
    const auto rows = of_rows(tile.matrix, tile.row - row);
    const auto columns = of_columns(tile.matrix, tile.column - column);
    const decltype(rows.held(0)) held_rows[] = {rows.held(row), rows.held(row + 64 * (TILES - 1))};
    const auto held_columns = columns.held(column);
    static_assert(TILES <= 2, "the scales of two tiles are held");

    f32 acc[TILES * N / 2] = {};
#pragma unroll 1
    for (u32 k = tile.at.of[4]; tile.steps > 0; --tile.steps, k += STRETCHES * STRETCH, consumer.ring.advance()) {
      consumer.wait();
      const u32 stage = consumer.ring.stage;
#pragma unroll
      for (u32 turn = 0; turn < STRETCHES * TILES; ++turn) {
        const u32 stretch = turn / TILES, own = turn % TILES;
        const BlockScales scales = {rows.staged(stage, stretch, row + 64 * own, k + stretch * STRETCH),
                                    columns.staged(stage, stretch, column, k + stretch * STRETCH), 0};
        add_stretch<N, Sum>(acc + own * N / 2, scales, [&](Sum* sums) {
#pragma unroll
          for (u32 part = 0; part < PARTS; part += AT_ONCE) {
            if (part >= 2 * AT_ONCE) wait_for_products<1>();  // which frees the registers of lhs
            consumer.template multiply<AT_ONCE, 1>(stage, own, stretch * PARTS + part, sums, part > 0);
            if (part + AT_ONCE < PARTS) commit_products();
          }
          finish_products<N / 2>(sums);
          if (turn == STRETCHES * TILES - 1 && !C::rhs_scales::is_read_late) consumer.release(stage);
        });
      }
      if (C::rhs_scales::is_read_late) consumer.release(stage);
    }

#pragma unroll
    for (u32 i = 0; i < TILES * N / 2; ++i)
      result[i] = SAME<typename C::bias, void> ? 0 : tile.bias_of(i, bias, problem);
#pragma unroll
    for (u32 own = 0; own < TILES; ++own)
      add_scaled<N>(result + own * N / 2, BlockScales{held_rows[own], held_columns, 0}, acc + own * N / 2);
  };
  pipeline<C>(lhs, rhs, out, out_map, problem, out_batch_stride, sum, fetch_scales);
}
