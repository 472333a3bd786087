// out = lhs @ rhs + bias; bit-equal to emulator/kernels/matmul/batch.py::matmul. This is the batch layer.
// Order:  every output meets its tiles in rising k; matmul/tile.cuh has the order within a tile.
// Launch: blocks of (32, planes), with the grid and shared memory of ops/matmul/schedules/layered/launch.py.
#include "matmul/global.cuh"
#include "matmul/problem.cuh"

template <class C>
__global__ void __launch_bounds__(C::units, C::occupancy)
    matmul(const typename C::lhs::dtype* __restrict__ lhs, const typename C::rhs::dtype* __restrict__ rhs,
           const BiasOf<C>* __restrict__ bias, typename C::out::dtype* __restrict__ out,
           Problem<typename C::index, C::rank> problem) {
  using Index = typename C::index;
  using Counts = typename C::global_partition;
  __builtin_assume(threadIdx.x < PLANE && threadIdx.y < C::planes);
  Cube<Index> cube = {blockIdx.x, blockIdx.y, blockIdx.z};
  if (C::cube_count != FROM_PROBLEM) {
    const Index index = (cube.z * gridDim.y + cube.y) * gridDim.x + cube.x;
    if (index >= problem.cubes[0] * problem.cubes[1] * problem.cubes[2]) return;
    cube = problem.template tile<typename C::global_order>(index);
  }

#pragma unroll 1
  for (u32 turn = 0; turn < Counts::batches * Counts::m * Counts::n; ++turn) {
    const u32 within = turn % (Counts::m * Counts::n);
    const u32 i = C::global_partition_order == ROW_MAJOR ? within / Counts::n : within % Counts::m;
    const u32 j = C::global_partition_order == ROW_MAJOR ? within % Counts::n : within / Counts::m;
    const Index batch = cube.z * Counts::batches + turn / (Counts::m * Counts::n);
    const Index row = (cube.x * Counts::m + i) * C::block_tile::m, column = (cube.y * Counts::n + j) * C::block_tile::n;
    if (turn > 0) {
      if (batch >= problem.batch_count || row >= problem.m || column >= problem.n) continue;
      __syncthreads();  // the previous output tile is done with shared memory
    }
    const auto at = problem.batches.offsets(batch);
    const Index depth = problem.depth_from(at.of[4]);
    const auto matrix = [&](auto* data, int operand, Index rows, Index columns) {
      return Matrix{data + at.of[operand], problem.strides[operand][0], problem.strides[operand][1], rows, columns};
    };
    global_matmul<C>(matrix(lhs, 0, problem.m, depth).from(row, 0), matrix(rhs, 1, depth, problem.n).from(0, column),
                     matrix(bias, 2, problem.m, problem.n).from(row, column),
                     matrix(out, 3, problem.m, problem.n).from(row, column));
  }
}
