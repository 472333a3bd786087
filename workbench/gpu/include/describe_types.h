// Spells out types as numbers in a template's arguments, which its mangled name then shows.
#pragma once

struct __half;
struct __nv_bfloat16;

namespace workbench_types {

// The numbers are positions in frontend.py's table. A pointer has 100 plus the number of what it points to.
template <class T>
constexpr int integer() {
  return 6 + 4 * (T(-1) > T(0)) + (sizeof(T) == 8 ? 3 : sizeof(T) / 2);
}

template <class T, class... Others>
constexpr bool AMONG = false;
template <class T, class First, class... Others>
constexpr bool AMONG<T, First, Others...> = AMONG<T, Others...>;
template <class T, class... Others>
constexpr bool AMONG<T, T, Others...> = true;

template <class T>
struct Number {
  static constexpr int of() {
    if constexpr (__is_enum(T)) {
      return Number<__underlying_type(T)>::of();
    } else if constexpr (AMONG<T, char, signed char, short, int, long, long long, unsigned char, unsigned short,
                               unsigned, unsigned long, unsigned long long>) {
      return integer<T>();
    } else {
      return AMONG<T, __half> + 2 * AMONG<T, __nv_bfloat16> + 3 * AMONG<T, float> + 4 * AMONG<T, double> +
             5 * AMONG<T, bool>;
    }
  }
};
template <class T>
struct Number<const T> : Number<T> {};
template <class T>
struct Number<volatile T> : Number<T> {};
template <class T>
struct Number<const volatile T> : Number<T> {};
template <class T>
struct Number<T* __restrict__> : Number<T*> {};
template <class T>
struct Number<T*> {
  static constexpr int of() { return 100 + Number<T>::of() % 100 * (Number<T>::of() < 100); }
};

template <long long... DESCRIPTIONS>
struct Numbers {};

template <class T>
constexpr long long DESCRIPTION = sizeof(T) * 1000000 + alignof(T) * 1000 + Number<T>::of();
template <class T>
constexpr long long DESCRIPTION<T&> = DESCRIPTION<T*>;  // a reference is passed as a pointer

template <class... Types>
using Described = Numbers<DESCRIPTION<Types>...>;

template <class... Parameters>
Described<Parameters...> parameters(void (*)(Parameters...));

template <int POSITION, class First, class... Others>
auto& parameter(void (*)(First, Others...)) {
  if constexpr (POSITION == 0) {
    return *static_cast<First*>(nullptr);
  } else {
    return parameter<POSITION - 1>(static_cast<void (*)(Others...)>(nullptr));
  }
}

template <class>
__global__ void show() {}

}  // namespace workbench_types
