// Splits both f32 operands into 16-bit pieces; bit-equal to emulator/kernels/matmul/splitting.py::split_operands.
// Order:  an element is scaled by a power of two. Each piece is what the earlier ones left, rounded to nearest even.
// Launch: blocks of (32, 8). A cube takes one stretch of 64 lines, and four units share a line.
#include "axes.cuh"
#include "sums.cuh"

template <class Index, int RANK>
struct Stretches {
  Axes<Index, RANK, 5> axes;  // offsets of the source, the pieces and the scales, and the first line and k
  Index line_stride, k_stride, pitch, lines, k;
};

template <class S>
using StretchesOf = Stretches<typename S::index, S::rank>;

DEVICE f32 power_of_two(i32 exponent) { return __int_as_float(exponent + 127 << 23); }

template <class S, class Piece = typename S::format::piece>
DEVICE void split_share(u32 cube, const f32* source, Piece* pieces, bf16* scales, const StretchesOf<S>& stretches) {
  using Index = typename S::index;
  using Format = typename S::format;
  constexpr u32 RUN = 8, APART = 4 * RUN, COUNT = Format::stretch / 4;  // a unit has runs of 8 elements, 32 apart
  const auto at = stretches.axes.offsets(cube);
  const u32 line = threadIdx.y * 8 + threadIdx.x / 4, first = threadIdx.x % 4 * RUN;
  const bool has_line = at.of[3] + line < stretches.lines;

  f32 values[COUNT];
#pragma unroll
  for (u32 i = 0; i < COUNT; i += S::vector) {
    const Index k = first + i / RUN * APART + i % RUN;
    const Index offset = at.of[0] + line * stretches.line_stride + (S::vector > 1 ? k : k * stretches.k_stride);
    Vector<f32, S::vector> loaded = {};
    if (has_line && at.of[4] + k < stretches.k) loaded = *reinterpret_cast<const decltype(loaded)*>(source + offset);
#pragma unroll
    for (u32 j = 0; j < S::vector; ++j) values[i + j] = loaded.at[j];
  }

  i32 shift = Format::shift;
  if constexpr (Format::scales_lines) {
    f32 largest = power_of_two(Format::shift - 126);  // keeps the scale and its inverse normal
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) largest = fmaxf(largest, fabsf(values[i]));
#pragma unroll
    for (u32 mask = 1; mask < 4; mask *= 2) largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, mask));
    shift -= (__float_as_int(largest) >> 23) - 127;
    if (first == 0) scales[at.of[2] + line] = cast<bf16>(power_of_two(-shift));
  }
#pragma unroll
  for (u32 i = 0; i < COUNT; ++i) values[i] = product(values[i], power_of_two(shift));

#pragma unroll
  for (u32 piece = 0; piece < Format::pieces; ++piece) {
#pragma unroll
    for (u32 run = 0; run < COUNT / RUN; ++run) {
      f32* rest = values + run * RUN;
      Bits<16> words;
#pragma unroll
      for (u32 i = 0; i < RUN; i += 2) words.at[i / 2] = pair_of<Piece>(rest[i], rest[i + 1]);
#pragma unroll
      for (u32 i = 0; i < RUN; ++i) rest[i] = __fsub_rn(rest[i], unpack<Piece>(words.at, i));
      const Index offset = at.of[1] + line * stretches.pitch + piece * Format::stretch + run * APART + first;
      if (has_line) *reinterpret_cast<Bits<16>*>(pieces + offset) = words;
    }
  }
}

// Cubes before `boundary` split lhs, and the others rhs.
template <class A, class B>
__global__ void split_operands(const f32* __restrict__ lhs, typename A::format::piece* lhs_pieces, bf16* lhs_scales,
                               StretchesOf<A> lhs_stretches, const f32* __restrict__ rhs,
                               typename B::format::piece* rhs_pieces, bf16* rhs_scales, StretchesOf<B> rhs_stretches,
                               u32 boundary) {
  if (blockIdx.x < boundary) {
    split_share<A>(blockIdx.x, lhs, lhs_pieces, lhs_scales, lhs_stretches);
  } else {
    split_share<B>(blockIdx.x - boundary, rhs, rhs_pieces, rhs_scales, rhs_stretches);
  }
}
