// Promotion: tensor cores sum a stretch of k from zero, and the sum is scaled and added to an f32 register. Tensor
// cores truncate, so this keeps their error from growing with K. The twin of emulator/kernels/matmul/promotion.py.
#pragma once

#include "hopper.cuh"
#include "sums.cuh"

struct ScalePair {
  f32 first, second;
};

// One scale for the whole product.
struct UniformScale {
  f32 scale;

  DEVICE ScalePair of_rows() const { return {1, 1}; }
  DEVICE ScalePair of_columns(u32) const { return {scale, scale}; }
};

// A scale for each row and each column of a plane's 16 x N outputs. Construction starts the loads, so do it early.
// A lane holds two columns' scales of every 64 and passes them round, since all that it needs would fill its registers.
template <u32 N>
struct LineScales {
  bf16 rows[2];
  u32 columns[(N + 63) / 64];

  // The pointers are to the scales of line 0. Each array is padded to an even length.
  DEVICE LineScales(const bf16* lhs, u32 row, u32 m, const bf16* rhs, u32 column, u32 n) {
#pragma unroll
    for (u32 i = 0; i < 2; ++i) rows[i] = lhs[min(row + threadIdx.x / 4 + 8 * i, m - 1)];
#pragma unroll
    for (u32 i = 0; i < (N + 63) / 64; ++i)
      columns[i] = reinterpret_cast<const u32*>(rhs)[min(column + 64 * i + 2 * threadIdx.x, n - 1) / 2];
  }

  DEVICE ScalePair of_rows() const { return {cast<f32>(rows[0]), cast<f32>(rows[1])}; }

  // This unit's two columns in a group of eight.
  DEVICE ScalePair of_columns(u32 group) const {
    const u32 pair = __shfl_sync(ALL_LANES, columns[group / 8], group % 8 * 4 + threadIdx.x % 4);
    return {unpack<bf16>(&pair, 0), unpack<bf16>(&pair, 1)};
  }
};

// acc += (sums * the row's scale) * the column's scale, for a wgmma tile of N columns. `multiply(sums)` starts the
// stretch's products, from zero. `release()` is called as soon as they have read their operands.
template <u32 N, class Scales, class Multiply, class Release>
DEVICE void add_stretch(f32* acc, const Scales& scales, Multiply multiply, Release release) {
  f32 sums[N / 2];
  begin_products();
  multiply(sums);
  commit_products();
  wait_for_products<0>();
#pragma unroll
  for (u32 i = 0; i < N / 2; ++i) hold(sums[i]);
  release();
  const ScalePair rows = scales.of_rows();
#pragma unroll
  for (u32 group = 0; group < N / 8; ++group) {
    const ScalePair columns = scales.of_columns(group);
#pragma unroll
    for (u32 i = 4 * group; i < 4 * group + 4; ++i) {
      const f32 scaled = SAME<Scales, UniformScale> ? sums[i] : product(sums[i], i / 2 % 2 ? rows.second : rows.first);
      acc[i] = multiply_add(scaled, i % 2 ? columns.second : columns.first, acc[i]);
    }
  }
}
