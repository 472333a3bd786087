// The loaders, which fill a stage from global memory; the twin of emulator/kernels/matmul/loaders.py.
#pragma once

#include "matmul/layouts.cuh"

// One unit's share of loading one operand. `fetch` starts a step's loads. Those that are not cp.async land in
// registers, and `deposit` stores them to the stage.
template <class C, class Input>
struct Reader {
  using Index = typename C::index;
  using Global = typename Input::dtype;
  using T = typename C::element;
  using Stage = typename Input::stage;
  using Layout = StageLayout<Stage>;
  using Piece = Bits<Input::access * sizeof(Global)>;
  static constexpr u32 VECTOR = Input::vector, PIECES = VECTOR / Input::access;
  static constexpr bool BY_PLANES = Input::loader == TILEWISE || Input::loader == ORDERED;

  Matrix<const Global, Index> matrix;
  Index steps;
  u32 first;  // this unit's slot in task 0
  Vector<Piece, PIECES> held[Input::tasks];

  DEVICE Reader(Matrix<const Global, Index> operand, Index steps, u32 unit) : matrix(operand), steps(steps) {
    (Layout::BY_ROWS ? matrix.column_stride : matrix.row_stride) = 1;
    first = BY_PLANES ? unit / PLANE * (Input::tasks * PLANE) + unit % PLANE : unit;
  }

  static DEVICE u32 slots_before(u32 task) { return task * (BY_PLANES ? PLANE : Input::units); }

  DEVICE bool has(u32 task) const {
    return (task + 1) * Input::units <= Input::slots || first + slots_before(task) < Input::slots;
  }

  DEVICE u32 address(Index step, u32 task) const {
    return Layout::address(buffer_of<Input>(step), first * VECTOR, slots_before(task) * VECTOR);
  }

  // Starts one of PARTS shares of a step's loads. Does nothing for a step beyond K.
  template <u32 PARTS = 1>
  DEVICE void fetch(Index step, u32 part = 0) {
    constexpr u32 SHARE = (Input::tasks + PARTS - 1) / PARTS;
    const Index k = step * C::block_tile::k;
    const auto window = Stage::ident == LHS ? matrix.from(0, k) : matrix.from(k, 0);
#pragma unroll
    for (u32 turn = 0; turn < SHARE; ++turn) {
      const u32 task = part * SHARE + turn;
      if (task >= Input::tasks) break;
      const u32 offset = slots_before(task) * VECTOR;
      const Place own = Layout::source(first * VECTOR + (Input::in_step ? 0 : offset));
      const Place common = Layout::source(Input::in_step ? offset : 0);
      const Global* source = Layout::BY_ROWS
                                 ? lines_on(window.at(own), common.row, matrix.row_stride) + common.column
                                 : lines_on(window.at(own), common.column, matrix.column_stride) + common.row;
      const i32 present = present_from(window, own, common);
      const bool wanted = step < steps && has(task);
      if constexpr (Input::asynchronous && Input::whole_vectors) {
        copy_or_clear_if<VECTOR * sizeof(T)>(wanted, address(step, task), source, present > 0);
      } else if constexpr (Input::asynchronous) {
        copy_padded_if<VECTOR * sizeof(T)>(wanted, address(step, task), source, present * sizeof(T));
      } else {
#pragma unroll
        for (i32 along = 0; along < VECTOR; along += Input::access) {
          Piece& piece = held[task].at[along / Input::access] = {};
          if (wanted && along < present) piece = *reinterpret_cast<const Piece*>(source + along);
        }
      }
    }
  }

  // How many elements of the vector at `own + common` lie in the matrix.
  static DEVICE i32 present_from(Matrix<const Global, Index> window, Place own, Place common) {
    const i32 rows = i32(min(window.rows, Index(Stage::rows))) - i32(own.row);
    const i32 columns = i32(min(window.columns, Index(Stage::columns))) - i32(own.column);
    const bool line_exists = Layout::BY_ROWS ? i32(common.row) < rows : i32(common.column) < columns;
    const i32 along = Layout::BY_ROWS ? columns - i32(common.column) : rows - i32(common.row);
    const i32 present = Input::check_along ? max(min(along, i32(VECTOR)), 0) : VECTOR;
    return !Input::check_lines || line_exists ? present : 0;
  }

  DEVICE void deposit(Index step) {
    if constexpr (!Input::asynchronous) {
      using Slot = Bits<VECTOR * sizeof(T)>;
#pragma unroll
      for (u32 task = 0; task < Input::tasks; ++task) {
        Slot slot;
        if constexpr (SAME<Global, T>) {
          slot = reinterpret<Slot>(held[task]);
        } else {
          const auto values = reinterpret<Vector<Global, VECTOR>>(held[task]);
          Vector<T, VECTOR> converted;
#pragma unroll
          for (u32 i = 0; i < VECTOR; ++i) converted.at[i] = cast<T>(values.at[i]);
          slot = reinterpret<Slot>(converted);
        }
        if (step < steps && has(task)) shared_at<Slot>(address(step, task)) = slot;
      }
    }
  }
};
