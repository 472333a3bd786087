// out = lhs @ rhs + bias for tiny matrices, a unit per tile; bit-equal to emulator/kernels/matmul/direct.py::direct.
// Order:  that of the register tile: each output is a chain of fma in rising k, from the bias.
// Launch: blocks of (32, planes). No shared memory: L1 serves the units that share a matrix.
#include "matmul/patches.cuh"

template <class C>
__global__ void __launch_bounds__(C::units)
    direct(const typename C::lhs::dtype* __restrict__ lhs, const typename C::rhs::dtype* __restrict__ rhs,
           const BiasOf<C>* __restrict__ bias, typename C::out::dtype* __restrict__ out,
           Tiles<typename C::index, C::rank> tiles) {
  using Index = typename C::index;
  const Index index = Index(blockIdx.x) * C::units + threadIdx.y * PLANE + threadIdx.x;
  if (index >= tiles.count) return;
  const auto at = tiles.axes.offsets(index);
  const Index rows = tiles.m - at.of[4], columns = tiles.n - at.of[5], depth = C::one_step ? C::tile_size::k : tiles.k;
  const auto matrix = [&](auto access, auto* data, int operand, Index rows, Index columns) {
    const Index row_stride = access.row_stride ? access.row_stride : tiles.strides[operand][0];
    const Index column_stride = access.column_stride ? access.column_stride : tiles.strides[operand][1];
    return Matrix{data + at.of[operand], row_stride, column_stride, rows, columns};
  };
  multiply_patches<C, 1>(
      matrix(typename C::lhs(), lhs, 0, rows, depth), matrix(typename C::rhs(), rhs, 1, depth, columns),
      matrix(typename C::bias_access(), bias, 2, rows, columns), matrix(typename C::out(), out, 3, rows, columns));
}
