// How the sums of pipeline.cuh leave their registers. Each plane has 16 rows of a tile, and takes them a run of columns
// at a time. The spec twin has neither struct: its units store their own outputs, and sum.py adds up the parts of K.
#pragma once

#include "hopper.cuh"
#include "matmul/problem.cuh"

constexpr u32 LINE_BYTES = 128;  // the width of a TMA box, and of its swizzle, but for 4-bit values

// A plane passes its runs through two shared-memory buffers of its own.
// If TMA writes a column-major output, the buffers are column-major too.
template <class C>
struct Writer {
  using Out = typename C::out;
  static constexpr bool BY_COLUMNS = C::by_tma && !C::adjacent;
  static constexpr u32 COLUMNS = C::out_columns, BYTES = 16 * LINE_BYTES,
                       LINE = BY_COLUMNS ? 16 * sizeof(Out) : LINE_BYTES;
  bool leads;
  u32 turn = 0;

  DEVICE u32 address(u32 row, u32 column) const {
    const u32 buffer = shared_start() + C::scratch_start + (2 * threadIdx.y + turn % 2) * BYTES;
    const u32 line = BY_COLUMNS ? column : row, along = BY_COLUMNS ? row : column;
    return buffer + line * LINE + (along * sizeof(Out) ^ line * LINE / LINE_BYTES * 16 % LINE);
  }

  DEVICE void stage(const f32* acc) const {
    const u32 lane = threadIdx.x;
    if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (u32 column = 0; column < COLUMNS; column += 16) {
        u32 pairs[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) pairs[i] = pair_of<Out>(acc[column / 2 + 2 * i], acc[column / 2 + 2 * i + 1]);
        const u32 line = BY_COLUMNS ? lane % 8 : 0;
        store_matrices<BY_COLUMNS>(address(lane % 16 - line, column + lane / 16 * 8 + line), pairs);
      }
    } else {
#pragma unroll
      for (u32 i = 0; i < COLUMNS / 2; i += 2) {
        const u32 row = lane / 4 + i % 4 * 4, column = i / 4 * 8 + lane % 4 * 2;
        if (!BY_COLUMNS) shared_at<Vector<f32, 2>>(address(row, column)) = {acc[i], acc[i + 1]};
        if (BY_COLUMNS)
          shared_at<f32>(address(row, column)) = acc[i], shared_at<f32>(address(row, column + 1)) = acc[i + 1];
      }
    }
  }

  // Neighbouring lanes store neighbouring elements: along a row, or if those are apart, down the 16 rows.
  template <bool CHECKS, class Index>
  DEVICE void copy_out(Matrix<Out, Index> out) const {
    using Values = Bits<C::access * sizeof(Out)>;
    constexpr u32 MOST = C::adjacent ? PLANE : PLANE / 16, VECTORS = COLUMNS / C::access;
    constexpr u32 ACROSS = VECTORS < MOST ? VECTORS : MOST, DOWN = PLANE / ACROSS, ROUNDS = VECTORS / ACROSS;
    if (C::adjacent) out.column_stride = 1;
#pragma unroll(CHECKS ? 2 : 8)
    for (u32 i = 0; i < 16 / DOWN * ROUNDS; ++i) {
      const Place place = {i / ROUNDS * DOWN + threadIdx.x / ACROSS,
                           (i % ROUNDS * ACROSS + threadIdx.x % ACROSS) * C::access};
      const Values values = shared_at<Values>(address(place.row, place.column));
      if (out.template holds<CHECKS, CHECKS>(place)) *reinterpret_cast<Values*>(out.at(place)) = values;
    }
  }

  template <class Index>
  DEVICE void write(const f32* acc, const TensorMap& map, Matrix<Out, Index> out, u32 row, u32 column, u32 batch) {
    if (C::by_tma && leads) wait_for_stores<1>();
    __syncwarp();  // this buffer has been read
    stage(acc);
    if (C::by_tma) fence_proxy_async();
    __syncwarp();  // this buffer has been written
    if constexpr (C::by_tma) {
      if (leads) store_box(map, BY_COLUMNS ? Corner{row, column, batch} : Corner{column, row, batch}, address(0, 0));
    } else {
      if (row + 16 <= out.rows && column + COLUMNS <= out.columns) {
        copy_out<false>(out.from(row, column));
      } else if (row < out.rows && column < out.columns) {
        copy_out<true>(out.from(row, column));
      }
    }
    ++turn;
  }
};

// Where the parts of a split K meet. Each cube of a cluster sums one part of the same tile. They take turns at
// finishing its runs, which are numbered plane after plane, and send the other runs to the cubes that finish those.
template <class C>
struct Inbox {
  static constexpr u32 PARTS = C::parts, SUMS = C::out_columns / 2;  // a unit's share of a run
  static constexpr u32 RUN_BYTES = PLANE * SUMS * sizeof(f32);

  static DEVICE u32 own_part() { return blockIdx.x % PARTS; }
  static DEVICE bool finishes(u32 run) { return run % PARTS == own_part(); }
  static DEVICE u32 full() { return shared_start() + C::inbox_start; }

  // The place of a unit's sums from `first` on, in the inbox of the cube that finishes the run.
  static DEVICE u32 address(u32 run, u32 part, u32 first) {
    const u32 slot = run / PARTS * (PARTS - 1) + part - (part > run % PARTS);
    constexpr u32 SUMS_START = 16;  // after the mbarrier, and aligned for vectors
    return full() + SUMS_START + slot * RUN_BYTES + (first * PLANE + threadIdx.x * 4) * sizeof(f32);
  }

  // Call this once. Sums may arrive before it.
  static DEVICE void expect() {
    arrive_expecting(full(), (C::runs + PARTS - 1 - own_part()) / PARTS * (PARTS - 1) * RUN_BYTES);
  }

  static DEVICE void post(u32 run, const f32* sums) {
#pragma unroll
    for (u32 i = 0; i < SUMS; i += 4)
      send_four(in_cube(address(run, own_part(), i), run % PARTS), sums + i, in_cube(full(), run % PARTS));
  }

  // Adds the parts to `totals` in the order of sum.cu.
  static DEVICE void add_up(u32 run, const f32* own, f32* totals) {
    wait_for_cubes(full(), 0);
#pragma unroll
    for (u32 part = 0; part < PARTS; ++part) {
#pragma unroll
      for (u32 i = 0; i < SUMS; i += 4) {
        Vector<f32, 4> sums = {own[i], own[i + 1], own[i + 2], own[i + 3]};
        if (part != own_part()) sums = shared_at<Vector<f32, 4>>(address(run, part, i));
#pragma unroll
        for (u32 j = 0; j < 4; ++j) totals[i + j] = __fadd_rn(totals[i + j], sums.at[j]);
      }
    }
  }
};
