// The stage layer: multiplies one step along k from shared memory; the twin of emulator/kernels/matmul/stage.py.
#pragma once

#include "matmul/tile.cuh"

// The share of a cube's output tile that one plane, or one unit, computes.
template <class C>
struct Partition {
  using Tile = TileOf<C>;
  using Size = typename C::partition;
  using Step = typename C::tile_step;
  using Accumulator = typename C::accumulator;
  static constexpr u32 AHEAD = C::partition_buffering == DOUBLE;  // columns fetched before they are needed
  static constexpr bool DEFERS = C::partition_buffering == DEFERRED;

  struct Fragments {
    typename Tile::template Fragment<Tile::M> rows[Size::m];
    typename Tile::template Fragment<Tile::N> columns[Size::n];
  };

  Place corner;  // within the cube's output tile
  Accumulator acc[Size::m][Size::n][Tile::OUTPUTS * Tile::CHAINS] = {};
  Fragments deferred = {};  // multiplied while the next ones load; the first are zeros, which spares a branch

  DEVICE explicit Partition(u32 unit) {
    const u32 index = unit / C::tile_units;
    corner = {index / C::partitions_across * C::partition_step::m, index % C::partitions_across * C::partition_step::n};
  }

  DEVICE Place tile_corner(u32 i, u32 j) const { return corner + Place{i * Step::m, j * Step::n}; }

  template <class Bias>
  DEVICE void start_at(Bias bias) {
#pragma unroll
    for (u32 tile = 0; tile < Size::m * Size::n; ++tile) {
      const u32 i = tile / Size::n, j = tile % Size::n;
#pragma unroll
      for (u32 output = 0; output < Tile::OUTPUTS; ++output) {
        const Place place = tile_corner(i, j) + Tile::place(threadIdx.x, output);
        if (bias.template holds<C::out::check_rows, C::out::check_columns>(place))
          acc[i][j][output * Tile::CHAINS] = cast<Accumulator>(*bias.at(place));
      }
    }
  }

  // `accompany(part)` runs once for each tile along k, so that a schedule can spread its loads among the products.
  template <class Index, class Accompany>
  DEVICE void multiply(Index step, Accompany accompany) {
    using T = typename C::element;
    const auto lhs = Window<T, typename C::lhs>{buffer_of<typename C::lhs>(step)}.moved(corner.row, 0);
    const auto rhs = Window<T, typename C::rhs>{buffer_of<typename C::rhs>(step)}.moved(corner.column, 0);
#pragma unroll
    for (u32 part = 0; part < Size::k; ++part) {
      const u32 k = part * Tile::K;
      Fragments loaded;
#pragma unroll
      for (u32 i = 0; i < Size::m; ++i) loaded.rows[i] = Tile::template load<Tile::M>(lhs.tile(i * Step::m, k));
#pragma unroll
      for (u32 j = 0; j < Size::n + AHEAD; ++j) {
        if (j < Size::n) loaded.columns[j] = Tile::template load<Tile::N>(rhs.tile(j * Step::n, k));
        if (j == 0) accompany(part);
        if (j + 1 > AHEAD) multiply_column(DEFERS ? deferred : loaded, j - AHEAD);
      }
      if (DEFERS) deferred = loaded;
    }
  }

  // Multiplies the fragments that are still deferred after the last step.
  DEVICE void finish() {
#pragma unroll
    for (u32 j = 0; j < Size::n; ++j)
      if (DEFERS) multiply_column(deferred, j);
  }

  DEVICE void multiply_column(const Fragments& fragments, u32 j) {
#pragma unroll
    for (u32 i = 0; i < Size::m; ++i) Tile::multiply(fragments.rows[i], fragments.columns[j], acc[i][j]);
  }
};
