// Loads 16-byte vectors from rows or columns that need not start or end at a 16-byte boundary.
#pragma once

#include "ptx.cuh"

// The start of a vector, and how many of its elements exist.
template <class T>
struct Run {
  const T* start;
  i32 present;
};

enum Reading {
  WHOLE,     // each vector is aligned, and lies wholly inside or outside the matrix
  STREAMED,  // the same, and no other plane will read them
  ELEMENTS,  // elements are loaded one by one
  // The last two check no bounds. They load the two aligned pieces that a vector straddles, and shift it into place.
  PAIRS,       // a lane loads both pieces
  NEIGHBOURS,  // the next lane has the second piece; 4 lanes share a line, and vector i + LINES continues vector i
};

// COUNT vectors in flight from LINES lines. `run(i)` places vector i. Elements that do not exist become zeros.
template <class T, Reading HOW, u32 COUNT, u32 LINES>
struct Vectors {
  static constexpr i32 SIZE = sizeof(T), LENGTH = 16 / SIZE;
  static constexpr u32 PIECES = COUNT + (HOW == PAIRS ? COUNT : HOW == NEIGHBOURS ? LINES : 0);
  Bits<16> at[PIECES];

  static DEVICE const T* piece_of(const T* element) { return reinterpret_cast<const T*>(u64(element) & ~15ull); }

  // Whether the pieces lie between `first` and `stop`.
  template <class Runs>
  static DEVICE bool fit(const T* first, const T* stop, Runs run) {
    constexpr u32 ACROSS = HOW == PAIRS ? COUNT : LINES;
    const auto start = [&](u32 i) { return piece_of(run(i).start); };
    return PIECES == COUNT || (start(0) >= first & start(ACROSS - 1) >= first &
                               start(COUNT - ACROSS) <= stop - 2 * LENGTH & start(COUNT - 1) <= stop - 2 * LENGTH);
  }

  template <class Runs>
  DEVICE void fetch(Runs run) {
#pragma unroll
    for (u32 i = 0; i < PIECES; ++i) {
      const auto [start, present] = run(HOW == PAIRS ? i % COUNT : i);
      if constexpr (HOW == WHOLE) at[i] = load_if(present > 0, start);
      if constexpr (HOW == STREAMED) at[i] = stream_if(present > 0, start);
      if constexpr (HOW == ELEMENTS) at[i] = by_elements(start, present);
      if constexpr (HOW == PAIRS) at[i] = load_if(true, piece_of(start) + i / COUNT * LENGTH);
      if constexpr (HOW == NEIGHBOURS) {
        const T* piece = piece_of(run(i % LINES).start) + i / LINES * 4 * LENGTH;
        at[i] = load_if(i < COUNT || threadIdx.x % 4 == 0, piece);
      }
    }
  }

  // Leaves vector i in `at[i]`.
  template <class Runs>
  DEVICE void finish(Runs run) {
#pragma unroll
    for (i32 i = 0; i < i32(PIECES > COUNT ? COUNT : 0); ++i) {
      Bits<16> next = at[i + PIECES - COUNT];
#pragma unroll
      for (i32 word = 0; word < 4 * (HOW == NEIGHBOURS); ++word)
        next.at[word] = __shfl_sync(ALL_LANES, threadIdx.x % 4 ? at[i].at[word] : next.at[word], threadIdx.x + 1, 4);
      at[i] = shifted(at[i], next, u32(u64(run(i % LINES).start)));
    }
  }

  static DEVICE Bits<16> by_elements(const T* start, i32 present) {
    Vector<Bits<SIZE>, LENGTH> elements = {};
#pragma unroll
    for (i32 i = 0; i < LENGTH; ++i)
      if (i < present) elements.at[i] = reinterpret<Bits<SIZE>>(start[i]);
    return reinterpret<Bits<16>>(elements);
  }

  // Shifts by the address's low bits, in steps of 8, 4 and 2 bytes, since registers cannot be indexed.
  static DEVICE Bits<16> shifted(Bits<16> low, Bits<16> high, u32 address) {
    u32 words[8];
#pragma unroll
    for (u32 i = 0; i < 8; ++i) words[i] = i < 4 ? low.at[i] : high.at[i - 4];
#pragma unroll
    for (u32 i = 0; i < 6; ++i) words[i] = address & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (u32 i = 0; i < 5; ++i) words[i] = SIZE < 8 && address & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (u32 i = 0; i < 4; ++i) low.at[i] = SIZE < 4 ? __funnelshift_r(words[i], words[i + 1], 8 * address) : words[i];
    return low;
  }
};
