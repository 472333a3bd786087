// NVRTC has no C library. The headers in this folder stand in for the parts that kernels use.
#pragma once

#include <cuda/std/cstdint>

#define WB_INTEGERS(prefix) \
  using ::cuda::std::prefix##8_t, ::cuda::std::prefix##16_t, ::cuda::std::prefix##32_t, ::cuda::std::prefix##64_t;
#define WB_FAMILY(name) \
  WB_INTEGERS(name)     \
  WB_INTEGERS(name##_fast) WB_INTEGERS(name##_least) using ::cuda::std::name##ptr_t, ::cuda::std::name##max_t

WB_FAMILY(int);
WB_FAMILY(uint);

namespace std {
WB_FAMILY(int);
WB_FAMILY(uint);
}  // namespace std

#undef WB_INTEGERS
#undef WB_FAMILY
