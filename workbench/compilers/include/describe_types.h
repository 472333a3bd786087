// Spells out types as numbers in a template's arguments, which its mangled name then shows.
#pragma once

struct __half;
struct __nv_bfloat16;

namespace workbench_types {

// The numbers are positions in frontend.py's table. A pointer has 100 plus the number of what it points to.
template <class Subject>
constexpr int integer() {
  return 6 + 4 * (Subject(-1) > Subject(0)) + (sizeof(Subject) == 8 ? 3 : sizeof(Subject) / 2);
}

template <class Subject, class... Others>
constexpr bool AMONG = false;
template <class Subject, class First, class... Others>
constexpr bool AMONG<Subject, First, Others...> = AMONG<Subject, Others...>;
template <class Subject, class... Others>
constexpr bool AMONG<Subject, Subject, Others...> = true;

template <class Subject>
struct Number {
  static constexpr int of() {
    if constexpr (__is_enum(Subject)) {
      return Number<__underlying_type(Subject)>::of();
    } else if constexpr (AMONG<Subject, char, signed char, short, int, long, long long, unsigned char, unsigned short,
                               unsigned, unsigned long, unsigned long long>) {
      return integer<Subject>();
    } else {
      return AMONG<Subject, __half> + 2 * AMONG<Subject, __nv_bfloat16> + 3 * AMONG<Subject, float> +
             4 * AMONG<Subject, double> + 5 * AMONG<Subject, bool>;
    }
  }
};
template <class Subject>
struct Number<const Subject> : Number<Subject> {};
template <class Subject>
struct Number<volatile Subject> : Number<Subject> {};
template <class Subject>
struct Number<const volatile Subject> : Number<Subject> {};
template <class Subject>
struct Number<Subject* __restrict__> : Number<Subject*> {};
template <class Subject>
struct Number<Subject*> {
  static constexpr int of() { return 100 + Number<Subject>::of() % 100 * (Number<Subject>::of() < 100); }
};

template <long long... DESCRIPTIONS>
struct Numbers {};

template <class Subject>
constexpr long long DESCRIPTION = sizeof(Subject) * 1000000 + alignof(Subject) * 1000 + Number<Subject>::of();
template <class Subject>
constexpr long long DESCRIPTION<Subject&> = DESCRIPTION<Subject*>;  // a reference is passed as a pointer

template <class... Types>
using Described = Numbers<DESCRIPTION<Types>...>;

// A variable: its elements, whether they are const, and its extents.
template <class Subject, long long... EXTENTS>
struct Shaped {
  using Description = Numbers<DESCRIPTION<Subject>, AMONG<Subject, const Subject>, EXTENTS...>;
};
template <class Subject, decltype(sizeof(0)) EXTENT, long long... EXTENTS>
struct Shaped<Subject[EXTENT], EXTENTS...> : Shaped<Subject, EXTENTS..., EXTENT> {};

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
