// The global layer: the loop over k for one output tile; the twin of emulator/kernels/matmul/global_.py.
#pragma once

#include "matmul/loaders.cuh"
#include "matmul/writers.cuh"

template <class Lhs, class Rhs, class Index>
DEVICE void load(Lhs& lhs, Rhs& rhs, Index step) {
  lhs.fetch(step);
  rhs.fetch(step);
  commit_copies();
  lhs.deposit(step);
  rhs.deposit(step);
}

// One buffer: load, then compute.
template <class C, class Lhs, class Rhs, class Index>
DEVICE void simple(Lhs& lhs, Rhs& rhs, Partition<C>& partition, Index steps) {
#pragma unroll 1
  for (Index step = 0; step < steps; ++step) {
    __syncthreads();  // the previous step has been read
    load(lhs, rhs, step);
    wait_for_copies<0>();
    __syncthreads();  // the stage has been written
    partition.multiply(step, [](u32) {});
  }
}

// A ring of buffers: while one step is computed, a later one is loaded. In the ordered schedule lhs has one buffer,
// in which each plane overwrites its own rows.
template <class C, class Lhs, class Rhs, class Index>
DEVICE void buffered(Lhs& lhs, Rhs& rhs, Partition<C>& partition, Index steps) {
  constexpr u32 AHEAD = C::stages - 1, LHS_AHEAD = C::schedule == ORDERED ? 1 : AHEAD;
  constexpr u32 PARTS = AHEAD > 1 && C::lhs::asynchronous && C::rhs::asynchronous ? C::partition::k : 1;
#pragma unroll
  for (Index step = 0; step < AHEAD; ++step) {
    if (step < LHS_AHEAD) lhs.fetch(step);
    rhs.fetch(step);
    commit_copies();
    if (step < LHS_AHEAD) lhs.deposit(step);
    rhs.deposit(step);
  }
#pragma unroll 1
  for (Index step = 0; step < steps; ++step) {
    wait_for_copies<AHEAD - 1>();
    __syncthreads();  // this step has been written, and the previous one has been read
    partition.multiply(step, [&](u32 part) {
      lhs.template fetch<PARTS>(step + LHS_AHEAD, part);
      rhs.template fetch<PARTS>(step + AHEAD, part);
    });
    commit_copies();
    if (C::schedule == ORDERED) __syncwarp();  // the plane has read its rows
    lhs.deposit(step + LHS_AHEAD);
    rhs.deposit(step + AHEAD);
  }
}

// Warp specialisation: producer planes hand a buffer over at its `full` barrier, and get it back at `empty`.
template <class C, class Lhs, class Rhs, class Index>
DEVICE void specialized(Lhs& lhs, Rhs& rhs, Partition<C>& partition, Index steps) {
  constexpr u32 IN_FLIGHT = C::lhs::asynchronous || C::rhs::asynchronous ? C::stages - 2 : 0;
  const auto full = [](Index step) { return 1 + u32(step % C::stages); };
  const auto empty = [&](Index step) { return full(step) + C::stages; };
  if (threadIdx.y < C::load_planes) {
#pragma unroll 1
    for (Index step = 0; step < steps + IN_FLIGHT; ++step) {
      if (C::stages <= step && step < steps) sync_at(empty(step), C::units);
      load(lhs, rhs, step);
      wait_for_copies<IN_FLIGHT>();
      if (step + 1 > IN_FLIGHT) arrive_at(full(step - IN_FLIGHT), C::units);
    }
  } else {
#pragma unroll 1
    for (Index step = 0; step < steps; ++step) {
      sync_at(full(step), C::units);
      partition.multiply(step, [](u32) {});
      if (step + C::stages < steps) arrive_at(empty(step), C::units);
    }
  }
}

template <class C, class Lhs, class Rhs, class Bias, class Out>
DEVICE void global_matmul(Lhs lhs, Rhs rhs, Bias bias, Out out) {
  const u32 unit = threadIdx.y * PLANE + threadIdx.x;
  const bool computes = threadIdx.y + 1 > C::load_planes;
  const typename C::index steps = (lhs.columns + C::block_tile::k - 1) / C::block_tile::k;
  Reader<C, typename C::lhs> lhs_reader(lhs, steps, unit);
  Reader<C, typename C::rhs> rhs_reader(rhs, steps, unit);
  Partition<C> partition(unit - C::load_planes * PLANE);
  if constexpr (!SAME<typename C::bias, void>) {
    if (computes) partition.start_at(bias);
  }
  if constexpr (C::schedule == SIMPLE) {
    simple(lhs_reader, rhs_reader, partition, steps);
  } else if constexpr (C::schedule == SPECIALIZED) {
    specialized(lhs_reader, rhs_reader, partition, steps);
  } else {
    buffered(lhs_reader, rhs_reader, partition, steps);
  }
  if (computes && steps) partition.finish();
  if (C::out::by_planes) __syncthreads();  // the writer reuses the stages' shared memory
  if (computes) write(out, partition);
}
