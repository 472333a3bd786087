// Turns a flat index into an offset in each operand. core/axes.py builds the argument.
#pragma once

#include "types.cuh"

// The reciprocal is 2^64 / extent + 1, for an extent above 1. It gives the exact quotient of any 32-bit index.
template <class Index>
DEVICE Index quotient(Index index, Index extent, u64 reciprocal) {
  if constexpr (sizeof(Index) == 4) {
    return (u64(index) * u32(reciprocal >> 32) + __umulhi(index, u32(reciprocal))) >> 32;
  } else {
    return index / extent;
  }
}

template <class Index, int RANK, int OPERANDS>
struct Axes {
  struct Axis {
    u64 reciprocal;
    Index extent;
    Index strides[OPERANDS];
  } axis[RANK];

  struct Offsets {
    Index of[OPERANDS];
  };

  // The last axis runs fastest.
  DEVICE Offsets offsets(Index index) const {
    Offsets result = {};
#pragma unroll
    for (int a = RANK - 1; a >= 0; --a) {
      const Index rest = a == 0 ? 0 : quotient(index, axis[a].extent, axis[a].reciprocal);
      const Index position = index - rest * axis[a].extent;
#pragma unroll
      for (int operand = 0; operand < OPERANDS; ++operand) result.of[operand] += position * axis[a].strides[operand];
      index = rest;
    }
    return result;
  }
};
