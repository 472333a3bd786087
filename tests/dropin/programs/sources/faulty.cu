// The argument chooses a fault. The tests find the lines that a report must show by the comments on them.
#include <assert.h>
#include <string.h>

#include "check.h"

__global__ void fill(int* out, int value) { out[threadIdx.x] = value; }  // stores
__global__ void twice(int* data) { data[threadIdx.x] *= 2; }             // doubles
__global__ void collide(int* out) { *out = threadIdx.x; }                // collides
__global__ void insist(int value) { assert(value); }                     // asserts

void misuse_memory(int* data) {
  int host[16] = {}, *pinned;
  FAILS(cudaMemcpy(data + 1, host, 32, cudaMemcpyHostToDevice), cudaErrorInvalidValue);    // copies too much
  FAILS(cudaMemset(data - 1, 0, 4), cudaErrorInvalidValue);                                // fills too early
  FAILS(cudaMemcpy((void*)4096, data, 4, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);  // copies to nowhere
  FAILS(cudaFree(data + 1), cudaErrorInvalidValue);                                        // frees the middle
  OK(cudaMallocHost(&pinned, 4));
  FAILS(cudaFree(pinned), cudaErrorInvalidValue);                                   // frees pinned
  OK(cudaFree(data));                                                               // frees first
  FAILS(cudaMemcpy(host, data, 4, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);  // copies freed
  FAILS(cudaFree(data), cudaErrorInvalidValue);                                     // frees again
}

void misuse_kernels(int* data) {
  fill<<<1, 9>>>(data, 1);  // launches too many
  EXPECT(cudaDeviceSynchronize() == cudaErrorIllegalAddress && cudaFree(data) == cudaErrorIllegalAddress);
  OK(cudaDeviceReset());    // resets
  fill<<<1, 1>>>(data, 1);  // launches on freed
  OK(cudaDeviceReset());
  insist<<<1, 1>>>(0);
  EXPECT(cudaDeviceSynchronize() == cudaErrorAssert);
}

void fail_assertion(bool is_handled) {
  insist<<<1, 1>>>(0);
  cudaError_t error = cudaDeviceSynchronize();
  printf("%s\n", cudaGetErrorName(is_handled ? error : cudaSuccess));
}

void use_undefined(int* data) {
  int* copy;
  OK(cudaMalloc(&copy, 32));  // allocates the copy
  OK(cudaMemset(copy, 0, 32));
  fill<<<1, 7>>>(data, 1);
  OK(cudaMemcpy(copy, data, 32, cudaMemcpyDeviceToDevice));
  twice<<<1, 7>>>(copy);
  twice<<<1, 8>>>(copy);  // launches on undefined
}

extern "C" int cublasCreate_v2(void**);
extern "C" int cublasSgemm_v2(void*, int, int, int, int, int, float*, float*, int, float*, int, float*, float*, int);

void multiply_undefined(float* data) {
  void* handle;
  float one = 1, zero = 0;
  cublasCreate_v2(&handle);
  cublasSgemm_v2(handle, 0, 0, 1, 1, 1, &one, data, 1, data, 1, &zero, data + 1, 1);  // multiplies
}

int main(int, char** words) {
  auto is = [=](const char* name) { return !strcmp(words[1], name); };
  int* data;
  OK(cudaMalloc(&data, 32));  // allocates
  printf("began\n");
  if (is("memory")) misuse_memory(data);
  if (is("kernels")) misuse_kernels(data);
  if (is("handled") || is("ignored")) fail_assertion(is("handled"));
  if (is("undefined")) use_undefined(data);
  if (is("blas")) multiply_undefined((float*)data);
  if (is("race")) collide<<<1, 64>>>(data);
  if (is("crash")) *data = 1;  // crashes
  if (is("exit")) exit(42);
  if (is("texture")) cudaDestroyTextureObject(0);  // uses a texture
  printf("ended\n");
  exit(0);
}
