// Kernels that are bound by an arithmetic pipe. Their grids cover the outputs exactly.

// Sums the softened gravitational potential at each body. A body is (x, y, z, mass).
template <int THREADS, int ITEMS, bool SHARED, bool FAST>
__global__ void potential(const float* bodies, float* out, int n) {
  __shared__ float4 tile[THREADS];
  const float4* all = reinterpret_cast<const float4*>(bodies);
  int first = blockIdx.x * THREADS * ITEMS + threadIdx.x;
  float4 own[ITEMS];
  float sums[ITEMS] = {};
  for (int j = 0; j < ITEMS; ++j) own[j] = all[first + j * THREADS];
  for (int start = 0; start < n; start += THREADS) {
    if constexpr (SHARED) {
      __syncthreads();
      tile[threadIdx.x] = all[start + threadIdx.x];
      __syncthreads();
    }
#pragma unroll 4
    for (int i = 0; i < THREADS; ++i) {
      float4 other = SHARED ? tile[i] : all[start + i];
      for (int j = 0; j < ITEMS; ++j) {
        float dx = other.x - own[j].x, dy = other.y - own[j].y, dz = other.z - own[j].z;
        float squared = 0.01f + dx * dx + dy * dy + dz * dz;
        sums[j] += FAST ? other.w * rsqrtf(squared) : other.w / sqrtf(squared);
      }
    }
  }
  for (int j = 0; j < ITEMS; ++j) out[first + j * THREADS] = sums[j];
}

// Prices European calls at an interest rate of 2% and a volatility of 30%, computing in the type Real.
template <typename Real, int ITEMS>
__global__ void black_scholes(const float* spots, const float* strikes, const float* years, float* out) {
#pragma unroll 1
  for (int j = 0; j < ITEMS; ++j) {
    int i = (blockIdx.x * ITEMS + j) * blockDim.x + threadIdx.x;
    Real spot = spots[i], strike = strikes[i], time = years[i];
    Real deviation = Real(0.3) * sqrt(time);
    Real d = (log(spot / strike) + Real(0.02) * time) / deviation + deviation / 2;
    out[i] = spot * normcdf(d) - strike * exp(Real(-0.02) * time) * normcdf(d - deviation);
  }
}

// Evaluates a polynomial by Horner's rule, with CHAINS independent points in each thread.
template <int CHAINS>
__global__ void polynomial(const double* x, const double* __restrict__ coefficients, double* out, int terms) {
  int first = blockIdx.x * blockDim.x * CHAINS + threadIdx.x;
  double points[CHAINS], sums[CHAINS] = {};
  for (int j = 0; j < CHAINS; ++j) points[j] = x[first + j * blockDim.x];
  for (int term = 0; term < terms; ++term) {
    for (int j = 0; j < CHAINS; ++j) sums[j] = fma(sums[j], points[j], coefficients[term]);
  }
  for (int j = 0; j < CHAINS; ++j) out[first + j * blockDim.x] = sums[j];
}

// Counts each pixel's steps until it escapes. The work differs between lanes and between blocks.
template <int ROWS>
__global__ void mandelbrot(int* out, int size, int limit) {
  int column = blockIdx.x * blockDim.x + threadIdx.x, top = (blockIdx.y * blockDim.y + threadIdx.y) * ROWS;
#pragma unroll 1
  for (int row = top; row < top + ROWS; ++row) {
    double real = 3.0 * column / size - 2, imaginary = 3.0 * row / size - 1.5, x = 0, y = 0;
    int steps = 0;
    for (; steps < limit && x * x + y * y <= 4; ++steps) {
      double next = x * x - y * y + real;
      y = 2 * x * y + imaginary;
      x = next;
    }
    out[row * size + column] = steps;
  }
}

enum Remainder { DIVIDE, CONSTANT, FOLD };

// Advances each seed by `steps` steps of the MINSTD generator. The three ways to take the remainder agree.
template <Remainder REMAINDER, int CHAINS>
__global__ void lehmer(const int* seeds, int* out, int steps, unsigned modulus) {
  constexpr unsigned MODULUS = 0x7fffffff;
  int first = blockIdx.x * blockDim.x * CHAINS + threadIdx.x;
  unsigned states[CHAINS];
  for (int j = 0; j < CHAINS; ++j) states[j] = seeds[first + j * blockDim.x];
  for (int step = 0; step < steps; ++step) {
    for (int j = 0; j < CHAINS; ++j) {
      unsigned long long product = states[j] * 48271ull;
      unsigned folded = (product & MODULUS) + (product >> 31);
      if (REMAINDER == DIVIDE) states[j] = product % modulus;
      if (REMAINDER == CONSTANT) states[j] = product % MODULUS;
      if (REMAINDER == FOLD) states[j] = min(folded, folded - MODULUS);
    }
  }
  for (int j = 0; j < CHAINS; ++j) out[first + j * blockDim.x] = states[j];
}
