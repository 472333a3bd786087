// Each kernel is correct, unless BUG is set. A report must then name the lines that end in "// !".
#include <cooperative_groups.h>
#include <cuda_fp16.h>

#include <cub/cub.cuh>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/ptx>

namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;

#define KERNEL(name)   \
  template <bool BUG>  \
  __global__ void name(const int* x, int* y, int* zeros)
#define T int(threadIdx.x)
#define B int(blockIdx.x)

__device__ unsigned smem(const void* p) { return __cvta_generic_to_shared(p); }
__device__ void await(uint64_t* barrier, int parity) { while (!ptx::mbarrier_try_wait_parity(barrier, parity)); }
__device__ void expect(uint64_t* barrier, int bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier, bytes);
}
__device__ void meet(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

// Barriers.

KERNEL(same_value) {
  __shared__ int size;
  size = BUG ? T : x[0];  // !
  asm volatile("" ::"l"(&size) : "memory");
  y[T] = size;
}

KERNEL(found_flag) {
  __shared__ int found;
  if (T == 0) found = 0;
  __syncthreads();
  if (T % 64 < 2) found = 1;  // !
  if (!BUG) __syncthreads();
  y[T] = found;  // !
}

KERNEL(early_exit) {
  __shared__ int tile[128];
  if (!BUG) tile[T] = x[T];
  if (T >= 40) return;
  __syncthreads();
  y[T] = tile[127 - T];  // !
}

KERNEL(barriers_apart) {
  __shared__ int tile[128];
  if (T < (BUG ? 48 : 64)) {
    tile[T] = x[T];
    __syncthreads();  // !
    y[T] = tile[127 - T];
  } else {
    zeros[T] = tile[T] = 3;
    __syncthreads();  // !
    zeros[T] = tile[127 - T];
  }
}

KERNEL(middle_reader) {
  __shared__ int value;
  if (T == 0) value = x[0];
  __syncthreads();
  y[T] = value;  // !
  if (!BUG || T / 32 != 2) meet(1, BUG ? 96 : 128);
  if (T == 0) value = -1;  // !
  __syncthreads();
  zeros[T] = value;
}

KERNEL(arrive_then_write) {
  __shared__ volatile int tile[64];
  if (T < 64) {
    if (!BUG) tile[T] = x[T];
    asm volatile("bar.arrive 1, 128;" ::: "memory");
    if (BUG) tile[T] = x[T];  // !
  } else {
    meet(1, 128);
    y[T] = tile[T - 64];  // !
  }
}

KERNEL(half_warps) {
  __shared__ int tile[128];
  tile[T] = x[T];  // !
  __syncwarp(0xFFFFu << (T & 16));
  y[T] = tile[T ^ (BUG ? 16 : 15)];  // !
}

KERNEL(narrow_neighbours) {
  __shared__ __align__(16) char bytes[128];
  bytes[T] = x[T];  // !
  if (!BUG) __syncthreads();
  if (T == 127) y[0] = *(int*)(bytes + 124);  // !
}

KERNEL(bytes_in_place) {
  char* bytes = (char*)zeros;
  char value = bytes[B * 128 + T + 1 - (!BUG)] + 1;  // !
  bytes[B * 128 + T] = value + T;  // !
}

KERNEL(remote_shared) {
  __shared__ int tile[128];
  auto cluster = cg::this_cluster();
  cluster.sync();
  tile[T] = x[T] + B;  // !
  BUG ? __syncthreads() : cluster.sync();
  y[B * 128 + T] = cluster.map_shared_rank(tile, cluster.block_rank() ^ 1)[T];  // !
  cluster.sync();
}

KERNEL(owner_exits) {
  __shared__ int tile[128];
  auto cluster = cg::this_cluster();
  tile[T] = x[T] + B;
  cluster.sync();
  y[B * 128 + T] = cluster.map_shared_rank(tile, cluster.block_rank() ^ 1)[T];  // !
  if (!BUG) cluster.sync();
}

// Atomics, flags and locks.

KERNEL(zeroed_counter) {
  __shared__ int count;
  if (T == 0) count = 0;  // !
  if (!BUG) __syncthreads();
  if (T % 32 == 0) atomicAdd(&count, x[T]);  // !
  __syncthreads();
  y[T] = count;
}

KERNEL(counter_read_early) {
  if (T == 0) atomicAdd(zeros, x[B]);  // !
  if (BUG && B == gridDim.x - 1 && T == 0) y[0] = zeros[0];  // !
}

KERNEL(last_block) {
  __shared__ bool last;
  y[B * 128 + T] = x[T] + B;  // !
  BUG ? __threadfence_block() : __threadfence();
  __syncthreads();
  if (T == 0) last = atomicInc((unsigned*)zeros, 1 << 30) == gridDim.x - 1;
  __syncthreads();
  if (!last) return;
  int sum = 0;
  for (int block = 0; block < gridDim.x; ++block) sum += y[block * 128 + 127 - T];  // !
  zeros[1 + T] = sum;
  if (T == 0) zeros[0] = 0;
}

KERNEL(float_ticket) {
  __shared__ bool last;
  y[B * 128 + T] = x[T];  // !
  if (!BUG) __threadfence();
  __syncthreads();
  if (T == 0) last = atomicAdd((float*)zeros, 1.f) == gridDim.x - 1;
  __syncthreads();
  if (last) zeros[1 + T] = y[T] + y[128 + T];  // !
}

KERNEL(spin_lock) {
  int* lock = zeros + (BUG ? B % 2 : 0);
  if (T % 48) return;
  while (atomicCAS(lock, 0, 1));
  __threadfence();
  zeros[2] += x[T];  // !
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL(shared_lock) {
  __shared__ int lock, total;
  if (T == 0) lock = total = 0;
  __syncthreads();
  while (atomicCAS(&lock, 0, 1));
  total = total * 3 + x[T];  // !
  if (!BUG) __threadfence_block();
  atomicExch(&lock, 0);
  __syncthreads();
  y[T] = total;
}

KERNEL(volatile_flag) {
  __shared__ volatile int ready;
  __shared__ int message;
  if (T == 0) ready = 0;
  __syncthreads();
  if (T == 127) {
    message = x[5];  // !
    if (!BUG) __threadfence_block();
    ready = 1;
  } else if (T % 16 == 0) {
    while (!ready) __nanosleep(20);
    y[T] = *(volatile int*)&message;  // !
  }
}

// Each block waits for the one before, and so for all before that.
KERNEL(chain_of_blocks) {
  using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;
  if (T == 0 && B > 0 && !(BUG && B == 2))
    while (!Flag(zeros[B - 1]).load(cuda::memory_order_acquire));
  __syncthreads();
  int first = B > 2 ? y[T] : 0;  // !
  y[B * 128 + T] = x[T] + first;  // !
  __syncthreads();
  if (T == 0) Flag(zeros[B]).store(1, cuda::memory_order_release);
}

KERNEL(swap_loop) {
  int seen = zeros[0], assumed;  // !
  if (BUG) atomicExch(zeros, max(seen, x[T]));  // !
  if (!BUG) do seen = atomicCAS(zeros, assumed = seen, max(seen, x[T]));
    while (seen != assumed);
}

KERNEL(grid_wide) {
  y[B * 128 + T] = x[T] + B;  // !
  BUG ? __syncthreads() : cg::this_grid().sync();
  zeros[B * 128 + T] = y[(B + 1) % gridDim.x * 128 + 127 - T];  // !
}

// Asynchronous work.

KERNEL(own_copy) {
  __shared__ int tile[128];
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem(tile + T)), "l"(x + T) : "memory");  // !
  if (!BUG) asm volatile("cp.async.wait_all;" ::: "memory");
  y[T] = tile[T];  // !
}

KERNEL(same_copy_twice) {
  __shared__ int tile[32];
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem(tile + T % 32)), "l"(x + T % (BUG ? 64 : 32)));  // !
  if (B) __syncthreads();
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  y[B * 128 + T] = tile[31 - T % 32];
}

KERNEL(copies_on_an_mbarrier) {
  __shared__ int tile[128];
  __shared__ uint64_t full;
  if (T == 0) ptx::mbarrier_init(&full, 128);
  __syncthreads();
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem(tile + T)), "l"(x + T) : "memory");  // !
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(smem(&full)) : "memory");
  BUG ? __syncthreads() : await(&full, 0);
  y[T] = tile[127 - T];  // !
}

KERNEL(mbarrier_unannounced) {
  __shared__ uint64_t barrier;
  if (T == 0) ptx::mbarrier_init(&barrier, 128), atomicExch(zeros, 1);  // !
  while (!atomicOr(zeros, 0));
  BUG ? __syncwarp() : __syncthreads();
  ptx::mbarrier_arrive(&barrier);  // !
  await(&barrier, 0);
}

// One warp fetches, and three use what it has fetched.
template <bool SKIPS_FULL, bool SKIPS_EMPTY>
__device__ void pipeline(const int* x, int* y) {
  __shared__ alignas(16) int stages[2][96];
  __shared__ uint64_t full[2], empty[2];
  if (T < 2) ptx::mbarrier_init(full + T, 1), ptx::mbarrier_init(empty + T, SKIPS_EMPTY ? 2 : 3);
  __syncthreads();
  int sum = 0;
  for (int i = 0; i < (SKIPS_EMPTY ? 3 : 8); ++i) {
    int stage = i % 2, phase = i / 2 % 2;
    if (T == 0) {
      await(empty + stage, phase ^ 1);
      expect(full + stage, sizeof stages[0]);
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, stages[stage], x + 4 * i, 384, full + stage);  // copy
    } else if (T >= 32) {
      if (!SKIPS_FULL || i != 5) await(full + stage, phase);
      sum += stages[stage][127 - T];  // use
      __syncwarp();
      if (T % 32 == 0 && !(SKIPS_EMPTY && T == 64)) ptx::mbarrier_arrive(empty + stage);
    }
  }
  y[T] = sum;
}

KERNEL(full_wait) {
  pipeline<BUG, false>(x, y);  // !
}

KERNEL(empty_count) {
  pipeline<false, BUG>(x, y);  // !
}

KERNEL(bulk_store) {
  __shared__ alignas(16) int tile[128];
  for (int i = 0; i < 2; ++i) {
    tile[T] = x[T] + i;  // !
    ptx::fence_proxy_async();
    __syncthreads();
    if (T == 0) {
      ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, y + 128 * i, tile, sizeof tile);  // !
      ptx::cp_async_bulk_commit_group();
      if (!BUG && i == 0) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    }
    __syncthreads();
  }
}

#define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define WGMMA(tile)                                                                                              \
  asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, " \
               "%4, 1, 1, 1, 0, 0; wgmma.commit_group.sync.aligned;"                                             \
               : SUMS : "l"(smem(tile) >> 4 & 0x3FFF | 8ull << 16 | 16ull << 32) : "memory")
#define WGMMA_WAIT(groups) asm volatile("wgmma.wait_group.sync.aligned " #groups ";" : SUMS::"memory")

KERNEL(wgmma_result) {
  __shared__ alignas(128) half tile[1024];
  for (int i = T; i < 1024; i += 128) tile[i] = i % 3;
  ptx::fence_proxy_async();
  __syncthreads();
  float d[4] = {};
  WGMMA(tile);
  WGMMA(tile);  // !
  if constexpr (BUG) WGMMA_WAIT(1);
  if constexpr (!BUG) WGMMA_WAIT(0);
  y[T] = d[0] + d[3];  // !
}

// One thread frees the stage, after its own wait.
KERNEL(wgmma_stage) {
  __shared__ alignas(128) half tile[1024];
  __shared__ uint64_t empty;
  if (T == 0) ptx::mbarrier_init(&empty, 1);
  for (int i = T; i < 1024; i += 160) tile[i] = i % 3;
  ptx::fence_proxy_async();
  __syncthreads();
  if (T >= 128) {
    await(&empty, 0);
    for (int i = T - 128; i < 1024; i += 32) tile[i] = 7;  // !
    return;
  }
  float d[4] = {};
  WGMMA(tile);  // !
  if (BUG && T == 0) ptx::mbarrier_arrive(&empty);
  WGMMA_WAIT(0);
  if (!BUG && T == 0) ptx::mbarrier_arrive(&empty);
  y[T] = d[0];
}

// Undefined values.

KERNEL(unwritten_rows) {
  __shared__ alignas(16) half tile[16][8];
  if (T < 8 * 11) tile[T / 8][T % 8] = x[T] % 4;
  __syncthreads();
  unsigned a[2], ones = 0x3C003C00;
  float d[4] = {};
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(a[0]), "=r"(a[1]) : "r"(smem(tile[T % 16])));  // !
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" : SUMS : "r"(a[0]), "r"(a[1]), "r"(ones));
  y[T] = d[0];
  if (8 + T % 32 / 4 < 11 + BUG) zeros[T] = d[2];  // !
}

KERNEL(unwritten_columns) {
  __shared__ alignas(16) half tile[8][8];
  if (T < 8 * 5) tile[T / 8][T % 8] = x[T] % 4;
  __syncthreads();
  unsigned b, ones = 0x3C003C00;
  float d[4] = {};
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(b) : "r"(smem(tile[T % 8])));  // !
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4}, {%5}, {%0,%1,%2,%3};" : SUMS : "r"(ones), "r"(b));
  if (T % 4 * 2 < 5) y[T] = d[BUG];  // !
}

KERNEL(wgmma_rows) {
  __shared__ alignas(128) half tile[1024];
  for (int i = T; i < 5 * 128; i += 128) tile[i] = i % 3;
  ptx::fence_proxy_async();
  __syncthreads();
  float d[4] = {};
  WGMMA(tile);  // !
  WGMMA_WAIT(0);
  if (T < 96) y[T] = d[2 * BUG];  // !
}

KERNEL(half_of_a_pair) {
  __shared__ half2 pairs[128];
  pairs[T].x = x[T];
  __syncthreads();
  half2 doubled = __hadd2(pairs[127 - T], __float2half2_rn(1));  // !
  y[T] = BUG ? doubled.y : doubled.x;  // !
}

KERNEL(masked_bits) {
  __shared__ unsigned words[128];
  ((char*)(words + T))[1] = x[T];
  __syncthreads();
  unsigned word = __shfl_xor_sync(~0u, words[127 - T], 1);  // !
  y[T] = word >> 8 & (BUG ? 0x1FF : x[0] % 256);  // !
}

KERNEL(chosen_away) {
  __shared__ volatile int tile[128];
  if (T < 100) tile[T] = x[T];
  int value = tile[T] * 3;  // !
  y[T] = T < 100 + BUG && value > 5 ? value : 0;  // !
}

KERNEL(through_memory) {
  __shared__ int first[128], second[128];
  if (T < 128 - BUG) first[T] = x[T];
  __syncthreads();
  second[T] = first[127 - T] + 1;  // !
  __syncthreads();
  y[T] = second[127 - T];  // !
}

KERNEL(local_array) {
  volatile int own[8];
  for (int i = BUG; i < 8; ++i) own[i] = i;
  int index = own[T % 8];  // !
  y[T] = x[index % 8u];  // !
}

KERNEL(loop_bound) {
  __shared__ volatile unsigned count;
  if (!BUG) count = 3;
  unsigned rounds = count;  // !
  if (rounds > 2) y[T] = 1;  // !
}

KERNEL(output_read) {
  if (!BUG) y[T] = 0;
  __syncthreads();
  int old = y[127 - T];  // !
  zeros[T] = old;  // !
}

KERNEL(sum_into_nothing) {
  __shared__ int total;
  if (!BUG && T == 0) total = 0;
  __syncthreads();
  atomicAdd(&total, x[T]);  // !
}

KERNEL(bulk_store_of_nothing) {
  __shared__ alignas(16) int tile[128];
  if (T < 128 - BUG) tile[T] = x[T];
  ptx::fence_proxy_async();
  __syncthreads();
  if (T == 0) ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, y, tile, sizeof tile);  // !
}

// Masks.

KERNEL(outside_own_mask) {
  y[T] = __shfl_sync(BUG ? 0xFFFFu : ~0u, x[T], 0);  // !
}

KERNEL(masks_differ) {
  y[T] = __ballot_sync(T & 16 ? 0xFFFF0000u : BUG ? ~0u : 0xFFFFu, x[T] > 5);  // !
}

KERNEL(source_outside_mask) {
  int other = __shfl_xor_sync(0xFFFFu << (T & 16), x[T], BUG ? 16 : 8);  // !
  y[T] = other;  // !
}

// Libraries.

KERNEL(cub_storage) {
  using Scan = cub::BlockScan<int, 128, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int sums[2];
  Scan(storage).InclusiveSum(x[T], sums[0]);
  if (!BUG) __syncthreads();
  Scan(storage).InclusiveSum(x[T + 1], sums[1]);  // !
  y[T] = sums[0] ^ sums[1];
}

KERNEL(cub_partial_tile) {
  using Reduce = cub::BlockReduce<int, 128>;
  __shared__ Reduce::TempStorage storage;
  __shared__ volatile int tile[128];
  if (T < 45) tile[T] = x[T];
  int value = tile[T];  // !
  int sum = Reduce(storage).Sum(value, 45 + BUG);
  if (T == 0) y[0] = sum;  // !
}

KERNEL(cuda_barrier) {
  __shared__ alignas(16) int tile[128];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (T == 0) init(&barrier, 128);
  __syncthreads();
  cuda::memcpy_async(cg::this_thread_block(), tile, x, sizeof tile, barrier);  // !
  BUG ? __syncthreads() : barrier.arrive_and_wait();
  y[T] = tile[127 - T];  // !
}
