#pragma once
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPECT(holds)                                            \
  do {                                                           \
    if (!(holds)) {                                              \
      printf("%s:%d: not so: %s\n", __FILE__, __LINE__, #holds); \
      exit(99);                                                  \
    }                                                            \
  } while (0)
#define OK(call) EXPECT((call) == cudaSuccess)
// The call fails with this code, which is also the last error until that is taken.
#define FAILS(call, code) EXPECT((call) == (code) && cudaGetLastError() == (code) && !cudaGetLastError())
#define LAUNCH_FAILED(code) \
  EXPECT(cudaPeekAtLastError() == (code) && cudaGetLastError() == (code) && !cudaGetLastError())

void use_blas();
