// out = source, between any two layouts of one shape; the twin of emulator/kernels/copy.py::copy.
// Launch: blocks of (32, planes); a unit takes UNROLL vectors.
#include "walk.cuh"

template <class T, class Index, int RANK, int VECTOR, int UNROLL, bool RAGGED, Access SOURCE, Access OUT>
__global__ void copy(const T* source, T* out, Walk<Index, RANK, 2> walk) {
  Place<Index, 2> places[UNROLL];
  T values[UNROLL * VECTOR];
#pragma unroll
  for (int turn = 0; turn < UNROLL; ++turn) {
    const auto place = places[turn] = walk.template locate<VECTOR, UNROLL, RAGGED>(turn);
    load<SOURCE, VECTOR>(values + turn * VECTOR, source, place.offsets[0], walk.steps[0], place.present);
  }
#pragma unroll
  for (int turn = 0; turn < UNROLL; ++turn)
    store<OUT, VECTOR>(values + turn * VECTOR, out, places[turn].offsets[1], walk.steps[1], places[turn].present);
}
