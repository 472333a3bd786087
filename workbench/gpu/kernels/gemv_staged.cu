// out = lhs @ rhs through a ring of stages in shared memory, bit-equal to emulator/kernels/gemv.py::gemv_ordered.
// Order:  chain c of an output takes k = c, c + WIDTH, ... with fma in f32; the chains add up from c = 0.
// Launch: blocks of (32, ROW_PLANES * COLUMN_PLANES + LOADER_PLANES). lhs is contiguous along k; rhs along k if
//         K_MAJOR, else along n. ops/gemv_staging.py lays out the stages, in dynamic shared memory.
// Lanes:  lane = chain * (32 / WIDTH) + slot, where the slots are outputs side by side.
#include "axes.cuh"
#include "ptx.cuh"

constexpr int GROUP = 8;  // steps of a chain that a lane fetches at once

constexpr int clamp(int value, int lowest, int highest) {
  return value < lowest ? lowest : value > highest ? highest : value;
}

template <class Index>
struct Sizes {
  Index m, n, k;
  Index lhs_stride, rhs_stride;  // from one line to the next
  Index out_row_stride, out_column_stride;
  Index lhs_begin, lhs_limit, rhs_begin, rhs_limit;  // the offsets between which an operand lies
};

// LINES lines of LENGTH elements. Element i of line l lies at skew + l * PITCH + i, which is as far from a 16-byte
// boundary as it is in global memory: so any operand, however it is aligned, moves in aligned pieces.
template <class T, int LINES, int LENGTH, int PITCH, bool ALIGNED>
struct Tile {
  static constexpr int PIECE = 16 / sizeof(T);
  static constexpr int PIECES = (LENGTH + PIECE - 1) / PIECE;

  static DEVICE u32 skew(const T* origin) { return ALIGNED ? 0 : u32(u64(origin)) % 16 / sizeof(T); }

  // Starts to copy `lines` lines of `length` elements. Reads nothing after a line's end or before `begin`.
  template <int UNITS, bool KEEP_IN_L1, class Index>
  static DEVICE void load(u32 tile, const T* origin, Index stride, int lines, int length, const T* begin,
                          const T* limit, u32 unit) {
    tile += skew(origin) * sizeof(T);
    // Where rounds cover whole lines, a unit keeps its place in the line, and its addresses differ by constants.
    constexpr bool TIDY = UNITS % PIECES == 0 || PIECES % UNITS == 0;
    __builtin_assume(unit < UNITS);
#pragma unroll 32
    for (u32 round = 0; round < LINES * PIECES; round += UNITS) {
      const u32 line = TIDY ? round / PIECES + unit / PIECES : (round + unit) / PIECES;
      const u32 first = (TIDY ? round % PIECES + unit % PIECES : (round + unit) % PIECES) * PIECE;
      const T* from = origin + Index(line * stride + first);
      const u32 to = tile + (line * PITCH + first) * sizeof(T);
      const int end = first + PIECE - (to - piece_of(to)) / sizeof(T);
      const bool wanted = (line < lines) & (end <= length) & (ALIGNED || piece_of(from) >= begin);
      copy_async_if<KEEP_IN_L1>(wanted, piece_of(to), piece_of(from));
    }
    if (ALIGNED && length % PIECE == 0) return;

#pragma unroll 1
    for (u32 line = unit; line < lines; line += UNITS) {
      const T *start = origin + line * stride, *end = start + length;
      const u32 to = tile + line * PITCH * sizeof(T), bytes = u32(u64(end)) % 16;
      // For the pieces that the operand begins or ends in. compute-sanitizer counts a partial copy as all 16 bytes.
      const auto copy_elements = [&](int first) {
#pragma unroll
        for (int i = 0; i < PIECE; ++i)
          if (u32(first + i) < length) shared_at<T>(to + (first + i) * sizeof(T)) = start[first + i];
      };
      const T* last = end - bytes / sizeof(T);
      if (bytes && (ALIGNED || last >= begin) && last + PIECE <= limit)
        copy_async((to + length * sizeof(T)) & ~15, last, bytes);
      else if (bytes)
        copy_elements(last - start);
      if (!ALIGNED && piece_of(start) < begin) copy_elements(piece_of(start) - start);
    }
  }

  static DEVICE u32 piece_of(u32 address) { return ALIGNED ? address : address & ~15u; }
  static DEVICE const T* piece_of(const T* address) { return ALIGNED ? address : (const T*)(u64(address) & ~15ull); }
};

// Reads a lane's chain from lines along k, where slot s has the line at `first` + s * SLOT_PITCH. A group stays as it
// was fetched until it is used, which keeps the wait for shared memory out of the chain.
template <class T, int WIDTH, int SLOT_PITCH, bool ALIGNED>
struct AlongK {
  static constexpr bool HALF = sizeof(T) == 2;
  static constexpr bool MATRIX = ALIGNED && HALF && WIDTH == 8;
  static constexpr bool VECTOR = ALIGNED && WIDTH * sizeof(T) <= 4;
  static constexpr bool FUNNEL = !ALIGNED && HALF && WIDTH == 1 && SLOT_PITCH != 0;
  static constexpr int WORDS = MATRIX ? 4 : VECTOR ? GROUP * WIDTH * sizeof(T) / 4 : FUNNEL ? 5 : GROUP;
  using Group = Vector<u32, WORDS == 5 ? 8 : WORDS>;

  u32 own;    // the address of the lane's step 0
  u32 start;  // the address of its first fetch

  DEVICE AlongK(u32 first, u32 lane) {
    constexpr int SLOTS = PLANE / WIDTH;
    own = first + (lane % SLOTS * SLOT_PITCH + lane / SLOTS) * sizeof(T);
    // An 8x8 matrix holds two steps of four lines. ldmatrix.trans gives each lane its own chain.
    const u32 matrix_row = first + (lane % 8 / 2 * SLOT_PITCH + (lane / 8 * 2 + lane % 2) * WIDTH) * sizeof(T);
    start = pinned(MATRIX ? matrix_row : VECTOR || FUNNEL ? own & ~3u : own);
  }

  DEVICE Group fetch(u32 at) const {
    Group group;
    if constexpr (MATRIX) {
      group = load_matrices<4, true>(at);
    } else if constexpr (VECTOR) {
      group = shared_at<Group>(at);
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; ++i)
        group.at[i] = FUNNEL ? shared_at<u32>(at + 4 * i) : shared_at<Bits<sizeof(T)>>(at + i * WIDTH * sizeof(T));
    }
    return group;
  }

  DEVICE f32 element(const Group& group, int step) const {
    if (MATRIX || (VECTOR && WIDTH == 1)) return unpack<T>(group.at, step);
    u32 word = group.at[step];
    if (VECTOR) word >>= own % 4 * 8;
    if (FUNNEL) word = __funnelshift_r(group.at[step / 2], group.at[step / 2 + 1], own % 4 * 8);
    return unpack<T>(&word, FUNNEL ? step % 2 : 0);
  }
};

// Reads the chains of COLUMNS adjacent columns from lines along n, which are STEP bytes apart.
template <class T, int COLUMNS, int STEP, bool ALIGNED>
struct AcrossK {
  static constexpr bool VECTOR = ALIGNED && COLUMNS > 1;
  using Step = Vector<u32, VECTOR ? COLUMNS * sizeof(T) / 4 : COLUMNS>;
  struct Group {
    Step steps[GROUP];
  };

  static DEVICE Group fetch(u32 at) {
    Group group;
#pragma unroll
    for (int step = 0; step < GROUP; ++step, at += STEP) {
      if (VECTOR) group.steps[step] = shared_at<Step>(at);
#pragma unroll
      for (int c = 0; c < COLUMNS && !VECTOR; ++c)
        group.steps[step].at[c] = shared_at<Bits<sizeof(T)>>(at + c * sizeof(T));
    }
    return group;
  }

  static DEVICE f32 element(const Group& group, int step, int c) {
    return VECTOR ? unpack<T>(group.steps[step].at, c) : unpack<T>(group.steps[step].at + c, 0);
  }
};

template <class T, class Index, int RANK, int WIDTH, bool K_MAJOR, int ROWS, int COLUMNS, int ROW_PLANES,
          int COLUMN_PLANES, int LOADER_PLANES, int DEPTH, int STAGES, int LHS_PITCH, int LHS_SIZE, bool LHS_ALIGNED,
          int RHS_PITCH, int RHS_SIZE, bool RHS_ALIGNED>
__global__ void __launch_bounds__(PLANE*(ROW_PLANES* COLUMN_PLANES + LOADER_PLANES), 1)
    gemv_staged(const T* lhs, const T* rhs, T* out, Sizes<Index> sizes, Axes<Index, RANK, 5> cubes) {
  constexpr int SPAN = GROUP * WIDTH;  // elements of k in a group
  static_assert(DEPTH % SPAN == 0, "a stage holds whole groups, and keeps its lines' skew");
  constexpr int SLOTS = PLANE / WIDTH;
  constexpr int CUBE_ROWS = ROWS * ROW_PLANES, CUBE_COLUMNS = SLOTS * COLUMNS * COLUMN_PLANES;
  constexpr int COMPUTE_PLANES = ROW_PLANES * COLUMN_PLANES;
  constexpr int LOADERS = PLANE * (LOADER_PLANES ? LOADER_PLANES : COMPUTE_PLANES);
  // How many groups are fetched ahead. With many sums per lane, one group's fmas already hide the latency.
  constexpr int AHEAD = clamp((WIDTH == 1 ? 8 : 4) / (ROWS * COLUMNS), 1, DEPTH / SPAN);
  constexpr int RUN = clamp(16 / (ROWS * COLUMNS), 1, DEPTH / SPAN);
  constexpr u32 BYTES = sizeof(T), STAGE_BYTES = (LHS_SIZE + RHS_SIZE) * BYTES;
  // Strides in the rhs tile: between a lane's columns, and between neighbours in k.
  constexpr u32 COLUMN_BYTES = (K_MAJOR ? SLOTS * RHS_PITCH : 1) * BYTES, K_BYTES = (K_MAJOR ? 1 : RHS_PITCH) * BYTES;
  using LhsTile = Tile<T, CUBE_ROWS, DEPTH, LHS_PITCH, LHS_ALIGNED>;
  using RhsTile = Tile<T, K_MAJOR ? CUBE_COLUMNS : DEPTH, K_MAJOR ? DEPTH : CUBE_COLUMNS, RHS_PITCH, RHS_ALIGNED>;

  extern __shared__ __align__(16) char stages[];
  const u32 lhs_tile = pinned(shared_address(stages)), rhs_tile = lhs_tile + LHS_SIZE * BYTES;
  // A stage is named by its offset in the ring.
  const auto next = [](u32 stage) { return stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; };
  const auto depth_at = [&](Index base) { return int(min(sizes.k - base, Index(DEPTH))); };

  const auto at = cubes.offsets(blockIdx.x);
  const int rows = min(sizes.m - at.of[3], Index(CUBE_ROWS)), columns = min(sizes.n - at.of[4], Index(CUBE_COLUMNS));
  const T *lhs_origin = lhs + at.of[0], *rhs_origin = rhs + at.of[1];
  const u32 lane = threadIdx.x, plane = threadIdx.y;

  // Each call starts the copies of the next stage, as one group.
  u32 fill_stage = 0;
  Index fill_base = 0;
  const auto fill = [&] {
    if (fill_base < sizes.k) {
      const u32 unit = (LOADER_PLANES ? plane - COMPUTE_PLANES : plane) * PLANE + lane;
      const int depth = depth_at(fill_base);
      RhsTile::template load<LOADERS, false>(
          rhs_tile + fill_stage, rhs_origin + fill_base * (K_MAJOR ? 1 : sizes.rhs_stride), sizes.rhs_stride,
          K_MAJOR ? columns : depth, K_MAJOR ? depth : columns, rhs + sizes.rhs_begin, rhs + sizes.rhs_limit, unit);
      LhsTile::template load<LOADERS, true>(lhs_tile + fill_stage, lhs_origin + fill_base, sizes.lhs_stride, rows,
                                            depth, lhs + sizes.lhs_begin, lhs + sizes.lhs_limit, unit);
    }
    commit_copies();
    fill_stage = next(fill_stage);
    fill_base += DEPTH;
  };
  const auto fill_ahead = [&] {
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) fill();
  };
  // The barrier publishes the oldest stage, and frees the one before it for a refill.
  const auto advance = [&] {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fill();
  };

  if (LOADER_PLANES && plane >= COMPUTE_PLANES) {
    fill_ahead();
#pragma unroll 1
    for (Index base = 0; base < sizes.k; base += DEPTH) advance();
    return;
  }
  if (!LOADER_PLANES) fill_ahead();

  const int chain = lane / SLOTS, slot = lane % SLOTS;
  const int first_row = plane / COLUMN_PLANES * ROWS, first_column = plane % COLUMN_PLANES * SLOTS * COLUMNS;
  using Left = AlongK<T, WIDTH, 0, LHS_ALIGNED>;
  using Right = AlongK<T, WIDTH, RHS_PITCH, RHS_ALIGNED>;
  using RightAcross = AcrossK<T, COLUMNS, WIDTH * K_BYTES, RHS_ALIGNED>;
  const u32 rhs_first = rhs_tile + (RhsTile::skew(rhs_origin) + first_column * (K_MAJOR ? RHS_PITCH : 1)) * BYTES;
  const Left left(lhs_tile + (LhsTile::skew(lhs_origin) + first_row * LHS_PITCH) * BYTES, lane);
  const Right right(rhs_first, lane);
  const u32 right_own = K_MAJOR ? right.own : pinned(rhs_first + chain * K_BYTES + slot * COLUMNS * BYTES);

  struct Fetched {
    typename Left::Group left[ROWS];
    typename Right::Group right[COLUMNS];
    typename RightAcross::Group right_across;
  };
  const auto fetch = [&](Fetched& fetched, u32 stage, int position, int ahead) {
    const u32 left_at = pinned(left.start + stage + position * BYTES) + ahead * BYTES;
    const u32 right_at = pinned((K_MAJOR ? right.start : right_own) + stage + position * K_BYTES) + ahead * K_BYTES;
    if (!K_MAJOR) fetched.right_across = RightAcross::fetch(right_at);
#pragma unroll
    for (int c = 0; c < COLUMNS && K_MAJOR; ++c) fetched.right[c] = right.fetch(right_at + c * COLUMN_BYTES);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) fetched.left[r] = left.fetch(left_at + r * LHS_PITCH * BYTES);
  };
  f32 acc[ROWS][COLUMNS] = {};
  const auto accumulate = [&](const Fetched& fetched) {
#pragma unroll
    for (int step = 0; step < GROUP; ++step) {
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        const f32 b =
            K_MAJOR ? right.element(fetched.right[c], step) : RightAcross::element(fetched.right_across, step, c);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) acc[r][c] = fmaf(left.element(fetched.left[r], step), b, acc[r][c]);
      }
    }
  };

  u32 stage = 0;
#pragma unroll 1
  for (Index base = 0; base < sizes.k; base += DEPTH, stage = next(stage)) {
    const int depth = depth_at(base);
    LOADER_PLANES ? __syncthreads() : advance();
    int position = 0;
    Fetched ring[AHEAD];
    if (K_MAJOR && depth >= AHEAD * SPAN) {
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) fetch(ring[i], stage, 0, i * SPAN);
#pragma unroll 1
      for (position = AHEAD * SPAN; position + AHEAD * SPAN <= depth; position += AHEAD * SPAN) {
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) {
          accumulate(ring[i]);
          fetch(ring[i], stage, position, i * SPAN);
        }
      }
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) accumulate(ring[i]);
      if (position == depth) continue;
    }
    // Lines along n take a load for each step, too many to hold ahead: they do better in long unrolled runs.
#pragma unroll 1
    for (; !K_MAJOR && position + RUN * SPAN <= depth; position += RUN * SPAN) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        fetch(ring[0], stage, position, i * SPAN);
        accumulate(ring[0]);
      }
    }
#pragma unroll 1
    for (; (K_MAJOR ? AHEAD : RUN) > 1 && position + SPAN <= depth; position += SPAN) {
      fetch(ring[0], stage, position, 0);
      accumulate(ring[0]);
    }
    // The tail of k, which is less than a group.
#pragma unroll 1
    for (; position + chain < depth; position += WIDTH) {
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c) {
        const f32 b = cast<f32>(shared_at<T>(right_own + stage + c * COLUMN_BYTES + position * K_BYTES));
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
          acc[r][c] =
              fmaf(cast<f32>(shared_at<T>(left.own + stage + (r * LHS_PITCH + position) * BYTES)), b, acc[r][c]);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      f32 total = acc[r][c];
      if (WIDTH > 1) {
        total = 0;
#pragma unroll
        for (int source = 0; source < WIDTH; ++source)
          total += __shfl_sync(ALL_LANES, acc[r][c], source * SLOTS + slot);
      }
      const int row = first_row + r, column = first_column + (K_MAJOR ? c * SLOTS + slot : slot * COLUMNS + c);
      if (chain == 0 && row < rows && column < columns)
        out[at.of[2] + row * sizes.out_row_stride + column * sizes.out_column_stride] = cast<T>(total);
    }
  }
}
