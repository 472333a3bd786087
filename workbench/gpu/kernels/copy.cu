// out = source, between any two layouts of one shape; the twin of emulator/kernels/copy.py.
// Launch: blocks of (32, planes); a unit takes C::unroll vectors.
#include "walk.cuh"

template <class C>
using WalkOf = Walk<typename C::index, C::rank, 2>;

template <class C, class T = typename C::element>
DEVICE void copy_share(u32 cube, const T* source, T* out, const WalkOf<C>& walk) {
  VectorPlace<typename C::index, 2> places[C::unroll];
  T values[C::unroll * C::vector];
#pragma unroll
  for (int turn = 0; turn < C::unroll; ++turn) {
    const auto place = places[turn] = walk.template locate<C::vector, C::unroll, C::ragged>(cube, turn);
    load<C::source, C::vector>(values + turn * C::vector, source, place.offsets[0], walk.steps[0], place.present,
                               place.inner);
  }
#pragma unroll
  for (int turn = 0; turn < C::unroll; ++turn) {
    const auto place = places[turn];
    store<C::out, C::vector>(values + turn * C::vector, out, place.offsets[1], walk.steps[1], place.present);
  }
}

template <class A>
__global__ void copy(const typename A::element* source, typename A::element* out, WalkOf<A> walk) {
  copy_share<A>(blockIdx.x, source, out, walk);
}

// Makes two copies in one launch. Cubes before `split` make the first, and the others the second.
template <class A, class B>
__global__ void copy_both(const typename A::element* a, typename A::element* a_out, WalkOf<A> a_walk,
                          const typename B::element* b, typename B::element* b_out, WalkOf<B> b_walk, u32 split) {
  if (blockIdx.x < split) {
    copy_share<A>(blockIdx.x, a, a_out, a_walk);
  } else {
    copy_share<B>(blockIdx.x - split, b, b_out, b_walk);
  }
}
