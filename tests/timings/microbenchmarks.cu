// Microbenchmarks. Each kernel takes an input, a sink that keeps its results alive, and a place for block 0's cycles.
#include "tensor_cores.cuh"

__device__ inline int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Runs `body`, which returns a word that depends on all of its work.
template <typename Body>
__device__ void timed(unsigned* sink, long long* cycles, Body body) {
  __syncthreads();
  long long start = clock64();
  __syncthreads();  // Otherwise busy warps can starve warp 0 before it reads the clock.
  sink[thread_index()] = body();
  __syncthreads();
  if (thread_index() == 0) *cycles = clock64() - start;
}

template <int = 0>
__global__ void empty(long long* cycles) {}

enum Operation { FMA_F32, FMA_F16X2, FMA_F64, MULTIPLY, LOGIC, SPECIAL, TO_INTEGER, TO_F16X2, SHUFFLE };

template <Operation OP>
__device__ void apply(unsigned& x, unsigned y) {
  if (OP == FMA_F32) asm volatile("fma.rn.f32 %0, %0, %1, %1;" : "+r"(x) : "r"(y));
  if (OP == FMA_F16X2) asm volatile("fma.rn.f16x2 %0, %0, %1, %1;" : "+r"(x) : "r"(y));
  if (OP == MULTIPLY) asm volatile("mad.lo.u32 %0, %0, %0, %1;" : "+r"(x) : "r"(y));
  if (OP == LOGIC) asm volatile("shf.l.wrap.b32 %0, %0, %1, %0;" : "+r"(x) : "r"(y));
  if (OP == SPECIAL) asm volatile("rsqrt.approx.ftz.f32 %0, %0;" : "+r"(x));
  if (OP == TO_INTEGER) asm volatile("cvt.rzi.s32.f32 %0, %0;" : "+r"(x));
  if (OP == TO_F16X2) asm volatile("cvt.rn.f16x2.f32 %0, %0, %1;" : "+r"(x) : "r"(y));
  if (OP == SHUFFLE) asm volatile("shfl.sync.bfly.b32 %0, %0, 1, 31, -1;" : "+r"(x));
}

// Each step has 128 operations in CHAINS dependent chains. One chain gives the latency, and many give the rate.
template <Operation OP, int CHAINS>
__global__ void pipe(const float* x, unsigned* sink, long long* cycles, int steps) {
  unsigned words[CHAINS], word = __float_as_uint(x[threadIdx.x]);
  double doubles[CHAINS], factor = x[threadIdx.x];
  for (int j = 0; j < CHAINS; ++j) words[j] = word + j, doubles[j] = factor + j;
  timed(sink, cycles, [&] {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int i = 0; i < 128; ++i) {
        if (OP == FMA_F64) doubles[i % CHAINS] = fma(doubles[i % CHAINS], factor, factor);
        apply<OP>(words[i % CHAINS], word);
      }
    }
    unsigned all = 0;
    for (int j = 0; j < CHAINS; ++j) all ^= OP == FMA_F64 ? __double2hiint(doubles[j]) : words[j];
    return all;
  });
}

// Visits `lines` cache lines in a scattered order. The array holds zeros, and each address waits for the last load.
template <bool SHARED>
__global__ void chase(const unsigned* zeros, unsigned* sink, long long* cycles, int steps, int lines) {
  __shared__ unsigned staged[32];
  if (SHARED) staged[0] = zeros[0];
  timed(sink, cycles, [&] {
    unsigned offset = 0;
#pragma unroll 8
    for (int step = 0; step < steps; ++step) {
      const unsigned* line = SHARED ? staged : zeros + (step * 1237 & (lines - 1)) * 32;
      if (!SHARED) asm("" : "+l"(line));  // This keeps the line's address off the dependent chain.
      offset = SHARED ? line[offset] : __ldca(line + offset);
    }
    return offset;
  });
}

enum Access { READ, WRITE, COPY };

// Makes `passes` passes over n vectors of 16 bytes, bypassing L1. A copy moves the first half to the second.
template <Access ACCESS>
__global__ void stream(unsigned* x, unsigned* sink, long long* cycles, int n, int passes) {
  uint4* vectors = reinterpret_cast<uint4*>(x);
  int count = ACCESS == COPY ? n / 2 : n;
  timed(sink, cycles, [&] {
    unsigned all = 0;
    for (int pass = 0; pass < passes; ++pass) {
      for (int first = blockIdx.x * blockDim.x * 4 + threadIdx.x; first < count; first += gridDim.x * blockDim.x * 4) {
        uint4 loaded[4];
        for (int j = 0; j < 4; ++j) {
          unsigned noise = (first + j + pass) * 2654435761u;
          loaded[j] =
              ACCESS == WRITE ? uint4{noise, ~noise, 3 * noise, 5 * noise} : __ldcg(vectors + first + j * blockDim.x);
        }
        for (int j = 0; j < 4; ++j) {
          if (ACCESS == READ) all ^= loaded[j].x ^ loaded[j].y ^ loaded[j].z ^ loaded[j].w;
          if (ACCESS != READ) __stcg(vectors + n - count + first + j * blockDim.x, loaded[j]);
        }
      }
    }
    return all;
  });
}

// Each step has 16 loads of a word from shared memory or L1, with neighbouring lanes STRIDE words apart.
template <bool SHARED, int STRIDE>
__global__ void reload(const unsigned* x, unsigned* sink, long long* cycles, int steps) {
  __shared__ unsigned staged[4096];
  for (int i = threadIdx.x; SHARED && i < 4096; i += blockDim.x) staged[i] = x[i];
  timed(sink, cycles, [&] {
    unsigned all = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const unsigned* first = (SHARED ? staged : x) + threadIdx.x % 32 * STRIDE + (step & 31) * 32;
      for (int j = 0; j < 16; ++j) all ^= first[128 * j];
    }
    return all;
  });
}

template <int = 0>
__global__ void barriers(const float* x, unsigned* sink, long long* cycles, int steps) {
  timed(sink, cycles, [&] {
#pragma unroll 16
    for (int step = 0; step < steps; ++step) __syncthreads();
    return 0;
  });
}

// Adds to the word `thread * stride & mask` in each step. The value differs between lanes, so no adds are merged.
template <typename T, bool SHARED>
__global__ void atomics(T* x, unsigned* sink, long long* cycles, int steps, int stride, int mask) {
  __shared__ T staged[1024];
  if (SHARED) staged[threadIdx.x] = 0;
  timed(sink, cycles, [&] {
    T* target = (SHARED ? staged : x) + (thread_index() * stride & mask);
    for (int step = 0; step < steps; ++step) atomicAdd(target, T(threadIdx.x + step));
    __syncthreads();
    return SHARED ? unsigned(staged[threadIdx.x]) : 0;
  });
}

// Makes two finite f16 values with random signs and fractions, since the power drawn depends on the data.
__device__ inline unsigned random_halves(unsigned bits) { return bits * 2654435761u & 0x87ff87ff | 0x38003800; }

// Each step has 16 mma.m16n8k16 in CHAINS dependent chains.
template <int CHAINS>
__global__ void mma_loop(const unsigned* x, unsigned* sink, long long* cycles, int steps) {
  unsigned a[4], b[2 * CHAINS];
  for (int i = 0; i < 4; ++i) a[i] = random_halves(x[threadIdx.x + 1024 * i]);
  for (int i = 0; i < 2 * CHAINS; ++i) b[i] = random_halves(a[i % 4] + i);
  timed(sink, cycles, [&] {
    float sums[CHAINS][4] = {}, all = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int i = 0; i < 16; ++i) mma(sums[i % CHAINS], a, b[i % CHAINS], b[i % CHAINS + CHAINS]);
    }
    for (int j = 0; j < CHAINS; ++j) all += sums[j][0] + sums[j][1] + sums[j][2] + sums[j][3];
    return __float_as_uint(all);
  });
}

// Each step has BATCH wgmma.m64n128k16 on shared operands, and then waits for them.
template <int BATCH>
__global__ void wgmma_loop(const unsigned* x, unsigned* sink, long long* cycles, int steps) {
  __shared__ __align__(1024) unsigned tiles[(64 + 128) * 32];
  for (int i = threadIdx.x; i < (64 + 128) * 32; i += blockDim.x) tiles[i] = random_halves(x[i]);
  fence_proxy_async();
  timed(sink, cycles, [&] {
    unsigned long long a = matrix_descriptor(tiles), b = matrix_descriptor(tiles + 64 * 32);
    float sums[64] = {}, all = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) wgmma(sums, a + i % 4 * 2, b + i % 4 * 2);
      wgmma_commit();
      wgmma_wait(sums);
    }
    for (float sum : sums) all += sum;
    return __float_as_uint(all);
  });
}
