#pragma once

#ifndef offsetof
  #define offsetof(type, member) __INTADDR__(&reinterpret_cast<type*>(0)->member)
#endif

namespace std {
using ::size_t, ::ptrdiff_t;
using nullptr_t = decltype(nullptr);
}  // namespace std
