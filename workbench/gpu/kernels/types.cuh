// Element types, their conversions, and vectors. No CUDA header is needed, which keeps compiles short.
// In all these kernels, a cube is a thread block, a plane is a warp, and a unit is a thread.
#pragma once

#define DEVICE __device__ __forceinline__

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

struct f16 {
  u16 bits;
};

struct bf16 {
  u16 bits;
};

constexpr int PLANE = 32;
constexpr u32 ALL_LANES = 0xffffffff;

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

template <bool CONDITION, class Then, class Else>
struct Choice {
  using type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using type = Else;
};
template <bool CONDITION, class Then, class Else>
using If = typename Choice<CONDITION, Then, Else>::type;

// N adjacent elements, moved by accesses of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

// An unsigned type of that size, in which bits move without being taken apart.
template <int BYTES>
using Bits = If<BYTES == 1, u8, If<BYTES == 2, u16, If<BYTES == 4, u32, Vector<u32, (BYTES + 3) / 4>>>>;

template <class To, class From>
DEVICE To reinterpret(From value) {
  static_assert(sizeof(To) == sizeof(From), "the same bits need the same size");
  union {
    From from;
    To to;
  } both = {value};
  return both.to;
}

// Exact when widening, and to nearest even when narrowing. The 16-bit floats convert by way of f32.
template <class To, class From>
DEVICE To cast(From value) {
  if constexpr (SAME<From, To>) {
    return value;
  } else if constexpr (SAME<From, bf16>) {
    return cast<To>(__uint_as_float(u32(value.bits) << 16));
  } else if constexpr (SAME<From, f16>) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return cast<To>(wide);
  } else if constexpr (SAME<To, bf16>) {
    bf16 narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(f32(value)));
    return narrow;
  } else if constexpr (SAME<To, f16>) {
    f16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(f32(value)));
    return narrow;
  } else {
    return To(value);
  }
}

// Packs two results into one word, with the first in its low half.
template <class To>
DEVICE u32 pair_of(f32 first, f32 second) {
  u32 pair;
  if constexpr (SAME<To, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  if constexpr (SAME<To, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Element `index` of the elements packed in `words`, widened. One instruction if `index` is a constant.
template <class T>
DEVICE f32 unpack(const u32* words, int index) {
  if constexpr (SAME<T, f32>) {
    return __uint_as_float(words[index]);
  } else if constexpr (SAME<T, bf16>) {
    return __uint_as_float(index % 2 ? words[index / 2] & 0xffff0000 : words[index / 2] << 16);
  } else {
    return cast<f32>(f16{u16(words[index / 2] >> index % 2 * 16)});
  }
}
