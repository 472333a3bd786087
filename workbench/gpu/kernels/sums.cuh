// The arithmetic of accumulators, which are f32, f64 or unsigned; the twin of emulator/kernels/sums.py.
#pragma once

#include "types.cuh"

template <class T>
DEVICE T multiply_add(T a, T b, T c) {
  if constexpr (SAME<T, f32> || SAME<T, f64>) {
    return fma(a, b, c);
  } else {
    return a * b + c;
  }
}

// A product that is rounded by itself: the compiler may not fuse it with an addition.
template <class T>
DEVICE T product(T a, T b) {
  if constexpr (SAME<T, f32>) {
    return __fmul_rn(a, b);
  } else if constexpr (SAME<T, f64>) {
    return __dmul_rn(a, b);
  } else {
    return a * b;
  }
}

// Rounds a sum to Out, once. An f64 NaN's payload depends on the assembler, so narrowing gives the canonical NaN.
template <class Out, class T>
DEVICE Out rounded(T sum) {
  if constexpr (SAME<T, f64> && !SAME<Out, f64>) {
    f32 single = sum;
    if constexpr (sizeof(Out) == 2) {  // by way of an f32 that is rounded to odd
      single = __double2float_rz(sum);
      single = __uint_as_float(__float_as_uint(single) | (single != sum));
    }
    return cast<Out>(sum == sum ? single : __uint_as_float(0x7fffffff));
  } else {
    return cast<Out>(sum);
  }
}
