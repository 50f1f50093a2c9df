// What the fused kernels share: reading an input that may be saved in FP8, and filling a sink a pack at a time.
#pragma once

#include "sweep.h"

namespace megafp8::gpu {

// Start to load a pack of `x`. A saved pack's words hold its FP8 data, its group's scale, and for a pack that may reach
// into the next group, that one's scale too.
template <class A>
INLINE typename A::Stored fetch_input(const Input& x, Index row, Span span) {
  if (!x.scales) return A::fetch(x.values.row(row), span);
  typename A::Stored raw{};
  const Raw<1> data = fetch<1, A::WHOLE>(x.values.row(row), span);
  raw.words[0] = data.words[0], raw.words[1] = data.words[1];
  if (span) raw.words[2] = x.scales.at<Bits>(row, uint64_t(span.start) / GROUP);
  if (span && !A::WHOLE) raw.words[3] = x.scales.at<Bits>(row, uint64_t(span.start + span.count - 1) / GROUP);
  return raw;
}

// What `fetch_input` gave, as if `x` had been stored in the kernel's type.
template <class A>
INLINE typename A::Stored decoded(const Input& x, Span span, const typename A::Stored& raw) {
  if (!x.scales) return raw;
  const Values values = from_fp8({raw.words[0], raw.words[1]}, Type::e4m3);
  const int in_first = GROUP - Bits(span.start) % GROUP;
  return A::narrowed(
      values_of([&](int i) { return values[i] * as_real(A::WHOLE || i < in_first ? raw.words[2] : raw.words[3]); }));
}

// The greatest magnitude that one thread has seen. A maximum has no order to depend on, so blocks join theirs
// atomically.
template <class A>
struct RunningAmax {
  Bits magnitudes = 0;

  INLINE void add(const typename A::Stored& raw) {
    UNROLLED(i, 2 * A::BYTES) magnitudes = A::greater_magnitudes(magnitudes, raw.words[i]);
  }
  INLINE Bits seen() const { return A::greatest_in(magnitudes); }

  // The whole block must call this.
  INLINE void raise(const Tensor& amax_out) const {
    if (!amax_out) return;
    const Bits found = block_maximum(seen());
    // Unsigned, so that a NaN of either sign stays. Nothing waits for the answer, so the block ends at once.
    if (!(threadIdx.x | threadIdx.y)) atomicMax(&amax_out.at<Bits>(0, 0), found);
  }
};

// For a sink with an amax: fill its scale, and return the multiplier of its casts.
INLINE Real start_cast(const Sink& sink) {
  const Real multiplier = multiplier_for(sink.amax.at<float>(0, 0), sink.format());
  if (blockIdx.x | threadIdx.x | threadIdx.y) return multiplier;
  if (sink.cast) sink.cast.scales.at<float>(0, 0) = 1 / multiplier;
  if (sink.transposed) sink.transposed.scales.at<float>(0, 0) = 1 / multiplier;
  return multiplier;
}

// The multiplier of a pack's group. Half a warp holds a group, and the whole warp must call this, with zeros beyond
// its spans.
template <class A>
INLINE Real group_multiplier(const typename A::Stored& raw) {
  RunningAmax<A> found;
  found.add(raw);
  return multiplier_for(as_real(group_maximum(found.seen())), Type::e4m3);
}

// Cast a pack with its group's scale. The same holds for the warp.
template <class A>
INLINE void put_group(const Fp8Tensor& out, Index row, Span span, const typename A::Stored& raw) {
  const Real multiplier = group_multiplier<A>(raw);
  put<1, A::WHOLE>(out.data.row(row), span, to_fp8(A::widened(raw) * multiplier, Type::e4m3));
  if (span && Bits(span.start) % GROUP == 0) out.scales.at<float>(row, uint64_t(span.start) / GROUP) = 1 / multiplier;
}

// Fills a sink that has no transposed form. The whole block must call `finish`.
template <class A>
class Emitter {
 public:
  INLINE explicit Emitter(const Sink& sink) : sink(sink), multiplier(sink.amax ? start_cast(sink) : 0) {}

  // `result` is zero beyond the span. Only a sink with a scale for each group needs the whole warp here.
  INLINE void emit(Index row, Span span, const typename A::Stored& result) {
    if (sink.out) A::put(sink.out.row(row), span, result);
    found.add(result);
    if (sink.amax)
      put<1, A::WHOLE>(sink.cast.data.row(row), span, to_fp8(A::widened(result) * multiplier, sink.format()));
    else if (sink.cast) put_group<A>(sink.cast, row, span, result);
  }

  INLINE void finish() const { found.raise(sink.amax_out); }

 private:
  const Sink& sink;
  Real multiplier;
  RunningAmax<A> found;
};

inline bool whole_packs_in(const Sink& sink) { return whole_packs(sink.out, sink.cast.data, sink.transposed.data); }

}  // namespace megafp8::gpu
