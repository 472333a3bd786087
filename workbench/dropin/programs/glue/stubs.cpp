// Linked into a user's library in place of CUDA's. The build lists the functions that it calls in calls.inc.
#include "bridge.h"

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start, _etext;

static Word bits(double real) {
  Word word;
  __builtin_memcpy(&word, &real, sizeof word);
  return word;
}

// No function that is served takes more than 24 words of integers, pointers and structs, and two floats. A stub passes
// that many on, and Python ignores those that the caller did not give. Stubs are hidden, so that a real CUDA runtime in
// the same process neither replaces them nor is replaced.
#define WORDS(T) \
  T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n, T o, T p, T q, T r, T s, T t, T u, T v, T w, T x
#define STUB(name)                                                                              \
  extern "C" __attribute__((visibility("hidden"))) Word name(WORDS(Word), double y, double z) { \
    const Word arguments[] = {WORDS(), bits(y), bits(z)};                                       \
    return workbench_serve(&__ehdr_start, #name, arguments);                                    \
  }
// With -rdc, each of `count` files registers itself through a function of its own.
#define LINKED(name, count)                                                                 \
  extern "C" __attribute__((visibility("hidden"))) void name(Word callback, Word wrapper) { \
    const Word arguments[26] = {callback, wrapper, count};                                  \
    workbench_serve(&__ehdr_start, "__cudaRegisterLinkedBinary", arguments);                \
  }
#include "calls.inc"

extern "C" void __real_exit(int status);

extern "C" __attribute__((visibility("hidden"))) void __wrap_exit(int status) {
  workbench_exit(status);
  __real_exit(status);
}

// This runs ahead of the library's other constructors, which register its kernels.
__attribute__((constructor(101))) static void announce() {
  const Word arguments[26] = {(Word)&_etext, (Word)cuTensorMapEncodeTiled};
  workbench_serve(&__ehdr_start, "", arguments);
}
