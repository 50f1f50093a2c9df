// What the fused kernels share: reading an input that may be saved in FP8, and filling a sink.
#pragma once

#include "casts.h"

namespace megafp8::BACKEND {

// Saved values are rounded to `type` as they are decoded.
INLINE Real load(const Input& x, Type type, Index row, Span span) {
  if (!x.scales) return load(x.values.row(row), span);
  const Index group = uint64_t(span.start) / GROUP, next = (group + 1) * GROUP;
  Real scale = real(x.scales.at<float>(row, group));
  if (span.start + span.count > next)
    scale = span.columns() < uint32_t(next) ? scale : real(x.scales.at<float>(row, group + 1));
  return rounded_to(type, load_fp8(x.values.row(row), span) * scale);
}

// A sink whose scale, if it has only one, has been filled.
struct OpenSink : Sink {
  Type type;  // That results are rounded to.
  float multiplier = 0;

  OpenSink(const Sink& sink, Type type) : Sink(sink), type(type) {
    for (const Fp8Tensor& form : {cast, transposed})
      if (amax && form) multiplier = start_cast(amax, form.scales, format());
  }
};

// One thread's way into a sink: it collects a tile of results with `put`, and then writes each form with `flush`.
class Emitter {
 public:
  explicit Emitter(const OpenSink& sink) : sink(sink), writes(sink.out || sink.cast || sink.transposed) {}

  // Rounding keeps the order, so only the greatest magnitude needs it.
  ~Emitter() { RunningAmax{magnitude(rounded_to(sink.type, as_real(found.seen)))}.raise(sink.amax_out); }

  INLINE void put(const Tile& tile, Index row, Span span, Real exact) {
    found.add(span.padded(exact));
    if (writes) store_raw(floats_at(values[row - tile.top]), span + -tile.left, rounded_to(sink.type, exact));
  }

  // It works on copies of the sink's parts, since each store through `char*` would make it read them again.
  __attribute__((noinline, flatten)) void flush(const Tile tile) {
    const auto x = [values = values, tile](Index row, Span span) {
      return load_raw<Real>(floats_at(values[row - tile.top]), span + -tile.left);
    };
    if (const Tensor out = sink.out) tile.each([&](Index row, Span span) { store(out.row(row), span, x(row, span)); });
    if (sink.amax) {
      return sink.format() == Type::e4m3 ? flush_with_one_scale<Type::e4m3>(tile, x)
                                         : flush_with_one_scale<Type::e5m2>(tile, x);
    }
    if (const Fp8Tensor cast = sink.cast)
      for (Index row = tile.top; row < tile.top + tile.rows; ++row)
        quantize_block(x, cast, {row, tile.left, 1, tile.columns});
    if (const Fp8Tensor transposed = sink.transposed) quantize_transposed(x, transposed, tile);
  }

 private:
  template <Type FORMAT, class Matrix>
  INLINE void flush_with_one_scale(const Tile& tile, Matrix x) const {
    const Tensor plain = sink.cast.data;
    const float multiplier = sink.multiplier;
    Staged staged;
    tile.each([&](Index row, Span span) {
      const Bytes data = to_fp8(x(row, span) * multiplier, FORMAT);
      if (plain) store_raw(plain.row(row), span, data);
      staged.put(tile, row, span, data);
    });
    if (sink.transposed) tile.transpose(staged.data[0], GROUP, sink.transposed.data);
  }

  const OpenSink sink;
  const bool writes;
  RunningAmax found;
  alignas(64) float values[GROUP][GROUP];
};

// A matrix as bands of rows, which threads share out. Short ones stay in the cache, but a transposed cast needs 128.
struct Bands {
  Index rows, columns;
  int height;

  Bands(Index rows, Index columns, bool transposes) : rows(rows), columns(columns), height(transposes ? GROUP : 8) {}

  template <class Function>
  void in_parallel(const Context& context, Function function) const {
    BACKEND::in_parallel(context, pieces(rows, height), height * columns, function);
  }

  // Call `function(tile)` for the tiles of these bands, each band's from left to right.
  template <class Function>
  INLINE void each_tile(Index begin, Index end, Function function) const {
    for (Index top = begin * height; top < end * height; top += height)
      for (Index left = 0; left < columns; left += GROUP)
        function(Tile{top, left, int(lesser<Index>(height, rows - top)), int(lesser<Index>(GROUP, columns - left))});
  }
};

}  // namespace megafp8::BACKEND
