// Kernels whose time depends on how they access global memory. Their grids cover the arrays exactly.

template <int WIDTH>
struct alignas(4 * WIDTH) Floats {
  float at[WIDTH];
};

// Computes out = a * x + y in a grid-stride loop, with WIDTH floats to an access.
template <int WIDTH>
__global__ void saxpy(const float* x, const float* y, float* out, float a, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n / WIDTH; i += gridDim.x * blockDim.x) {
    Floats<WIDTH> xs = reinterpret_cast<const Floats<WIDTH>*>(x)[i];
    Floats<WIDTH> ys = reinterpret_cast<const Floats<WIDTH>*>(y)[i];
    for (int j = 0; j < WIDTH; ++j) ys.at[j] += a * xs.at[j];
    reinterpret_cast<Floats<WIDTH>*>(out)[i] = ys;
  }
}

// Copies x with neighbouring threads STRIDE apart. It makes STRIDE passes over each window of 2^log_window floats,
// so the window decides which cache still holds a sector at the next pass.
template <int STRIDE>
__global__ void strided_copy(const float* x, float* out, int log_window) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned mask = (1u << log_window) - 1;
  unsigned spread = (thread & mask) * STRIDE;
  unsigned i = (thread & ~mask) + (spread & mask) + (spread >> log_window);
  out[i] = x[i];
}

// Computes out = values[indices], with ITEMS independent loads in flight for each thread.
template <int ITEMS>
__global__ void gather(const float* __restrict__ values, const int* __restrict__ indices, float* out, int n) {
  for (int first = blockIdx.x * blockDim.x * ITEMS + threadIdx.x; first < n; first += gridDim.x * blockDim.x * ITEMS) {
    float found[ITEMS];
    for (int j = 0; j < ITEMS; ++j) found[j] = values[indices[first + j * blockDim.x]];
    for (int j = 0; j < ITEMS; ++j) out[first + j * blockDim.x] = found[j];
  }
}

// Multiplies x by a sparse matrix with `entries` nonzeros in each row. LANES lanes share a row.
template <int LANES>
__global__ void spmv(const float* values, const int* columns, const float* x, float* out, int entries) {
  int thread = blockIdx.x * blockDim.x + threadIdx.x;
  int row = thread / LANES;
  float sum = 0;
  for (int j = thread % LANES; j < entries; j += LANES) {
    sum += values[row * entries + j] * x[columns[row * entries + j]];
  }
  for (int offset = LANES / 2; offset > 0; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
  if (thread % LANES == 0) out[row] = sum;
}

// Transposes a 32 x 32 tile with 32 x ROWS threads, through shared rows of PITCH floats, or directly if PITCH is 0.
template <int PITCH, int ROWS>
__global__ void transpose(const float* x, float* out, int rows, int columns) {
  int top = blockIdx.y * 32, left = blockIdx.x * 32, lane = threadIdx.x;
  if constexpr (PITCH == 0) {
    for (int r = threadIdx.y; r < 32; r += ROWS) {
      out[(left + lane) * rows + top + r] = x[(top + r) * columns + left + lane];
    }
  } else {
    __shared__ float tile[32][PITCH];
    for (int r = 0; r < 32; r += ROWS) tile[r + threadIdx.y][lane] = x[(top + r + threadIdx.y) * columns + left + lane];
    __syncthreads();
    for (int r = 0; r < 32; r += ROWS) out[(left + r + threadIdx.y) * rows + top + lane] = tile[lane][r + threadIdx.y];
  }
}
