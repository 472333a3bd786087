// The microbenchmarks of `workbench calibrate`. Each kernel takes an input, a sink that keeps its results alive, and a
// place for block 0's cycles.
#include "../gpu/kernels/hopper.cuh"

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
__global__ void empty(const unsigned* x, unsigned* sink, long long* cycles) {}

// Keeps its block on the SM for `length` cycles.
template <int = 0>
__global__ void linger(const unsigned* x, unsigned* sink, long long* cycles, int length) {
  long long start = clock64(), spent;
  do spent = clock64() - start;
  while (spent < length);
  if (thread_index() == 0) *cycles = spent;
}

enum Operation { FMA_F32, FMA_F64, MULTIPLY, SPECIAL };

template <Operation OP>
__device__ void apply(unsigned& x, unsigned y) {
  if (OP == FMA_F32) asm volatile("fma.rn.f32 %0, %0, %1, %1;" : "+r"(x) : "r"(y));
  if (OP == MULTIPLY) asm volatile("mad.lo.u32 %0, %0, %0, %1;" : "+r"(x) : "r"(y));
  if (OP == SPECIAL) asm volatile("rsqrt.approx.ftz.f32 %0, %0;" : "+r"(x));
}

// Each step has 128 operations in CHAINS dependent chains. One chain gives the latency, and many give the rate.
template <Operation OP, int CHAINS>
__global__ void pipe(const unsigned* x, unsigned* sink, long long* cycles, int steps) {
  unsigned words[CHAINS], word = x[threadIdx.x];
  double doubles[CHAINS], factor = __uint_as_float(word);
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

// Adds to the word `thread & mask` in each step. The value differs between lanes, so no adds are merged.
template <int = 0>
__global__ void atomics(int* x, unsigned* sink, long long* cycles, int steps, int mask) {
  timed(sink, cycles, [&] {
    for (int step = 0; step < steps; ++step) atomicAdd(x + (thread_index() & mask), threadIdx.x + step);
    return 0;
  });
}

// Makes two finite f16 values with random signs and fractions, since the power drawn depends on the data.
__device__ inline unsigned random_halves(unsigned bits) { return bits * 2654435761u & 0x87ff87ff | 0x38003800; }

// Each step has 16 mma.m16n8k16 in CHAINS dependent chains.
template <int CHAINS>
__global__ void mma_loop(const unsigned* x, unsigned* sink, long long* cycles, int steps) {
  unsigned a[4], b[CHAINS][2];
  for (int i = 0; i < 4; ++i) a[i] = random_halves(x[threadIdx.x + 1024 * i]);
  for (int i = 0; i < 2 * CHAINS; ++i) b[i % CHAINS][i / CHAINS] = random_halves(a[i % 4] + i);
  timed(sink, cycles, [&] {
    float sums[CHAINS][4] = {}, all = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int i = 0; i < 16; ++i) mma<f16>(a, b[i % CHAINS], sums[i % CHAINS]);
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
    // Both operands are K-major with the 128-byte swizzle, so their groups of 8 rows are 1,024 bytes apart.
    u64 a = shared_address(tiles) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62, b = a + 64 * 8;
    float sums[64] = {}, all = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      begin_products();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        wgmma<WgmmaForm<f16, f16, ALONG_K, ALONG_K>, 128>(a + i % 4 * 2, b + i % 4 * 2, sums, true);
      }
      finish_products<64>(sums);
    }
    for (float sum : sums) all += sum;
    return __float_as_uint(all);
  });
}
