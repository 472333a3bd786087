// The end of a kernel whose planes, called slices, each sum a share of K; the twin of
// emulator/kernels/matmul/slices.py. The slices add up in order, and then the parts of K, which meet in the shared
// memory of a cluster.
#pragma once

#include "matmul/problem.cuh"
#include "sums.cuh"
#if __CUDA_ARCH__ >= 900
  #include "hopper.cuh"
#endif

template <class C>
DEVICE typename C::accumulator& partial(u32 slice, u32 row, u32 column) {
  using Accumulator = typename C::accumulator;
  return shared_at<Accumulator>(shared_start() + ((slice * C::rows + row) * C::pitch + column) * sizeof(Accumulator));
}

// Adds up what each slice has written to `partial`, and stores it. In a cluster, each cube must have arrived at the
// cluster's barrier, to say that the others may write to its shared memory.
template <class C, class Index = typename C::index>
DEVICE void add_slices(const BiasOf<C>* bias, typename C::out* out, const Tiles<Index, C::rank>& problem,
                       const Index* at) {
  using Accumulator = typename C::accumulator;
  constexpr u32 M = C::rows, N = C::columns;
  __syncthreads();  // every slice has been written

  const auto sum_of_slices = [&](u32 output) {
    Accumulator sum = 0;
#pragma unroll
    for (u32 slice = 0; slice < C::slices; ++slice) sum += partial<C>(slice, output / N, output % N);
    return sum;
  };
  const auto finish = [&](u32 output, auto sum_of_part) {
    const u32 row = output / N, column = output % N;
    if ((C::check_rows && row >= problem.m - at[4]) || (C::check_columns && column >= problem.n - at[5])) return;
    const auto place = [&](u32 operand) {
      return at[operand] + row * problem.strides[operand][0] + column * problem.strides[operand][1];
    };
    Accumulator total = 0;
    if constexpr (!SAME<typename C::bias, void>) total = cast<Accumulator>(bias[place(2)]);
#pragma unroll
    for (u32 part = 0; part < C::cluster; ++part) total += sum_of_part(part);
    out[place(3)] = rounded<typename C::out>(total);
  };
  const u32 unit = threadIdx.y * PLANE + threadIdx.x;
  if constexpr (C::cluster == 1) {
    for (u32 output = unit; output < M * N; output += C::units)
      finish(output, [&](u32) { return sum_of_slices(output); });
  } else {
#if __CUDA_ARCH__ >= 900
    const u32 part = blockIdx.x % C::cluster;
    // The cubes take turns at finishing runs of 32 outputs.
    const auto inbox = [](u32 part, u32 output) {
      const u32 turn = output / PLANE / C::cluster, first = C::slices * M * C::pitch;
      return shared_start() + (first + (turn * C::cluster + part) * PLANE + output % PLANE) * u32(sizeof(Accumulator));
    };
    cluster_wait();  // every cube's inbox is free
    for (u32 output = unit; output < M * N; output += C::units)
      store_in_cluster(in_cube(inbox(part, output), output / PLANE % C::cluster), sum_of_slices(output));
    cluster_arrive();
    cluster_wait();  // every inbox is full
    for (u32 output = (threadIdx.y * C::cluster + part) * PLANE + threadIdx.x; output < M * N;
         output += C::units * C::cluster)
      finish(output, [&](u32 part) { return shared_at<Accumulator>(inbox(part, output)); });
#endif
  }
}
