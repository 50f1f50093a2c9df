// RoPE, dropout, bias gradients and the loss.
#pragma once

#include <vector>

#include "sinks.h"
#include "../math/layers.h"
#include "../math/random.h"

namespace megafp8::BACKEND {

// Turn a head whose pairs are neighbours. Each lane keeps its own half of its pair's result.
INLINE void turn_neighbours(Row x, Index head, Row angles, Index pairs, float direction) {
  each_span(0, 2 * pairs, [&](Span span) {
    const Span half{span.start / 2, span.count / 2};
    const Real cosines = load_raw<Real>(angles, half), sines = load_raw<Real>(angles, half + pairs) * direction;
    Real cos{}, sin{};
    for (int lane = 0; lane < LANES; ++lane) cos[lane] = cosines[lane / 2], sin[lane] = sines[lane / 2];
    Real own = load(x, span + head), other = swapped_lanes<1>(own);
    turn(own, other, cos, (lane_numbers() & 1u) == 0u ? sin : -sin);
    store(x, span + head, own);
  });
}

// Turn the head that starts at column `head`, in place.
INLINE void turn_head(Row x, Index head, const Tensor& table, Index token, bool interleaved, float direction) {
  const Index pairs = table.columns / 2;
  const Row angles = table.row(token % table.rows);
  if (interleaved) return turn_neighbours(x, head, angles, pairs, direction);
  each_span(0, pairs, [&](Span span) {
    Real first = load(x, span + head), second = load(x, span + head + pairs);
    turn(first, second, load_raw<Real>(angles, span), load_raw<Real>(angles, span + pairs) * direction);
    store(x, span + head, first);
    store(x, span + head + pairs, second);
  });
}

void rope(const Context& context, Tensor x, Tensor table, int head_size, bool interleaved) {
  in_parallel(context, x.rows, x.columns, [=](Index begin, Index end) {
    for (Index row = begin; row < end; ++row)
      for (Index head = 0; head < x.columns; head += head_size) turn_head(x.row(row), head, table, row, interleaved, 1);
  });
}

// Each head that reaches into a tile is turned whole, in a buffer, and the part inside the tile is emitted.
void qkv_gradient(const Context& context, Tensor q_grad, Tensor k_grad, Tensor v_grad, Tensor table, int head_size,
                  bool interleaved, Sink sink) {
  const Index k_start = q_grad.columns, v_start = k_start + k_grad.columns;
  const Bands bands(q_grad.rows, v_start + v_grad.columns, bool(sink.transposed));
  bands.in_parallel(context, [=, open = OpenSink(sink, q_grad.type)](Index begin, Index end) {
    Emitter emitter(open);
    std::vector<float> buffer(head_size);
    const Row turned = floats_at(buffer.data());
    bands.each_tile(begin, end, [&](Tile tile) {
      const Index right = tile.left + tile.columns;
      for (Index head = tile.left / head_size * head_size; head < right; head += head_size) {
        const Tensor part = head < k_start   ? q_grad.from(0, head)
                            : head < v_start ? k_grad.from(0, head - k_start)
                                             : v_grad.from(0, head - v_start);
        for (Index row = tile.top; row < tile.top + tile.rows; ++row) {
          each_span(0, head_size, [&](Span span) { store(turned, span, load(part.row(row), span)); });
          if (table && head < v_start) turn_head(turned, 0, table, row, interleaved, -1);
          each_span(greater(head, tile.left), lesser(head + head_size, right),
                    [&](Span span) { emitter.put(tile, row, span, load(turned, span + -head)); });
        }
      }
      emitter.flush(tile);
    });
  });
}

void dropout(const Context& context, Tensor x, Tensor bias, Tensor residual, double rate, uint64_t key,
             Tensor token_ids, Tensor out) {
  in_parallel(context, x.rows, x.columns, [=, mask = Dropout(rate), drops = rate > 0](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const RandomRow random(key, token_ids.at<int64_t>(0, row));
      each_span(0, x.columns, [&](Span span) {
        Real value = load(x.row(row), span);
        if (bias) value += load(bias.row(), span);
        if (drops) value = mask.applied(value, random.at(span.columns()));
        store(out.row(row), span, residual ? value + load(residual.row(row), span) : value);
      });
    }
  });
}

void column_sums(const Context& context, Tensor x, Tensor total) {
  sum_rows(context, x.rows, total, Tensor{}, [=](Index row, Row sums, Row) {
    each_span(0, x.columns, [&](Span span) { add_to(sums, span, load(x.row(row), span)); });
  });
}

void loss_statistics(const Context& context, Tensor logits, Tensor targets, Tensor statistics) {
  in_parallel(context, logits.rows, logits.columns, [=](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const Row values = logits.row(row);
      Real peaks = real(-INFINITE);
      each_span(0, logits.columns,
                [&](Span span) { peaks = at_least(peaks, span.padded(load(values, span), -INFINITE)); });
      const float maximum = across_lanes(peaks, at_least)[0];
      const float sum =
          sum_over(0, logits.columns, [&](Span span) { return exponential(load(values, span) - maximum); });
      const Index target = targets.at<int64_t>(0, row);
      statistics.at<float>(0, row) = sum == sum ? maximum : sum;  // The maximum passed over any NaN.
      statistics.at<float>(1, row) = sum;
      statistics.at<float>(2, row) = target >= 0 && target < logits.columns ? load(values, {target, 1})[0] : 0;
    }
  });
}

void loss_gradient(const Context& context, Tensor logits, Tensor targets, Tensor maxima, Tensor sums, Tensor weights) {
  in_parallel(context, logits.rows, logits.columns, [=](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const Row values = logits.row(row);
      const LossRow loss{maxima.at<float>(0, row), 1.0f / sums.at<float>(0, row), weights.at<float>(0, row)};
      const Span target{targets.at<int64_t>(0, row), 1};
      const bool owned = target.start >= 0 && target.start < logits.columns;
      const Real target_logit = owned ? load(values, target) : Real{};
      each_span(0, logits.columns, [&](Span span) { store(values, span, loss.gradient(load(values, span), real(0))); });
      if (owned) store(values, target, loss.gradient(target_logit, real(1)));
    }
  });
}

}  // namespace megafp8::BACKEND
