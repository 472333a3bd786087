// What the ptx backend is timed on.
constexpr int TILE = 16;

extern "C" __global__ void tiled_matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float left[TILE][TILE], right[TILE][TILE];
  const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
  float sum = 0;
  for (int base = 0; base < n; base += TILE) {
    left[y][x] = a[row * n + base + x];
    right[y][x] = b[(base + y) * n + column];
    __syncthreads();
    for (int k = 0; k < TILE; ++k) sum = fmaf(left[y][k], right[k][x], sum);
    __syncthreads();
  }
  c[row * n + column] = sum;
}

extern "C" __global__ void scale_and_add(const float* x, float* y, float factor, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += factor * x[i];
}

extern "C" __global__ void lane_fma(const float* x, float* out, int rounds) {
  const float a = x[threadIdx.x], b = x[threadIdx.x + 128];
  float sum = 0;
#pragma unroll 64
  for (int i = 0; i < rounds; ++i) sum = fmaf(sum, a, b);
  out[threadIdx.x] = sum;
}

#define SUMS(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ALL_SUMS(d) SUMS(d, 0), SUMS(d, 4), SUMS(d, 8), SUMS(d, 12), SUMS(d, 16), SUMS(d, 20), SUMS(d, 24), SUMS(d, 28)

// Each round is 64 x 64 x 16 multiply-adds, on one unswizzled bf16 tile as both operands.
extern "C" __global__ void warpgroup_mma(const uint4* x, float* out, int rounds) {
#if __CUDA_ARCH__ == 900
  __shared__ __align__(128) uint4 tile[128];
  tile[threadIdx.x] = x[threadIdx.x];
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  const unsigned long long descriptor = __cvta_generic_to_shared(tile) >> 4 | 8ull << 16 | 16ull << 32;
  float d[32] = {};
  for (int i = 0; i < rounds; ++i)
    asm volatile(
        "wgmma.fence.sync.aligned;\n"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, %32, %32, 1, 1, 1, 0, 0;\n"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        : ALL_SUMS(d)
        : "l"(descriptor)
        : "memory");
  for (int i = 0; i < 32; ++i) out[i * 128 + threadIdx.x] = d[i];
#endif
}

extern "C" __global__ void tensor_memory_mma(const uint4* x, int rounds) {
#if __CUDA_ARCH__ == 1000
  __shared__ __align__(128) uint4 tile[256];
  __shared__ unsigned start;
  tile[threadIdx.x] = tile[128 + threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  if (threadIdx.x >= 32) return;
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.b32 [%0], 64;" ::"l"(&start) : "memory");
  const unsigned long long descriptor = __cvta_generic_to_shared(tile) >> 4 | 8ull << 16 | 16ull << 32 | 1ull << 46;
  const unsigned bf16_128_by_64 = 1 << 4 | 1 << 7 | 1 << 10 | 64 / 8 << 17 | 128 / 16 << 24;
  for (int i = 0; i < rounds && threadIdx.x == 0; ++i)
    asm volatile("tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %1, %2, 1;" ::"r"(start), "l"(descriptor),
                 "r"(bf16_128_by_64));
  __syncwarp();
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 64;" ::"r"(start));
#endif
}
