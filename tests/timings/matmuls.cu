// Matrix products on row-major operands. Every size is a multiple of its tile.
#include <cuda_fp16.h>

#include "tensor_cores.cuh"

// Computes out = matrix @ x. LANES lanes share a row, and each loads WIDTH halves at a time.
template <int LANES, int WIDTH>
__global__ void gemv(const __half* matrix, const __half* x, float* out, int k) {
  struct alignas(2 * WIDTH) Halves {
    __half at[WIDTH];
  };
  int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const Halves* row = reinterpret_cast<const Halves*>(matrix + thread / LANES * k);
  float sum = 0;
  for (int i = thread % LANES; i < k / WIDTH; i += LANES) {
    Halves weights = row[i], xs = reinterpret_cast<const Halves*>(x)[i];
    for (int j = 0; j < WIDTH; ++j) sum += __half2float(weights.at[j]) * __half2float(xs.at[j]);
  }
  for (int offset = LANES / 2; offset > 0; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
  if (thread % LANES == 0) out[thread / LANES] = sum;
}

// Computes c = a @ b with fma. A block takes TILE x TILE outputs, and a thread takes PATCH x PATCH of them.
// The operands pass through shared memory DEPTH columns at a time, or come from global memory if DEPTH is 0.
template <int TILE, int PATCH, int DEPTH>
__global__ void __launch_bounds__(TILE* TILE / PATCH / PATCH)
    sgemm(const float* a, const float* b, float* c, int n, int k) {
  constexpr int SIDE = TILE / PATCH;
  int row = threadIdx.x / SIDE, column = threadIdx.x % SIDE;
  a += blockIdx.y * TILE * k;
  b += blockIdx.x * TILE;
  c += blockIdx.y * TILE * n + blockIdx.x * TILE;
  float sums[PATCH][PATCH] = {};
  auto accumulate = [&](const float* a_column, int a_pitch, const float* b_row) {
    for (int i = 0; i < PATCH; ++i) {
      for (int j = 0; j < PATCH; ++j) sums[i][j] += a_column[(row + i * SIDE) * a_pitch] * b_row[column + j * SIDE];
    }
  };
  if constexpr (DEPTH == 0) {
    for (int step = 0; step < k; ++step) accumulate(a + step, k, b + step * n);
  } else {
    __shared__ float a_tile[TILE * DEPTH], b_tile[DEPTH * TILE];
    for (int start = 0; start < k; start += DEPTH) {
      for (int first = 0; first < TILE * DEPTH; first += SIDE * SIDE) {
        int i = first + threadIdx.x;
        a_tile[i] = a[i / DEPTH * k + start + i % DEPTH];
        b_tile[i] = b[(start + i / TILE) * n + i % TILE];
      }
      __syncthreads();
#pragma unroll
      for (int step = 0; step < DEPTH; ++step) accumulate(a_tile + step, DEPTH, b_tile + step * TILE);
      __syncthreads();
    }
  }
  for (int i = 0; i < PATCH; ++i) {
    for (int j = 0; j < PATCH; ++j) c[(row + i * SIDE) * n + column + j * SIDE] = sums[i][j];
  }
}

// Computes c = a @ b.T with mma.sync. Four warps each take a quarter of TILE x TILE outputs.
// A stage holds 32 columns of a's rows and then of b's, PITCH halves apart. A pitch of 32 has bank conflicts.
template <int TILE, int STAGES, int PITCH>
__global__ void __launch_bounds__(128) mma_matmul(const __half* a, const __half* b, float* c, int n, int k) {
  constexpr int QUARTER = TILE / 2, STAGE = 2 * TILE * PITCH, FRAGMENTS = QUARTER / 16;
  extern __shared__ __align__(16) __half stages[];
  int lane = threadIdx.x % 32, top = threadIdx.x / 64 * QUARTER, left = threadIdx.x / 32 % 2 * QUARTER;
  a += blockIdx.y * TILE * k;
  b += blockIdx.x * TILE * k;
  auto load_stage = [&](int step) {
    if (step * 32 < k) {
      __half* stage = stages + step % STAGES * STAGE;
      for (int first = 0; first < TILE; first += 32) {
        int row = first + threadIdx.x / 4, column = threadIdx.x % 4 * 8;
        copy_async(stage + row * PITCH + column, a + row * k + step * 32 + column);
        copy_async(stage + (TILE + row) * PITCH + column, b + row * k + step * 32 + column);
      }
    }
    commit_copies();
  };

  float sums[FRAGMENTS][2 * FRAGMENTS][4] = {};
  for (int step = 0; step < STAGES - 1; ++step) load_stage(step);
  for (int step = 0; step < k / 32; ++step) {
    __syncthreads();  // Every warp has read the stage that is loaded next.
    load_stage(step + STAGES - 1);
    wait_for_copies<STAGES - 1>();
    __syncthreads();
#pragma unroll
    for (int depth = 0; depth < 32; depth += 16) {
      const __half* corner = stages + step % STAGES * STAGE + lane % 16 * PITCH + depth + lane / 16 * 8;
      unsigned as[FRAGMENTS][4], bs[FRAGMENTS][4];
      for (int i = 0; i < FRAGMENTS; ++i) {
        load_matrices(as[i], corner + (top + 16 * i) * PITCH);
        load_matrices(bs[i], corner + (TILE + left + 16 * i) * PITCH);
      }
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * FRAGMENTS; ++j) mma(sums[i][j], as[i], bs[j / 2][j % 2], bs[j / 2][j % 2 + 2]);
      }
    }
  }
  c += (blockIdx.y * TILE + top + lane / 4) * n + blockIdx.x * TILE + left + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < FRAGMENTS; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * FRAGMENTS; ++j) {
      *reinterpret_cast<float2*>(c + 16 * i * n + 8 * j) = {sums[i][j][0], sums[i][j][1]};
      *reinterpret_cast<float2*>(c + (16 * i + 8) * n + 8 * j) = {sums[i][j][2], sums[i][j][3]};
    }
  }
}
