// Bulk and tensor copies, mostly through libcu++.
#include <cooperative_groups.h>
#include <cuda.h>
#include <cuda_fp16.h>

#include <cuda/barrier>
#include <cuda/ptx>

namespace ptx = cuda::ptx;
using ptx::space_cluster, ptx::space_global, ptx::space_shared;

__device__ void expect(uint64_t* barrier, uint32_t bytes) {
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(barrier, 1);
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, space_shared, barrier, bytes);
  }
  cooperative_groups::this_cluster().sync();
}

__device__ void await(uint64_t* barrier) { while (!ptx::mbarrier_try_wait_parity(barrier, 0)); }

__device__ void drain() {
  ptx::cp_async_bulk_commit_group();
  ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());
}

// Boxes hang over every edge. `raw` shows them as they lie in shared memory.
__global__ void edges_3d(const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to, int width,
                         float* raw) {
  __shared__ alignas(1024) float tile[2 * 8 * 32];
  __shared__ uint64_t barrier;
  int size = 16 * width, corner[] = {int(blockIdx.x) * width, int(blockIdx.y) * 8, int(blockIdx.z) * 2};
  int shifted[] = {corner[0] - 4, corner[1] - 1, corner[2] - 1};
  expect(&barrier, 4 * size);
  if (threadIdx.x == 0) ptx::cp_async_bulk_tensor(space_cluster, space_global, tile, &from, shifted, &barrier);
  await(&barrier);
  raw += ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * size;
  for (int i = threadIdx.x; i < size; i += blockDim.x) raw[i] = tile[i]++;
  ptx::fence_proxy_async();
  __syncthreads();
  if (threadIdx.x == 0) ptx::cp_async_bulk_tensor(space_global, space_shared, &to, corner, tile), drain();
}

// The maps come by pointer.
template <class T>
__global__ void reduce_boxes(const T* values, const CUtensorMap* sums, const CUtensorMap* others) {
  __shared__ alignas(128) T tile[8 * 16];
  tile[threadIdx.x] = values[128 * blockIdx.x + threadIdx.x];
  ptx::fence_proxy_async();
  __syncthreads();
  int corner[] = {int(blockIdx.x) * 16, 2};
  if (threadIdx.x) return;
  ptx::cp_reduce_async_bulk_tensor(space_global, space_shared, ptx::op_add, sums, corner, tile);
  if constexpr (cuda::std::is_same_v<T, float>) {
    ptx::cp_async_bulk_tensor(space_global, space_shared, others, corner, tile);
  } else {
    ptx::cp_reduce_async_bulk_tensor(space_global, space_shared, ptx::op_max, others, corner, tile);
  }
  drain();
}

__global__ void __cluster_dims__(4) multicast(const __grid_constant__ CUtensorMap from, int* out) {
  __shared__ alignas(1024) int tile[4][8 * 32];
  __shared__ uint64_t barrier;
  auto cluster = cooperative_groups::this_cluster();
  expect(&barrier, sizeof tile);
  int corner[] = {0, 8 * int(blockIdx.x)};
  if (threadIdx.x == 0) {
    ptx::cp_async_bulk_tensor(space_cluster, space_global, tile[cluster.block_rank()], &from, corner, &barrier,
                              uint16_t(15));
  }
  await(&barrier);
  for (int i = 0; i < 4; i++) out[(4 * blockIdx.x + i) * 256 + threadIdx.x] = tile[i][threadIdx.x];
  cluster.sync();
}

// Global memory to this block, on to its neighbour, and from there into a sum.
__global__ void __cluster_dims__(2) bulk_relay(const int* in, int* sum, int* copy) {
  __shared__ alignas(16) int mine[64], theirs[64];
  __shared__ uint64_t loaded, received;
  auto cluster = cooperative_groups::this_cluster();
  expect(&loaded, sizeof mine);
  expect(&received, sizeof mine);
  if (threadIdx.x == 0) {
    int other = cluster.block_rank() ^ 1;
    ptx::cp_async_bulk(space_cluster, space_global, mine, in + 64 * blockIdx.x, sizeof mine, &loaded);
    await(&loaded);
    ptx::cp_async_bulk(space_cluster, space_shared, cluster.map_shared_rank(theirs, other), mine, sizeof mine,
                       cluster.map_shared_rank(&received, other));
    await(&received);
    ptx::cp_reduce_async_bulk(space_global, space_shared, ptx::op_add, sum, theirs, sizeof theirs);
    ptx::cp_async_bulk(space_global, space_shared, copy + 64 * blockIdx.x, theirs, sizeof theirs);
    drain();
  }
  cluster.sync();
}

// Half of the sums are subnormal.
__global__ void tiny_sums(const float* in, float* sums, const __grid_constant__ CUtensorMap box) {
  __shared__ alignas(128) float values[32];
  values[threadIdx.x] = in[threadIdx.x] * 2e-38f;
  ptx::fence_proxy_async();
  __syncthreads();
  if (threadIdx.x) return;
  for (int i = 0; i < 2; i++) {
    ptx::cp_reduce_async_bulk(space_global, space_shared, ptx::op_add, sums, values, sizeof values), drain();
    ptx::cp_reduce_async_bulk_tensor(space_global, space_shared, ptx::op_add, &box, {0}, values), drain();
  }
}

// Shows the box in shared memory, with the gaps that it leaves.
__global__ void box_5d(const __grid_constant__ CUtensorMap from, int bytes, int* raw) {
  __shared__ alignas(1024) int tile[512];
  __shared__ uint64_t barrier;
  tile[threadIdx.x] = -1;
  ptx::fence_proxy_async();
  expect(&barrier, bytes);
  if (threadIdx.x == 0) ptx::cp_async_bulk_tensor(space_cluster, space_global, tile, &from, {4, 1, 0, -1, 1}, &barrier);
  await(&barrier);
  raw[threadIdx.x] = tile[threadIdx.x];
}

__global__ void __cluster_dims__(2) remote_stores(const unsigned* in, unsigned* out) {
  __shared__ unsigned inbox[32], total;
  __shared__ uint64_t barrier;
  auto cluster = cooperative_groups::this_cluster();
  total = 0;
  expect(&barrier, 2 * sizeof inbox);
  unsigned other = cluster.block_rank() ^ 1, value = in[32 * blockIdx.x + threadIdx.x];
  uint64_t* remote = cluster.map_shared_rank(&barrier, other);
  ptx::st_async(cluster.map_shared_rank(inbox + threadIdx.x, other), value, remote);
  ptx::red_async(ptx::op_add, cluster.map_shared_rank(&total, other), value, remote);
  await(&barrier);
  out[32 * blockIdx.x + threadIdx.x] = inbox[threadIdx.x] ^ total;
  cluster.sync();
}
