// mma.h in every shape, type and layout.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#include <type_traits>

using namespace nvcuda::wmma;

template <int M, int N, int K, class In, class Acc, class Stored, class LayoutA, class LayoutB>
__device__ void product(const Stored* a, const Stored* b, const Acc* c, Acc* d, layout_t layout) {
  constexpr bool a_rows = std::is_same_v<LayoutA, row_major>, b_rows = std::is_same_v<LayoutB, row_major>;
  fragment<matrix_a, M, N, K, In, LayoutA> lhs;
  fragment<matrix_b, M, N, K, In, LayoutB> rhs;
  fragment<accumulator, M, N, K, Acc> sum;
  load_matrix_sync(sum, c, 32, layout);
  for (int k = 0; k < 32; k += K) {
    load_matrix_sync(lhs, a + k * (a_rows ? 1 : 32), 32);
    load_matrix_sync(rhs, b + k * (b_rows ? 32 : 1), 32);
    mma_sync(sum, lhs, rhs, sum);
  }
  store_matrix_sync(d, sum, 32, layout);
}

// All matrices are 32 by 32. Each of four blocks takes one pair of layouts.
template <int M, int N, int K, class In, class Acc, class Stored = In>
__global__ void layouts(const Stored* a, const Stored* b, const Acc* c, Acc* d) {
  d += 1024 * blockIdx.x;
  if (blockIdx.x == 0) product<M, N, K, In, Acc, Stored, row_major, row_major>(a, b, c, d, mem_row_major);
  if (blockIdx.x == 1) product<M, N, K, In, Acc, Stored, row_major, col_major>(a, b, c, d, mem_col_major);
  if (blockIdx.x == 2) product<M, N, K, In, Acc, Stored, col_major, row_major>(a, b, c, d, mem_row_major);
  if (blockIdx.x == 3) product<M, N, K, In, Acc, Stored, col_major, col_major>(a, b, c, d, mem_col_major);
}

template <class Fragment>
__device__ void show_and_scale(Fragment& part, double* shown) {
  for (int i = 0; i < part.num_elements; i++) {
    shown[16 * threadIdx.x + i] = double(part.x[i]);
    if ((threadIdx.x + i) % 3 == 0) part.x[i] = part.x[0];
  }
}

// Shows which lane holds which element, and which of the repeated elements count.
template <int M, int N, int K, class In, class Acc, class Stored = In>
__global__ void elements(const Stored* a, const Stored* b, const Acc* c, Acc* d, double* shown) {
  auto run = [&](auto lhs, auto rhs, layout_t layout, int slot) {
    fragment<accumulator, M, N, K, Acc> sum;
    load_matrix_sync(lhs, a, 32);
    load_matrix_sync(rhs, b, 32);
    load_matrix_sync(sum, c, 32, layout);
    show_and_scale(lhs, shown + 1536 * slot);
    show_and_scale(rhs, shown + 1536 * slot + 512);
    show_and_scale(sum, shown + 1536 * slot + 1024);
    mma_sync(sum, lhs, rhs, sum);
    store_matrix_sync(d + 1024 * slot, sum, 32, layout);
  };
  run(fragment<matrix_a, M, N, K, In, row_major>(), fragment<matrix_b, M, N, K, In, col_major>(), mem_row_major, 0);
  run(fragment<matrix_a, M, N, K, In, col_major>(), fragment<matrix_b, M, N, K, In, row_major>(), mem_col_major, 1);
}

// Through shared memory, with C and D of different types.
__global__ void mixed_sums(const half* in, half* narrow, float* wide) {
  __shared__ alignas(32) half tile[16][24];
  for (int i = threadIdx.x; i < 256; i += 32) tile[i / 16][i % 16] = in[i];
  __syncwarp();
  fragment<matrix_a, 16, 16, 16, half, row_major> lhs;
  fragment<matrix_b, 16, 16, 16, half, col_major> rhs;
  fragment<accumulator, 16, 16, 16, half> halves;
  fragment<accumulator, 16, 16, 16, float> floats;
  load_matrix_sync(lhs, tile[0], 24);
  load_matrix_sync(rhs, tile[0], 24);
  load_matrix_sync(halves, tile[0], 24, mem_row_major);
  mma_sync(floats, lhs, rhs, halves);
  mma_sync(halves, lhs, rhs, floats);
  store_matrix_sync(wide, floats, 16, mem_row_major);
  store_matrix_sync(narrow, halves, 16, mem_row_major);
}

// A and B have 8 lines of 32 bytes, and the product takes the first 16 bytes of each.
template <int K, class In>
__global__ void narrow(const void* a, const void* b, int* d) {
  fragment<matrix_a, 8, 8, K, In, row_major> lhs;
  fragment<matrix_b, 8, 8, K, In, col_major> rhs;
  fragment<accumulator, 8, 8, K, int> sum;
  load_matrix_sync(lhs, a, 2 * K);
  load_matrix_sync(rhs, b, 2 * K);
  load_matrix_sync(sum, d, 8, mem_row_major);
  if constexpr (K == 128) {
    bmma_sync(sum, lhs, rhs, sum);
  } else {
    mma_sync(sum, lhs, rhs, sum);
  }
  store_matrix_sync(d, sum, 8, mem_col_major);
}
