// Sums over flat gradient buffers, and Adam.
#pragma once

#include "loops.h"
#include "../math/adam.h"

namespace megafp8::BACKEND {

void sum_squares(const Context& context, Tensor x, Tensor total) {
  constexpr Index MAX_PARTS = 4096;
  const Index width = pieces(greater<Index>(x.columns / MAX_PARTS + 1, 8192), GROUP) * GROUP,
              parts = pieces(x.columns, width);
  double* partials = reinterpret_cast<double*>(context.workspace);
  in_parallel(context, parts, width / 2, [=](Index begin, Index end) {
    for (Index part = begin; part < end; ++part) {
      const Index stop = lesser(x.columns, (part + 1) * width);
      const auto square = [&](Span span) { return load(x.row(), span) * load(x.row(), span); };
      partials[part] = sum_over(part * width, stop, square);
      if (partials[part] != INFINITE) continue;
      // Finite squares may have overflowed a run's FP32 sum.
      partials[part] = sum_over(part * width, stop, [&](Span span) { return square(span) * 0x1p-16f; }) * 0x1p16;
    }
  });
  double sum = 0;
  for (Index part = 0; part < parts; ++part) sum += partials[part];
  total.at<double>(0, 0) += sum;
}

void sum_shards(const Context& context, Tensor shards, Tensor out) {
  in_parallel(context, pieces(out.columns, GROUP), GROUP * shards.rows, [=](Index begin, Index end) {
    each_span(begin * GROUP, lesser(out.columns, end * GROUP), [&](Span span) {
      Real sum = load(shards.row(), span);
      for (Index rank = 1; rank < shards.rows; ++rank) sum += load(shards.row(rank), span);
      store(out.row(), span, sum);
    });
  });
}

void add_stochastically(const Context& context, Tensor x, Tensor total, uint64_t key) {
  in_parallel(context, pieces(x.columns, GROUP), GROUP, [=](Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      const RandomRow random(key, group);
      each_span(group * GROUP, lesser(x.columns, (group + 1) * GROUP), [&](Span span) {
        const Real sum = load(total.row(), span) + load(x.row(), span);
        store(total.row(), span, rounded_stochastically(sum, random.for_rounding(span.columns() % GROUP)));
      });
    }
  });
}

// The elements of one group of 128, which one thread holds whole.
struct Share {
  static constexpr int SIZE = GROUP / LANES;
  Index group;

  INLINE Span span(int i) const { return {group * GROUP + i * LANES}; }
  INLINE Bits columns(int i) const { return Span{i * LANES}.columns(); }
  INLINE float& scale(const Moment& moment, int which) const { return moment.scales.at<float>(group, which); }
};

INLINE void decode(const Moment& moment, Share share, Real (&values)[Share::SIZE]) {
  const Row stored = moment.values.row();
  if (!moment.scales) {
    for (int i = 0; i < Share::SIZE; ++i) values[i] = load(stored, share.span(i));
    return;
  }
  const Real top = real(share.scale(moment, 0)), shape = real(share.scale(moment, 1));
  if (stored.type == Type::e4m3) {
    const Real inverse_exponent = 1.0f / at_least(shape, real(1));
    for (int i = 0; i < Share::SIZE; ++i)
      values[i] = decoded_first(load_fp8(stored, share.span(i)), top, inverse_exponent);
  } else {
    for (int i = 0; i < Share::SIZE; ++i)
      values[i] = decoded_second(widened(load_raw<Bytes>(stored, share.span(i))), top, shape);
  }
}

INLINE void encode_first(const Moment& moment, Share share, const Real (&values)[Share::SIZE]) {
  const Row stored = moment.values.row();
  if (!moment.scales) {
    for (int i = 0; i < Share::SIZE; ++i) store(stored, share.span(i), values[i]);
    return;
  }
  const FirstCode code{Range(values)};
  for (int i = 0; i < Share::SIZE; ++i) store_raw(stored, share.span(i), to_fp8(code.of(values[i]), Type::e4m3));
  share.scale(moment, 0) = code.range.top()[0];
  share.scale(moment, 1) = code.exponent[0];
}

INLINE void encode_second(const Moment& moment, Share share, const Real (&values)[Share::SIZE], RandomRow random) {
  const Row stored = moment.values.row();
  if (!moment.scales) {
    for (int i = 0; i < Share::SIZE; ++i)
      store(stored, share.span(i),
            stored.type == Type::f32 ? values[i]
                                     : rounded_stochastically(values[i], random.for_rounding(share.columns(i))));
    return;
  }
  const SecondCode code{Range(values)};
  for (int i = 0; i < Share::SIZE; ++i)
    store_raw(stored, share.span(i), to_bytes(code.of(values[i], random.for_rounding(share.columns(i)))));
  share.scale(moment, 0) = code.range.top()[0];
  share.scale(moment, 1) = code.step[0];
}

INLINE Real load_master(Row weights, Row extra, Span span) {
  if (extra.type != Type::i16) return load_raw<Real>(extra ? extra : weights, span);
  return joined_master(widened(load_raw<Shorts>(weights, span)), widened(load_raw<Shorts>(extra, span)));
}

INLINE void store_master(Row weights, Row extra, Span span, Real master) {
  if (extra.type == Type::i16) {
    Bits weight, remainder;
    split_master(master, weight, remainder);
    store_raw(weights, span, to_shorts(weight));
    store_raw(extra, span, to_shorts(remainder));
    return;
  }
  store(weights, span, master);
  if (extra) store_raw(extra, span, master);
}

void adam(const Context& context, Tensor weights, Tensor extra, Tensor grads, Moment first, Moment second,
          AdamStep step, uint64_t key, Index offset) {
  in_parallel(context, weights.columns / GROUP, 4 * GROUP, [=](Index begin, Index end) {
    for (Share share{begin}; share.group < end; ++share.group) {
      Real means[Share::SIZE], squares[Share::SIZE];
      decode(first, share, means);
      decode(second, share, squares);
      for (int i = 0; i < Share::SIZE; ++i) {
        const Span span = share.span(i);
        const Real master = load_master(weights.row(), extra.row(), span);
        store_master(weights.row(), extra.row(), span,
                     stepped(step, master, load(grads.row(), span), means[i], squares[i]));
      }
      encode_first(first, share, means);
      encode_second(second, share, squares, RandomRow(key, offset / GROUP + share.group));
    }
  });
}

}  // namespace megafp8::BACKEND
