// NVRTC has no C library. The headers in this folder stand in for the parts that kernels use.
#pragma once

#include <cuda/std/cstdint>

using cuda::std::int8_t, cuda::std::int16_t, cuda::std::int32_t, cuda::std::int64_t;
using cuda::std::intptr_t, cuda::std::uintptr_t, cuda::std::intmax_t, cuda::std::uintmax_t;
using cuda::std::uint8_t, cuda::std::uint16_t, cuda::std::uint32_t, cuda::std::uint64_t;

namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::intptr_t, ::intmax_t;
using ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::uintptr_t, ::uintmax_t;
}  // namespace std
