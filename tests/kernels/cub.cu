#include <cub/cub.cuh>

__global__ void radix_sort(float* keys, int* order) {
  using Load = cub::BlockLoad<float, 64, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Sort = cub::BlockRadixSort<float, 64, 4, int>;
  __shared__ union {
    Load::TempStorage load;
    Sort::TempStorage sort;
  } storage;
  float mine[4];
  int places[4];
  Load(storage.load).Load(keys, mine);
  for (int i = 0; i < 4; i++) places[i] = 4 * threadIdx.x + i;
  __syncthreads();
  Sort(storage.sort).SortBlockedToStriped(mine, places);
  cub::StoreDirectStriped<64>(threadIdx.x, keys, mine);
  cub::StoreDirectStriped<64>(threadIdx.x, order, places);
}

__global__ void scan_and_reduce(const double* in, double* prefixes, double* total) {
  using Scan = cub::BlockScan<double, 96, cub::BLOCK_SCAN_RAKING_MEMOIZE>;
  using Reduce = cub::BlockReduce<double, 96, cub::BLOCK_REDUCE_RAKING>;
  __shared__ Scan::TempStorage scan;
  __shared__ Reduce::TempStorage reduce;
  Scan(scan).InclusiveSum(in[threadIdx.x], prefixes[threadIdx.x]);
  double sum = Reduce(reduce).Sum(in[threadIdx.x], 77);
  if (threadIdx.x == 0) *total = sum;
}

__global__ void merge_and_count(int* keys, unsigned* counts) {
  using Sort = cub::BlockMergeSort<int, 64, 3>;
  using Histogram = cub::BlockHistogram<unsigned char, 64, 3, 16>;
  __shared__ Sort::TempStorage sort;
  __shared__ Histogram::TempStorage histogram;
  __shared__ unsigned bins[16];
  int mine[3];
  cub::LoadDirectBlocked(threadIdx.x, keys, mine);
  unsigned char nibbles[] = {cuda::std::uint8_t(mine[0] & 15), cuda::std::uint8_t(mine[1] & 15),
                             cuda::std::uint8_t(mine[2] & 15)};
  Histogram(histogram).Histogram(nibbles, bins);
  Sort(sort).Sort(mine, [](int a, int b) { return a > b; });
  cub::StoreDirectBlocked(threadIdx.x, keys, mine);
  if (threadIdx.x < 16) counts[threadIdx.x] = bins[threadIdx.x];
}
