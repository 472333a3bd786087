// out = lhs @ rhs + bias for quantised operands on Hopper; bit-equal to emulator/kernels/matmul/scaled_wgmma.py.
// Order:  tensor cores sum each stretch of k from zero, and the sum is promoted with the scales that change along k.
//         Last, the total times the other scales is added to the bias.
// Launch: that of persistent.cu, with a whole warpgroup to load.
#include "matmul/pipeline.cuh"
#include "matmul/promotion.cuh"
#include "matmul/scales.cuh"

// Multiplies a narrow lhs. The planes widen one group of instructions while tensor cores work on the group before it,
// also from one turn or stage to the next.
template <class C, u32 PARTS>
struct Widener {
  static constexpr u32 TILES = C::partition, GROUP = C::widened_at_once < PARTS ? C::widened_at_once : PARTS;
  Bits<16> lhs[GROUP];

  DEVICE void widen(const Consumer<C>& consumer, u32 stage, u32 turn, u32 first) {
#pragma unroll
    for (u32 i = 0; i < GROUP; ++i) lhs[i] = consumer.lhs_part(stage, turn % TILES, turn / TILES * PARTS + first + i);
  }

  // Starts a turn's products, and widens the first group of `next_turn`, which is in the stage `next`.
  DEVICE void multiply(const Consumer<C>& consumer, u32 turn, f32* sums, Ring<C> next, u32 next_turn) {
    const u32 stage = consumer.ring.stage;
#pragma unroll
    for (u32 first = 0; first < PARTS; first += GROUP) {
      begin_products();
#pragma unroll
      for (u32 i = first; i < first + GROUP; ++i)
        consumer.multiply_part(lhs[i - first], stage, turn / TILES * PARTS + i, sums, i > 0);
      commit_products();
      const bool is_last = first + GROUP == PARTS;
      if (is_last && next_turn == 0) next.wait();
      if (first > 0) wait_for_products<1>();  // which frees the registers of the group before
      is_last ? widen(consumer, next.stage, next_turn, 0) : widen(consumer, stage, turn, first + GROUP);
    }
    next.wait();  // This passes at once, but its branch keeps the assembler from putting the widening off.
  }
};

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
  constexpr u32 TURNS = STRETCHES * TILES;  // in a stage. A turn is one stretch of one tile.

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
    Widener<C, PARTS> widener;
    if constexpr (C::lhs::by_registers) consumer.ring.wait(), widener.widen(consumer, consumer.ring.stage, 0, 0);
#pragma unroll 1
    for (u32 k = tile.at.of[4]; tile.steps > 0; --tile.steps, k += STRETCHES * STRETCH, consumer.ring.advance()) {
      if (!C::lhs::by_registers) consumer.ring.wait();
      const u32 stage = consumer.ring.stage;
#pragma unroll
      for (u32 turn = 0; turn < TURNS; ++turn) {
        const u32 stretch = turn / TILES, own = turn % TILES;
        const BlockScales scales = {rows.staged(stage, stretch, row + 64 * own, k + stretch * STRETCH),
                                    columns.staged(stage, stretch, column, k + stretch * STRETCH), 0};
        add_stretch<N, Sum>(acc + own * N / 2, scales, [&](Sum* sums) {
          if constexpr (C::lhs::by_registers) {
            Ring<C> next = consumer.ring;  // After a tile's last stage, the same one is widened again, to no effect.
            if (turn == TURNS - 1 && tile.steps > 1) next.advance();
            widener.multiply(consumer, turn, sums, next, (turn + 1) % TURNS);
          } else {
            consumer.template multiply<PARTS, 1>(stage, own, stretch * PARTS, sums, false);
            commit_products();
          }
          finish_products<N / 2>(sums);
          if (turn == TURNS - 1 && !C::rhs_scales::is_read_late) consumer.release(stage);
        });
      }
      if (C::rhs_scales::is_read_late) consumer.release(stage);
    }

#pragma unroll
    for (u32 i = 0; i < TILES * N / 2; ++i) result[i] = C::parts > 1 ? 0 : tile.bias_of(i, bias, problem);
#pragma unroll
    for (u32 own = 0; own < TILES; ++own)
      add_scaled<N>(result + own * N / 2, BlockScales{held_rows[own], held_columns, 0}, acc + own * N / 2);
  };
  pipeline<C>(lhs, rhs, bias, out, out_map, problem, out_batch_stride, sum, fetch_scales);
}
