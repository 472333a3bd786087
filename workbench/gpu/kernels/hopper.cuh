// Inline PTX that needs sm_90a: clusters, mbarriers, tensor copies and wgmma.
#pragma once

#include "narrow.cuh"
#include "ptx.cuh"

constexpr u32 MBARRIER_BYTES = 8;

struct alignas(64) TensorMap {
  u8 opaque[128];
};

DEVICE void cluster_announce() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }  // orders no memory
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// True in one lane, always the same. For `lane == 0` the assembler would loop over the lanes at each tensor copy.
DEVICE bool elected() {
  u32 is_leader;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_leader));
  return is_leader;
}

// The address of the same shared-memory location in another cube of the cluster.
DEVICE u32 in_cube(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// These store in another cube's shared memory, and count the bytes off at an mbarrier of that cube.
DEVICE void send_four(u32 address, const f32* four, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
      "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(barrier)
      : "memory");
}

template <class T>
DEVICE void send(u32 address, T value, u32 barrier) {
  if constexpr (sizeof(T) == 4) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(address),
                 "r"(reinterpret<u32>(value)), "r"(barrier)
                 : "memory");
  } else {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(address),
                 "l"(reinterpret<u64>(value)), "r"(barrier)
                 : "memory");
  }
}

DEVICE void initialise(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void arrive_if(bool wanted, u32 barrier_in_cluster) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
                   barrier_in_cluster),
               "r"(int(wanted))
               : "memory");
}

// This unit arrives once all its `cp.async` so far are complete.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void wait_for_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// The same wait, for data that other cubes have written.
DEVICE void wait_for_cubes(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::
          "r"(barrier),
      "r"(parity)
      : "memory");
}

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// The coordinates of a TMA box's corner, the innermost axis first.
struct Corner {
  u32 along, line, batch;
};

// A TMA load. With SHARERS above 1, it is multicast to each cube that has a bit in `cubes`.
template <u32 SHARERS>
DEVICE void load_box(u32 to, const TensorMap& map, Corner at, u32 barrier, u16 cubes) {
  if constexpr (SHARERS == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(to),
        "l"(&map), "r"(at.along), "r"(at.line), "r"(at.batch), "r"(barrier)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.along), "r"(at.line), "r"(at.batch), "r"(barrier), "h"(cubes)
        : "memory");
  }
}

DEVICE void store_box(const TensorMap& map, Corner at, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;" ::
          "l"(&map),
      "r"(at.along), "r"(at.line), "r"(at.batch), "r"(from)
      : "memory");
}

// Waits until at most PENDING of this unit's TMA stores have yet to read their shared memory.
template <int PENDING>
DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// stmatrix of four matrices: the inverse of `load_matrices`.
template <bool TRANSPOSED>
DEVICE void store_matrices(u32 row, const u32* words) {
  if constexpr (TRANSPOSED) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

// setmaxnreg: a warpgroup gives registers back to its cube, or waits for more.
template <int COUNT>
DEVICE void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of a value across a wait.
DEVICE void hold(f32& sum) { asm volatile("" : "+f"(sum)::"memory"); }
DEVICE void hold(i32& sum) { asm volatile("" : "+r"(sum)::"memory"); }
DEVICE void hold(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Waits for the products that have been committed, so that their sums can be read.
template <u32 COUNT, class Sum>
DEVICE void finish_products(Sum* sums) {
  wait_for_products<0>();
#pragma unroll
  for (u32 i = 0; i < COUNT; ++i) hold(sums[i]);
}

// clang-format off
#define SUMS_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SUMS_16 SUMS_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_24 SUMS_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SUMS_32 SUMS_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_40 SUMS_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SUMS_48 SUMS_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_56 SUMS_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SUMS_64 SUMS_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_72 SUMS_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define SUMS_80 SUMS_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define SUMS_88 SUMS_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define SUMS_96 SUMS_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define SUMS_104 SUMS_96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define SUMS_112 SUMS_104 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define SUMS_120 SUMS_112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define SUMS_128 SUMS_120 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define TIE_4(R, i) R(c[i]), R(c[i + 1]), R(c[i + 2]), R(c[i + 3])
#define TIE_8(R, i) TIE_4(R, i), TIE_4(R, i + 4)
#define TIE_16(R, i) TIE_8(R, i), TIE_8(R, i + 8)
#define TIE_32(R, i) TIE_16(R, i), TIE_16(R, i + 16)
#define TIE_64(R, i) TIE_32(R, i), TIE_32(R, i + 32)
#define WGMMA_WITH(COLUMNS, SUMS, A, B, ADDS, FORM, FLAGS)                                                  \
  "{ .reg .pred p; setp.ne.b32 p, %" #ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #COLUMNS "%" #FORM " {" \
  SUMS "}, " A ", %" #B ", p%" #FLAGS "; }"
// The eight numbers are those of the operands that follow the sums.
#define WGMMA(COLUMNS, SUMS, B, ADDS, FORM, FLAGS, A0, A1, A2, A3, ...)                                         \
  if constexpr (N == COLUMNS && SAME<A, u64>)                                                                   \
    asm volatile(WGMMA_WITH(COLUMNS, SUMS, "%" #A0, B, ADDS, FORM, FLAGS) : __VA_ARGS__                         \
                 : "l"(b), "r"(int(adds)), "C"(Form::types), "C"(Form::flags), "l"(a) : "memory");              \
  else if constexpr (N == COLUMNS)                                                                              \
    asm volatile(WGMMA_WITH(COLUMNS, SUMS, "{%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}", B, ADDS, FORM, FLAGS)       \
                 : __VA_ARGS__ : "l"(b), "r"(int(adds)), "C"(Form::types), "C"(Form::flags), "r"(a.at[0]),      \
                   "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]) : "memory")
#define EVERY_WGMMA(R) \
  WGMMA(16, SUMS_8, 8, 9, 10, 11, 12, 13, 14, 15, TIE_8(R, 0)); \
  WGMMA(32, SUMS_16, 16, 17, 18, 19, 20, 21, 22, 23, TIE_16(R, 0)); \
  WGMMA(48, SUMS_24, 24, 25, 26, 27, 28, 29, 30, 31, TIE_16(R, 0), TIE_8(R, 16)); \
  WGMMA(64, SUMS_32, 32, 33, 34, 35, 36, 37, 38, 39, TIE_32(R, 0)); \
  WGMMA(80, SUMS_40, 40, 41, 42, 43, 44, 45, 46, 47, TIE_32(R, 0), TIE_8(R, 32)); \
  WGMMA(96, SUMS_48, 48, 49, 50, 51, 52, 53, 54, 55, TIE_32(R, 0), TIE_16(R, 32)); \
  WGMMA(112, SUMS_56, 56, 57, 58, 59, 60, 61, 62, 63, TIE_32(R, 0), TIE_16(R, 32), TIE_8(R, 48)); \
  WGMMA(128, SUMS_64, 64, 65, 66, 67, 68, 69, 70, 71, TIE_64(R, 0)); \
  WGMMA(144, SUMS_72, 72, 73, 74, 75, 76, 77, 78, 79, TIE_64(R, 0), TIE_8(R, 64)); \
  WGMMA(160, SUMS_80, 80, 81, 82, 83, 84, 85, 86, 87, TIE_64(R, 0), TIE_16(R, 64)); \
  WGMMA(176, SUMS_88, 88, 89, 90, 91, 92, 93, 94, 95, TIE_64(R, 0), TIE_16(R, 64), TIE_8(R, 80)); \
  WGMMA(192, SUMS_96, 96, 97, 98, 99, 100, 101, 102, 103, TIE_64(R, 0), TIE_32(R, 64)); \
  WGMMA(208, SUMS_104, 104, 105, 106, 107, 108, 109, 110, 111, TIE_64(R, 0), TIE_32(R, 64), TIE_8(R, 96)); \
  WGMMA(224, SUMS_112, 112, 113, 114, 115, 116, 117, 118, 119, TIE_64(R, 0), TIE_32(R, 64), TIE_16(R, 96)); \
  WGMMA(240, SUMS_120, 120, 121, 122, 123, 124, 125, 126, 127, TIE_64(R, 0), TIE_32(R, 64), TIE_16(R, 96), TIE_8(R, 112)); \
  WGMMA(256, SUMS_128, 128, 129, 130, 131, 132, 133, 134, 135, TIE_64(R, 0), TIE_64(R, 64))

// Where wgmma finds an operand: in a stage whose lines run along k or across it, or in registers.
enum Operand { ALONG_K, ACROSS_K, IN_REGISTERS };

// The text of a wgmma after its n, and after its last register.
template <class A, class B, Operand A_LIES, Operand B_LIES> struct WgmmaForm;
#define FORM(A, B, TYPES, ...)                                                    \
  template <Operand A_LIES, Operand B_LIES> struct WgmmaForm<A, B, A_LIES, B_LIES> { \
    static constexpr char types[] = TYPES, flags[] = {__VA_ARGS__};               \
  }
#define WITH_LAYOUTS ',', '1', ',', '1', A_LIES == IN_REGISTERS ? ' ' : ',', "01 "[A_LIES], ',', '0' + B_LIES, 0
FORM(f16, f16, "k16.f32.f16.f16", WITH_LAYOUTS);
FORM(bf16, bf16, "k16.f32.bf16.bf16", WITH_LAYOUTS);
FORM(f32, f32, "k8.f32.tf32.tf32", ",1,1");
FORM(e4m3, e4m3, "k32.f32.e4m3.e4m3", ",1,1");
FORM(e4m3, e5m2, "k32.f32.e4m3.e5m2", ",1,1");
FORM(e5m2, e4m3, "k32.f32.e5m2.e4m3", ",1,1");
FORM(e5m2, e5m2, "k32.f32.e5m2.e5m2", ",1,1");
FORM(i8, i8, "k32.s32.s8.s8", " ");
#undef FORM

// wgmma: c = a b, plus c if it `adds`, for 64 x N outputs and 32 bytes along k. b is a matrix descriptor, and a is
// another, or the four registers of an mma's fragment.
template <class Form, u32 N, class A, class Sum>
DEVICE void wgmma(A a, u64 b, Sum* c, bool adds) {
  if constexpr (SAME<Sum, f32>) { EVERY_WGMMA("+f"); } else { EVERY_WGMMA("+r"); }
}
// clang-format on
