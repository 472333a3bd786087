#include <cuda_fp16.h>

#include <stdexcept>

#include "check.h"

template <class T>
__global__ void scale_kernel(const T* x, T* y, T factor, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * factor;
}

namespace ops {
template <class T>
void scale(const T* x, T* y, T factor, int n, cudaStream_t stream) {
  scale_kernel<<<(n + 31) / 32, 32, 0, stream>>>(x, y, factor, n);
}
template void scale(const float*, float*, float, int, cudaStream_t);
template void scale(const double*, double*, double, int, cudaStream_t);
}  // namespace ops

extern "C" float last_doubled(const float* host, size_t n) {
  float *data, result;
  OK(cudaMalloc(&data, 4));
  OK(cudaMemcpy(data, host + n - 1, 4, cudaMemcpyHostToDevice));
  ops::scale(data, data, 2.f, 1, 0);
  OK(cudaMemcpy(&result, data, 4, cudaMemcpyDeviceToHost));
  OK(cudaFree(data));
  return result;
}

// Each round makes y six times x, in two launches. Only the first `n` of y's two elements are ever written.
extern "C" float in_rounds(int rounds, int n, int used, bool feeds_back) {
  float *x, *y, *z, ones[] = {1, 1}, result;
  for (float** array : {&x, &y, &z}) OK(cudaMalloc(array, 8));
  OK(cudaMemcpy(x, ones, 8, cudaMemcpyHostToDevice));
  for (int round = 0; round < rounds; ++round) {
    OK(cudaMemset(y, 0, 4));
    ops::scale(x, y, 2.f, n, 0);
    ops::scale(y, y, 3.f, n, 0);
    if (feeds_back) OK(cudaMemcpy(x, y, 4, cudaMemcpyDeviceToDevice));
  }
  ops::scale(y, z, 1.f, used, 0);
  OK(cudaMemcpy(&result, z, 4, cudaMemcpyDeviceToHost));
  return result;
}

double weigh(int8_t a, float b, int c, long d, bool e, unsigned f, short g, int h, double i, float j, float k, float l,
             float m, float n, float o, float p, int q) {
  return (double)a + b + c + d + e + f + g + 10 * h + i + j + k + l + m + n + o + 100 * p + 1000 * q;
}

void set_on_host(__half* const* rows, int n) {
  for (int i = 0; i < n; ++i) rows[i][0] = i + 1;
}

void by_value(dim3 grid) {}

int leave(int how, int* pointer) {
  if (how == 0) exit(3);  // leaves
  if (how == 1) throw std::runtime_error("a tantrum");
  if (how == 2) cudaDestroyTextureObject(0);
  return *pointer;  // crashes
}
