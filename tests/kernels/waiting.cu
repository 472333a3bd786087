// Threads that wait for each other: libcu++'s primitives, and hand-made ones.
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_pipeline.h>

#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/latch>
#include <cuda/pipeline>
#include <cuda/semaphore>

template <class T>
using Atomic = cuda::atomic_ref<T, cuda::thread_scope_device>;

__global__ void ticket_lock(unsigned* tickets, long long* total, const int* in) {
  unsigned ticket = Atomic<unsigned>(tickets[0]).fetch_add(1, cuda::memory_order_relaxed);
  while (Atomic<unsigned>(tickets[1]).load(cuda::memory_order_acquire) != ticket) __nanosleep(20);
  *total += in[blockIdx.x * blockDim.x + threadIdx.x];
  Atomic<unsigned>(tickets[1]).store(ticket + 1, cuda::memory_order_release);
}

__global__ void odd_atomics(const float* in, float* largest, unsigned short* narrow, unsigned long long* wide) {
  float value = in[blockIdx.x * blockDim.x + threadIdx.x];
  Atomic<float>(*largest).fetch_max(value);
  Atomic<unsigned short>(narrow[threadIdx.x % 4]).fetch_add(threadIdx.x);
  Atomic<unsigned long long>(wide[0]).fetch_xor(__double_as_longlong(value));
  atomicMin_system(wide + 1, __float_as_uint(value));
}

// One thread adds to each place, so the order is fixed.
__global__ void packed_atomics(const float4* in, float4* quads, __nv_bfloat162* pairs, half* singles) {
  __shared__ float4 staged[32];
  __pipeline_memcpy_async(staged + threadIdx.x, in + threadIdx.x, 16, 4);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  float4 x = staged[threadIdx.x], old = atomicAdd(quads + threadIdx.x, x);
  atomicAdd(pairs + threadIdx.x, __floats2bfloat162_rn(x.x, old.w));
  atomicAdd(singles + threadIdx.x, half(old.y));
}

// A single-pass scan. A tile's state has a flag in its upper half: 1 for its own sum, 2 for its whole prefix.
__global__ void look_back(const unsigned* in, unsigned* out, unsigned long long* states, unsigned* next) {
  unsigned tile = __shfl_sync(~0u, threadIdx.x ? 0 : atomicAdd(next, 1), 0), sum = in[32 * tile + threadIdx.x];
  for (int step = 1; step < 32; step *= 2) sum += __shfl_up_sync(~0u, sum, step) * (threadIdx.x >= step);
  unsigned before = 0;
  if (threadIdx.x == 31) {
    Atomic<unsigned long long>(states[tile]).store(1ull << 32 | sum);
    unsigned long long state = 0;
    for (int other = tile - 1; other >= 0 && state >> 32 != 2; other--) {
      while (!(state = Atomic<unsigned long long>(states[other]).load()));
      before += unsigned(state);
    }
    Atomic<unsigned long long>(states[tile]).store(2ull << 32 | before + sum);
  }
  out[32 * tile + threadIdx.x] = sum + __shfl_sync(~0u, before, 31);
}

// Warp 0 feeds warps 1 and 2.
__global__ void named_barriers(const int* in, int* out, int* counts) {
  __shared__ int slot[32];
  int sum = 0;
  for (int round = 0; round < 5; round++) {
    if (threadIdx.x < 32) {
      slot[threadIdx.x] = in[32 * round + threadIdx.x];
      asm volatile("bar.arrive 1, 96; bar.sync 2, 96;" ::: "memory");
    } else {
      asm volatile("bar.sync 1, 96;" ::: "memory");
      sum += slot[threadIdx.x % 32];
      asm volatile("bar.arrive 2, 96;" ::: "memory");
    }
  }
  out[threadIdx.x] = sum;
  counts[threadIdx.x] = 4 * __syncthreads_count(sum > 0) + 2 * !!__syncthreads_or(sum < 0) + !!__syncthreads_and(sum);
}

__global__ void barrier_copies(const int* in, int* out) {
  alignas(16) __shared__ int aligned[64], loose[64];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  auto block = cooperative_groups::this_thread_block();
  if (threadIdx.x == 0) init(&barrier, block.size()), cuda::ptx::fence_proxy_async();
  block.sync();
  for (int round = 0; round < 3; round++) {
    cuda::memcpy_async(block, aligned, in + 64 * round, cuda::aligned_size_t<16>(sizeof aligned), barrier);
    cuda::memcpy_async(block, loose, in + 64 * round + 1, sizeof loose, barrier);
    barrier.arrive_and_wait();
    out[threadIdx.x] += aligned[63 - threadIdx.x] - 2 * loose[63 - threadIdx.x];
    barrier.wait(barrier.arrive());
  }
}

__global__ void two_stage_pipeline(const float* in, float* out, int batches) {
  __shared__ float stages[2][64];
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  auto block = cooperative_groups::this_thread_block();
  auto pipeline = cuda::make_pipeline(block, &state);
  float sum = 0;
  for (int used = 0, fetched = 0; used < batches; used++) {
    for (; fetched < batches && fetched < used + 2; fetched++) {
      pipeline.producer_acquire();
      cuda::memcpy_async(block, stages[fetched % 2], in + 64 * fetched, sizeof stages[0], pipeline);
      pipeline.producer_commit();
    }
    pipeline.consumer_wait();
    sum += stages[used % 2][63 - threadIdx.x];
    pipeline.consumer_release();
  }
  out[threadIdx.x] = sum;
}

// These wait with a backoff that reads the clock.
__global__ void semaphore_and_latch(const int* in, int* out) {
  __shared__ cuda::binary_semaphore<cuda::thread_scope_block> lock;
  using Latch = cuda::latch<cuda::thread_scope_block>;
  alignas(Latch) __shared__ char done[sizeof(Latch)];
  __shared__ int total;
  if (threadIdx.x == 0) new (&lock) decltype(lock)(1), new (done) Latch(blockDim.x), total = 0;
  __syncthreads();
  lock.acquire();
  total += in[threadIdx.x];
  lock.release();
  reinterpret_cast<Latch*>(done)->arrive_and_wait();
  out[threadIdx.x] = total;
}
