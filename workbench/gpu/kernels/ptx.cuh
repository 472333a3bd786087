// Inline PTX, one instruction to a wrapper. All of it runs on sm_80 and later.
#pragma once

#include "types.cuh"

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Keeps a value in a register: the compiler would rather work an address out again at each use.
DEVICE u32 pinned(u32 value) {
  asm("" : "+r"(value));
  return value;
}

// pointer + lines * stride. Written in C++, each product would be hoisted out of its loop and hold two registers.
template <class T, class Index>
DEVICE T* lines_on(T* pointer, u32 lines, Index stride) {
  if constexpr (SAME<Index, u32>) {
    if (lines) asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(stride), "r"(u32(lines * sizeof(T))));
    return pointer;
  } else {
    return pointer + lines * stride;
  }
}

template <class T>
DEVICE T& shared_at(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

DEVICE f32 approximate_reciprocal(f32 a) {
  f32 result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(a));
  return result;
}

// A predicated load of 16 aligned bytes that bypasses L1, or zeros. An `if` would keep it from overlapping other loads.
DEVICE Bits<16> stream_if(bool wanted, const void* from) {
  Bits<16> words = {};
  asm("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words.at[0]), "+r"(words.at[1]), "+r"(words.at[2]), "+r"(words.at[3])
      : "l"(from), "r"(int(wanted)));
  return words;
}

// The same load, but cached in L1.
DEVICE Bits<16> load_if(bool wanted, const void* from) {
  Bits<16> words = {};
  asm("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words.at[0]), "+r"(words.at[1]), "+r"(words.at[2]), "+r"(words.at[3])
      : "l"(from), "r"(int(wanted)));
  return words;
}

// Copies 16 bytes; both addresses are 16-byte aligned. An `if` around it would become a branch.
template <bool KEEP_IN_L1>
DEVICE void copy_async_if(bool wanted, u32 to, const void* from) {
  if constexpr (KEEP_IN_L1) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 16; }" ::"r"(to),
                 "l"(from), "r"(int(wanted))
                 : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(to),
        "l"(from), "r"(int(wanted))
        : "memory");
  }
}

// Reads only `bytes` of the 16, and writes zeros for the rest.
DEVICE void copy_async(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Copies BYTES, of which it reads only those `present`; the rest become zeros.
template <int BYTES>
DEVICE void copy_padded_if(bool wanted, u32 to, const void* from, u32 present) {
  if constexpr (BYTES == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %3; }" ::"r"(to),
        "l"(from), "r"(int(wanted)), "r"(present)
        : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], %4, %3; }" ::"r"(to),
                 "l"(from), "r"(int(wanted)), "r"(present), "n"(BYTES)
                 : "memory");
  }
}

// Copies BYTES, or writes as many zeros. That takes several instructions fewer than a partial copy.
template <int BYTES>
DEVICE void copy_or_clear_if(bool wanted, u32 to, const void* from, bool present) {
  if constexpr (BYTES == 16) {
    asm volatile(
        "{ .reg .pred p, q; setp.ne.b32 p, %2, 0; setp.eq.b32 q, %3, 0; "
        "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, q; }" ::"r"(to),
        "l"(from), "r"(int(wanted)), "r"(int(present))
        : "memory");
  } else {
    copy_padded_if<BYTES>(wanted, to, from, present * BYTES);
  }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void sync_at(u32 barrier, u32 units) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(units) : "memory"); }

DEVICE void arrive_at(u32 barrier, u32 units) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(units) : "memory");
}

// Lane 8m + r names row r of matrix m. Lane 4r + p gets, in word m, columns 2p and 2p + 1 of that row; or if
// TRANSPOSED, column r of rows 2p and 2p + 1.
template <int COUNT, bool TRANSPOSED>
DEVICE Vector<u32, COUNT> load_matrices(u32 row) {
  Vector<u32, COUNT> words;
  u32* word = words.at;
  if constexpr (COUNT == 4 && TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "r"(row)
                 : "memory");
  } else if constexpr (COUNT == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "r"(row)
                 : "memory");
  } else if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(word[0]), "=r"(word[1])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(word[0]), "=r"(word[1])
                 : "r"(row)
                 : "memory");
  }
  return words;
}

// Rounds to nearest even, as cuBLAS does; a tensor core would truncate. Before sm_90, cvt rounds ties away from zero.
DEVICE u32 to_tf32(u32 bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
#else
  return bits << 1 > 0xff000000 ? 0x7fffe000 : bits + 0xfff + (bits >> 13 & 1) & ~0x1fff;
#endif
}

#define MMA(SHAPE_AND_TYPES, C)                                                                                       \
  asm volatile("mma.sync.aligned." SHAPE_AND_TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : C(c[0]), C(c[1]), C(c[2]), C(c[3])                                                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// c += a b for 16 x 8 outputs and 32 bytes of T along k. f32 stands for tf32.
template <class T, class Accumulator>
DEVICE void mma(const u32* a, const u32* b, Accumulator* c) {
  if constexpr (SAME<T, f16>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  if constexpr (SAME<T, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  if constexpr (SAME<T, f32>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  if constexpr (SAME<T, i8>) MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  if constexpr (SAME<T, u8>) MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
}

#undef MMA

// The f64 mma. Hopper takes all 16 rows at once, and is twice as fast then.
template <>
DEVICE void mma<f64>(const u32* a, const u32* b, f64* c) {
  const auto value = [](const u32* words) { return __hiloint2double(words[1], words[0]); };
#if __CUDA_ARCH__ >= 900
  asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
               : "d"(value(a)), "d"(value(a + 2)), "d"(value(b)));
#else
  #pragma unroll
  for (int half = 0; half < 4; half += 2)
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(c[half]), "+d"(c[half + 1])
                 : "d"(value(a + half)), "d"(value(b)));
#endif
}
