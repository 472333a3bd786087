// What the kernels for Hopper share: a TMA producer, a ring of stages and wgmma consumers. The twin of
// emulator/kernels/matmul/pipeline.py. A kernel supplies the loop that sums one output tile.
#pragma once

#include "matmul/epilogue.cuh"

// One operand's stages. A line is a row of lhs or a column of rhs.
template <class C, class Input>
struct TmaLoader {
  static constexpr u32 RUN = Input::stage::run, BYTES = Input::stage::bytes, LINE = Input::line_bytes;
  static constexpr Operand LIES = Input::by_registers ? IN_REGISTERS : Input::k_major ? ALONG_K : ACROSS_K;

  static DEVICE u32 buffer(u32 stage) { return shared_start() + Input::start + stage * BYTES; }

  // The cubes that share the operand each load their share of every box, for all of them.
  static DEVICE void fetch(const TensorMap& map, u32 stage, u32 line, u32 k, u32 batch, u32 full, u32 sharer,
                           u16 cubes) {
    const u32 first = sharer * Input::box_lines, along = SAME<typename Input::element, i4> ? k / 2 : k;
#pragma unroll
    for (u32 run = 0; run < Input::runs; ++run) {
      const Corner at =
          Input::k_major ? Corner{along + run * RUN, line + first, batch} : Corner{line + run * RUN, k + first, batch};
      load_box<Input::sharers>(buffer(stage) + run * (BYTES / Input::runs) + first * LINE, map, at, full, cubes);
    }
  }

  // For wgmma: the low word of the descriptor of stage 0, from `line` on.
  static DEVICE u32 locate(u32 line) {
    constexpr u32 BETWEEN_RUNS = RUN * LINE_BYTES;
    return pinned((BETWEEN_RUNS / 16 << 16) + (buffer(0) + line * LINE_BYTES & 0x3ffff) / 16);
  }

  // The wgmma descriptor of a stage, moved on by some lines, at the k of instruction `part`.
  static DEVICE u64 describe(u32 located, u32 stage, u32 lines, u32 part) {
    constexpr u64 BETWEEN_EIGHTS = 8 * LINE_BYTES, SWIZZLED = 1;
    const u32 along = Input::k_major ? part / 4 * (BYTES / Input::runs) + part % 4 * 32 : part * 16 * LINE_BYTES;
    return SWIZZLED << 62 | BETWEEN_EIGHTS / 16 << 32 |
           located + stage * (BYTES / 16) + (lines * LINE_BYTES + along) / 16;
  }

  // For `fragment`: the address of the lane's first value in stage 0, in a plane whose 16 lines start at `line`.
  static DEVICE u32 locate_fragment(u32 line) {
    const u32 own = line + threadIdx.x / 4, along = threadIdx.x % 4;
    // Across k, odd lanes begin with the second half of an instruction, which keeps the loads free of bank conflicts.
    const u32 offset = Input::k_major ? own * LINE + along * BITS<typename Input::element> / 4
                                      : (own / RUN * RUN + along + along % 2 * 4) * LINE + own % RUN * 4;
    return pinned(buffer(0) + (offset ^ offset / 128 * 16 % LINE));
  }

  // The lane's registers for instruction `part`, moved on by a multiple of 64 lines. A narrow type is widened.
  static DEVICE Bits<16> fragment(u32 located, u32 stage, u32 lines, u32 part) {
    using T = typename Input::element;
    const u32 first = located + stage * BYTES;
    Bits<16> words;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      if constexpr (Input::k_major) {
        const u32 byte = (2 * part + i / 2) * BITS<T>;
        const u32 address = (first ^ byte / 16 * 16) + byte % 16 + (lines + i % 2 * 8) * LINE;
        words.at[i] = widen_pair<typename C::element, T>(shared_at<If<SAME<T, i4>, u8, u16>>(address));
      } else {
        words.at[i] = shared_at<u32>((first ^ i % 2 * 32 ^ i / 2 * 4 * (LINE + 16)) + (lines + 8 * part) * LINE);
      }
    }
    const bool is_swapped = !Input::k_major && threadIdx.x % 2;
    if (is_swapped) words = {words.at[2], words.at[3], words.at[0], words.at[1]};
#pragma unroll
    for (u32& word : words.at) hold(word);
    return words;
  }
};

// Where a producer or a consumer is in the ring of stages.
template <class C>
struct Ring {
  u32 stage = 0, parity = 0;

  static DEVICE u32 full(u32 stage) { return shared_start() + C::barriers_start + 8 * stage; }
  static DEVICE u32 empty(u32 stage) { return full(C::stages + stage); }

  DEVICE void wait() const { wait_for_phase(full(stage), parity); }  // until the stage is full

  DEVICE void advance() {
    if (++stage == C::stages) stage = 0, parity ^= 1;
  }
};

// A warpgroup's end of the ring.
template <class C>
struct Consumer {
  using Lhs = TmaLoader<C, typename C::lhs>;
  using Rhs = TmaLoader<C, typename C::rhs>;
  static constexpr u32 CUBES = C::lhs::sharers * C::rhs::sharers;
  Ring<C> ring;
  u32 plane, columns = Rhs::locate(own_column());
  u32 rows = C::lhs::by_registers ? Lhs::locate_fragment(own_row()) : Lhs::locate(own_row() / 64 * 64);

  // The plane's first row and column in the cube's tile.
  DEVICE u32 own_row() const { return plane / 4 / C::across * C::partition * 64 + plane % 4 * 16; }
  DEVICE u32 own_column() const { return plane / 4 % C::across * C::tile_n; }

  // What an instruction takes of lhs. Call `begin_products` between this and the instruction.
  DEVICE auto lhs_part(u32 stage, u32 tile, u32 part) const {
    if constexpr (C::lhs::by_registers) {
      return Lhs::fragment(rows, stage, 64 * tile, part);
    } else {
      return Lhs::describe(rows, stage, 64 * tile, part);
    }
  }

  // Starts one instruction: a tile's product over 32 bytes of k. Unless it `adds`, the sums start from zero.
  template <class A, class Sum>
  DEVICE void multiply_part(A lhs, u32 rhs_stage, u32 part, Sum* sums, bool adds) const {
    using T = typename C::rhs::element;
    using Form = WgmmaForm<If<C::lhs::by_registers, T, typename C::lhs::element>, T, Lhs::LIES, Rhs::LIES>;
    wgmma<Form, C::tile_n>(lhs, Rhs::describe(columns, rhs_stage, 0, part), sums, adds);
  }

  // Starts PARTS instructions of each of TILES tiles, in rising k.
  template <u32 PARTS, u32 TILES, class Sum>
  DEVICE void multiply(u32 stage, u32 first_tile, u32 first_part, Sum* sums, bool adds) const {
    decltype(lhs_part(0, 0, 0)) lhs[PARTS * TILES];
#pragma unroll
    for (u32 i = 0; i < PARTS * TILES; ++i) lhs[i] = lhs_part(stage, first_tile + i % TILES, first_part + i / TILES);
    begin_products();
#pragma unroll
    for (u32 i = 0; i < PARTS * TILES; ++i)
      multiply_part(lhs[i], stage, first_part + i / TILES, sums + i % TILES * C::tile_n / 2, i >= TILES || adds);
  }

  // Starts one stage of lhs times one stage of rhs, in rising k.
  DEVICE void multiply(u32 lhs_stage, u32 rhs_stage, f32* sums, bool adds) const {
#pragma unroll
    for (u32 part = 0; part < LINE_BYTES / 32; ++part) {
#pragma unroll
      for (u32 tile = 0; tile < C::partition; ++tile)
        multiply_part(lhs_part(lhs_stage, tile, part), rhs_stage, part, sums + tile * C::tile_n / 2, part > 0 || adds);
    }
  }

  // To release a stage, one of a plane's DELEGATES arrives for it at each cube. If the stage has scales, every unit
  // arrives at its own cube by itself, since compute-sanitizer would otherwise report a race. That costs no time.
  static constexpr u32 DELEGATES = C::stages_scales && CUBES == 1 ? 0 : CUBES;
  static constexpr u32 ARRIVALS =
      C::consumers * (C::planes_read_stages ? 4 : 1) * (DELEGATES + PLANE * C::stages_scales);

  // One unit's wait covers its warpgroup's products, but not what the other planes read by themselves.
  DEVICE void release(u32 stage) const {
    if (C::stages_scales) arrive(ring.empty(stage));
    if constexpr (DELEGATES > 0) {
      if (C::planes_read_stages) __syncwarp();
      arrive_if((C::planes_read_stages || plane % 4 == 0) && threadIdx.x < CUBES,
                CUBES > 1 ? in_cube(ring.empty(stage), threadIdx.x % CUBES) : ring.empty(stage));
    }
  }
};

// A cube's output tile, or a plane's share of it. `matrix` counts along the batch and the parts of K.
template <class C>
struct OutputTile {
  u32 row, column, matrix, steps;
  typename Axes<typename C::index, C::rank, 5>::Offsets at;

  // Where a unit's accumulator `i` lies in the output.
  DEVICE Place place(u32 i) const {
    const u32 tile = i / (C::tile_n / 2), value = i % (C::tile_n / 2);
    return {row + 64 * tile + threadIdx.x / 4 + value / 2 % 2 * 8,
            column + value / 4 * 8 + threadIdx.x % 4 * 2 + value % 2};
  }

  DEVICE f32 bias_of(u32 i, const BiasOf<C>* bias, const Problem<typename C::index, C::rank>& problem) const {
    if (SAME<typename C::bias, void>) return 0;
    const Matrix start = {bias + at.of[2], problem.strides[2][0], problem.strides[2][1], problem.m, problem.n};
    return start.template holds<true, true>(place(i)) ? cast<f32>(*start.at(place(i))) : 0;
  }
};

// For each output tile, `sum(acc, consumer, tile)` takes the tile's steps from the ring and leaves the result in acc.
// That includes the bias, unless it is one of several parts of K that a cluster adds up.
// If the stages have scales, a second loading plane calls `fetch_scales(tile, stage, k)` to start copying each one's.
template <class C, class Sum, class FetchScales = int>
DEVICE void pipeline(const TensorMap& lhs, const TensorMap& rhs, const BiasOf<C>* bias, typename C::out* out,
                     const TensorMap& out_map, const Problem<typename C::index, C::rank>& problem,
                     typename C::index out_batch_stride, Sum sum, FetchScales fetch_scales = {}) {
  using Lhs = TmaLoader<C, typename C::lhs>;
  using Rhs = TmaLoader<C, typename C::rhs>;
  constexpr u32 DOWN = C::rhs::sharers, ACROSS = C::lhs::sharers, CUBES = DOWN * ACROSS, DEPTH = C::block_tile::k;
  constexpr u32 TILES = C::partition, N = C::tile_n;
  const u32 plane = __shfl_sync(ALL_LANES, threadIdx.y, 0);  // tells the compiler that it is warp-uniform
  const bool produces = plane == 4 * C::consumers;
  const u32 rank = blockIdx.x % CUBES, down = rank % DOWN, across = rank / DOWN;

  if (produces && elected()) prefetch(lhs), prefetch(rhs);
  if (plane == 0 && elected()) {
#pragma unroll
    for (u32 stage = 0; stage < C::stages; ++stage) {
      initialise(Ring<C>::full(stage), 1 + PLANE * C::stages_scales);
      initialise(Ring<C>::empty(stage), Consumer<C>::ARRIVALS);
    }
    if constexpr (C::parts > 1) initialise(Inbox<C>::full(), 1);
    publish_barriers();
  }
  if (C::by_tma && plane == 1 && elected()) prefetch(out_map);
  __syncwarp();
  if (CUBES > 1 || C::parts > 1) cluster_announce();

  // Batch offsets count steps along a TMA descriptor's last axis, except the bias's. The first tile is located before
  // the barrier, which hides the latency of loading the parameters.
  const auto find = [&](u32 index) {
    auto cube = problem.template tile<typename C::global_order>(index / C::parts);
    cube.z = cube.z * C::parts + index % C::parts;
    auto at = problem.batches.offsets(cube.z);
    const u32 steps = (problem.depth_from(at.of[4]) + DEPTH - 1) / DEPTH;
    return OutputTile<C>{(cube.x * DOWN + down) * C::lhs::lines, (cube.y * ACROSS + across) * C::rhs::lines, cube.z,
                         steps, at};
  };
  auto current = find(blockIdx.x / CUBES);
  hold(current.row), hold(current.column), hold(current.steps);
  CUBES > 1 ? cluster_wait() : __syncthreads();  // the mbarriers are initialised

  const auto for_each_tile = [&](auto work) {
#pragma unroll 1
    for (u32 index = blockIdx.x / CUBES;; current = find(index)) {
      work(current);
      if (C::parts > 1 || (index += gridDim.x / CUBES) >= problem.cubes[0] * problem.cubes[1] * problem.cubes[2]) break;
    }
  };

  // Calls `fill(tile, stage, k)` for each step of each tile, once its stage is empty.
  const auto for_each_step = [&](auto fill) {
    Ring<C> ring;
    for_each_tile([&](OutputTile<C> tile) {
#pragma unroll 1
      for (u32 k = tile.at.of[4]; tile.steps > 0; --tile.steps, k += DEPTH, ring.advance()) {
        wait_for_phase(ring.empty(ring.stage), ring.parity ^ 1);
        fill(tile, ring.stage, k);
      }
    });
  };

  if (plane >= 4 * C::consumers) {
    if constexpr (C::consumer_registers > 0) keep_registers<C::producer_registers>();
    constexpr u32 A_COLUMN = (1 << DOWN) - 1, A_ROW = ((1 << CUBES) - 1) / A_COLUMN;  // multicast masks
    if (produces && elected()) {
      for_each_step([&](const OutputTile<C>& tile, u32 stage, u32 k) {
        const u32 full = Ring<C>::full(stage);
        if (C::lhs::by_registers) fence_proxy_async();  // the planes' loads of the stage come before TMA's writes
        arrive_expecting(full, C::lhs::loaded_bytes + C::rhs::loaded_bytes);
        Lhs::fetch(lhs, stage, tile.row, k, tile.at.of[0], full, across, A_ROW << down);
        Rhs::fetch(rhs, stage, tile.column, k, tile.at.of[1], full, down, A_COLUMN << across * DOWN);
      });
    }
    if constexpr (C::stages_scales) {
      if (plane == 4 * C::consumers + 1) {
        for_each_step([&](const OutputTile<C>& tile, u32 stage, u32 k) {
          fetch_scales(tile, stage, k);
          arrive_after_copies(Ring<C>::full(stage));
        });
        commit_copies();
        wait_for_copies<0>();
      }
    }
    if (C::parts > 1) __syncwarp(), cluster_wait();
  } else {
    if constexpr (C::consumer_registers > 0) take_registers<C::consumer_registers>();
    Writer<C> writer = {elected()};
    if constexpr (C::parts > 1) {
      if (plane == 0 && writer.leads) Inbox<C>::expect();
    }
    Consumer<C> consumer = {{}, plane};
    for_each_tile([&](OutputTile<C> tile) {
      tile.row += consumer.own_row(), tile.column += consumer.own_column();
      f32 acc[TILES * N / 2];
      sum(acc, consumer, tile);

      const Matrix to = {out + tile.at.of[3] * out_batch_stride, problem.strides[3][0], problem.strides[3][1],
                         problem.m, problem.n};
      constexpr u32 COLUMNS = C::out_columns, RUNS = TILES * N / COLUMNS;
      const auto write = [&](const f32* sums, u32 first) {
        writer.write(sums, out_map, to, tile.row + first / N * 64, tile.column + first % N, tile.at.of[3]);
      };
      if constexpr (C::parts == 1) {
#pragma unroll
        for (u32 first = 0; first < TILES * N; first += COLUMNS) write(acc + first / 2, first);
      } else {
        cluster_wait();  // every inbox is open
#pragma unroll
        for (u32 run = 0; run < RUNS; ++run)
          if (!Inbox<C>::finishes(plane * RUNS + run)) Inbox<C>::post(plane * RUNS + run, acc + run * COLUMNS / 2);
#pragma unroll
        for (u32 run = 0; run < RUNS; ++run) {
          if (!Inbox<C>::finishes(plane * RUNS + run)) continue;
          f32 totals[COLUMNS / 2];
#pragma unroll
          for (u32 i = 0; i < COLUMNS / 2; ++i) totals[i] = tile.bias_of(run * COLUMNS / 2 + i, bias, problem);
          Inbox<C>::add_up(plane * RUNS + run, acc + run * COLUMNS / 2, totals);
          write(totals, run * COLUMNS);
        }
      }
    });
    if (C::by_tma && writer.leads) wait_for_stores<0>();
  }
  if constexpr (CUBES > 1) {  // the others may still arrive at this cube's barriers
    __syncwarp();
    cluster_announce();
    cluster_wait();
  }
}
