// The second file of the correct program. It declares cuBLAS's functions itself, since their headers are optional.
#include <math.h>
#include <stdint.h>

#include <vector>

#include "check.h"

extern "C" {
int cublasCreate_v2(void**);
int cublasSgemm_v2(void*, int, int, int, int, int, const float*, const float*, int, const float*, int, const float*,
                   float*, int);
int cublasGemmStridedBatchedEx(void*, int, int, int, int, int, const void*, const void*, int, int, long long,
                               const void*, int, int, long long, const void*, void*, int, int, long long, int, int,
                               int);
int cublasLtMatrixLayoutCreate(void**, int, uint64_t, uint64_t, int64_t);
int cublasLtMatrixLayoutSetAttribute(void*, int, const void*, size_t);
int cublasLtMatmulDescCreate(void**, int, int);
int cublasLtMatmulDescSetAttribute(void*, int, const void*, size_t);
int cublasLtMatmul(void*, void*, const void*, const void*, void*, const void*, void*, const void*, const void*, void*,
                   void*, void*, const void*, void*, size_t, cudaStream_t);
int cublasSetVector(int, int, const void*, int, void*, int);
int cublasGetMatrix(int, int, int, const void*, int, void*, int);
int cublasSetPointerMode_v2(void*, int);
int cublasDaxpy_v2(void*, int, const double*, const double*, int, double*, int);
int cublasDscal_v2(void*, int, const double*, double*, int);
int cublasDdot_v2(void*, int, const double*, int, const double*, int, double*);
int cublasDnrm2_v2(void*, int, const double*, int, double*);
int cublasIdamax_v2(void*, int, const double*, int, int*);
int cublasDgemv_v2(void*, int, int, int, const double*, const double*, int, const double*, int, const double*, double*,
                   int);
int cublasDgeam(void*, int, int, int, int, const double*, const double*, int, const double*, const double*, int,
                double*, int);
int cublasDgemmBatched(void*, int, int, int, int, int, const double*, double**, int, double**, int, const double*,
                       double**, int, int);
}

const int PLAIN = 0, TRANSPOSED = 1, INVALID_VALUE = 7, COMPUTE_32F = 68, SCALARS_ON_DEVICE = 1;

static bool holds(const double* device, std::vector<double> expected) {
  std::vector<double> found(expected.size());
  return !cublasGetMatrix(1, found.size(), 8, device, 1, found.data(), 1) && found == expected;
}

static void use_vectors(void* handle) {
  const double values[] = {1, 2, 3, 4, 5, 6}, one = 1, ten = 10, zero = 0;
  double *a, *y, **table, result;
  int index;
  cudaMalloc(&a, 48), cudaMalloc(&y, 48), cudaMallocManaged(&table, 32);
  EXPECT(!cublasSetVector(6, 8, values, 1, a, 1) && !cublasSetVector(3, 8, values, 2, y, 1) && holds(y, {1, 3, 5}));
  EXPECT(!cublasDaxpy_v2(handle, 3, &ten, a, -1, y, 1) && holds(y, {31, 23, 15}));
  EXPECT(!cublasDdot_v2(handle, 2, a, 2, y, 1, &result) && result == 100);
  EXPECT(!cublasDnrm2_v2(handle, 2, a + 2, 1, &result) && result == 5);
  EXPECT(!cublasIdamax_v2(handle, 3, a, 2, &index) && index == 3);
  // A is [1 3 5; 2 4 6].
  EXPECT(!cublasDgemv_v2(handle, PLAIN, 2, 3, &one, a, 2, a, 1, &ten, y, 1) && holds(y, {332, 258, 15}));
  EXPECT(!cublasDgemv_v2(handle, TRANSPOSED, 2, 3, &one, a, 2, a, 1, &zero, y, -1) && holds(y, {17, 11, 5}));
  EXPECT(!cublasDgeam(handle, TRANSPOSED, PLAIN, 3, 2, &ten, a, 2, &one, a, 3, y, 3) &&
         holds(y, {11, 32, 53, 24, 45, 66}));
  table[0] = a + 4, table[1] = a + 1, table[2] = y + 1, table[3] = y;
  EXPECT(!cublasDgemmBatched(handle, PLAIN, PLAIN, 1, 1, 1, &one, table, 1, table, 1, &zero, table + 2, 1, 2));
  EXPECT(!cublasSetPointerMode_v2(handle, SCALARS_ON_DEVICE) && !cublasDscal_v2(handle, 2, a + 2, y, 1));
  EXPECT(!cublasDdot_v2(handle, 2, a, 1, a, 1, y + 2) && holds(y, {12, 75, 5}));
}

static void use_light_interface(void* handle) {
  const int ORDER = 1, BY_ROWS = 1, COMPUTE_64F = 70, OPERATION_B = 4, EPILOGUE = 7, BIAS = 8, RELU_AND_BIAS = 6;
  const double values[] = {1, 2, 3, 4, 5, 6, -10, -25}, one = 1, zero = 0;
  double *a, *d;
  void *matmul, *wide, *square, *by_rows;
  cudaMalloc(&a, 64), cudaMalloc(&d, 32), cublasSetVector(8, 8, values, 1, a, 1);
  const double* bias = a + 6;
  cublasLtMatrixLayoutCreate(&wide, CUDA_R_64F, 2, 3, 2), cublasLtMatrixLayoutCreate(&square, CUDA_R_64F, 2, 2, 2);
  cublasLtMatrixLayoutCreate(&by_rows, CUDA_R_64F, 2, 2, 2),
      cublasLtMatrixLayoutSetAttribute(by_rows, ORDER, &BY_ROWS, 4);
  cublasLtMatmulDescCreate(&matmul, COMPUTE_64F, CUDA_R_64F);
  EXPECT(cublasLtMatmul(handle, matmul, &one, a, wide, a, wide, &zero, d, square, d, square, 0, 0, 0, 0) ==
         INVALID_VALUE);
  // [1 2; 3 4] times [1 3; 2 4], plus the latter, is [6 14; 13 29].
  EXPECT(!cublasLtMatmul(handle, matmul, &one, a, by_rows, a, square, &one, a, square, d, by_rows, 0, 0, 0, 0));
  EXPECT(holds(d, {6, 14, 13, 29}));
  cublasLtMatmulDescSetAttribute(matmul, OPERATION_B, &TRANSPOSED, 4);
  cublasLtMatmulDescSetAttribute(matmul, EPILOGUE, &RELU_AND_BIAS, 4);
  cublasLtMatmulDescSetAttribute(matmul, BIAS, &bias, 8);
  // [1 3; 2 4] times its transpose is [10 14; 14 20].
  EXPECT(!cublasLtMatmul(handle, matmul, &one, a, square, a, square, &zero, d, square, d, square, 0, 0, 0, 0));
  EXPECT(holds(d, {0, 0, 4, 0}));
}

void use_blas() {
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
  use_vectors(handle);
  use_light_interface(handle);
}
