// out = x ** exponent, bit-equal to emulator/kernels/powi.py::powi, which explains the arithmetic.
// Order:  square and multiply from the lowest bit, after 1 / x if the exponent is negative. PRECISE does this in f64
//         for f32; for f64 it goes from the highest bit in pairs of f64, and takes the reciprocal last.
// Launch: blocks of (32, planes); a unit takes UNROLL vectors. out may be x.
#include "ptx.cuh"
#include "walk.cuh"

DEVICE f32 multiply(f32 a, f32 b) { return __fmul_rn(a, b); }
DEVICE f64 multiply(f64 a, f64 b) { return __dmul_rn(a, b); }

// 1 / a, correctly rounded, for a base of type T.
template <class T, class Wide>
DEVICE Wide reciprocal(Wide a) {
  if constexpr (SAME<Wide, f64>) {
    return __drcp_rn(a);
  } else if constexpr (SAME<T, f32>) {
    return __frcp_rn(a);
  } else {
    // Half the instructions of __frcp_rn, and no branch; tests try every base. Scaling keeps bf16 from flushing.
    const f32 scale = SAME<T, f16> ? 1.0f : fabsf(a) > 1.0f ? 0x1p-24f : 0x1p24f;
    const f32 scaled = a * scale;
    const f32 guess = approximate_reciprocal(scaled);
    const f32 error = fminf(fmaf(-scaled, guess, 1.0f), 1.0f);  // the NaN of 0 * inf becomes 1
    return fmaf(guess, error, guess) * scale;
  }
}

template <class Wide, int COUNT, class T, class Magnitude>
DEVICE void power(T* x, const Magnitude* n, const bool* negative, Magnitude any_bit) {
  Wide square[COUNT], product[COUNT];
  bool any_negative = false;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    square[i] = cast<Wide>(x[i]);
    any_negative |= negative[i];
  }
  if (any_negative) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const Wide inverse = reciprocal<T>(square[i]);
      if (negative[i]) square[i] = inverse;
    }
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    product[i] = n[i] & 1 ? square[i] : 1;
    // Multiplying by 1 turns an f32 NaN into the canonical one; compilers drop it.
    if (SAME<T, f32> && SAME<Wide, f32> && product[i] != product[i]) product[i] = __uint_as_float(0x7fffffff);
  }
#pragma unroll 1
  for (Magnitude bit = 2; any_bit >>= 1; bit <<= 1) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      square[i] = multiply(square[i], square[i]);
      if (n[i] & bit) product[i] = multiply(product[i], square[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) x[i] = cast<T>(product[i]);
}

// A double-double number, high + low.
struct Pair {
  f64 high, low;
};

DEVICE Pair squared(Pair a) {
  const f64 high = multiply(a.high, a.high);
  return {high, fma(a.low, fma(2.0, a.high, a.low), fma(a.high, a.high, -high))};
}

DEVICE Pair times(Pair a, f64 b) {
  const f64 high = multiply(a.high, b);
  return {high, fma(a.low, b, fma(a.high, b, -high))};
}

template <int COUNT, class Magnitude>
DEVICE void power_in_pairs(f64* x, const Magnitude* n, const bool* negative, Magnitude any_bit) {
  Magnitude bit = u64(1) << 63 - __clzll(any_bit | 2);
  Pair product[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) product[i] = {n[i] & bit ? x[i] : 1.0, 0.0};
#pragma unroll 1
  while ((bit >>= 1) > 1) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      product[i] = squared(product[i]);
      if (n[i] & bit) product[i] = times(product[i], x[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const bool large = fabs(x[i]) > 1.0;
    const f64 scale = large ? 0x1p-64 : 0x1p64;
    Pair p = squared({multiply(product[i].high, scale), multiply(product[i].low, scale)});
    if (n[i] & 1) p = times(p, x[i]);
    f64 sum = __dadd_rn(p.high, p.low);
    if (sum != sum || p.high == 0.0) sum = p.high;
    if (negative[i]) {
      const f64 low = __dsub_rn(p.low, __dsub_rn(sum, p.high));
      const f64 guess = reciprocal<f64>(sum);
      const f64 refined = fma(guess, fma(-guess, low, fma(-guess, sum, 1.0)), guess);
      sum = refined != refined ? guess : refined;
    }
    x[i] = multiply(sum, large != negative[i] ? 0x1p128 : 0x1p-128);
  }
}

template <class T, class Exponent, class Index, int RANK, int VECTOR, int UNROLL, bool RAGGED, Access X,
          Access EXPONENT, Access OUT, bool PRECISE>
__global__ void powi(const T* x, Source<Exponent, EXPONENT> exponent, T* out, Walk<Index, RANK, 3> walk) {
  using Magnitude = If<sizeof(Exponent) == 8, u64, u32>;
  constexpr int COUNT = UNROLL * VECTOR;

  VectorPlace<Index, 3> places[UNROLL];
  T values[COUNT];
  Exponent exponents[COUNT];
#pragma unroll
  for (int turn = 0; turn < UNROLL; ++turn) {
    const auto place = places[turn] = walk.template locate<VECTOR, UNROLL, RAGGED>(blockIdx.x, turn);
    load<X, VECTOR>(values + turn * VECTOR, x, place.offsets[0], walk.steps[0], place.present, place.inner);
    load<EXPONENT, VECTOR>(exponents + turn * VECTOR, exponent, place.offsets[1], walk.steps[1], place.present,
                           place.inner);
  }

  Magnitude n[COUNT], any_bit = 0;
  bool negative[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    negative[i] = exponents[i] < Exponent(1) && exponents[i] != 0;
    n[i] = negative[i] ? 0 - Magnitude(exponents[i]) : Magnitude(exponents[i]);
    any_bit |= n[i];
  }
  if constexpr (PRECISE && SAME<T, f64>) {
    power_in_pairs<COUNT>(values, n, negative, any_bit);
  } else {
    power<If<SAME<T, f64> || (PRECISE && SAME<T, f32>), f64, f32>, COUNT>(values, n, negative, any_bit);
  }

#pragma unroll
  for (int turn = 0; turn < UNROLL; ++turn)
    store<OUT, VECTOR>(values + turn * VECTOR, out, places[turn].offsets[2], walk.steps[2], places[turn].present);
}
