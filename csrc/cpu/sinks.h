// What the fused kernels share: reading an input that may be saved in FP8, and filling a sink.
#pragma once

#include "casts.h"

namespace megafp8::BACKEND {

// Saved values are rounded to `type` as they are decoded.
INLINE Real load(const Input& x, Type type, Index row, Span span) {
  if (!x.scales) return load(x.values.row(row), span);
  const Index first = span.start / GROUP, last = (span.start + span.count - 1) / GROUP;
  const Real scale = span.columns() < uint32_t(last * GROUP) ? real(x.scales.at<float>(row, first))
                                                             : real(x.scales.at<float>(row, last));
  return rounded_to(type, load_fp8(x.values.row(row), span) * scale);
}

// A sink whose scale, if it has only one, has been filled.
struct OpenSink : Sink {
  Type type;  // That results are rounded to.
  float multiplier = 0;

  OpenSink(const Sink& sink, Type type) : Sink(sink), type(type) {
    for (const Fp8Tensor& form : {cast, transposed})
      if (limit && form) multiplier = start_cast(limit, form.scales, format());
  }
};

// One thread's way into a sink: it collects a tile of results with `put`, and then writes each form with `flush`.
class Emitter {
 public:
  explicit Emitter(const OpenSink& sink) : sink(sink) {}
  ~Emitter() { found.raise(sink.largest); }

  INLINE void put(const Tile& tile, Index row, Span span, Real exact) {
    store_raw(floats_at(values[row - tile.top]), span + -tile.left, rounded_to(sink.type, exact));
  }

  __attribute__((noinline, flatten)) void flush(const Tile tile) {
    const auto x = [&](Index row, Span span) {
      return load_raw<Real>(floats_at(values[row - tile.top]), span + -tile.left);
    };
    if (sink.out) tile.each([&](Index row, Span span) { store(sink.out.row(row), span, x(row, span)); });
    if (sink.largest) tile.each([&](Index row, Span span) { found.add(x(row, span)); });
    if (sink.limit) return flush_with_one_scale(tile, x);
    for (Index row = tile.top; sink.cast && row < tile.top + tile.rows; ++row)
      quantize_block(x, sink.cast, {row, tile.left, 1, tile.columns});
    if (sink.transposed) quantize_transposed(x, sink.transposed, tile);
  }

 private:
  template <class Matrix>
  INLINE void flush_with_one_scale(const Tile& tile, Matrix x) const {
    Staged staged;
    tile.each([&](Index row, Span span) {
      const Bytes codes = to_fp8(x(row, span) * sink.multiplier, sink.format());
      if (sink.cast) store_raw(sink.cast.codes.row(row), span, codes);
      staged.put(tile, row, span, codes);
    });
    if (sink.transposed) tile.transpose(staged.codes[0], GROUP, sink.transposed.codes);
  }

  const OpenSink sink;
  Largest found;
  alignas(64) float values[GROUP][GROUP];
};

// A matrix as bands of rows, which threads share out. They are single rows unless something is transposed.
struct Bands {
  Index rows, columns;
  int height;

  Bands(Index rows, Index columns, bool transposes) : rows(rows), columns(columns), height(transposes ? GROUP : 1) {}

  template <class Body>
  void in_parallel(const Context& context, Body body) const {
    BACKEND::in_parallel(context, pieces(rows, height), height * columns, body);
  }

  // Call `body(tile)` for the tiles of these bands, each band's from left to right.
  template <class Body>
  INLINE void each_tile(Index begin, Index end, Body body) const {
    for (Index top = begin * height; top < end * height; top += height)
      for (Index left = 0; left < columns; left += GROUP)
        body(Tile{top, left, int(lesser<Index>(height, rows - top)), int(lesser<Index>(GROUP, columns - left))});
  }
};

}  // namespace megafp8::BACKEND
