// The second file of the correct program. It declares cuBLAS's functions itself, since their headers are optional.
#include <math.h>

#include "check.h"

extern "C" {
int cublasCreate_v2(void**);
int cublasSgemm_v2(void*, int, int, int, int, int, const float*, const float*, int, const float*, int, const float*,
                   float*, int);
int cublasGemmStridedBatchedEx(void*, int, int, int, int, int, const void*, const void*, int, int, long long,
                               const void*, int, int, long long, const void*, void*, int, int, long long, int, int,
                               int);
}

void use_blas() {
  const int PLAIN = 0, TRANSPOSED = 1, INVALID_VALUE = 7, COMPUTE_32F = 68;
  void* handle;
  float *a, one = 1, two = 2, zero = 0;
  OK(cudaMallocManaged(&a, 16 * sizeof(float)));
  float *b = a + 6, *c = a + 12;
  for (int i = 0; i < 16; ++i) a[i] = i < 12 ? i + 1 : NAN;
  EXPECT(!cublasCreate_v2(&handle));
  // A is [1 3 5; 2 4 6], and B transposed is [7 8; 9 10; 11 12].
  EXPECT(!cublasSgemm_v2(handle, PLAIN, TRANSPOSED, 2, 2, 3, &two, a, 2, b, 2, &zero, c, 2));
  OK(cudaDeviceSynchronize());
  EXPECT(c[0] == 178 && c[1] == 232 && c[2] == 196 && c[3] == 256);
  EXPECT(!cublasGemmStridedBatchedEx(handle, TRANSPOSED, PLAIN, 1, 1, 2, &one, a, CUDA_R_32F, 2, 2, b, CUDA_R_32F, 2, 0,
                                     &one, c, CUDA_R_32F, 1, 3, 2, COMPUTE_32F, 0));
  OK(cudaDeviceSynchronize());
  EXPECT(c[0] == 178 + 23 && c[1] == 232 && c[3] == 256 + 53);
  EXPECT(cublasSgemm_v2(handle, PLAIN, PLAIN, 2, 2, 3, &one, a, 2, b, 2, &zero, c, 2) == INVALID_VALUE);
}
