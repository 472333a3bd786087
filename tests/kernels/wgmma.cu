// A 64 by 64 product of matrices with 64 rows of 128 bytes. Blocks 0 to 3 swizzle by 0, 32, 64 and 128 bytes.
#include <stdint.h>

enum Form { f16_transposed, bf16_registers, f16_sums, tf32, tf32_registers, fp8, fp8_registers, fp8_f16_sums, s8 };

#define EIGHT(i)                                                                                              \
  "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), \
      "+r"(d[i + 7])
#define HALF "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define ALL "{" HALF ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}"
#define SHARED ", %32, %33, p"
#define REGISTERS ", {%34,%35,%36,%37}, %33, p"
#define WGMMA(form, text)                                                                                 \
  if constexpr (FORM == form)                                                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %38, 0; wgmma.mma_async.sync.aligned.m64n64" text "; }"    \
               : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)                                                 \
               : "l"(describe(tiles[0], span, step, FORM == f16_transposed)),                             \
                 "l"(describe(tiles[1], span, step, FORM <= bf16_registers)), "r"(held[0]), "r"(held[1]), \
                 "r"(held[2]), "r"(held[3]), "r"(step)                                                    \
               : "memory")

__device__ int place(int row, int byte, int span) { return (byte / span * 64 + row) * span + byte % span; }

__device__ uint64_t describe(const void* tile, int span, int step, bool transposed) {
  uint64_t start =
      __cvta_generic_to_shared(tile) + (transposed ? place(16 * step, 0, span) : place(0, 32 * step, span));
  bool swapped = transposed && span == 16;
  uint64_t leading = (swapped ? 8 : 64) * span, stride = (swapped ? 64 : 8) * span, mode = (4 - blockIdx.x) % 4;
  return (start & 0x3FFFF) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62;
}

template <Form FORM>
__global__ void __launch_bounds__(128) product(const void* lhs, const void* rhs, void* out) {
  const uint32_t *a = (const uint32_t*)lhs, *b = (const uint32_t*)rhs;
  __shared__ alignas(1024) uint32_t tiles[2][2048];
  int span = 16 << blockIdx.x, row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4;
  for (int i = threadIdx.x; i < 2048; i += 128) {
    int at = place(i / 32, i % 32 * 4, span);
    at ^= (at >> 7 & span / 16 - 1) << 4;
    tiles[0][at / 4] = a[i], tiles[1][at / 4] = b[i];
  }
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  uint32_t d[32] = {};
  for (int step = 0; step < 4; step++) {
    uint32_t held[4];
    for (int i = 0; i < 4; i++) held[i] = a[(row + i % 2 * 8) * 32 + 8 * step + i / 2 * 4 + column];
    asm volatile("wgmma.fence.sync.aligned;" : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)::"memory");
    WGMMA(f16_transposed, "k16.f32.f16.f16 " ALL SHARED ", 1, -1, 1, 1");
    WGMMA(bf16_registers, "k16.f32.bf16.bf16 " ALL REGISTERS ", -1, 1, 1");
    WGMMA(f16_sums, "k16.f16.f16.f16 {" HALF "}" SHARED ", 1, 1, 0, 0");
    WGMMA(tf32, "k8.f32.tf32.tf32 " ALL SHARED ", -1, -1");
    WGMMA(tf32_registers, "k8.f32.tf32.tf32 " ALL REGISTERS ", 1, 1");
    WGMMA(fp8, "k32.f32.e4m3.e5m2 " ALL SHARED ", 1, -1");
    WGMMA(fp8_registers, "k32.f32.e4m3.e4m3 " ALL REGISTERS ", 1, 1");
    WGMMA(fp8_f16_sums, "k32.f16.e5m2.e4m3 {" HALF "}" SHARED ", 1, 1");
    WGMMA(s8, "k32.s32.s8.u8 " ALL SHARED);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned 0;" : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)::"memory");
  }
  for (int i = 0; i < 32; i++)
    static_cast<uint32_t*>(out)[(blockIdx.x * 64 + row + i / 2 % 2 * 8) * 64 + i / 4 * 8 + 2 * column + i % 2] = d[i];
}
