// The functions themselves are built in.
#pragma once

#ifndef INFINITY
  #define INFINITY (__builtin_bit_cast(float, 0x7f800000))
#endif
#ifndef NAN
  #define NAN (__builtin_bit_cast(float, 0x7fc00000))
#endif
#ifndef HUGE_VAL
  #define HUGE_VAL (double(INFINITY))
#endif
#ifndef HUGE_VALF
  #define HUGE_VALF INFINITY
#endif
#define M_E 2.71828182845904523536
#define M_LOG2E 1.44269504088896340736
#define M_LOG10E 0.434294481903251827651
#define M_LN2 0.693147180559945309417
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.785398163397448309616
#define M_1_PI 0.318309886183790671538
#define M_2_PI 0.636619772367581343076
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.707106781186547524401

// Each function has a float twin, and those of one argument take an integer as a double.
#define WB_BOTH(name) using ::name, ::name##f;
#define WB_UNARY(name)                                      \
  WB_BOTH(name)                                             \
  template <class Integer, class = decltype(Integer() % 1)> \
  auto name(Integer x) {                                    \
    return ::name(double(x));                               \
  }

namespace std {
using ::abs, ::signbit, ::isnan, ::isinf, ::isfinite;
// clang-format off
WB_BOTH(fmin) WB_BOTH(fmax) WB_BOTH(fdim) WB_BOTH(fma) WB_BOTH(fmod) WB_BOTH(remainder) WB_BOTH(remquo)
WB_BOTH(copysign) WB_BOTH(pow) WB_BOTH(hypot) WB_BOTH(atan2) WB_BOTH(ldexp) WB_BOTH(scalbn) WB_BOTH(frexp)
WB_BOTH(modf) WB_BOTH(nextafter)
WB_UNARY(fabs) WB_UNARY(exp) WB_UNARY(exp2) WB_UNARY(expm1) WB_UNARY(log) WB_UNARY(log2) WB_UNARY(log10)
WB_UNARY(log1p) WB_UNARY(logb) WB_UNARY(ilogb) WB_UNARY(sqrt) WB_UNARY(cbrt) WB_UNARY(erf) WB_UNARY(erfc)
WB_UNARY(lgamma) WB_UNARY(tgamma) WB_UNARY(floor) WB_UNARY(ceil) WB_UNARY(trunc) WB_UNARY(round) WB_UNARY(rint)
WB_UNARY(nearbyint) WB_UNARY(lround) WB_UNARY(llround) WB_UNARY(lrint) WB_UNARY(llrint) WB_UNARY(sin) WB_UNARY(cos)
WB_UNARY(tan) WB_UNARY(asin) WB_UNARY(acos) WB_UNARY(atan) WB_UNARY(sinh) WB_UNARY(cosh) WB_UNARY(tanh)
WB_UNARY(asinh) WB_UNARY(acosh) WB_UNARY(atanh)
// clang-format on
}  // namespace std

#undef WB_BOTH
#undef WB_UNARY
