// Reductions, scans, histograms and sorting. Blocks are one-dimensional and made of whole warps.

__device__ inline float warp_sum(float value) {
  for (int offset = 16; offset > 0; offset /= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}

// Returns the block's sum to every thread.
template <int THREADS>
__device__ float block_sum(float value) {
  value = warp_sum(value);
  if constexpr (THREADS > 32) {
    __shared__ float sums[THREADS / 32];
    int lane = threadIdx.x % 32;
    if (lane == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    value = warp_sum(lane < THREADS / 32 ? sums[lane] : 0);
    __syncthreads();  // The next call overwrites the sums.
  }
  return value;
}

enum Tree { DIVERGENT, CONFLICTING, SEQUENTIAL, SHUFFLES };

// Adds the sum of x to *out. Each thread adds ITEMS values before the block's tree.
template <Tree TREE, int THREADS, int ITEMS>
__global__ void total(const float* x, float* out) {
  int thread = threadIdx.x;
  float sum = 0;
  for (int j = 0; j < ITEMS; ++j) sum += x[(blockIdx.x * ITEMS + j) * THREADS + thread];
  if constexpr (TREE == SHUFFLES) {
    sum = block_sum<THREADS>(sum);
    if (thread == 0) atomicAdd(out, sum);
  } else {
    __shared__ float sums[THREADS];
    sums[thread] = sum;
    for (int step = 1; step < blockDim.x; step *= 2) {
      __syncthreads();
      int pair = 2 * step * thread, half = blockDim.x / (2 * step);
      if (TREE == DIVERGENT && thread % (2 * step) == 0) sums[thread] += sums[thread + step];
      if (TREE == CONFLICTING && pair < THREADS) sums[pair] += sums[pair + step];
      if (TREE == SEQUENTIAL && thread < half) sums[thread] += sums[thread + half];
    }
    if (thread == 0) atomicAdd(out, sums[0]);
  }
}

enum Scan { THREAD_SCAN, WARP_SCAN, BLOCK_SCAN };

// Computes the inclusive prefix sums of each row. A thread, a warp or a block takes a row.
template <Scan SCAN, int THREADS>
__global__ void row_scan(const float* x, float* out, int columns) {
  constexpr int TEAM = SCAN == THREAD_SCAN ? 1 : SCAN == WARP_SCAN ? 32 : THREADS;
  int row = (blockIdx.x * THREADS + threadIdx.x) / TEAM, rank = threadIdx.x % TEAM;
  float carry = 0;
  for (int i = row * columns + rank; i < (row + 1) * columns; i += TEAM) {
    float sum = x[i], last = sum;
    if constexpr (SCAN == WARP_SCAN) {
      for (int step = 1; step < 32; step *= 2) {
        float before = __shfl_up_sync(~0u, sum, step);
        if (rank >= step) sum += before;
      }
      last = __shfl_sync(~0u, sum, 31);
    } else if constexpr (SCAN == BLOCK_SCAN) {
      __shared__ float sums[THREADS];
      for (int step = 1; step <= THREADS; step *= 2) {
        sums[rank] = sum;
        __syncthreads();
        if (rank >= step) sum += sums[rank - step];
        last = sums[THREADS - 1];
        __syncthreads();
      }
    }
    out[i] = carry + sum;
    carry += last;
  }
}

// Normalises a row in each block, reading it once for the mean, once for the variance and once for the result.
template <int THREADS, int UNROLL>
__global__ void layer_norm(const float* __restrict__ x, const float* __restrict__ scale, float* out, int columns) {
  x += blockIdx.x * columns;
  out += blockIdx.x * columns;
  float sum = 0, squares = 0;
#pragma unroll UNROLL
  for (int i = threadIdx.x; i < columns; i += THREADS) sum += x[i];
  float mean = block_sum<THREADS>(sum) / columns;
#pragma unroll UNROLL
  for (int i = threadIdx.x; i < columns; i += THREADS) squares += (x[i] - mean) * (x[i] - mean);
  float inverse = rsqrtf(block_sum<THREADS>(squares) / columns + 1e-5f);
#pragma unroll UNROLL
  for (int i = threadIdx.x; i < columns; i += THREADS) out[i] = (x[i] - mean) * inverse * scale[i];
}

// Counts keys with COPIES private histograms in dynamic shared memory, or with global atomics alone if COPIES is 0.
template <int COPIES>
__global__ void histogram(const int* keys, int* counts, int n, int bins) {
  extern __shared__ int copies[];
  int first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  if constexpr (COPIES == 0) {
    for (int i = first; i < n; i += stride) atomicAdd(&counts[keys[i]], 1);
  } else {
    for (int i = threadIdx.x; i < COPIES * bins; i += blockDim.x) copies[i] = 0;
    __syncthreads();
    for (int i = first; i < n; i += stride) atomicAdd(&copies[keys[i] * COPIES + threadIdx.x % COPIES], 1);
    __syncthreads();
    for (int bin = threadIdx.x; bin < bins; bin += blockDim.x) {
      int count = 0;
      for (int copy = 0; copy < COPIES; ++copy) count += copies[bin * COPIES + copy];
      atomicAdd(&counts[bin], count);
    }
  }
}

// Sorts a row in each block with a bitonic network, in shared memory or in the output itself.
template <bool SHARED>
__global__ void bitonic_sort(const float* x, float* out, int columns) {
  extern __shared__ float staged[];
  x += blockIdx.x * columns;
  out += blockIdx.x * columns;
  float* row = SHARED ? staged : out;
  for (int i = threadIdx.x; i < columns; i += blockDim.x) row[i] = x[i];
  for (int run = 2; run <= columns; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < columns / 2; pair += blockDim.x) {
        int i = 2 * pair - (pair & (gap - 1));
        float low = fminf(row[i], row[i + gap]), high = fmaxf(row[i], row[i + gap]);
        row[i] = i & run ? high : low;
        row[i + gap] = i & run ? low : high;
      }
    }
  }
  if constexpr (SHARED) {
    __syncthreads();
    for (int i = threadIdx.x; i < columns; i += blockDim.x) out[i] = row[i];
  }
}
