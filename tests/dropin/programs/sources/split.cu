// The first kernel can do without the rest of its file. The others share a variable, or a pointer to a function.
#include <assert.h>

typedef int (*Function)(int);
__device__ int total;

__device__ __noinline__ int doubled(int x) { return 2 * x; }
__device__ int positive(int x) {
  assert(x > 0);  // insists
  return x;
}

extern "C" __global__ void plain(int* x) { *x = doubled(positive(*x)); }
extern "C" __global__ void accumulate(int* x) { *x = total += *x; }
extern "C" __global__ void subtract(int* x) { *x = total -= *x; }
extern "C" __global__ void point(Function* to) { *to = doubled; }
extern "C" __global__ void follow(Function* to, int* x) { *x = (*to)(*x); }

void run_all(int* x) {
  Function* pointer;
  cudaMalloc(&pointer, sizeof(Function));
  plain<<<1, 1>>>(x);
  accumulate<<<1, 1>>>(x + 1);
  subtract<<<1, 1>>>(x + 2);
  point<<<1, 1>>>(pointer);
  follow<<<1, 1>>>(pointer, x + 3);
}
