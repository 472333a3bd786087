// Inline PTX, one instruction to a wrapper. All of it runs on sm_80 and later.
#pragma once

#include "types.cuh"

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Keeps a value in a register: the compiler would rather work an address out again at each use.
DEVICE u32 pinned(u32 value) {
  asm("" : "+r"(value));
  return value;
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

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Lane 8m + r names row r of matrix m. Lane 4c + p gets, in word m, column c of that matrix's rows 2p and 2p + 1.
DEVICE Vector<u32, 4> load_matrices_transposed(u32 row) {
  Vector<u32, 4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(row)
               : "memory");
  return words;
}
