// The epilogue: writers round the accumulators and store them; the twin of emulator/kernels/matmul/writers.py.
#pragma once

#include "matmul/stage.cuh"

// COUNT adjacent outputs of one tile, rounded.
template <class C, u32 COUNT, class Out = typename C::out::dtype>
DEVICE Bits<COUNT * sizeof(Out)> results(const typename C::accumulator* acc, u32 first) {
  Vector<Out, COUNT> values;
#pragma unroll
  for (u32 i = 0; i < COUNT; ++i) values.at[i] = rounded<Out>(TileOf<C>::result(acc, first + i));
  return reinterpret<Bits<COUNT * sizeof(Out)>>(values);
}

template <class C, class Matrix>
DEVICE bool inside(Matrix out, Place place) {
  return out.template holds<C::out::check_rows, C::out::check_columns>(place);
}

template <class C, class Matrix, class Values>
DEVICE void store(Matrix out, Place place, Values values) {
  if (C::out::access > 1) out.column_stride = 1;
  *reinterpret_cast<Values*>(out.at(place)) = values;
}

// Each unit stores the outputs that it holds.
template <class C, class Matrix>
DEVICE void unit_writer(Matrix out, Place corner, const typename C::accumulator* acc) {
  using Tile = TileOf<C>;
  constexpr u32 COUNT = WIDEST<typename C::out::dtype, Tile::RUN | C::out::access>;
  if (!Tile::holds_outputs(threadIdx.x)) return;
#pragma unroll
  for (u32 output = 0; output < Tile::OUTPUTS; output += COUNT) {
    const Place place = corner + Tile::place(threadIdx.x, output);
    if (inside<C>(out, place)) store<C>(out, place, results<C, COUNT>(acc, output));
  }
}

// The plane gathers a tile in shared memory, and its lanes copy out neighbouring vectors.
template <class C, class Matrix>
DEVICE void plane_writer(Matrix out, Place corner, const typename C::accumulator* acc) {
  using Tile = TileOf<C>;
  using Out = typename C::out::dtype;
  using Scratch = typename C::out::scratch;
  using Layout = StageLayout<Scratch>;
  constexpr u32 COUNT = WIDEST<Out, Tile::RUN>, ACCESS = C::out::access;
  const u32 lane = threadIdx.x, scratch = shared_start() + (threadIdx.y - C::load_planes) * Scratch::bytes;
  if (Tile::holds_outputs(lane)) {
#pragma unroll
    for (u32 output = 0; output < Tile::OUTPUTS; output += COUNT) {
      const u32 address =
          Layout::address(scratch, Layout::offset(Tile::place(lane, 0)), Layout::offset(Tile::place(0, output)));
      shared_at<Bits<COUNT * sizeof(Out)>>(address) = results<C, COUNT>(acc, output);
    }
  }
  __syncwarp();  // the scratch tile has been written
#pragma unroll 16
  for (u32 first = 0; first < Scratch::elements; first += PLANE * ACCESS) {
    const u32 position = first + lane * ACCESS;
    const Place place = corner + Layout::source(position);
    if ((Scratch::elements % (PLANE * ACCESS) == 0 || position < Scratch::elements) && inside<C>(out, place))
      store<C>(out, place, shared_at<Bits<ACCESS * sizeof(Out)>>(Layout::address(scratch, lane * ACCESS, first)));
  }
  __syncwarp();  // the scratch tile has been read
}

template <class C, class Matrix>
DEVICE void write(Matrix out, const Partition<C>& partition) {
#pragma unroll
  for (u32 tile = 0; tile < C::partition::m * C::partition::n; ++tile) {
    const u32 i = tile / C::partition::n, j = tile % C::partition::n;
    if constexpr (C::out::by_planes) {
      plane_writer<C>(out, partition.tile_corner(i, j), partition.acc[i][j]);
    } else {
      unit_writer<C>(out, partition.tile_corner(i, j), partition.acc[i][j]);
    }
  }
}
