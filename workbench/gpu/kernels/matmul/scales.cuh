// The scales of a quantised operand; the twin of emulator/kernels/matmul/scales.py. A line is a row of lhs or a column
// of rhs. Scales that change along k are staged in shared memory. The others are held in registers, and applied last.
#pragma once

#include "axes.cuh"
#include "matmul/layouts.cuh"

// The type that a kernel's scales point to, also if there are none.
template <class S>
using ScaleOf = If<SAME<typename S::type, void>, f32, typename S::type>;

template <class Index, int RANK>
struct ScalePlaces {
  Axes<Index, RANK, 2> batches;  // offsets of the scales of lhs and of rhs
  Index strides[2][2];           // from one block of lines to the next, and along k
};

// The offset of the block that holds an element, where a block of 0 spans its whole axis.
template <auto LINES, auto DEPTH, class Index>
DEVICE Index offset_of_block(Index line, Index k, const Index* strides) {
  Index offset = 0;
  if constexpr (LINES > 0) offset += line / Index(LINES) * strides[0];
  if constexpr (DEPTH > 0) offset += k / Index(DEPTH) * strides[1];
  return offset;
}

// The scales of a cube's lines. `staged` and `held` each give a function of (first, own), which returns the scale of a
// plane's line `first + own`. `first` is a constant multiple of 8, and `own` is below 8.
template <class S, class Index>
struct Scales {
  using T = ScaleOf<S>;
  const T* data;
  Index strides[2];
  Index first_line, lines, end;  // `end` is where the cube's part of K ends

  DEVICE const T* at(u32 line, Index k) const {
    return data + offset_of_block<S::lines, S::depth>(first_line + line, k, strides);
  }

  static DEVICE u32 slot(u32 stage, u32 stretch, u32 entry) {
    return shared_start() + S::start + stage * S::bytes + (stretch * S::entries + entry) * S::slot_bytes;
  }

  // cp.async moves no less than an aligned word, so a 16-bit scale that is copied by itself keeps its place in one.
  static DEVICE u32 place_in_slot(const T* scale) { return sizeof(T) == S::slot_bytes ? 0 : u64(scale) % 4; }

  // Starts to copy a stage's scales, with zeros beyond the edges.
  template <u32 UNITS>
  DEVICE void fetch(u32 unit, u32 stage, Index first_k) const {
    constexpr u32 ACROSS = S::entries / S::vector;
#pragma unroll 4
    for (i32 i = 0; i < S::copies; i += UNITS) {
      const u32 copy = i + unit, entry = (S::k_major ? copy / S::stretches : copy % ACROSS) * S::vector;
      if (i + i32(UNITS) > S::copies && i32(copy) >= S::copies) break;
      const u32 stretch = S::k_major ? copy % S::stretches : copy / ACROSS, line = entry * S::granule;
      const Index k = first_k + stretch * S::stretch;
      const bool exists = first_line + line < lines && k < end;
      const u32 skipped = place_in_slot(at(line, k));
      copy_padded_if<S::vector * S::slot_bytes>(true, slot(stage, stretch, entry),
                                                reinterpret_cast<const u8*>(at(line, k)) - skipped,
                                                exists ? skipped + S::vector * sizeof(T) : 0);
    }
  }

  // For the stretch of a stage that starts at `k`, in a plane whose lines start at the cube's `line`.
  DEVICE auto staged(u32 stage, u32 stretch, u32 line, Index k) const {
    const u32 first_slot = slot(stage, stretch, line / S::granule);
    const auto read = [=, *this](u32 first, u32 own) {
      // In blocks of 1, 2 or 4 lines, scales that are 8 lines apart have the same place in a word.
      const u32 skipped = place_in_slot(at(line + (S::lines == 3 || S::lines > 4 ? first : 0) + own, k));
      return cast<f32>(shared_at<T>(first_slot + skipped + (first + own) / S::granule * S::slot_bytes));
    };
    const f32 only = S::depth > 0 && S::granule == S::plane_lines ? read(0, 0) : 1;  // read early, to hide the latency
    return [=](u32 first, u32 own) {
      return S::depth == 0 || S::granule == S::plane_lines
                 ? only
                 : read(first, S::granule % 8 ? own % (S::plane_lines < 8 ? S::plane_lines : 8) : 0);
    };
  }

  // This starts the loads, so call it early. A lane holds the scale of one line in 32, and passes it round.
  DEVICE auto held(u32 line) const {
    constexpr bool HOLDS = !SAME<typename S::type, void> && S::depth == 0;
    constexpr u32 COUNT = S::lines ? (S::plane_lines + PLANE - 1) / PLANE : 1;
    T kept[COUNT] = {};
#pragma unroll
    for (u32 i = 0; HOLDS && i < COUNT; ++i) {
      const u32 own = line + PLANE * i + threadIdx.x;
      if (S::lines == 0 || first_line + own < lines) kept[i] = *at(own, 0);
    }
    return [=](u32 first, u32 own) {
      if (!HOLDS || S::lines == 0) return HOLDS ? cast<f32>(kept[0]) : 1;
      return __shfl_sync(ALL_LANES, cast<f32>(kept[first / PLANE]), first % PLANE + own);
    };
  }
};

template <class S, class Index, int RANK>
DEVICE Scales<S, Index> scales_of(u32 side, const ScaleOf<S>* data, const ScalePlaces<Index, RANK>& places,
                                  Index matrix, Index first_line, Index lines, Index end) {
  const Index* strides = places.strides[side];
  return {data + places.batches.offsets(matrix).of[side], {strides[0], strides[1]}, first_line, lines, end};
}
