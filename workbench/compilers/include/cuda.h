// Of the driver's header, kernels need the tensor map alone.
#pragma once

#include <stdint.h>

typedef struct alignas(64) CUtensorMap_st {
  unsigned long long opaque[16];
} CUtensorMap;
