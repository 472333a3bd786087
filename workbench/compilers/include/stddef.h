#pragma once

#ifndef offsetof
  #define offsetof(type, member) __INTADDR__(&((type*)0)->member)
#endif

namespace std {
using ::size_t, ::ptrdiff_t, ::memcpy, ::memset, ::printf;
using nullptr_t = decltype(nullptr);
}  // namespace std
