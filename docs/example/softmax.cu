// y = the softmax of each row of x, bit-equal to softmax_spec.py.
// Order:  thread t sums columns t, t + THREADS, ...; a butterfly adds the lanes, and then the warps add up from 0.
// Launch: a block of THREADS threads for each row.
constexpr int THREADS = 128, WARPS = THREADS / 32;
constexpr float LOG2_E = 1.442695f;

template <class Combine>
__device__ float reduce(float value, float* partial, Combine combine) {
  for (int step = 16; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < WARPS; ++warp) value = combine(value, partial[warp]);
  __syncthreads();  // the next reduction overwrites `partial`
  return value;
}

__global__ void softmax(const float* x, float* y, int n) {
  __shared__ float partial[WARPS];
  x += size_t(blockIdx.x) * n, y += size_t(blockIdx.x) * n;

  float most = x[0];
  for (int i = threadIdx.x; i < n; i += THREADS) most = fmaxf(most, x[i]);
  most = reduce(most, partial, [](float a, float b) { return fmaxf(a, b); });

  float total = 0;
  for (int i = threadIdx.x; i < n; i += THREADS) total += exp2f((x[i] - most) * LOG2_E);
  total = reduce(total, partial, [](float a, float b) { return a + b; });

  for (int i = threadIdx.x; i < n; i += THREADS) y[i] = exp2f((x[i] - most) * LOG2_E) / total;
}
