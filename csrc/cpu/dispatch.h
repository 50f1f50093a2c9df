// Sorting (token, expert) pairs, and taking rows to their experts and back.
#pragma once

#include "sinks.h"
#include "../math/pairs.h"

namespace megafp8::BACKEND {

// A counting sort. One thread takes a few nanoseconds for a pair, whose row then takes far longer to move.
void sort_pairs(const Context& context, Tensor chosen, int alignment, Tensor counts, Tensor ends, Tensor places,
                Tensor pairs) {
  const Index experts = counts.columns, k = chosen.columns;
  for (Index expert = 0; expert < experts; ++expert) counts.at<int>(0, expert) = 0;
  for (Index token = 0; token < chosen.rows; ++token)
    for (Index choice = 0; choice < k; ++choice)
      if (const int expert = chosen.at<int>(token, choice); within(expert, experts)) ++counts.at<int>(0, expert);

  int* next_rows = reinterpret_cast<int*>(context.workspace);
  for (int expert = 0, end = 0; expert < experts; ++expert) {
    next_rows[expert] = end;
    ends.at<int>(0, expert) = end += run_length(counts.at<int>(0, expert), alignment);
  }
  if (alignment) ends.at<int>(0, experts - 1) = pairs.columns;

  for (Index row = 0; row < pairs.columns; ++row) pairs.at<int>(0, row) = -1;
  for (Index token = 0; token < chosen.rows; ++token) {
    for (Index choice = 0; choice < k; ++choice) {
      const int expert = chosen.at<int>(token, choice);
      const int row = places.at<int>(token, choice) = within(expert, experts) ? next_rows[expert]++ : -1;
      if (row >= 0) pairs.at<int>(0, row) = token * k + choice;
    }
  }
}

// Each row of `out` gets the bytes of the row of `x` that has its pair, or zeros.
void copy_rows(const Context& context, Tensor x, Tensor pairs, int k, Tensor out) {
  const Index bytes = out.columns * bytes_of(out.type);
  in_parallel(context, bytes ? out.rows : 0, out.columns / 4, [=](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      const int pair = pairs.at<int>(0, row);
      if (within(pair, x.rows * k)) memcpy(out.row(row).data, x.row(pair / k).data, bytes);
      else memset(out.row(row).data, 0, bytes);
    }
  });
}

void gather_rows(const Context& context, Tensor x, Tensor index, Tensor out) { copy_rows(context, x, index, 1, out); }

void permute(const Context& context, Tensor x, Tensor pairs, int k, Tensor weights, Sink sink) {
  if (!weights && !sink.amax_out && !sink.cast && !sink.transposed) return copy_rows(context, x, pairs, k, sink.out);
  const Bands bands(pairs.columns, x.columns, bool(sink.transposed));
  bands.in_parallel(context, [=, open = OpenSink(sink, x.type)](Index begin, Index end) {
    Emitter emitter(open);
    bands.each_tile(begin, end, [&](Tile tile) {
      for (Index row = tile.top; row < tile.top + tile.rows; ++row) {
        const int pair = pairs.at<int>(0, row);
        const bool is_pair = within(pair, x.rows * k);
        const Row token = x.row(is_pair ? pair / k : 0);
        const float weight = weights && is_pair ? weights.at<float>(0, pair) : 1;
        each_span(tile.left, tile.left + tile.columns,
                  [&](Span span) { emitter.put(tile, row, span, is_pair ? load(token, span) * weight : Real{}); });
      }
      emitter.flush(tile);
    });
  });
}

void combine(const Context& context, Tensor x, Tensor places, Tensor weights, Tensor base, Tensor out) {
  constexpr Index STRETCH = 1024;  // Columns whose sums stay in the nearest cache.
  in_parallel(context, out.rows, out.columns * places.columns, [=](Index begin, Index end) {
    Real sums[STRETCH / LANES];
    for (Index token = begin; token < end; ++token) {
      for (Index left = 0; left < out.columns; left += STRETCH) {
        const auto each = [&](auto function) {
          each_span(left, lesser(out.columns, left + STRETCH),
                    [&](Span span) { function(span, sums[uint64_t(span.start - left) / LANES]); });
        };
        each([&](Span span, Real& sum) { sum = base ? load(base.row(token), span) : Real{}; });
        for (Index choice = 0; choice < places.columns; ++choice) {
          const int place = places.at<int>(token, choice);
          const bool is_row = within(place, x.rows);
          const float weight = weights ? weights.at<float>(token, choice) : 1;
          each([&](Span span, Real& sum) { sum += (is_row ? load(x.row(place), span) : Real{}) * weight; });
        }
        each([&](Span span, Real& sum) { store(out.row(token), span, sum); });
      }
    }
  });
}

void combine_backward(const Context& context, Tensor grad, Input x, Tensor places, Tensor weights_grad) {
  in_parallel(context, grad.rows, grad.columns * places.columns, [=](Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      for (Index choice = 0; choice < places.columns; ++choice) {
        const int place = places.at<int>(token, choice);
        const bool is_row = within(place, x.values.rows);
        weights_grad.at<float>(token, choice) = sum_over(0, grad.columns, [&](Span span) {
          return (is_row ? load(x, grad.type, place, span) : Real{}) * load(grad.row(token), span);
        });
      }
    }
  });
}

}  // namespace megafp8::BACKEND
