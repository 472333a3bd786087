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

// The cubes of a cluster take turns at finishing runs of 32 outputs. Each has an inbox, with an mbarrier and then the
// sums of every part for its runs. Call this early, so that no cube has to wait for another's inbox.
template <class C>
DEVICE void open_inbox() {
#if __CUDA_ARCH__ >= 900
  if constexpr (C::cluster > 1) {
    if (threadIdx.x + threadIdx.y == 0) initialise(shared_start() + C::inbox_start, 1), publish_barriers();
    __syncwarp();
    cluster_announce();
  }
#endif
}

// Adds up what each slice has written to `partial`, and stores it.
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
    const u32 part = blockIdx.x % C::cluster, full = shared_start() + C::inbox_start;
    const auto inbox = [=](u32 part, u32 output) {
      const u32 turn = output / PLANE / C::cluster;
      return full + MBARRIER_BYTES + ((turn * C::cluster + part) * PLANE + output % PLANE) * u32(sizeof(Accumulator));
    };
    constexpr u32 ROUND = C::cluster * PLANE;
    const i32 left = i32(M * N % ROUND) - i32(part * PLANE);  // for this cube and the later ones, in the last round
    const u32 own = M * N / ROUND * PLANE + min(max(left, 0), i32(PLANE));  // the outputs that this cube finishes
    if (unit == 0) arrive_expecting(full, own * C::cluster * sizeof(Accumulator));
    cluster_wait();  // every inbox is open
    for (u32 output = unit; output < M * N; output += C::units) {
      const u32 finisher = output / PLANE % C::cluster;
      send(in_cube(inbox(part, output), finisher), sum_of_slices(output), in_cube(full, finisher));
    }
    wait_for_cubes(full, 0);
    for (u32 output = (threadIdx.y * C::cluster + part) * PLANE + threadIdx.x; output < M * N;
         output += C::units * C::cluster)
      finish(output, [&](u32 part) { return shared_at<Accumulator>(inbox(part, output)); });
#endif
  }
}
