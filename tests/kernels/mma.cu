// mma and the matrix moves, on raw registers.
#include <stdint.h>

#define WORDS(shape_and_types, operands)                                      \
  asm volatile("mma.sync.aligned." shape_and_types " " operands ";"           \
               : "+r"(d.x), "+r"(d.y), "+r"(d.z), "+r"(d.w)                   \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y)); \
  *out = d, out += 32, d = c[threadIdx.x]
#define FULL "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}"
#define SHALLOW "{%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3}"
#define LOAD_OPERANDS                                                   \
  uint4 a = lhs[threadIdx.x], b = rhs[threadIdx.x], d = c[threadIdx.x]; \
  out += threadIdx.x

__global__ void integers(const uint4* lhs, const uint4* rhs, const uint4* c, uint4* out) {
  LOAD_OPERANDS;
  d.x += 0x7fffffff;
  WORDS("m16n8k32.row.col.satfinite.s32.s8.s8.s32", FULL);
  d.x += 0x7fffffff;
  WORDS("m16n8k32.row.col.s32.s8.s8.s32", FULL);
  WORDS("m16n8k32.row.col.satfinite.s32.u8.s8.s32", FULL);
  WORDS("m16n8k16.row.col.s32.s8.u8.s32", SHALLOW);
  WORDS("m8n8k16.row.col.satfinite.s32.u8.u8.s32", "{%0,%1}, {%4}, {%8}, {%0,%1}");
}

__global__ void narrow(const uint4* lhs, const uint4* rhs, const uint4* c, uint4* out) {
  LOAD_OPERANDS;
  WORDS("m16n8k64.row.col.s32.s4.u4.s32", FULL);
  WORDS("m16n8k32.row.col.s32.u4.s4.s32", SHALLOW);
  WORDS("m16n8k256.row.col.s32.b1.b1.s32.xor.popc", FULL);
  WORDS("m16n8k128.row.col.s32.b1.b1.s32.and.popc", SHALLOW);
  WORDS("m8n8k32.row.col.s32.s4.s4.s32", "{%0,%1}, {%4}, {%8}, {%0,%1}");
}

#define NEAR_THE_LIMITS d = {0x7fffffff - d.x % 64, 0x80000000 + d.y % 64, 0x7fffffff - d.z % 64, 0x80000000 + d.w % 64}

__global__ void narrow_saturating(const uint4* lhs, const uint4* rhs, const uint4* c, uint4* out) {
  LOAD_OPERANDS;
  NEAR_THE_LIMITS;
  WORDS("m16n8k64.row.col.satfinite.s32.s4.s4.s32", FULL);
  NEAR_THE_LIMITS;
  WORDS("m16n8k32.row.col.satfinite.s32.s4.s4.s32", SHALLOW);
  NEAR_THE_LIMITS;
  WORDS("m8n8k32.row.col.satfinite.s32.s4.s4.s32", "{%0,%1}, {%4}, {%8}, {%0,%1}");
}

__global__ void fp8(const uint4* lhs, const uint4* rhs, const uint4* c, uint4* out) {
  LOAD_OPERANDS;
  WORDS("m16n8k32.row.col.f32.e4m3.e4m3.f32", FULL);
  WORDS("m16n8k32.row.col.f32.e5m2.e4m3.f32", FULL);
  WORDS("m16n8k16.row.col.f32.e4m3.e5m2.f32", SHALLOW);
  WORDS("m16n8k32.row.col.f16.e4m3.e4m3.f16", "{%0,%1}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1}");
}

__global__ void tf32(const uint4* lhs, const uint4* rhs, const uint4* c, uint4* out) {
  LOAD_OPERANDS;
  WORDS("m16n8k8.row.col.f32.tf32.tf32.f32", FULL);
  WORDS("m16n8k4.row.col.f32.tf32.tf32.f32", SHALLOW);
}

__global__ void bf16(const uint4* lhs, const uint4* rhs, const uint4* c, uint4* out) {
  LOAD_OPERANDS;
  WORDS("m16n8k16.row.col.f32.bf16.bf16.f32", FULL);
  WORDS("m16n8k8.row.col.f32.bf16.bf16.f32", SHALLOW);
}

#define DOUBLES(shape, operands)                                                                                    \
  asm volatile("mma.sync.aligned." shape ".row.col.f64.f64.f64.f64 " operands ";"                                   \
               : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])                                                     \
               : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(a[4]), "d"(a[5]), "d"(a[6]), "d"(a[7]), "d"(b[0]), \
                 "d"(b[1]), "d"(b[2]), "d"(b[3]))

__global__ void f64(const double* a, const double* b, double* d) {
  a += 8 * threadIdx.x, b += 4 * threadIdx.x, d += 4 * threadIdx.x;
  DOUBLES("m8n8k4", "{%0,%1}, {%4}, {%12}, {%0,%1}");
  DOUBLES("m16n8k4", "{%0,%1,%2,%3}, {%4,%5}, {%12}, {%0,%1,%2,%3}");
  DOUBLES("m16n8k8", "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%12,%13}, {%0,%1,%2,%3}");
  DOUBLES("m16n8k16", "{%0,%1,%2,%3}, {%4,%5,%6,%7,%8,%9,%10,%11}, {%12,%13,%14,%15}, {%0,%1,%2,%3}");
}

__global__ void moves(const uint4* in, uint4* out) {
  __shared__ uint4 rows[32];
  uint4 v = in[threadIdx.x];
  uint32_t row = __cvta_generic_to_shared(&rows[threadIdx.x * 5 % 32]);
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
  __syncwarp();
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(v.x));
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.b16 {%0,%1}, [%2];"
               : "=r"(v.y), "=r"(v.z)
               : "l"(&rows[31 - threadIdx.x])
               : "memory");
  __syncwarp();
  asm volatile("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%0], {%1};" ::"r"(row), "r"(v.x) : "memory");
  __syncwarp();
  out[threadIdx.x] = v;
  out[32 + threadIdx.x] = rows[threadIdx.x];
}
