// With linked_second.cu, a program that needs -rdc. Each has strings, a static function and a template of its own.
#include "linked.h"

static __device__ __noinline__ int own(int x) { return x + 1; }
__managed__ int result;

__global__ void combine(int index) {
  printf("first\n");
  result = own(squared(looked_up(index))) + table[0];
}

int main(int count, char**) {
  const int values[] = {100, 3};
  cudaMemcpyToSymbol(table, values, sizeof values);
  combine<<<1, 1>>>(count);
  cudaDeviceSynchronize();
  printf("%d\n", result);
}
