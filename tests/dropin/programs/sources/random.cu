// A device's generator must give what the host's does, and so must the same generator in a kernel.
#include <curand.h>
#include <curand_kernel.h>
#include <string.h>

#include "check.h"

__global__ void compare(const unsigned* expected) {
  curandState state;
  curand_init(7, threadIdx.x, 0, &state);
  if (curand(&state) != expected[threadIdx.x]) __trap();
}

int main(int count, char**) {
  curandGenerator_t device, host;
  float *data, copied[1000], expected[1000], sum = 0;
  OK(cudaMalloc(&data, sizeof copied));
  EXPECT(!curandCreateGenerator(&device, CURAND_RNG_PSEUDO_XORWOW));
  EXPECT(!curandCreateGeneratorHost(&host, CURAND_RNG_PSEUDO_XORWOW));
  EXPECT(!curandSetPseudoRandomGeneratorSeed(device, 7) && !curandSetPseudoRandomGeneratorSeed(host, 7));
  EXPECT(!curandGenerate(device, (unsigned*)data, 4) && !curandGenerate(host, (unsigned*)expected, 4));
  compare<<<1, 4>>>((unsigned*)data);
  EXPECT(!curandGenerateNormal(device, data, 1000, 50, 2) && !curandGenerateNormal(host, expected, 1000, 50, 2));
  OK(cudaMemcpy(copied, data, sizeof copied, cudaMemcpyDeviceToHost));
  for (float x : copied) sum += (x - 50) * (x - 50);
  EXPECT(!memcmp(copied, expected, sizeof copied) && 3500 < sum && sum < 4500);
  EXPECT(curandGenerateNormal(device, data, 3, 0, 1) == CURAND_STATUS_LENGTH_NOT_MULTIPLE);
  if (count > 1) curandGenerateUniformDouble(device, (double*)data, 501);  // generates too much
  EXPECT(!curandDestroyGenerator(device) && curandDestroyGenerator(device) == CURAND_STATUS_NOT_INITIALIZED);
}
