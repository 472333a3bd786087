#include "linked.h"

static __device__ __noinline__ int own(int x) { return 2 * x; }
__device__ int table[2];

__device__ int looked_up(int index) {
  printf("second\n");
  return own(squared(min(table[index], 50)));  // looks up
}
