// What every matmul kernel is told of its problem; plan/matmul/matrices.py builds it.
#pragma once

#include "axes.cuh"
#include "matmul/layouts.cuh"

template <class Index, int RANK>
struct Problem {
  Axes<Index, RANK, 5> batches;  // of lhs, rhs, bias and out, and the first k: the last axis counts the parts of K
  Index strides[4][2];           // of their rows and columns
  Index cubes[3];                // that are needed along m, n and the batch
  Index m, n, k, batch_count;
  Index share, parts;  // of K

  DEVICE Index depth_from(Index first) const { return min(share, k - first); }
};

// The same for a kernel that takes its blocks in order. It finds one without dividing, which a short launch would feel.
template <class Index, int RANK>
struct Tiles {
  Axes<Index, RANK, 7> axes;  // of lhs, rhs, bias and out, and the first row, column and k
  Index strides[4][2];
  Index m, n, k, share, count;
};

template <class Index>
struct Cube {
  Index x, y, z;
};

// The map of plan/cubes.py::CubeOrder.
template <class Order, class Index>
DEVICE Cube<Index> block(Index index, Index x_count, Index y_count) {
  const Index z = index / (x_count * y_count);
  index %= x_count * y_count;
  if (Order::name == ROW_MAJOR) return {index / y_count, index % y_count, z};
  if (Order::name == COL_MAJOR) return {index % x_count, index / x_count, z};
  const Index length = Order::name == SWIZZLE_ROW ? y_count : x_count, width = Order::width;
  const Index band = index / (length * width), step = index / width % length, place = index % width;
  const Index along = band % 2 ? length - 1 - step : step,
              across = band * width + (step % 2 ? width - 1 - place : place);
  return Order::name == SWIZZLE_ROW ? Cube<Index>{across, along, z} : Cube<Index>{along, across, z};
}

// The type that a kernel's bias points to, also if there is none.
template <class C>
using BiasOf = If<SAME<typename C::bias, void>, u8, typename C::bias>;
