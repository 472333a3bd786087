// out = lhs @ rhs + bias for tiny matrices, a unit per tile; bit-equal to emulator/kernels/matmul/direct.py::direct.
// Order:  that of the register tile: each output is a chain of fma in rising k, from the bias.
// Launch: blocks of (32, planes). No shared memory: L1 serves the units that share a matrix.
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

template <class Index, int RANK>
struct Tiles {
  Axes<Index, RANK, 6> axes;  // of lhs, rhs, bias and out, and the tile's first row and column
  Index strides[4][2];
  Index m, n, k, count;
};

template <class C>
__global__ void __launch_bounds__(C::units)
    direct(const typename C::lhs::dtype* __restrict__ lhs, const typename C::rhs::dtype* __restrict__ rhs,
           const BiasOf<C>* __restrict__ bias, typename C::out::dtype* __restrict__ out,
           Tiles<typename C::index, C::rank> tiles) {
  using Index = typename C::index;
  using Accumulator = typename C::accumulator;
  using Out = typename C::out::dtype;
  constexpr u32 M = C::tile::m, N = C::tile::n, K = C::tile::k;
  const Index index = Index(blockIdx.x) * C::units + threadIdx.y * PLANE + threadIdx.x;
  if (index >= tiles.count) return;
  const auto at = tiles.axes.offsets(index);
  const Index rows = tiles.m - at.of[4], columns = tiles.n - at.of[5];
  const auto matrix = [&](auto access, auto* data, int operand, Index rows, Index columns) {
    const Index row_stride = access.row_stride ? access.row_stride : tiles.strides[operand][0];
    const Index column_stride = access.column_stride ? access.column_stride : tiles.strides[operand][1];
    return Matrix{data + at.of[operand], row_stride, column_stride, rows, columns};
  };

  Accumulator acc[M][N] = {};
  if constexpr (!SAME<typename C::bias, void>)
    load_patch<typename C::bias_access>(acc, matrix(typename C::bias_access(), bias, 2, rows, columns));
#pragma unroll 1
  for (Index first = 0; first < (C::one_step ? K : tiles.k); first += K) {
    Accumulator a[M][K], b[K][N];
    load_patch<typename C::lhs>(a, matrix(typename C::lhs(), lhs, 0, rows, tiles.k).from(0, first));
    load_patch<typename C::rhs>(b, matrix(typename C::rhs(), rhs, 1, tiles.k, columns).from(first, 0));
#pragma unroll
    for (u32 k = 0; k < K; ++k) {
#pragma unroll
      for (u32 i = 0; i < M * N; ++i) acc[i / N][i % N] = multiply_add(a[i / N][k], b[k][i % N], acc[i / N][i % N]);
    }
  }
  constexpr u32 COUNT = C::out::down * C::out::across;
  for_each_vector<typename C::out, M, N>(
      matrix(typename C::out(), out, 3, rows, columns), [&](u32 row, u32 column, Out* to) {
        Vector<Out, COUNT> values;
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i)
          values.at[i] = rounded<Out>(acc[row + i % C::out::down][column + i % C::out::across] + Accumulator(0));
        *reinterpret_cast<Bits<COUNT * sizeof(Out)>*>(to) = reinterpret<Bits<COUNT * sizeof(Out)>>(values);
      });
}
