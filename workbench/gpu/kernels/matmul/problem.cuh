// The run-time description of a matmul's problem; ops/matmul/matrices.py builds it.
#pragma once

#include "axes.cuh"
#include "matmul/layouts.cuh"

template <class Index>
struct Cube {
  Index x, y, z;
};

template <class Index, int RANK>
struct Problem {
  Axes<Index, RANK, 5> batches;  // offsets of lhs, rhs, bias and out, and the first k; the last axis is K's parts
  u64 reciprocals[3];            // for dividing by the cubes along m, along n, and in a matrix
  Index strides[4][2];           // each operand's row and column strides
  Index cubes[3];                // how many are needed along m, n and the batch
  Index m, n, k, batch_count;
  Index share, parts;  // the depth of each part of K, and their number

  DEVICE Index depth_from(Index first) const { return min(share, k - first); }

  // The map of core/cubes.py::CubeOrder.
  template <class Order, class Count>
  DEVICE Cube<Count> tile(Count index) const {
    constexpr bool BY_ROWS = Order::name == ROW_MAJOR || Order::name == SWIZZLE_ROW;
    constexpr bool SWIZZLES = Order::name == SWIZZLE_ROW || Order::name == SWIZZLE_COL;
    const Count area = cubes[0] * cubes[1], length = cubes[BY_ROWS], width = Order::width;
    const Count z = area > 1 ? quotient(index, area, reciprocals[2]) : index;
    const Count steps = (index - z * area) / width;
    const Count band = length > 1 ? quotient(steps, length, reciprocals[BY_ROWS]) : steps;
    Count wide = width, step = steps - band * length, place = (index - z * area) % width;
    if (Order::ragged && band == cubes[!BY_ROWS] / width) {  // the last band is narrower
      const Count within = step * width + place;
      wide = cubes[!BY_ROWS] % width, step = within / wide, place = within % wide;
    }
    const Count along = SWIZZLES && band % 2 ? length - 1 - step : step;
    const Count across = band * width + (step % 2 ? wide - 1 - place : place);
    return BY_ROWS ? Cube<Count>{across, along, z} : Cube<Count>{along, across, z};
  }
};

// The same description for a kernel that takes its output tiles in order, as one nest of loops.
template <class Index, int RANK>
struct Tiles {
  Axes<Index, RANK, 7> axes;  // offsets of lhs, rhs, bias and out, and the first row, column and k
  Index strides[4][2];
  Index m, n, k, share, count;
};

// The type that a kernel's bias points to, also if there is none.
template <class C>
using BiasOf = If<SAME<typename C::bias, void>, u8, typename C::bias>;
