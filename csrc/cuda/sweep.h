// The loop of an elementwise kernel.
#pragma once

#include "launch.h"

namespace megafp8::gpu {

constexpr int THREADS = 256;

// One pass over a matrix's packs in row-major order, `DEPTH` of them a thread.
// With 64 bytes of loads in flight a thread, half-full multiprocessors cover the latency of an H100's memory.
template <int DEPTH>
struct Sweep {
  Index columns, across, packs;
  uint64_t reciprocal;  // 2^63 / across, rounded up: exact while packs * across < 2^63, and far quicker than dividing.

  Sweep(Index rows, Index columns)
      : columns(columns),
        across(pieces(columns, PACK)),
        packs(rows * across),
        reciprocal(rows > 1 && across ? (uint64_t(INT64_MAX) + across) / across : 0) {}

  Index blocks() const { return pieces(packs, DEPTH * THREADS); }

  // Call `finish(row, span, fetch(row, span))` for each of this thread's packs. A smaller grid takes several turns.
  template <class Fetch, class Finish>
  INLINE void each(Fetch fetch, Finish finish) const {
    constexpr Index TURN = DEPTH * THREADS;
    for (Index first = blockIdx.x * TURN + threadIdx.x; first < packs; first += gridDim.x * TURN) {
      decltype(fetch(0, Span{})) fetched[DEPTH] = {};
      UNROLLED(i, DEPTH) at(first + i * THREADS, [&](Index row, Span span) { fetched[i] = fetch(row, span); });
      UNROLLED(i, DEPTH) at(first + i * THREADS, [&](Index row, Span span) { finish(row, span, fetched[i]); });
    }
  }

 private:
  template <class Function>
  INLINE void at(Index pack, Function function) const {
    const Index row = __umul64hi(2 * pack, reciprocal), start = (pack - row * across) * PACK;
    if (pack < packs) function(row, span_at(start, columns));
  }
};

// The sweep for a kernel that reads `INPUTS` tensors through `A`.
template <class A, int INPUTS = 1>
using SweepOf = Sweep<greater(1, 8 / (A::BYTES * INPUTS))>;

template <class A, int COUNT>
struct Fetched {
  typename A::Stored raw[COUNT];

  INLINE Values operator[](int i) const { return A::widened(raw[i]); }
};

}  // namespace megafp8::gpu
