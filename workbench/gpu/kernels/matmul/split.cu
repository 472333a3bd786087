// out = lhs @ rhs + bias in f32, from 16-bit pieces; bit-equal to emulator/kernels/matmul/split.py::split.
// Order:  for each stretch of k, tensor cores sum the pieces' products from zero, the smallest first, and the sum is
//         promoted. A total that is not finite is replaced by one fma chain in rising k. The bias comes last.
// Launch: that of persistent.cu. Each piece of a stretch takes one stage of the ring.
#include "matmul/pipeline.cuh"
#include "matmul/promotion.cuh"

// What the kernel needs to know of the f32 operands and of the scales.
template <class Index, int RANK>
struct Originals {
  Axes<Index, RANK, 4> batches;  // offsets of lhs, rhs, and the scales of each
  Index strides[4][2];           // between lines, and along k; for scales, between stretches
  Index k;
};

// Infinities, NaNs and overflows all leave a total that is not finite. This sums such outputs again, without pieces.
template <class C, class Index>
DEVICE void repair(f32* acc, const OutputTile<C>& tile, Matrix<const f32, Index> lhs, Matrix<const f32, Index> rhs) {
  constexpr u32 SUMS = 8;   // those that share their loads
  constexpr u32 STEPS = 4;  // of k, whose loads are in flight together
  const auto is_finite = [](f32 total) { return fabsf(total) < __uint_as_float(0x7f800000); };
#pragma unroll
  for (u32 first = 0; first < C::tile_n / 2; first += SUMS) {
    bool all_finite = true;
#pragma unroll
    for (u32 i = first; i < first + SUMS; ++i) all_finite &= is_finite(acc[i]);
    if (all_finite) continue;
    f32 chains[SUMS] = {};
    const auto step = [&](Index k) {
#pragma unroll
      for (u32 i = 0; i < SUMS; ++i) {
        const auto [row, column] = tile.place(first + i);
        const f32 a = *lhs.from(min(Index(row), lhs.rows - 1), k).corner;
        const f32 b = *rhs.from(min(Index(column), rhs.rows - 1), k).corner;
        chains[i] = multiply_add(a, b, chains[i]);
      }
    };
    Index k = 0;
    bool is_open = true;  // a chain that is NaN stays so, which ends the work early
#pragma unroll 1
    for (; is_open && k + STEPS <= lhs.columns; k += STEPS) {
#pragma unroll
      for (u32 i = 0; i < STEPS; ++i) step(k + i);
      is_open = false;
#pragma unroll
      for (u32 i = 0; i < SUMS; ++i) is_open |= !is_finite(acc[first + i]) & (chains[i] == chains[i]);
    }
#pragma unroll 1
    for (; is_open && k < lhs.columns; ++k) step(k);
#pragma unroll
    for (u32 i = 0; i < SUMS; ++i) acc[first + i] = is_finite(acc[first + i]) ? acc[first + i] : chains[i];
  }
}

template <class C>
__global__ void __launch_bounds__(C::units, C::occupancy)
    split(const __grid_constant__ TensorMap lhs_pieces, const __grid_constant__ TensorMap rhs_pieces,
          const BiasOf<C>* __restrict__ bias, typename C::out* __restrict__ out,
          const __grid_constant__ TensorMap out_map, Problem<typename C::index, C::rank> problem,
          typename C::index out_batch_stride, const f32* __restrict__ lhs, const f32* __restrict__ rhs,
          const bf16* __restrict__ lhs_scales, const bf16* __restrict__ rhs_scales,
          Originals<typename C::original_index, C::original_rank> originals) {
  using Index = typename C::original_index;
  using Format = typename C::format;
  constexpr u32 N = C::tile_n, PIECES = Format::pieces;
  static_assert(C::partition == 1 && C::stages >= PIECES, "a stretch's sums and stages are all held at once");

  const auto sum = [&](f32* acc, Consumer<C>& consumer, OutputTile<C> tile) {
    const auto at = originals.batches.offsets(tile.matrix);
    const auto scales_of = [&](u32 stretch) {
      if constexpr (Format::scales_lines) {
        return LineScales<N>(lhs_scales + at.of[2] + stretch * originals.strides[2][1], tile.row, problem.m,
                             rhs_scales + at.of[3] + stretch * originals.strides[3][1], tile.column, problem.n);
      } else {
        return UniformScale{1.0f / (1ull << 2 * Format::shift)};
      }
    };
#pragma unroll
    for (u32 i = 0; i < N / 2; ++i) acc[i] = 0;
    const u32 stretches = tile.steps / PIECES;
    auto next_scales = scales_of(0);
#pragma unroll 1
    for (u32 stretch = 0; stretch < stretches; ++stretch) {
      const auto scales = next_scales;
      next_scales = scales_of(min(stretch + 1, stretches - 1));  // a stretch ahead, which hides the latency
      u32 stages[PIECES];
#pragma unroll
      for (u32 piece = 0; piece < PIECES; ++piece, consumer.ring.advance()) {
        consumer.ring.wait();
        stages[piece] = consumer.ring.stage;
      }
      add_stretch<N, f32>(acc, scales, [&](f32* sums) {
        begin_products();
#pragma unroll
        for (i32 level = PIECES - 1; level >= 0; --level) {  // the product of pieces i and j shrinks with i + j
#pragma unroll
          for (i32 i = 0; i <= level; ++i)
            consumer.multiply(stages[i], stages[level - i], sums, i > 0 || level < PIECES - 1);
        }
        commit_products();
        finish_products<N / 2>(sums);
#pragma unroll
        for (u32 piece = 0; piece < PIECES; ++piece) consumer.release(stages[piece]);
      });
    }

    const auto lines = [&](const f32* data, u32 operand, Index count) {
      return Matrix{data + at.of[operand], originals.strides[operand][0], originals.strides[operand][1], count,
                    originals.k};
    };
    repair(acc, tile, lines(lhs, 0, problem.m), lines(rhs, 1, problem.n));
    if constexpr (!SAME<typename C::bias, void>) {
#pragma unroll
      for (u32 i = 0; i < N / 2; ++i) acc[i] += tile.bias_of(i, bias, problem);
    }
  };
  pipeline<C>(lhs_pieces, rhs_pieces, bias, out, out_map, problem, out_batch_stride, sum);
}
