// The loads and stores of an elementwise kernel; the twin of emulator/kernels/walk.py. ops/walk.py builds the walk.
#pragma once

#include "axes.cuh"
#include "vectors.cuh"

enum class Access { VECTOR, SHIFTED, STRIDED, BROADCAST, SCALAR };

template <class T, Access ACCESS>
using Source = If<ACCESS == Access::SCALAR, T, const T*>;

// Where one vector lies in each operand, and how many of its elements exist.
template <class Index, int OPERANDS>
struct VectorPlace {
  Index offsets[OPERANDS];
  int present;
  bool inner;  // whether its line goes on for a vector on either side
};

template <class Index, int RANK, int OPERANDS>
struct Walk {
  Axes<Index, RANK, OPERANDS + 1> axes;  // the extra operand is the position along the line
  Index steps[OPERANDS];                 // between the elements of a vector
  Index vectors;
  Index length;  // the line's length in elements

  template <int VECTOR, int UNROLL, bool RAGGED>
  DEVICE VectorPlace<Index, OPERANDS> locate(u32 cube, int turn) const {
    const Index index = ((Index(cube) * UNROLL + turn) * blockDim.y + threadIdx.y) * PLANE + threadIdx.x;
    const auto at = axes.offsets(index);
    VectorPlace<Index, OPERANDS> place;
#pragma unroll
    for (int operand = 0; operand < OPERANDS; ++operand) place.offsets[operand] = at.of[operand];
    place.present = index < vectors ? VECTOR : 0;
    const Index rest = length - min(length, at.of[OPERANDS]);
    if (RAGGED) place.present = min(Index(place.present), rest);
    place.inner = index < vectors && at.of[OPERANDS] > 0 && rest >= 2 * VECTOR;
    return place;
  }
};

template <Access ACCESS, int VECTOR, class T, class Index>
DEVICE void load(T* values, Source<T, ACCESS> source, Index offset, Index step, int present, bool inner) {
  Vector<T, VECTOR> loaded = {};
  if constexpr (ACCESS == Access::SCALAR) {
    loaded.at[0] = source;
  } else if (ACCESS == Access::BROADCAST) {
    if (present > 0) loaded.at[0] = source[offset];
  } else if (ACCESS == Access::VECTOR && present == VECTOR) {
    loaded = *reinterpret_cast<const Vector<T, VECTOR>*>(source + offset);
  } else if (ACCESS == Access::SHIFTED && inner) {
    const auto run = [&](u32) { return Run<T>{source + offset, VECTOR}; };
    Vectors<T, PAIRS, 1, 1> pieces;
    pieces.fetch(run);
    pieces.finish(run);
    if constexpr (sizeof(loaded) == 16) loaded = reinterpret<Vector<T, VECTOR>>(pieces.at[0]);
  } else {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      if (i < present) loaded.at[i] = source[offset + i * step];
  }
#pragma unroll
  for (int i = 0; i < VECTOR; ++i)
    values[i] = loaded.at[ACCESS == Access::SCALAR || ACCESS == Access::BROADCAST ? 0 : i];
}

template <Access ACCESS, int VECTOR, class T, class Index>
DEVICE void store(const T* values, T* out, Index offset, Index step, int present) {
  if (ACCESS == Access::VECTOR && present == VECTOR) {
    Vector<T, VECTOR> stored;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) stored.at[i] = values[i];
    *reinterpret_cast<Vector<T, VECTOR>*>(out + offset) = stored;
  } else {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i)
      if (i < present) out[offset + i * step] = values[i];
  }
}
