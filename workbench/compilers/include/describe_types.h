// Spells out types as numbers in a template's arguments, which its mangled name then shows.
// A user's -D macros come before this header, so it avoids the usual names of constants.
#pragma once

struct __half;
struct __nv_bfloat16;

namespace workbench_types {

template <class Subject, class... Others>
constexpr bool AMONG = false;
template <class Subject, class First, class... Others>
constexpr bool AMONG<Subject, First, Others...> = AMONG<Subject, Others...>;
template <class Subject, class... Others>
constexpr bool AMONG<Subject, Subject, Others...> = true;

// Whether a type's own name ends in these letters, whatever namespace or header declares it.
template <class Subject, int LENGTH_OF_NAME>
constexpr bool is_named(const char (&name)[LENGTH_OF_NAME]) {
  const char* function = __PRETTY_FUNCTION__;
  for (int start = 0; function[start] && function[start] != '<'; ++start) {
    int matched = 0;
    while (matched < LENGTH_OF_NAME - 1 && function[start + matched] == name[matched]) ++matched;
    if (matched == LENGTH_OF_NAME - 1 && (function[start + matched] == ';' || function[start + matched] == ','))
      return true;
  }
  return false;
}

// Converts to one type and no other, so that a list of them initialises only a struct that is made of that type.
template <class Wanted>
struct Exactly {
  template <class Subject, class = char[AMONG<Subject, Wanted> ? 1 : -1]>
  operator Subject() const;
};

template <class Valid, class Subject, class... Items>
constexpr bool IS_INITIALISED_BY = false;
template <class Subject, class... Items>
constexpr bool IS_INITIALISED_BY<decltype(void(Subject{Items{}...})), Subject, Items...> = true;

// Whether as many elements as fill it initialise it: an aggregate's members, or the parameters of a constructor.
template <class Subject, class Element, int BYTES_OF_ELEMENT, class... Items>
constexpr bool is_made_of() {
  constexpr int count = sizeof(Subject) / BYTES_OF_ELEMENT;
  if constexpr (__is_aggregate(Subject) ? count > 128 || !IS_INITIALISED_BY<void, Subject, Exactly<Element>>
                                        : count < 2 || count > 4) {
    return false;
  } else if constexpr (sizeof...(Items) < count) {
    return is_made_of<Subject, Element, BYTES_OF_ELEMENT, Exactly<Element>, Items...>();
  } else {
    return count * BYTES_OF_ELEMENT == sizeof(Subject) && IS_INITIALISED_BY<void, Subject, Items...>;
  }
}

// The position of a scalar's type in the table of cuda.py, or 0 for any other type.
template <class Subject>
constexpr int number() {
  if constexpr (__is_enum(Subject)) {
    return number<__underlying_type(Subject)>();
  } else if constexpr (AMONG<Subject, char, signed char, short, int, long, long long, unsigned char, unsigned short,
                             unsigned, unsigned long, unsigned long long>) {
    return 6 + 4 * (Subject(-1) > Subject(0)) + (sizeof(Subject) == 8 ? 3 : sizeof(Subject) / 2);
  } else {
    return AMONG<Subject, __half> + 2 * AMONG<Subject, __nv_bfloat16> + 3 * AMONG<Subject, float> +
           4 * AMONG<Subject, double> + 5 * AMONG<Subject, bool>;
  }
}

template <class Subject, class... Elements>
constexpr int element_among() {
  return (0 + ... + (is_made_of<Subject, Elements, sizeof(Elements)>() * number<Elements>()));
}

// The same for the elements of a struct, if they all have one type.
template <class Subject>
constexpr int element() {
  if (is_named<Subject>("__half2") || is_named<Subject>(":Half") || is_named<Subject>(":half_t")) return 1;
  if (is_named<Subject>("__nv_bfloat162") || is_named<Subject>(":BFloat16") || is_named<Subject>(":bfloat16_t"))
    return 2;
  if (is_named<Subject>("fp8_e4m3") || is_named<Subject>("Float8_e4m3fn") || is_named<Subject>("float_e4m3_t"))
    return 14;
  if (is_named<Subject>("fp8_e5m2") || is_named<Subject>("Float8_e5m2") || is_named<Subject>("float_e5m2_t")) return 15;
  if constexpr (__is_aggregate(Subject) && !__is_union(Subject)) {
    return is_made_of<Subject, __half, 2>() + 2 * is_made_of<Subject, __nv_bfloat16, 2>() +
           element_among<Subject, float, double, signed char, short, int, long, long long, unsigned char,
                         unsigned short, unsigned, unsigned long, unsigned long long>();
  }
  if constexpr (__is_class(Subject)) {
    // A constructor that is a template takes elements of any type, and so tells nothing.
    constexpr int found = element_among<Subject, float, double>();
    return is_made_of<Subject, int, 4>() || is_made_of<Subject, long, 8>() ? 0 : found;
  }
  return 0;
}

// From the lowest bit: 4 for the number, 1 for a struct, 3 for the levels of pointers to it, 16 for its alignment, and
// then its size. A type without a size, such as void, has only its levels.
struct Unsized {
  static constexpr long long PACKED_DESCRIPTION = 0;
};
template <class Subject, class = void>
struct Sized : Unsized {};
template <class Subject>
struct Sized<Subject, decltype(void(sizeof(Subject)))> {
  static constexpr long long PACKED_DESCRIPTION = (long long)sizeof(Subject) << 24 | alignof(Subject) << 8 |
                                                  (number<Subject>() ? number<Subject>() : 16 | element<Subject>());
};

template <class Subject>
struct Description : Sized<Subject> {};
template <>
struct Description<void> : Unsized {};
template <class Subject>
struct Description<const Subject> : Description<Subject> {};
template <class Subject>
struct Description<volatile Subject> : Description<Subject> {};
template <class Subject>
struct Description<const volatile Subject> : Description<Subject> {};
template <class Subject>
struct Description<Subject* __restrict__> : Description<Subject*> {};
template <class Subject>
struct Description<Subject&> : Description<Subject*> {};  // A reference is passed as a pointer.
template <class Subject, decltype(sizeof(0)) EXTENT>
struct Description<Subject (*)[EXTENT]> : Description<Subject*> {};
template <class Result, class... Parameters>
struct Description<Result(Parameters...)> : Unsized {};
template <class Subject>
struct Description<Subject*> {
  static constexpr long long PACKED_DESCRIPTION = Description<Subject>::PACKED_DESCRIPTION + (1 << 5);
};

template <long long... DESCRIPTIONS>
struct Numbers {};

template <class Subject>
constexpr long long DESCRIPTION = Description<Subject>::PACKED_DESCRIPTION;

template <class... Types>
using Described = Numbers<DESCRIPTION<Types>...>;

// A variable: its elements, whether they are const, and its extents.
template <class Subject, long long... EXTENTS>
struct Shaped {
  using Described = Numbers<DESCRIPTION<Subject>, AMONG<Subject, const Subject>, EXTENTS...>;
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
