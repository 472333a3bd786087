// Stencils. Each input has a halo around the output's extent, and the grids cover the outputs exactly.

// Averages each point's four neighbours. A thread takes ROWS points of a column.
template <int ROWS>
__global__ void jacobi(const float* __restrict__ x, float* out, int width) {
  int column = blockIdx.x * blockDim.x + threadIdx.x, top = (blockIdx.y * blockDim.y + threadIdx.y) * ROWS;
  int pitch = width + 2;
  for (int r = 0; r < ROWS; ++r) {
    const float* centre = x + (top + r + 1) * pitch + column + 1;
    out[(top + r) * width + column] = 0.25f * (centre[-pitch] + centre[-1] + centre[1] + centre[pitch]);
  }
}

// Correlates x with SIDE x SIDE weights. A block has 32 x 8 threads, and a thread takes ROWS points of a column.
template <int SIDE, int ROWS, bool SHARED>
__global__ void convolution(const float* __restrict__ x, const float* __restrict__ weights, float* out, int width) {
  constexpr int TILE_WIDTH = 32 + SIDE - 1, TILE_HEIGHT = 8 * ROWS + SIDE - 1;
  int left = blockIdx.x * 32, top = blockIdx.y * 8 * ROWS, pitch = width + SIDE - 1;
  const float* source = x + top * pitch + left;
  if constexpr (SHARED) {
    __shared__ float tile[TILE_HEIGHT * TILE_WIDTH];
    for (int i = threadIdx.y * 32 + threadIdx.x; i < TILE_HEIGHT * TILE_WIDTH; i += 256) {
      tile[i] = source[i / TILE_WIDTH * pitch + i % TILE_WIDTH];
    }
    __syncthreads();
    source = tile;
    pitch = TILE_WIDTH;
  }
  source += threadIdx.y * ROWS * pitch + threadIdx.x;
  float sums[ROWS] = {};
#pragma unroll 1
  for (int dx = 0; dx < SIDE; ++dx) {
#pragma unroll
    for (int dy = 0; dy < SIDE; ++dy) {
      for (int r = 0; r < ROWS; ++r) sums[r] += weights[dy * SIDE + dx] * source[(r + dy) * pitch + dx];
    }
  }
  for (int r = 0; r < ROWS; ++r) out[(top + threadIdx.y * ROWS + r) * width + left + threadIdx.x] = sums[r];
}

// Applies the 7-point Laplacian to a cube. A thread marches through DEPTH planes, with its column in registers.
template <int DEPTH>
__global__ void laplacian(const double* __restrict__ x, double* out, int side) {
  int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  int front = blockIdx.z * DEPTH, pitch = side + 2, plane = pitch * pitch;
  const double* centre = x + (front + 1) * plane + (row + 1) * pitch + column + 1;
  double behind = centre[-plane], here = centre[0];
#pragma unroll 2
  for (int z = front; z < front + DEPTH; ++z, centre += plane) {
    double ahead = centre[plane];
    double around = centre[-pitch] + centre[-1] + centre[1] + centre[pitch];
    out[(z * side + row) * side + column] = behind + ahead + around - 6 * here;
    behind = here;
    here = ahead;
  }
}
