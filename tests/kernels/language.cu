// C++ as kernels use it, with the C headers.
#include <assert.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>

#include <cfloat>
#include <cmath>

struct Affine {
  char shift;
  double scale;
  const float* values;
  short taps[3];
  struct {
    float* to;
    bool negate;
  } result;
};

__global__ void arguments(Affine job, const float* const* rows, const float* absent, int2 pair, uint8_t count) {
  double sum = job.values[threadIdx.x] * job.scale + job.shift + job.taps[threadIdx.x % 3] + pair.x * pair.y;
  for (int row = 0; row < count; row++) sum += rows[row][threadIdx.x];
  if (absent) sum += *absent;
  job.result.to[threadIdx.x] = job.result.negate ? -sum : sum;
}

__constant__ struct {
  short offset;
  float weight;
} terms[3] = {{1, .5f}, {-2, .25f}, {3, -2}};
__device__ int primes[] = {2, 3, 5, 7, 11};
__device__ int* chosen[] = {primes + 3, primes + 1};
__device__ const char* word = "warp";
__device__ int scratch[32];

__global__ void variables(float* out) {
  int i = threadIdx.x;
  scratch[i] = terms[i % 3].offset * *chosen[i % 2];
  __syncthreads();
  out[i] = scratch[31 - i] * terms[i % 3].weight + word[i % 4];
}

struct Shape {
  virtual float area() const = 0;
};
struct Square : Shape {
  float side;
  Square(float side) : side(side) {}
  float area() const override { return side * side; }
};
struct Disc : Shape {
  float radius;
  Disc(float radius) : radius(radius) {}
  float area() const override { return float(M_PI) * radius * radius; }
};

__noinline__ __device__ float measure(const Shape& shape) { return shape.area(); }

__global__ void virtual_calls(const float* in, float* out) {
  Square square(in[threadIdx.x]);
  Disc disc(in[threadIdx.x]);
  out[threadIdx.x] = measure(in[threadIdx.x] > 0 ? static_cast<Shape&>(square) : disc);
}

struct Tally {
  long long sum;
  char depth;
};
using Rule = Tally (*)(int, Tally);
__device__ Tally halve(int, Tally), decrement(int, Tally);
__device__ Rule rules[] = {halve, decrement};

__device__ Tally descend(int n, Tally tally) {
  if (n == 0) return tally;
  Tally below = rules[n % 2](n, {tally.sum + n, tally.depth});
  return {below.sum, char(below.depth + 1)};
}
__device__ Tally halve(int n, Tally tally) { return descend(n / 2, tally); }
__device__ Tally decrement(int n, Tally tally) { return descend(n - 1, tally); }

__global__ void mutual_recursion(long long* out) {
  Tally tally = descend(threadIdx.x % 16, {});
  out[threadIdx.x] = 100 * tally.sum + tally.depth;
}

__global__ void small_floats(const float2* in, uint16_t* bytes, float4* widened, __nv_bfloat162* halves) {
  int i = threadIdx.x;
  float2 x = make_float2(ldexpf(in[i].x, i % 32 - 14), ldexpf(in[i].y, i % 24 - 12));
  __nv_fp8x2_e4m3 fine(x);
  __nv_fp8x2_e5m2 coarse(x);
  bytes[3 * i] = fine.__x, bytes[3 * i + 1] = coarse.__x;
  bytes[3 * i + 2] = __nv_cvt_float2_to_fp8x2(x, __NV_NOSAT, __NV_E5M2);
  widened[i] = make_float4(float2(fine).x, float2(fine).y, float2(coarse).x, float2(coarse).y);
  __nv_bfloat162 a = __float22bfloat162_rn(in[i]), b = __float22bfloat162_rn(x);
  halves[2 * i] = __hfma2_relu(a, b, __hmax2(a, __hneg2(b)));
  halves[2 * i + 1] = h2exp(a) + h2sqrt(__habs2(b)) / a;
}

template <class T>
__global__ void library(const T* in, T* out) {
  T x = in[threadIdx.x], size = std::fabs(x) + FLT_EPSILON;
  T results[] = {std::exp(x),       std::log1p(size),  std::pow(size, x),       std::erf(x),
                 std::tanh(x),      std::cbrt(x),      std::atan2(x, size + 1), std::fmod(100 * x, T(3)),
                 std::tgamma(size), std::sin(1e6f * x)};
  for (int i = 0; i < 10; i++) out[i * blockDim.x + threadIdx.x] = std::isfinite(results[i]) ? results[i] : FLT_MAX;
}

__global__ void report(const int* in, int* counts) {
  assert(in[threadIdx.x] < 1000);
  if (threadIdx.x == 1) counts[0] = printf("%s %+05d %llx %.2f %c%%\n", word, in[1], 1ull << 40, .125f * in[1], 'z');
}

__global__ void intrinsics(const uint2* in, unsigned* out) {
  unsigned a = in[threadIdx.x].x, b = in[threadIdx.x].y;
  unsigned __int128 wide = (static_cast<unsigned __int128>(a) << 90 | b) / (uint64_t(b) * b + 1);
  unsigned results[] = {__vaddss4(a, b),
                        __vabsdiffu2(a, b),
                        __vsadu4(a, b),
                        __vcmpgts4(a, b),
                        __vavgs2(a, b),
                        __vmaxs4(a, b),
                        __viaddmax_s16x2_relu(a, b, a ^ b),
                        __fns(a, b % 32, 2),
                        __funnelshift_rc(a, b, b % 40),
                        __byte_perm(a, b, a),
                        __usad(a, b, 1),
                        __umul24(a, b),
                        __urhadd(a, b),
                        __dp2a_hi(a, b, 1u),
                        unsigned(wide),
                        __float_as_uint(float(wide))};
  for (int i = 0; i < 16; i++) out[16 * threadIdx.x + i] = results[i];
}
