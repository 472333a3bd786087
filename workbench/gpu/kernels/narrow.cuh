// The types of quantised values, and how they widen. Each conversion is exact.
#pragma once

#include "types.cuh"

struct float8_e4m3fn {
  u8 bits;
};

struct float8_e5m2 {
  u8 bits;
};

using e4m3 = float8_e4m3fn;
using e5m2 = float8_e5m2;

// Two signed 4-bit integers. The first is in the low half.
struct i4 {
  u8 bits;
};

template <class T>
constexpr u32 BITS = SAME<T, i4> ? 4 : 8 * sizeof(T);

// (word & mask) ^ flips. With two constants, the compiler would take two instructions.
DEVICE u32 masked(u32 word, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

// a * b + c on pairs of f16 or bf16. sm_80 has no other arithmetic for bf16.
template <class T>
DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  if constexpr (SAME<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  if constexpr (SAME<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

constexpr u32 BOTH = 0x10001;  // repeats 16 bits in both halves of a word

// An integer that is put in the fraction of 1024 in f16, or of 128 in bf16, adds its value to that number.
template <class T>
constexpr u32 BASE = (SAME<T, f16> ? 0x6400 : 0x4300) * BOTH;

template <class T>
DEVICE u32 plus(u32 a, u32 b) {
  return multiply_add_pairs<T>(a, (SAME<T, f16> ? 0x3c00 : 0x3f80) * BOTH, b);
}

// Bytes `first` and `second` of two words, as a pair of To.
template <class To, class From>
DEVICE u32 widen_bytes(u32 low, u32 high, u32 first, u32 second) {
  constexpr u32 NEGATIVE = 0x8000 * BOTH;
  const u32 twice = __byte_perm(low, high, first * 0x11 + second * 0x1100);
  if constexpr (SAME<From, i8> && SAME<To, f16>) {  // Flipping the sign bit adds 128.
    constexpr u32 OFFSET = BASE<f16> | 0x80 * BOTH;
    return plus<f16>(masked(twice, 0xff * BOTH, OFFSET), OFFSET | NEGATIVE);
  } else if constexpr (SAME<From, i8>) {
    // A bf16 has 7 bits of fraction, but its 256 smallest values are evenly spaced. Times 2^127, they count 64ths.
    const u32 sixty_fourths =
        multiply_add_pairs<bf16>(masked(twice, 0xff * BOTH, 0x80 * BOTH), 0x7f00 * BOTH, 0xc000 * BOTH);
    return multiply_add_pairs<bf16>(sixty_fourths, 0x4280 * BOTH, NEGATIVE);
  } else if constexpr (SAME<To, bf16>) {
    const u32 pair = widen_bytes<f16, From>(low, high, first, second);
    return pair_of<bf16>(unpack<f16>(&pair, 0), unpack<f16>(&pair, 1));
  } else if constexpr (SAME<From, e5m2>) {
    return twice & 0xff00 * BOTH;
  } else {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(__byte_perm(low, high, first + second * 0x10))));
    return pair;
#else
    // One bit lower, an e4m3 is an f16 that is 256 times too small. Adding 1 carries only in a NaN, which so stays one.
    const u32 size = twice & 0x7f00 * BOTH, bits = (size | size + 0x100 * BOTH & NEGATIVE) >> 1 | twice & NEGATIVE;
    return multiply_add_pairs<f16>(bits, 0x5c00 * BOTH, NEGATIVE);
#endif
  }
}

// The 4-bit integers `i` and `i + 4` of a word, as a pair of To. Flipping the sign bit of one adds 8 to it.
template <class To>
DEVICE u32 widen_nibbles(u32 word, u32 i) {
  if (SAME<To, f16> && i % 2) {  // The fraction has room for a byte's high half too, which saves a shift.
    const u32 sixteen_times = masked(word >> 4 * (i - 1), 0xf0 * BOTH, BASE<f16> | 0x80 * BOTH);
    return multiply_add_pairs<f16>(sixteen_times, 0x2c00 * BOTH, 0xd480 * BOTH);  // over 16, less 72
  }
  constexpr u32 OFFSET = BASE<To> | 8 * BOTH;
  return plus<To>(masked(word >> 4 * i, 0xf * BOTH, OFFSET), OFFSET | 0x8000 * BOTH);
}

// Two adjacent elements, in the low bits of a word.
template <class To, class From>
DEVICE u32 widen_pair(u32 bits) {
  if constexpr (SAME<From, i4>) {
    return widen_nibbles<To>(bits * 0x1001, 0);  // The product puts the second integer four places from the first.
  } else {
    return widen_bytes<To, From>(bits, 0, 0, 1);
  }
}

// Eight adjacent elements as four pairs of To. Pair i is elements 2i and 2i + 1, or if APART, i and i + 4, which is
// how 4-bit integers come out most cheaply.
template <class To, class From, bool APART>
DEVICE Bits<16> widen(Vector<u32, BITS<From> / 4> words) {
  static_assert(APART || !SAME<From, i4>, "4-bit integers widen to pairs that are four apart");
  Bits<16> pairs;
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    if constexpr (SAME<From, i4>) {
      pairs.at[i] = widen_nibbles<To>(words.at[0], i);
    } else if constexpr (sizeof(From) == 1) {
      pairs.at[i] = widen_bytes<To, From>(words.at[0], words.at[1], APART ? i : 2 * i, APART ? i + 4 : 2 * i + 1);
    } else {
      pairs.at[i] = APART ? __byte_perm(words.at[i / 2], words.at[i / 2 + 2], i % 2 ? 0x7632 : 0x5410) : words.at[i];
    }
  }
  return pairs;
}

// One element as an f32. `half` picks one of two 4-bit integers.
template <class T>
DEVICE f32 value_of(T element, u32 half) {
  if constexpr (SAME<T, i4>) {
    return i32(u32(element.bits) << 28 - 4 * half) >> 28;
  } else if constexpr (SAME<T, e4m3> || SAME<T, e5m2>) {
    const u32 pair = widen_bytes<f16, T>(element.bits, 0, 0, 0);
    return unpack<f16>(&pair, 0);
  } else {
    return cast<f32>(element);
  }
}
