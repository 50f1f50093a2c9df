// RoPE, dropout and the loss.
#include <float.h>

#include "sweep.h"

#include "../math/layers.h"
#include "../math/random.h"

namespace megafp8::gpu {
namespace {

// The sweep is over pairs, with each head's rounded up to whole packs. A pack of pairs is two packs of channels.
template <class A, bool INTERLEAVED>
__global__ void __launch_bounds__(THREADS) rope_kernel(Sweep<1> sweep, Tensor x, Tensor table, int head_size) {
  const int pairs = table.columns / 2, padded_pairs = pieces(pairs, PACK) * PACK;
  sweep.each([](Index, Span) { return 0; },
             [&](Index row, Span place, int) {
               const int head = int(place.start) / padded_pairs, pair = int(place.start) - head * padded_pairs;
               const Span angles = span_at(pair, pairs);
               const Index start = Index(head) * head_size;
               const Span low = (INTERLEAVED ? span_at(2 * pair, 2 * pairs) : angles) + start;
               const Span high = (INTERLEAVED ? span_at(2 * pair + PACK, 2 * pairs) : angles + pairs) + start;
               const Fetched<A, 2> in{A::fetch(x.row(row), low), A::fetch(x.row(row), high)};
               const Row position = table.row(row % table.rows);
               const Values cos = Floats<A>::load(position, angles), sin = Floats<A>::load(position, angles + pairs);
               Values channels[2] = {in[0], in[1]};
               UNROLLED(i, PACK) {
                 const int first = INTERLEAVED ? 2 * i : i, second = INTERLEAVED ? 2 * i + 1 : i + PACK;
                 turn(channels[first / PACK][first % PACK], channels[second / PACK][second % PACK], cos[i], sin[i]);
               }
               A::store(x.row(row), low, channels[0]);
               A::store(x.row(row), high, channels[1]);
             });
}

template <class A>
__global__ void __launch_bounds__(THREADS)
    dropout_kernel(SweepOf<A, 2> sweep, Tensor x, Tensor bias, Tensor residual, bool drops, Dropout mask, uint64_t key,
                   Tensor token_ids, Tensor out) {
  using Inputs = Fetched<A, 2>;
  sweep.each([&](Index row, Span at) { return Inputs{A::fetch(x.row(row), at), A::fetch_if(residual.row(row), at)}; },
             [&](Index row, Span span, const Inputs& in) {
               Values values = bias ? in[0] + A::load(bias.row(), span) : in[0];
               if (drops) {
                 const RandomRow random(key, token_ids.at<int64_t>(0, row));
                 UNROLLED(i, PACK) values[i] = mask.applied(values[i], random.at(Bits(span.start) + i));
               }
               A::store(out.row(row), span, residual ? values + in[1] : values);
             });
}

// A maximum, and a sum of exp(logit - maximum). It starts finite, so that no step subtracts two infinities.
struct Softmax {
  Real maximum, sum;

  INLINE void add(const Values& logits) {
    Real raised = maximum;
    UNROLLED(i, PACK) raised = fmaxf(raised, logits[i]);
    Real terms = 0;
    UNROLLED(i, PACK) terms += exponential(logits[i] - raised);
    *this = {raised, fused(sum, exponential(maximum - raised), terms)};
  }

  INLINE Softmax operator+(Softmax other) const {
    const Real raised = fmaxf(maximum, other.maximum);
    return {raised, sum * exponential(maximum - raised) + other.sum * exponential(other.maximum - raised)};
  }
};

// A block reads a row once.
template <class A>
__global__ void __launch_bounds__(THREADS) statistics_kernel(Tensor logits, Tensor targets, Tensor statistics) {
  constexpr int DEPTH = 8 / A::BYTES;
  const Index row = blockIdx.x;
  Softmax own{-FLT_MAX, 0};
  for (Index first = threadIdx.x * PACK; first < logits.columns; first += DEPTH * THREADS * PACK) {
    const auto span = [&](int i) { return span_at(first + i * THREADS * PACK, logits.columns); };
    Fetched<A, DEPTH> in;
    UNROLLED(i, DEPTH) in.raw[i] = A::fetch(logits.row(row), span(i));
    UNROLLED(i, DEPTH) if (span(i)) own.add(A::padded(span(i), in[i], -INFINITE));
  }
  const Softmax whole = across_row(own, Plus());
  if (threadIdx.x) return;
  const Index target = targets.at<int64_t>(0, row);
  const bool finite = whole.sum > 0, owned = target >= 0 && target < logits.columns;
  statistics.at<float>(0, row) = finite ? whole.maximum : logits.columns ? as_real(NAN_BITS) : -INFINITE;
  statistics.at<float>(1, row) = finite || !logits.columns ? whole.sum : as_real(NAN_BITS);
  statistics.at<float>(2, row) = A::widened(fetch<A::BYTES, false>(logits.row(row), {target, owned}))[0];
}

template <class A>
__global__ void __launch_bounds__(THREADS)
    loss_gradient_kernel(SweepOf<A> sweep, Tensor logits, Tensor targets, Tensor maxima, Tensor sums, Tensor weights) {
  sweep.each([&](Index row, Span span) { return A::fetch(logits.row(row), span); },
             [&](Index row, Span span, const typename A::Stored& raw) {
               const LossRow loss{maxima.at<float>(0, row), 1 / sums.at<float>(0, row), weights.at<float>(0, row)};
               const int target = lesser<uint64_t>(uint64_t(targets.at<int64_t>(0, row)) - span.start, PACK);
               const Values values = A::widened(raw);
               A::store(logits.row(row), span, values_of([&](int i) { return loss.gradient(values[i], i == target); }));
             });
}

}  // namespace

void rope(const Context& context, Tensor x, Tensor table, int head_size, bool interleaved) {
  const Index pairs = table.columns / 2;
  const Sweep<1> sweep(x.rows, x.columns / head_size * pieces(pairs, PACK) * PACK);
  if (sweep.columns > INT32_MAX) throw std::runtime_error("rope: a row has too many heads");
  for_access(x.type, whole_packs(x, table) && pairs % PACK == 0 && head_size % PACK == 0, [&](auto access) {
    const auto kernel = interleaved ? rope_kernel<decltype(access), true> : rope_kernel<decltype(access), false>;
    launch(context, kernel, sweep.blocks(), THREADS, sweep, x, table, head_size);
  });
}

void dropout(const Context& context, Tensor x, Tensor bias, Tensor residual, double rate, uint64_t key,
             Tensor token_ids, Tensor out) {
  for_access(x.type, whole_packs(x, bias, residual, out), [&](auto access) {
    const SweepOf<decltype(access), 2> sweep(x.rows, x.columns);
    launch(context, dropout_kernel<decltype(access)>, sweep.blocks(), THREADS, sweep, x, bias, residual, rate > 0,
           Dropout(rate), key, token_ids, out);
  });
}

void loss_statistics(const Context& context, Tensor logits, Tensor targets, Tensor statistics) {
  if (!logits.rows) return;
  for_access(logits.type, whole_packs(logits), [&](auto access) {
    launch(context, statistics_kernel<decltype(access)>, logits.rows, THREADS, logits, targets, statistics);
  });
}

void loss_gradient(const Context& context, Tensor logits, Tensor targets, Tensor maxima, Tensor sums, Tensor weights) {
  for_access(logits.type, whole_packs(logits), [&](auto access) {
    const SweepOf<decltype(access)> sweep(logits.rows, logits.columns);
    launch(context, loss_gradient_kernel<decltype(access)>, sweep.blocks(), THREADS, sweep, logits, targets, maxima,
           sums, weights);
  });
}

}  // namespace megafp8::gpu
