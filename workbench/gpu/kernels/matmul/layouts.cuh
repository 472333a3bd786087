// Matrices in global memory and stages in shared memory; the twin of emulator/kernels/matmul/layouts.py.
// A template's class parameter is a struct of constants, generated from a record in core/configs/layered.py.
#pragma once

#include "ptx.cuh"

// Every choice that a blueprint makes by name.
enum Name {
  // clang-format off
  REGISTER, VECMAT, MMA, SINGLE, DEFERRED, SIMPLE, DOUBLE, ORDERED, SPECIALIZED, CYCLIC, STRIDED, TILEWISE,
  ROW_MAJOR, COL_MAJOR, SWIZZLE_ROW, SWIZZLE_COL, FROM_PROBLEM, FLATTENED, SM, SPREAD, LHS, RHS, OUT
  // clang-format on
};

struct Place {
  u32 row, column;

  DEVICE Place operator+(Place other) const { return {row + other.row, column + other.column}; }
};

// The most elements of T, up to 16 bytes, that divide a run.
template <class T, u32 RUN>
constexpr u32 WIDEST = (RUN & -RUN) * sizeof(T) < 16 ? RUN & -RUN : 16 / sizeof(T);

// The part of a matrix in global memory from some corner to its far edges.
template <class T, class Index>
struct Matrix {
  T* corner;
  Index row_stride, column_stride;
  Index rows, columns;

  DEVICE Matrix from(Index row, Index column) const {
    using Wide = If<SAME<Index, u32>, u64, Index>;  // 32-bit sums could wrap, which stops constant folding
    T* start = corner + Wide(row) * row_stride + Wide(column) * column_stride;
    return {start, row_stride, column_stride, rows - row, columns - column};
  }

  DEVICE T* at(Place place) const { return from(place.row, place.column).corner; }

  template <bool CHECK_ROWS, bool CHECK_COLUMNS>
  DEVICE bool holds(Place place) const {
    return (!CHECK_ROWS || place.row < rows) && (!CHECK_COLUMNS || place.column < columns);
  }
};

template <class T, class Index>
Matrix(T*, Index, Index, Index, Index) -> Matrix<T, Index>;

// The maps of core/stages.py::StageLayout.
template <class Stage>
struct StageLayout {
  using Tile = typename Stage::tile;
  static constexpr bool BY_ROWS = Stage::layout == ROW_MAJOR;
  static constexpr u32 ACROSS = Stage::tiles::columns, BAND = Stage::band;

  static DEVICE Place source(u32 offset) {
    const u32 number = offset / Stage::tile_elements, position = offset % Stage::tile_elements;
    const u32 tile_row = number / BAND / ACROSS * BAND + number % BAND, tile_column = number / BAND % ACROSS;
    const u32 line = position / Stage::run, along = position % Stage::run;
    return {tile_row * Tile::rows + (BY_ROWS ? line : along), tile_column * Tile::columns + (BY_ROWS ? along : line)};
  }

  // An element's offset, before the swizzle.
  static DEVICE u32 offset(Place place) {
    const u32 tile_row = place.row / Tile::rows, row = place.row % Tile::rows;
    const u32 tile_column = place.column / Tile::columns, column = place.column % Tile::columns;
    const u32 number = (tile_row / BAND * ACROSS + tile_column) * BAND + tile_row % BAND;
    return number * Stage::tile_elements + (BY_ROWS ? row * Stage::run + column : column * Stage::run + row);
  }

  // The address of the offset `own + common`, where `common` is known at compile time. Whole periods of the swizzle
  // in it become the instruction's immediate offset, so a few registers hold all of a unit's addresses.
  static DEVICE u32 address(u32 buffer, u32 own, u32 common = 0) {
    constexpr u32 MASK = Stage::swizzle ? Stage::swizzle - 16 : 0;
    const u32 rest = common * Stage::itemsize % Stage::period, near = own * Stage::itemsize + rest;
    return pinned(buffer + (near ^ (near >> 3 & MASK))) + (common * Stage::itemsize - rest);
  }
};

DEVICE u32 shared_start() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return shared_address(dynamic_shared);
}

// The address of the buffer that holds a step along k.
template <class Input, class Index>
DEVICE u32 buffer_of(Index step) {
  return shared_start() + Input::start + u32(step % Input::stage::buffers) * Input::stage::bytes;
}

// A view of one tile in a stage. A line is a row of lhs or a column of rhs, so both operands are read alike.
template <class T, class Input>
struct Window {
  static constexpr bool K_MAJOR = Input::k_major, IS_LHS = Input::stage::ident == LHS;
  using Layout = StageLayout<typename Input::stage>;

  u32 buffer;
  u32 own;     // the part of the corner's offset that differs between units
  u32 common;  // the part that is known at compile time

  static DEVICE u32 offset(u32 line, u32 k) { return Layout::offset(IS_LHS ? Place{line, k} : Place{k, line}); }

  DEVICE Window moved(u32 line, u32 k) const { return {buffer, own + offset(line, k), common}; }
  DEVICE Window tile(u32 line, u32 k) const { return {buffer, own, common + offset(line, k)}; }
  DEVICE u32 address(u32 line, u32 k) const { return Layout::address(buffer, own, common + offset(line, k)); }

  template <int COUNT>
  DEVICE Vector<T, COUNT> load(u32 line, u32 k) const {
    return reinterpret<Vector<T, COUNT>>(shared_at<Bits<COUNT * sizeof(T)>>(address(line, k)));
  }
};
