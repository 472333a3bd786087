// Copies a quantised operand to a wider type, along k; bit-equal to emulator/kernels/matmul/expansion.py::expand.
// Order:  if there are scales, each value is multiplied by its own, in f32.
// Launch: 1-D blocks. A unit takes 8 steps of k of one line, and writes zeros for those beyond K.
#include "matmul/scales.cuh"
#include "narrow.cuh"
#include "sums.cuh"

template <class Index, int RANK>
struct Runs {
  Axes<Index, RANK, 5> axes;  // offsets of the source's matrix, of its scales and of the output, and the line and k
  Index strides[2][2];        // of the source and of the scales: between lines, and along k
  Index k, count;
};

template <class E>
__global__ void expand(const typename E::source* __restrict__ source, const ScaleOf<E>* __restrict__ scales,
                       typename E::out* __restrict__ out, Runs<typename E::index, E::rank> runs) {
  using Index = typename E::index;
  using T = typename E::source;
  constexpr u32 RUN = 8;
  const Index index = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= runs.count) return;
  const auto at = runs.axes.offsets(index);
  const Index line = at.of[3], first = at.of[4];
  const auto element = [&](Index k) {
    return source + at.of[0] + offset_of_block<E::packed_lines, E::packed_depth>(line, k, runs.strides[0]);
  };

  Vector<T, RUN / E::packed_depth> loaded;
  if (E::by_vectors) loaded = *reinterpret_cast<const decltype(loaded)*>(element(first));
  Vector<typename E::out, RUN> results = {};
#pragma unroll
  for (u32 i = 0; i < RUN; ++i) {
    if (!E::by_vectors && first + i >= runs.k) continue;
    const u32 half = E::packed_depth > 1 ? i % 2 : line % 2;
    f32 value = value_of(E::by_vectors ? loaded.at[i / E::packed_depth] : *element(first + i), half);
    if constexpr (!SAME<typename E::type, void>)
      value = product(
          value, cast<f32>(scales[at.of[1] + offset_of_block<E::lines, E::depth>(line, first + i, runs.strides[1])]));
    results.at[i] = cast<typename E::out>(value);
  }
  *reinterpret_cast<decltype(results)*>(out + at.of[2]) = results;
}
