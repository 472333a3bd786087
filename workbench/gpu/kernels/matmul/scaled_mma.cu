// out = lhs @ rhs + bias for quantised operands, on sm_80 and later; bit-equal to
// emulator/kernels/matmul/scaled_mma.py.
// Order:  a cube's part of K is dealt out to its slices in chunks. Tensor cores sum each stretch of a chunk from zero,
//         and the sum is promoted with the scales that change along k. The other scales multiply each slice's total.
// Launch: that of skinny.cu. rhs is the mma's first operand, so that lhs may have as few as 8 rows without waste.
#include "matmul/promotion.cuh"
#include "matmul/scales.cuh"
#include "matmul/slices.cuh"
#include "narrow.cuh"

constexpr u32 STEP = 32;  // of k. Lane 4g + t takes 8 of them, from 8t on, in line g of every 8

// One operand's ring of stages, which hold it as it is stored. A line is a row of lhs or a column of rhs.
// A unit copies the same 16 bytes of every DOWN-th line, so its addresses differ by constants.
template <class C, class Input, class Index = typename C::index>
struct Stages {
  using T = typename Input::type;
  static constexpr u32 LINE = C::depth * BITS<T> / 8, DOWN = C::units * 16 / LINE, BYTES = Input::bytes;
  static constexpr u32 STEPS = SAME<T, i4> && C::lhs_scales::stretch % 128 == 0 && Input::plane_lines > 4 ? 4 : 1;
  const u8* from;
  i64 between;
  u32 byte, to, own;
  i32 lines;  // how many exist, from the unit's first on

  // `line` and `k` are where the plane starts to read a stage.
  DEVICE Stages(const T* corner, Index stride, Index first_k, Index count, u32 unit, u32 line, u32 k) {
    const u32 first = unit * 16 / LINE, start = shared_start() + Input::start;
    byte = unit * 16 % LINE, lines = i32(min(count, Index(Input::lines))) - i32(first);
    from = reinterpret_cast<const u8*>(corner + Index(first) * stride + first_k / (8 * sizeof(T) / BITS<T>)) + byte;
    between = i64(stride) * i64(DOWN * sizeof(T));
    to = pinned(start + first * Input::pitch + byte);
    // ldmatrix reads four steps of 4-bit values at once, and takes the address of 16 bytes from each lane.
    const u32 down = STEPS > 1 ? threadIdx.x % 8 : threadIdx.x / 4 % Input::plane_lines;
    const u32 along = STEPS > 1 ? threadIdx.x / 8 * STEP : threadIdx.x % 4 * 8;
    own = pinned(start + (line + down) * Input::pitch + (k + along) * BITS<T> / 8);
  }

  // Zeros follow the `left` steps of k that exist. Lines past the edge stay undefined, and no output needs them.
  DEVICE void fetch_next(u32 stage, Index left) {
    const i32 bytes = min(max(i32(u32(min(left, Index(C::depth))) * BITS<T> / 8 - byte), 0), 16);
#pragma unroll
    for (u32 line = 0; line < Input::lines; line += DOWN) {
      const bool wanted = (!Input::checks && line + DOWN <= Input::lines) || i32(line) < lines;
      const u32 address = to + stage * BYTES + line * Input::pitch;
      if (C::check_k) copy_padded_if<16>(wanted, address, from + line / DOWN * between, bytes);
      if (!C::check_k) copy_async_if<false>(wanted, address, from + line / DOWN * between);
    }
    from += LINE;
  }

  // The lane's share of STEPS steps in 8 lines.
  using Share = Vector<Vector<u32, BITS<T> / 4>, STEPS>;

  // One step, widened for the tensor cores. `share` keeps what was read for the steps after it.
  DEVICE Bits<16> take(Share& share, u32 stage, u32 line, u32 k) const {
    const u32 address = own + stage * BYTES + line * Input::pitch + k * BITS<T> / 8, step = k / STEP % STEPS;
    if constexpr (STEPS == 1) share = shared_at<Share>(address);
    if constexpr (STEPS > 1) share = step ? share : reinterpret<Share>(load_matrices<4, false>(address));
    return widen<typename C::element, T, C::pairs_apart>(share.at[step]);
  }
};

template <class C>
__global__ void __launch_bounds__(C::units, C::occupancy)
    scaled_mma(const typename C::lhs::type* __restrict__ lhs, const typename C::rhs::type* __restrict__ rhs,
               const BiasOf<C>* __restrict__ bias, typename C::out* __restrict__ out,
               Tiles<typename C::index, C::rank> problem,
               const ScaleOf<typename C::lhs_scales>* __restrict__ lhs_scales,
               const ScaleOf<typename C::rhs_scales>* __restrict__ rhs_scales,
               ScalePlaces<typename C::index, C::scales_rank> places) {
  using Index = typename C::index;
  constexpr u32 GROUPS = (C::tile::m + 7) / 8, TILES = C::tile::n / 16, STRETCH = C::lhs_scales::stretch;
  __builtin_assume(threadIdx.x < PLANE && threadIdx.y < C::units / PLANE);
  const u32 unit = threadIdx.y * PLANE + threadIdx.x, group = threadIdx.x / 4;
  const u32 slice = threadIdx.y / (C::across * C::down), column = threadIdx.y % C::across * C::tile::n,
            row = threadIdx.y / C::across % C::down * C::tile::m;
  const auto at = problem.axes.offsets(blockIdx.x);
  const Index top = at.of[4], left = at.of[5], first = at.of[6], end = first + min(problem.share, problem.k - first);

  const u32 chunk = slice * C::tile::k;
  Stages<C, typename C::lhs> rows(lhs + at.of[0], problem.strides[0][0], first, problem.m - top, unit, row, chunk);
  Stages<C, typename C::rhs> columns(rhs + at.of[1], problem.strides[1][1], first, problem.n - left, unit, column,
                                     chunk);
  const auto of_rows = scales_of<typename C::lhs_scales>(0, lhs_scales, places, Index(blockIdx.x), top, problem.m, end);
  const auto of_columns =
      scales_of<typename C::rhs_scales>(1, rhs_scales, places, Index(blockIdx.x), left, problem.n, end);
  const auto fetch = [&](u32 stage, Index k) {
    if (k < end) {
      columns.fetch_next(stage, end - k);
      rows.fetch_next(stage, end - k);
      of_columns.template fetch<C::units>(unit, stage, k);
      of_rows.template fetch<C::units>(unit, stage, k);
    }
    commit_copies();
  };
#pragma unroll 1
  for (u32 stage = 0; stage < C::stages - 1; ++stage) fetch(stage, first + stage * C::depth);
  open_inbox<C>();
  const auto held_rows = of_rows.held(row);
  const auto held_columns = of_columns.held(column);

  // A tile is 16 columns of the output by all the plane's rows, and is held transposed.
  f32 acc[TILES][4 * GROUPS] = {};
  const auto add_stretch_at = [&](u32 stage, u32 within, Index k) {
    const auto staged_rows = of_rows.staged(stage, (chunk + within) / STRETCH, row, k + chunk + within);
    const auto staged_columns = of_columns.staged(stage, (chunk + within) / STRETCH, column, k + chunk + within);
    f32 sums[TILES][4 * GROUPS] = {};
    typename decltype(rows)::Share in_rows[GROUPS];
    typename decltype(columns)::Share in_columns[2 * TILES];
#pragma unroll
    for (u32 step = within; step < within + STRETCH; step += STEP) {
      Bits<16> b[GROUPS];
#pragma unroll
      for (u32 i = 0; i < GROUPS; ++i) b[i] = rows.take(in_rows[i], stage, 8 * i, step);
#pragma unroll
      for (u32 tile = 0; tile < TILES; ++tile) {
        const Bits<16> upper = columns.take(in_columns[2 * tile], stage, 16 * tile, step),
                       lower = columns.take(in_columns[2 * tile + 1], stage, 16 * tile + 8, step);
#pragma unroll
        for (u32 half = 0; half < 4; half += 2) {
          const u32 a[] = {upper.at[half], lower.at[half], upper.at[half + 1], lower.at[half + 1]};
#pragma unroll
          for (u32 i = 0; i < GROUPS; ++i) mma<typename C::element>(a, b[i].at + half, sums[tile] + 4 * i);
        }
      }
    }
#pragma unroll
    for (u32 tile = 0; tile < TILES; ++tile)
      add_scaled<8 * GROUPS>(acc[tile], BlockScales{staged_columns, staged_rows, 16 * tile}, sums[tile]);
  };

  u32 stage = 0, spare = C::stages - 1;
#pragma unroll 1
  for (Index k = first; k < end; k += C::depth, spare = stage, stage = stage + 1 == C::stages ? 0 : stage + 1) {
    wait_for_copies<C::stages - 2>();
    __syncthreads();  // this stage has been written, and the one before it has been read
    fetch(spare, k + (C::stages - 1) * C::depth);
#pragma unroll
    for (u32 within = 0; within < C::tile::k; within += STRETCH) add_stretch_at(stage, within, k);
  }
  __syncthreads();  // the last stage has been read, so the sums may take its place

#pragma unroll
  for (u32 tile = 0; tile < TILES; ++tile) {
    f32 totals[4 * GROUPS] = {};
    add_scaled<8 * GROUPS>(totals, BlockScales{held_columns, held_rows, 16 * tile}, acc[tile]);
#pragma unroll
    for (u32 i = 0; i < 4 * GROUPS; ++i) {
      const u32 own = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (own < C::tile::m) partial<C>(slice, row + own, column + 16 * tile + i / 2 % 2 * 8 + group) = totals[i];
    }
  }
  add_slices<C>(bias, out, problem, at.of);
}
