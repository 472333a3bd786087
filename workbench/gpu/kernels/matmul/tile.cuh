// The tile layer: acc += lhs @ rhs on fragments in registers; the twin of emulator/kernels/matmul/tile.py.
// A unit holds OUTPUTS of a tile's outputs, in runs of RUN adjacent columns.
#pragma once

#include "matmul/layouts.cuh"
#include "sums.cuh"

template <class C>
struct Tile {
  using T = typename C::element;
  using Accumulator = typename C::accumulator;
  static constexpr u32 M = C::tile_size::m, N = C::tile_size::n, K = C::tile_size::k;
  static constexpr u32 CHAINS = 1;  // accumulators of an output; the first starts at the bias

  static DEVICE bool holds_outputs(u32 lane) { return true; }

  // Adds +0. Zeros that pad K turn a sum of -0 into +0, so this keeps the bits the same at any stage depth.
  static DEVICE Accumulator result(const Accumulator* acc, u32 output) { return acc[output] + Accumulator(0); }
};

// One unit computes the tile. Each output is a chain of fma in rising k.
template <class C>
struct RegisterTile : Tile<C> {
  using typename Tile<C>::T;
  using typename Tile<C>::Accumulator;
  using Tile<C>::M, Tile<C>::N, Tile<C>::K;
  static constexpr u32 OUTPUTS = M * N, RUN = N;

  template <u32 LINES>
  struct Fragment {
    Accumulator at[K][LINES];
  };

  static DEVICE Place place(u32 lane, u32 output) { return {output / N, output % N}; }

  template <u32 LINES, class Window>
  static DEVICE Fragment<LINES> load(Window window) {
    constexpr u32 VECTOR = WIDEST < T, Window::K_MAJOR ? K : LINES > ;
    Fragment<LINES> fragment;
#pragma unroll
    for (u32 k = 0; k < K; k += Window::K_MAJOR ? VECTOR : 1) {
#pragma unroll
      for (u32 line = 0; line < LINES; line += Window::K_MAJOR ? 1 : VECTOR) {
        const auto values = window.template load<VECTOR>(line, k);
#pragma unroll
        for (u32 i = 0; i < VECTOR; ++i)
          (Window::K_MAJOR ? fragment.at[k + i][line] : fragment.at[k][line + i]) = cast<Accumulator>(values.at[i]);
      }
    }
    return fragment;
  }

  static DEVICE void multiply(const Fragment<M>& lhs, const Fragment<N>& rhs, Accumulator* acc) {
#pragma unroll
    for (u32 k = 0; k < K; ++k) {
#pragma unroll
      for (u32 output = 0; output < OUTPUTS; ++output)
        acc[output] = multiply_add(lhs.at[k][output / N], rhs.at[k][output % N], acc[output]);
    }
  }
};

// One plane computes one row. Each lane multiplies one vector along k, and shuffles add up each component.
template <class C>
struct VecMatTile : Tile<C> {
  using typename Tile<C>::T;
  using typename Tile<C>::Accumulator;
  using Tile<C>::N, Tile<C>::K;
  static constexpr u32 OUTPUTS = N, RUN = N, CHAINS = K / PLANE;

  template <u32 LINES>
  struct Fragment {
    Vector<T, CHAINS> at[LINES];
  };

  static DEVICE bool holds_outputs(u32 lane) { return lane == 0; }
  static DEVICE Place place(u32 lane, u32 output) { return {0, output}; }

  template <u32 LINES, class Window>
  static DEVICE Fragment<LINES> load(Window window) {
    const Window own = window.moved(0, threadIdx.x * CHAINS);
    Fragment<LINES> fragment;
#pragma unroll
    for (u32 line = 0; line < LINES; ++line) fragment.at[line] = own.template load<CHAINS>(line, 0);
    return fragment;
  }

  static DEVICE void multiply(const Fragment<1>& lhs, const Fragment<N>& rhs, Accumulator* acc) {
#pragma unroll
    for (u32 column = 0; column < N; ++column) {
#pragma unroll
      for (u32 chain = 0; chain < CHAINS; ++chain) {
        auto sum = product(cast<Accumulator>(lhs.at[0].at[chain]), cast<Accumulator>(rhs.at[column].at[chain]));
#pragma unroll
        for (u32 distance = 1; distance < PLANE; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        acc[column * CHAINS + chain] += sum;
      }
    }
  }

  static DEVICE Accumulator result(const Accumulator* acc, u32 output) {
    Accumulator total = 0;
#pragma unroll
    for (u32 chain = 0; chain < CHAINS; ++chain) total += acc[output * CHAINS + chain];
    return total;
  }
};

// One plane computes the tile with 16 x 8 mma instructions in rising k, fed by ldmatrix. In f64 they act as fma.
template <class C>
struct MmaTile : Tile<C> {
  using typename Tile<C>::T;
  using typename Tile<C>::Accumulator;
  using Tile<C>::M, Tile<C>::N, Tile<C>::K;
  static constexpr u32 OUTPUTS = M * N / PLANE, RUN = 2;
  static constexpr u32 HALF = 16 / sizeof(T), DEPTH = 2 * HALF;  // the k of an ldmatrix matrix, and of an mma

  template <u32 LINES>
  struct Fragment {
    u32 at[K / DEPTH][LINES / 4];
  };

  static DEVICE Place place(u32 lane, u32 output) {
    const u32 instruction = output / 4, value = output % 4;
    return {instruction / (N / 8) * 16 + value / 2 * 8 + lane / 4,
            instruction % (N / 8) * 8 + lane % 4 * 2 + value % 2};
  }

  template <u32 LINES, class Window>
  static DEVICE Fragment<LINES> load(Window window) {
    if constexpr (SAME<T, f64> || (SAME<T, f32> && !Window::K_MAJOR)) {  // ldmatrix transposes only 16 bits
      return load_elements<LINES>(window);
    } else {
      return load_by_matrices<LINES>(window);
    }
  }

  template <u32 LINES, class Window>
  static DEVICE Fragment<LINES> load_elements(Window window) {
    const Window own = window.moved(threadIdx.x / 4, threadIdx.x % 4);
    Fragment<LINES> fragment;
#pragma unroll
    for (u32 k = 0; k < K; k += DEPTH) {
#pragma unroll
      for (u32 line = 0; line < LINES; line += 8) {
        u32* words = fragment.at[k / DEPTH];
        if constexpr (SAME<T, f64>) {
          const auto value = shared_at<Bits<8>>(own.address(line, k));
          words[line / 4] = value.at[0], words[line / 4 + 1] = value.at[1];
        } else {
          const u32 low = Window::IS_LHS ? line / 16 * 4 + line / 8 % 2 : line / 4;
          words[low] = to_tf32(shared_at<u32>(own.address(line, k)));
          words[low + 1 + Window::IS_LHS] = to_tf32(shared_at<u32>(own.address(line, k + HALF)));
        }
      }
    }
    return fragment;
  }

  template <u32 LINES, class Window>
  static DEVICE Fragment<LINES> load_by_matrices(Window window) {
    constexpr u32 COUNT = LINES % 16 ? 2 : 4;
    const u32 matrix = threadIdx.x / 8 % COUNT, row = threadIdx.x % 8;
    const u32 down = Window::IS_LHS ? matrix % 2 : matrix / 2, along = Window::IS_LHS ? matrix / 2 : matrix % 2;
    const Window own = window.moved(8 * down + (Window::K_MAJOR ? row : 0), HALF * along + (Window::K_MAJOR ? 0 : row));
    Fragment<LINES> fragment;
#pragma unroll
    for (u32 k = 0; k < K; k += DEPTH) {
#pragma unroll
      for (u32 line = 0; line < LINES; line += 4 * COUNT) {
        const auto words = load_matrices<COUNT, !Window::K_MAJOR>(own.address(line, k));
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i)
          fragment.at[k / DEPTH][line / 4 + i] = SAME<T, f32> ? to_tf32(words.at[i]) : words.at[i];
      }
    }
    return fragment;
  }

  static DEVICE void multiply(const Fragment<M>& lhs, const Fragment<N>& rhs, Accumulator* acc) {
#pragma unroll
    for (u32 step = 0; step < K / DEPTH; ++step) {
#pragma unroll
      for (u32 instruction = 0; instruction < OUTPUTS / 4; ++instruction) {
        const u32 down = instruction / (N / 8), across = instruction % (N / 8);
        mma<T>(lhs.at[step] + 4 * down, rhs.at[step] + 2 * across, acc + 4 * instruction);
      }
    }
  }
};

template <class C>
using TileOf = If<C::tile == REGISTER, RegisterTile<C>, If<C::tile == VECMAT, VecMatTile<C>, MmaTile<C>>>;
