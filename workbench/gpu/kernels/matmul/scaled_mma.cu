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
template <class C, class Input, class Index = typename C::index>
struct Stages {
  using T = typename Input::type;
  static constexpr u32 VECTORS = C::depth * BITS<T> / 128, COUNT = Input::lines * VECTORS;
  const T* corner;
  Index stride;
  u32 lines;

  static DEVICE u32 address(u32 stage, u32 line, u32 byte) {
    return shared_start() + Input::start + (stage * Input::lines + line) * Input::pitch + byte;
  }

  // Zeros follow the `left` steps of k that exist. Lines past the edge stay undefined, and no output needs them.
  DEVICE void fetch(u32 unit, u32 stage, Index k, Index left) const {
    const u8* first = reinterpret_cast<const u8*>(corner + k / (8 * sizeof(T) / BITS<T>));
    const i32 bytes = u32(min(left, Index(C::depth))) * BITS<T> / 8;
#pragma unroll
    for (u32 i = 0; i < COUNT; i += C::units) {
      const u32 line = (i + unit) / VECTORS, byte = (i + unit) % VECTORS * 16;
      const bool wanted = (COUNT % C::units == 0 || i + unit < COUNT) && (!Input::checks || line < lines);
      const u8* from = first + i64(line * stride) * i64(sizeof(T)) + byte;
      if (C::check_k) copy_padded_if<16>(wanted, address(stage, line, byte), from, min(max(bytes - i32(byte), 0), 16));
      if (!C::check_k) copy_async_if<false>(wanted, address(stage, line, byte), from);
    }
  }

  // The lane's share of a step, widened for the tensor cores.
  static DEVICE Bits<16> read(u32 stage, u32 line, u32 k) {
    const u32 from = address(stage, line, (k + threadIdx.x % 4 * 8) * BITS<T> / 8);
    return widen<typename C::element, T, C::pairs_apart>(shared_at<Vector<u32, BITS<T> / 4>>(from));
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

  const Stages<C, typename C::lhs> rows = {lhs + at.of[0], problem.strides[0][0],
                                           u32(min(problem.m - top, Index(C::rows)))};
  const Stages<C, typename C::rhs> columns = {rhs + at.of[1], problem.strides[1][1],
                                              u32(min(problem.n - left, Index(C::columns)))};
  const auto of_rows = scales_of<typename C::lhs_scales>(0, lhs_scales, places, Index(blockIdx.x), top, problem.m, end);
  const auto of_columns =
      scales_of<typename C::rhs_scales>(1, rhs_scales, places, Index(blockIdx.x), left, problem.n, end);
  const auto fetch = [&](u32 stage, Index k) {
    if (k < end) {
      columns.fetch(unit, stage, k, end - k);
      rows.fetch(unit, stage, k, end - k);
      of_columns.template fetch<C::units>(unit, stage, k);
      of_rows.template fetch<C::units>(unit, stage, k);
    }
    commit_copies();
  };
#pragma unroll 1
  for (u32 stage = 0; stage < C::stages - 1; ++stage) fetch(stage, first + stage * C::depth);
  const auto held_rows = of_rows.held(row);
  const auto held_columns = of_columns.held(column);

  // A tile is 16 columns of the output by all the plane's rows, and is held transposed.
  f32 acc[TILES][4 * GROUPS] = {};
  const auto add_stretch_at = [&](u32 stage, u32 within, Index k) {
    f32 sums[TILES][4 * GROUPS] = {};
#pragma unroll
    for (u32 step = within; step < within + STRETCH; step += STEP) {
      Bits<16> b[GROUPS];
#pragma unroll
      for (u32 i = 0; i < GROUPS; ++i) b[i] = rows.read(stage, row + (8 * i + group) % C::tile::m, step);
#pragma unroll
      for (u32 tile = 0; tile < TILES; ++tile) {
        const Bits<16> upper = columns.read(stage, column + 16 * tile + group, step),
                       lower = columns.read(stage, column + 16 * tile + 8 + group, step);
#pragma unroll
        for (u32 half = 0; half < 4; half += 2) {
          const u32 a[] = {upper.at[half], lower.at[half], upper.at[half + 1], lower.at[half + 1]};
#pragma unroll
          for (u32 i = 0; i < GROUPS; ++i) mma<typename C::element>(a, b[i].at + half, sums[tile] + 4 * i);
        }
      }
    }
    const auto staged_rows = of_rows.staged(stage, within / STRETCH, row, k + within);
    const auto staged_columns = of_columns.staged(stage, within / STRETCH, column, k + within);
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
    for (u32 within = 0; within < C::tile::k; within += STRETCH) add_stretch_at(stage, slice * C::tile::k + within, k);
  }
  __syncthreads();  // the last stage has been read, so the sums may take its place
#if __CUDA_ARCH__ >= 900
  if (C::cluster > 1) cluster_arrive();
#endif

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
