// c = a @ b.T for n x n matrices. A block of 16 x 16 threads stages rows of both, and a thread sums PATCH x PATCH
// outputs.
template <int PATCH, int PAD>
__global__ void product(const float* a, const float* b, float* c, int n) {
  constexpr int TILE = 16 * PATCH;
  __shared__ float left[TILE][32 + PAD], right[TILE][32 + PAD];
  int x = threadIdx.x, y = threadIdx.y, top = TILE * blockIdx.y, side = TILE * blockIdx.x;
  float sums[PATCH][PATCH] = {};
  for (int start = 0; start < n; start += 32) {
    for (int i = 0; i < 2 * PATCH; ++i) {
      int row = 8 * i + y / 2, k = 16 * (y % 2) + x;
      left[row][k] = a[n * (top + row) + start + k];
      right[row][k] = b[n * (side + row) + start + k];
    }
    __syncthreads();
    for (int k = 0; k < 32; ++k) {
      for (int i = 0; i < PATCH; ++i) {
        for (int j = 0; j < PATCH; ++j) sums[i][j] = fmaf(left[16 * i + y][k], right[16 * j + x][k], sums[i][j]);
      }
    }
    __syncthreads();
  }
  for (int i = 0; i < PATCH; ++i) {
    for (int j = 0; j < PATCH; ++j) c[n * (top + 16 * i + y) + side + 16 * j + x] = sums[i][j];
  }
}
