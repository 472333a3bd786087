// out = lhs @ rhs + bias for small matrices that lie close together; bit-equal to the spec of the same tile.
// Order:  that of the register tile or the mma tile.
// Launch: blocks of (32, planes). A cube takes a few whole matrices, or a few rows of one, and moves their memory as it
//         lies, in aligned pieces. ops/matmul/schedules/compact.py lays out shared memory.
#include "matmul/patches.cuh"
#include "matmul/tile.cuh"

// A cube's share of one operand, and its copy in shared memory, which has the same misalignment.
template <class Layout, class T>
struct Span {
  static constexpr u32 PIECE = 16 / sizeof(T);
  T* global;
  u32 length;

  DEVICE Span(T* origin, u32 matrices, u32 rows, u32 columns)
      : global(origin), length(offset(matrices - 1, rows - 1, columns - 1) + 1) {}

  static DEVICE u32 offset(u32 matrix, u32 row, u32 column) {
    return matrix * Layout::matrix_stride + row * Layout::row_stride + column * Layout::column_stride;
  }

  DEVICE u32 skew() const { return Layout::aligned ? 0 : u32(u64(global)) % 16 / sizeof(T); }

  DEVICE u32 address(u32 offset) const {
    const u32 bytes = (skew() + offset) * sizeof(T);
    return shared_start() + Layout::start + (Layout::swizzled ? bytes ^ bytes >> 3 & 0x70 : bytes);
  }

  DEVICE Matrix<T, u32> matrix(u32 number, u32 rows, u32 columns) const {
    return {&shared_at<T>(address(offset(number, 0, 0))), Layout::row_stride, Layout::column_stride, rows, columns};
  }

  // Visits the offset of each whole piece, and of each element before or after them.
  template <u32 UNITS, class Whole, class Single>
  DEVICE void share_out(u32 unit, Whole whole, Single single) const {
    const u32 head = min((PIECE - skew()) % PIECE, length), tail = length - (length - head) % PIECE;
#pragma unroll 8
    for (u32 first = 0; first + PIECE <= Layout::length; first += UNITS * PIECE)
      if (const u32 at = head + first + unit * PIECE; at < tail) whole(at);
    if (const u32 at = unit < head ? unit : tail + unit - head; at < length) single(at);
  }

  template <u32 UNITS>
  DEVICE void fetch(u32 unit) const {
    share_out<UNITS>(
        unit, [&](u32 at) { copy_async_if<false>(true, address(at), global + at); },
        [&](u32 at) {
          shared_at<Bits<sizeof(T)>>(address(at)) = reinterpret_cast<const Bits<sizeof(T)>*>(global)[at];
        });
  }

  template <u32 UNITS>
  DEVICE void deliver(u32 unit) const {
    share_out<UNITS>(
        unit, [&](u32 at) { *reinterpret_cast<Bits<16>*>(global + at) = shared_at<Bits<16>>(address(at)); },
        [&](u32 at) { global[at] = shared_at<T>(address(at)); });
  }
};

// A plane's tile. ldmatrix needs aligned lines, so each lane gathers its own pairs along k.
template <class C, class Lhs, class Rhs, class Bias, class Out>
DEVICE void multiply_fragments(Lhs lhs, Rhs rhs, Bias bias, Out out, u32 matrix, Place corner, u32 rows) {
  using Tile = MmaTile<C>;
  using Result = typename C::out::dtype;
  const u32 lane = threadIdx.x;
  const auto exists = [&](Place place) { return place.row < rows && place.column < C::n; };
  const auto pair = [](bool adjacent, bool line_exists, u32 k, auto address) -> u32 {
    const auto single = [&](u32 k) -> u32 { return line_exists && k < C::k ? shared_at<u16>(address(k)) : 0; };
    if (adjacent) return line_exists && k < C::k ? shared_at<u32>(address(k)) : 0;
    return single(k) | single(k + 1) << 16;
  };

  f32 acc[Tile::OUTPUTS] = {};
  if constexpr (!SAME<typename C::bias, void>) {
#pragma unroll
    for (u32 i = 0; i < Tile::OUTPUTS; ++i)
      if (const Place place = corner + Tile::place(lane, i); exists(place)) acc[i] = cast<f32>(*bias.at(place));
  }
#pragma unroll(C::steps_at_once)
  for (u32 first = 0; first < C::k; first += Tile::K) {
    typename Tile::template Fragment<Tile::M> a;
    typename Tile::template Fragment<Tile::N> b;
#pragma unroll
    for (u32 i = 0; i < Tile::M / 4; ++i) {
      const u32 row = corner.row + i / 4 * 16 + i % 2 * 8 + lane / 4;
      a.at[0][i] = pair(C::lhs::across > 1, row < rows, first + i / 2 % 2 * 8 + lane % 4 * 2,
                        [&](u32 k) { return lhs.address(lhs.offset(matrix, row, k)); });
    }
#pragma unroll
    for (u32 i = 0; i < Tile::N / 4; ++i) {
      const u32 column = corner.column + i / 2 * 8 + lane / 4;
      b.at[0][i] = pair(C::rhs::down > 1, column < C::n, first + i % 2 * 8 + lane % 4 * 2,
                        [&](u32 k) { return rhs.address(rhs.offset(matrix, k, column)); });
    }
    Tile::multiply(a, b, acc);
  }
  constexpr u32 COUNT = C::out::across;
#pragma unroll
  for (u32 output = 0; output < Tile::OUTPUTS; output += COUNT) {
    const Place place = corner + Tile::place(lane, output);
    Vector<Result, COUNT> values;
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) values.at[i] = rounded<Result>(Tile::result(acc, output + i));
    using Stored = Bits<sizeof(values)>;
    if (exists(place))
      shared_at<Stored>(out.address(out.offset(matrix, place.row, place.column))) = reinterpret<Stored>(values);
  }
}

template <class Index, int RANK>
struct Shares {
  Axes<Index, RANK, 6> axes;  // offsets of lhs, rhs, bias and out; the cube's first matrix and row
  Index bias_strides[3];      // between matrices, rows and columns
  Index matrices, m;          // the extents of the last batch axis and of m
};

template <class C>
__global__ void __launch_bounds__(C::units)
    compact(const typename C::lhs::dtype* lhs, const typename C::rhs::dtype* rhs, const BiasOf<C>* __restrict__ bias,
            typename C::out::dtype* out, Shares<typename C::index, C::rank> shares) {
  using Index = typename C::index;
  constexpr u32 M = C::tile_size::m, N = C::tile_size::n, SHARERS = C::tile == MMA ? PLANE : 1;
  constexpr u32 DOWN = (C::rows + M - 1) / M, ACROSS = (C::n + N - 1) / N;
  __builtin_assume(threadIdx.x < PLANE && threadIdx.y < C::units / PLANE);
  const u32 unit = threadIdx.y * PLANE + threadIdx.x;
  const auto at = shares.axes.offsets(blockIdx.x);
  const u32 matrices = C::matrices > 1 ? min(shares.matrices - at.of[4], Index(C::matrices)) : 1;
  const u32 rows = C::whole ? C::rows : min(shares.m - at.of[5], Index(C::rows));
  const Span<typename C::lhs_span, const typename C::lhs::dtype> a(lhs + at.of[0], matrices, rows, C::k);
  const Span<typename C::rhs_span, const typename C::rhs::dtype> b(rhs + at.of[1], matrices, C::k, C::n);
  const Span<typename C::out_span, typename C::out::dtype> c(out + at.of[3], matrices, rows, C::n);

  a.template fetch<C::units>(unit);
  b.template fetch<C::units>(unit);
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();  // the operands have arrived
#pragma unroll 1
  for (u32 tile = unit / SHARERS; tile < matrices * DOWN * ACROSS; tile += C::units / SHARERS) {
    const u32 matrix = tile / (DOWN * ACROSS), row = tile / ACROSS % DOWN * M, column = tile % ACROSS * N;
    if (row >= rows) break;
    const Index* strides = shares.bias_strides;
    const Matrix start = {bias + at.of[2] + matrix * strides[0], strides[1], strides[2], Index(rows), Index(C::n)};
    if constexpr (C::tile == MMA) {
      multiply_fragments<C>(a, b, start, c, matrix, {row, column}, rows);
    } else {
      multiply_patches<C, C::steps_at_once>(a.matrix(matrix, rows, C::k).from(row, 0),
                                            b.matrix(matrix, C::k, C::n).from(0, column), start.from(row, column),
                                            c.matrix(matrix, rows, C::n).from(row, column));
    }
  }
  __syncthreads();  // the results have been written
  c.template deliver<C::units>(unit);
}
