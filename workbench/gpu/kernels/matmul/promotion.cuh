// Promotion: tensor cores sum a stretch of k from zero, and the sum is scaled and added to an f32 register. Tensor
// cores truncate, so this keeps their error from growing with K. The twin of emulator/kernels/matmul/promotion.py.
#pragma once

#include "sums.cuh"

struct ScalePair {
  f32 first, second;
};

// One scale for the whole product.
struct UniformScale {
  static constexpr bool IN_TURN = false;
  f32 scale;

  DEVICE ScalePair of_rows() const { return {1, 1}; }
  DEVICE ScalePair of_columns(u32) const { return {scale, scale}; }
};

// A scale for each row and each column of a plane's 16 x N outputs. Construction starts the loads, so do it early.
// A lane holds two columns' scales of every 64 and passes them round, since all that it needs would fill its registers.
template <u32 N>
struct LineScales {
  static constexpr bool IN_TURN = true;  // their product could leave the range of an f32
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

// The scales of two quantised operands, as functions from scales.cuh. The 16 rows start at `first` of the plane's.
template <class Rows, class Columns>
struct BlockScales {
  static constexpr bool IN_TURN = false;
  Rows rows;
  Columns columns;
  u32 first;

  DEVICE ScalePair of_rows() const { return {rows(first, threadIdx.x / 4), rows(first + 8, threadIdx.x / 4)}; }

  DEVICE ScalePair of_columns(u32 group) const {
    return {columns(8 * group, threadIdx.x % 4 * 2), columns(8 * group, threadIdx.x % 4 * 2 + 1)};
  }
};

template <class Rows, class Columns>
BlockScales(Rows, Columns, u32) -> BlockScales<Rows, Columns>;

// acc += sums * (the row's scale * the column's scale), for a plane's 16 x N outputs. `multiply(sums)` fills in the
// sums. Scales that are IN_TURN multiply the sum one after the other.
template <u32 N, class Sum, class Scales, class Multiply>
DEVICE void add_stretch(f32* acc, const Scales& scales, Multiply multiply) {
  const ScalePair rows = scales.of_rows();
  Sum sums[N / 2];
  multiply(sums);
#pragma unroll
  for (u32 group = 0; group < N / 8; ++group) {
    const ScalePair columns = scales.of_columns(group);
#pragma unroll
    for (u32 i = 4 * group; i < 4 * group + 4; ++i) {
      const f32 row = i / 2 % 2 ? rows.second : rows.first, column = i % 2 ? columns.second : columns.first;
      acc[i] = Scales::IN_TURN ? multiply_add(f32(sums[i]) * row, column, acc[i])
                               : multiply_add(f32(sums[i]), row * column, acc[i]);
    }
  }
}

// The same for sums that are already there.
template <u32 N, class Scales>
DEVICE void add_scaled(f32* acc, const Scales& scales, const f32* given) {
  add_stretch<N, f32>(acc, scales, [&](f32* sums) {
#pragma unroll
    for (u32 i = 0; i < N / 2; ++i) sums[i] = given[i];
  });
}
