// Cooperative groups, from coalesced threads to the grid.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>

namespace cg = cooperative_groups;

__global__ void reduce_and_scan(const int* in, const float* reals, int* out, float* sums) {
  auto block = cg::this_thread_block();
  int i = block.thread_rank(), value = in[i];
  auto eight = cg::tiled_partition<8>(block);
  auto warp = cg::tiled_partition<32>(block);
  auto wide = cg::tiled_partition<64>(block);
  out[i] = cg::inclusive_scan(eight, value);
  out[128 + i] = cg::reduce(wide, value, cg::greater<int>());
  out[256 + i] = cg::exclusive_scan(cg::labeled_partition(warp, value & 3), value);
  out[384 + i] = cg::reduce(cg::binary_partition(warp, value > 0), value, cg::bit_xor<int>());
  sums[i] = cg::reduce(wide, reals[i], cg::plus<float>()) + cg::inclusive_scan(warp, reals[i]);
}

__global__ void staged_reverse(const int* in, int* out, int count) {
  extern __shared__ int staged[];
  auto block = cg::this_thread_block();
  cg::memcpy_async(block, staged, in + blockIdx.x * count, sizeof(int) * count);
  cg::wait(block);
  for (int i = threadIdx.x; i < count; i += blockDim.x) out[blockIdx.x * count + i] = staged[count - 1 - i];
}

__global__ void grid_rotate(int* a, int* b, int rounds) {
  auto grid = cg::this_grid();
  for (int i = grid.thread_rank(), round = 0; round < rounds; round++) {
    (round % 2 ? a : b)[i] = (round % 2 ? b : a)[(i + 77) % grid.size()] + 1;
    grid.sync();
  }
}

// Each block of a two-dimensional cluster owns 16 bins.
__global__ void cluster_histogram(const unsigned char* in, int* bins) {
  __shared__ int own[16];
  auto cluster = cg::this_cluster();
  if (threadIdx.x < 16) own[threadIdx.x] = 0;
  cluster.sync();
  int bin = in[cg::this_grid().thread_rank()] % 64;
  atomicAdd(cluster.map_shared_rank(own, bin / 16) + bin % 16, 1);
  cluster.barrier_wait(cluster.barrier_arrive());
  if (threadIdx.x < 16) atomicAdd(bins + 16 * cluster.block_rank() + threadIdx.x, own[threadIdx.x]);
}
