// out = lhs @ rhs + bias for a few rows, with rhs going straight from global memory to registers; bit-equal to
// emulator/kernels/matmul/skinny.py::skinny.
// Order:  a cube's part of K is dealt out to its slices in chunks. In each step of a chunk, lane 4g + t has vector t
//         of g's columns. The slices add up in order, then the parts.
// Launch: blocks of (32, planes), the parts of K first, then the tiles along n, along m, and the batch. In a
//         cluster, the parts meet in shared memory; else `out` takes each for matmul/sum.cu.
#include "matmul/slices.cuh"
#include "vectors.cuh"

template <class C>
struct SkinnyTile {
  using T = typename C::element;
  using Accumulator = typename C::accumulator;
  static constexpr u32 VECTOR = 16 / sizeof(T), STEP = 4 * VECTOR, M = C::tile::m,
                       COLUMNS = C::tile::n / 8;  // per lane
  static constexpr bool ON_TENSOR_CORES = sizeof(T) == 2;
  static constexpr u32 ROWS = ON_TENSOR_CORES ? (M + 7) / 8 : M;  // rows of lhs per lane

  Accumulator acc[COLUMNS][ON_TENSOR_CORES ? 4 : M] = {};

  static DEVICE u32 row(u32 group, u32 i) { return ON_TENSOR_CORES ? group + 8 * i : i; }
  static DEVICE u32 column(u32 group, u32 j) { return C::k_major ? 8 * j + group : VECTOR * group + j; }

  // All of rhs for these steps is in flight at once.
  template <Reading FOR_LHS, Reading FOR_RHS, u32 STEPS, class LhsRuns, class RhsRuns>
  DEVICE void take(LhsRuns lhs_run, RhsRuns rhs_run) {
    constexpr u32 AT_ONCE = ON_TENSOR_CORES ? STEPS : 1;  // steps of lhs
    Vectors<T, FOR_RHS, STEPS * COLUMNS, COLUMNS> rhs;
    rhs.fetch(rhs_run);
#pragma unroll
    for (u32 step = 0; step < STEPS; step += AT_ONCE) {
      const auto run = [&](u32 i) { return lhs_run(step * ROWS + i); };
      Vectors<T, FOR_LHS, AT_ONCE * ROWS, ROWS> lhs;
      lhs.fetch(run);
      lhs.finish(run);
      if (step == 0) rhs.finish(rhs_run);
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; ++i) multiply(lhs.at + i * ROWS, rhs.at + (step + i) * COLUMNS);
    }
  }

  // `rhs` has a vector for each column if k_major, and else one for each k.
  DEVICE void multiply(const Bits<16>* lhs, const Bits<16>* rhs) {
#pragma unroll
    for (u32 j = 0; j < COLUMNS; ++j) {
      if constexpr (ON_TENSOR_CORES) {
        const auto pair = [&](u32 i) {
          return C::k_major ? rhs[j].at[i]
                            : __byte_perm(rhs[2 * i].at[j / 2], rhs[2 * i + 1].at[j / 2], j % 2 ? 0x7632 : 0x5410);
        };
#pragma unroll
        for (u32 i = 0; i < 4; i += 2) {
          const u32 a[] = {lhs[0].at[i], ROWS > 1 ? lhs[ROWS - 1].at[i] : 0, lhs[0].at[i + 1],
                           ROWS > 1 ? lhs[ROWS - 1].at[i + 1] : 0};
          const u32 b[] = {pair(i), pair(i + 1)};
          mma<T>(a, b, acc[j]);
        }
      } else {
        const auto element = [](Bits<16> bits, u32 i) {
          return cast<Accumulator>(reinterpret<Vector<T, VECTOR>>(bits).at[i]);
        };
#pragma unroll
        for (u32 k = 0; k < VECTOR; ++k) {
#pragma unroll
          for (u32 i = 0; i < M; ++i)
            acc[j][i] =
                multiply_add(element(lhs[i], k), C::k_major ? element(rhs[j], k) : element(rhs[k], j), acc[j][i]);
        }
      }
    }
  }

  // Calls `keep(row, column, sum)` once for each of the plane's outputs.
  template <class Keep>
  DEVICE void hand_over(u32 group, u32 within, Keep keep) {
#pragma unroll
    for (u32 j = 0; j < COLUMNS; ++j) {
#pragma unroll
      for (u32 i = 0; i < (ON_TENSOR_CORES ? 2 * ROWS : M); ++i) {
        Accumulator sum = acc[j][i];
        if constexpr (ON_TENSOR_CORES) {
          if (row(group, i / 2) < M) keep(row(group, i / 2), column(2 * within + i % 2, j), sum);
        } else {
          sum += __shfl_xor_sync(ALL_LANES, sum, 1);
          sum += __shfl_xor_sync(ALL_LANES, sum, 2);
          if (within == 0) keep(i, column(group, j), sum);
        }
      }
    }
  }
};

struct Spans {
  i64 of[2][2];  // for lhs and rhs: the first offset, and the one past the last
};

template <class C>
__global__ void __launch_bounds__(C::units, C::occupancy)
    skinny(const typename C::element* __restrict__ lhs, const typename C::element* __restrict__ rhs,
           const BiasOf<C>* __restrict__ bias, typename C::out* __restrict__ out,
           Tiles<typename C::index, C::rank> problem, Spans spans) {
  using Index = typename C::index;
  using Tile = SkinnyTile<C>;
  using T = typename C::element;
  using Accumulator = typename C::accumulator;
  constexpr u32 M = Tile::M, N = C::columns, CHUNK = C::tile::k, STEPS = CHUNK / Tile::STEP;
  constexpr u32 VECTOR = Tile::VECTOR, COLUMNS = Tile::COLUMNS, ROWS = Tile::ROWS;
  constexpr Reading LHS_AT_EDGES = C::lhs_aligned ? WHOLE : ELEMENTS,
                    RHS_AT_EDGES = C::rhs_aligned ? STREAMED : ELEMENTS;
  constexpr Reading LHS_READING = C::lhs_aligned || !Tile::ON_TENSOR_CORES ? LHS_AT_EDGES : NEIGHBOURS;
  constexpr Reading RHS_READING = C::rhs_aligned ? STREAMED : C::k_major ? NEIGHBOURS : PAIRS;
  __builtin_assume(threadIdx.x < PLANE && threadIdx.y < C::units / PLANE);
  open_inbox<C>();
  const auto at = problem.axes.offsets(blockIdx.x);
  const Index top = at.of[4], left = at.of[5], depth = min(problem.share, problem.k - at.of[6]);
  const u32 slice = threadIdx.y / C::across, own = threadIdx.y % C::across * C::tile::n;
  const u32 group = threadIdx.x / 4, within = threadIdx.x % 4;

  const Matrix rows = {lhs + at.of[0], problem.strides[0][0], Index(1), problem.m - top, depth};
  const Matrix columns = {rhs + at.of[1], C::k_major ? 1 : problem.strides[1][0],
                          C::k_major ? problem.strides[1][1] : 1, depth, problem.n - left};
  const i32 row_count = C::check_rows ? min(rows.rows, Index(M)) : M;
  const i32 column_count = C::check_columns ? i32(min(columns.columns, Index(N))) - i32(own) : C::tile::n;
  const auto reach_from = [&](Index first) {  // for the lane's first vector
    return i32(C::check_k ? min(depth - first, Index(CHUNK)) : CHUNK) - i32(within * VECTOR);
  };

  // Shifted loads check no bounds, so with them a lane that is past the last line reads that line again.
  const auto lhs_runs = [&](Index first) {
    return [=](u32 i) -> Run<T> {
      const i32 k = i / ROWS * Tile::STEP, row = Tile::row(group, i % ROWS);
      const T* start = rows.from(Tile::row(group, 0), first + within * VECTOR).corner;
      start = LHS_READING == NEIGHBOURS ? rows.from(min(row, row_count - 1), first + within * VECTOR).corner
                                        : lines_on(start, Tile::row(0, i % ROWS), rows.row_stride);
      return {start + k, row < row_count ? reach_from(first) - k : 0};
    };
  };
  const auto rhs_runs = [&](Index first) {
    return [=](u32 i) -> Run<T> {
      const i32 k = i / COLUMNS * Tile::STEP, j = i % COLUMNS, column = Tile::column(group, C::k_major ? j : 0);
      const i32 reach = reach_from(first) - k;
      const T* start = columns.from(first + within * VECTOR, own + Tile::column(group, 0)).corner;
      if (!C::k_major) return {lines_on(start, k + j, columns.row_stride), j < reach ? column_count - column : 0};
      start = RHS_READING == NEIGHBOURS
                  ? columns.from(first + within * VECTOR, own + min(column, column_count - 1)).corner
                  : lines_on(start, 8 * j, columns.column_stride);
      return {start + k, column < column_count ? reach : 0};
    };
  };

  Tile tile;
#pragma unroll 1
  for (Index first = slice * CHUNK; first < depth && column_count > 0; first += C::slices * CHUNK) {
    const bool fit =
        Vectors<T, LHS_READING, STEPS * ROWS, ROWS>::fit(lhs + spans.of[0][0], lhs + spans.of[0][1], lhs_runs(first)) &
        Vectors<T, RHS_READING, STEPS * COLUMNS, COLUMNS>::fit(rhs + spans.of[1][0], rhs + spans.of[1][1],
                                                               rhs_runs(first));
    if ((LHS_READING == LHS_AT_EDGES && RHS_READING == RHS_AT_EDGES) ||
        __all_sync(ALL_LANES, fit && (!C::check_k || depth - first >= CHUNK))) {
      tile.template take<LHS_READING, RHS_READING, STEPS>(lhs_runs(first), rhs_runs(first));
    } else {
#pragma unroll 1
      for (Index k = first; k < min(first + CHUNK, depth); k += Tile::STEP)
        tile.template take<LHS_AT_EDGES, RHS_AT_EDGES, 1>(lhs_runs(k), rhs_runs(k));
    }
  }

  tile.hand_over(group, within,
                 [&](u32 row, u32 column, Accumulator sum) { partial<C>(slice, row, own + column) = sum; });
  add_slices<C>(bias, out, problem, at.of);
}
