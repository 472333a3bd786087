// One unit's tile of the output, straight from the matrices: each output is a chain of fma in rising k, from the bias.
#pragma once

#include "matmul/problem.cuh"
#include "sums.cuh"

// Calls `visit(row, column, pointer)` for each vector of a patch that starts within the matrix.
template <class Access, u32 ROWS, u32 COLUMNS, class Matrix, class Visit>
DEVICE void for_each_vector(Matrix matrix, Visit visit) {
#pragma unroll
  for (u32 row = 0; row < ROWS; row += Access::down) {
#pragma unroll
    for (u32 column = 0; column < COLUMNS; column += Access::across) {
      if (matrix.template holds<Access::check_rows, Access::check_columns>({row, column}))
        visit(row, column, matrix.at({row, column}));
    }
  }
}

template <class Access, class Accumulator, u32 ROWS, u32 COLUMNS, class T, class Index>
DEVICE void load_patch(Accumulator (&patch)[ROWS][COLUMNS], Matrix<const T, Index> matrix) {
  constexpr u32 COUNT = Access::down * Access::across;
  Bits<COUNT * sizeof(T)> held[ROWS / Access::down][COLUMNS / Access::across] = {};
  for_each_vector<Access, ROWS, COLUMNS>(matrix, [&](u32 row, u32 column, const T* from) {
    held[row / Access::down][column / Access::across] = *reinterpret_cast<const Bits<COUNT * sizeof(T)>*>(from);
  });
#pragma unroll
  for (u32 i = 0; i < ROWS * COLUMNS; ++i) {
    const u32 row = i / COLUMNS, column = i % COLUMNS;
    const auto values = reinterpret<Vector<T, COUNT>>(held[row / Access::down][column / Access::across]);
    patch[row][column] = cast<Accumulator>(values.at[row % Access::down + column % Access::across]);
  }
}

// Each matrix starts at the tile's corner. STEPS along k are unrolled.
template <class C, u32 STEPS, class Lhs, class Rhs, class Bias, class Out, class Index>
DEVICE void multiply_patches(Lhs lhs, Rhs rhs, Bias bias, Matrix<Out, Index> out) {
  using Accumulator = typename C::accumulator;
  constexpr u32 M = C::tile_size::m, N = C::tile_size::n, K = C::tile_size::k;
  Accumulator acc[M][N] = {};
  if constexpr (!SAME<typename C::bias, void>) load_patch<typename C::bias_access>(acc, bias);
#pragma unroll(STEPS)
  for (Index first = 0; first < lhs.columns; first += K) {
    Accumulator a[M][K], b[K][N];
    load_patch<typename C::lhs>(a, lhs.from(0, first));
    load_patch<typename C::rhs>(b, rhs.from(first, 0));
#pragma unroll
    for (u32 k = 0; k < K; ++k) {
#pragma unroll
      for (u32 i = 0; i < M * N; ++i) acc[i / N][i % N] = multiply_add(a[i / N][k], b[k][i % N], acc[i / N][i % N]);
    }
  }
  constexpr u32 COUNT = C::out::down * C::out::across;
  for_each_vector<typename C::out, M, N>(out, [&](u32 row, u32 column, Out* to) {
    Vector<Out, COUNT> values;
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i)
      values.at[i] = rounded<Out>(acc[row + i % C::out::down][column + i % C::out::across] + Accumulator(0));
    *reinterpret_cast<Bits<COUNT * sizeof(Out)>*>(to) = reinterpret<Bits<COUNT * sizeof(Out)>>(values);
  });
}
