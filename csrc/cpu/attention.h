// Causal attention, as megafp8/kernels/attention/definition.py defines it. Scores stay in FP32, and nothing is saved.
#pragma once

#include <initializer_list>
#include <new>

#include "panels.h"
#include "../math/random.h"

namespace megafp8::BACKEND {

constexpr Index QUERIES = 64;  // Whose scores exist at once.
constexpr Index KEY_SLAB = 384;

// One K and V head of one sample, with the Q heads that share it.
template <bool PAIRS>
class KeyHead {
 public:
  KeyHead(Arena& arena, const Attending& call) : call(call), size(call.head_size), scale(1 / sqrtf(size)) {
    const Index length = call.length;
    keys = arena.panels<PAIRS>(length, size);
    by_feature = arena.panels<PAIRS>(size, length);
    few = arena.panels<PAIRS>(QUERIES, size);
    few_by_feature = arena.panels<PAIRS>(size, QUERIES);
    by_query = arena.panels<PAIRS>(QUERIES, length);
    weights = arena.matrix(QUERIES, length);
    values = arena.panels<PAIRS>(length, size);
    by_key = arena.panels<PAIRS>(KEY_SLAB, QUERIES);
    weights_grad = arena.matrix(QUERIES, length);
    keys_grad = arena.matrix(length, size);
    values_grad = arena.matrix(length, size);
  }

  LOOP void run(Index task) {
    const Index groups = call.k.columns / size, heads = call.q.columns / size, group = task % groups;
    const bool backward = bool(call.q_grad);
    sample = task / groups;
    pack(head_of(call.k, group), keys);
    pack(turned(head_of(backward ? call.k : call.v, group)), by_feature);
    if (backward) {
      pack(head_of(call.v, group), values);
      for (const Tensor& total : {keys_grad, values_grad}) memset(total.data, 0, total.rows * total.row_bytes);
    }
    for (head = group * heads / groups; head < (group + 1) * heads / groups; ++head)
      for (top = 0; top < call.length; top += QUERIES) {
        rows = lesser(QUERIES, call.length - top);
        first = earliest(top) / Panels<PAIRS>::STEP * Panels<PAIRS>::STEP;
        seen = top + rows - first;
        against_keys(call.q, keys, weights);
        for (Index row = 0; row < rows; ++row) softmax(row);
        backward ? backward_block() : forward_block();
      }
    if (backward) copy(keys_grad, head_of(call.k_grad, group)), copy(values_grad, head_of(call.v_grad, group));
  }

 private:
  void forward_block() {
    drop(weights);
    over_keys(weights, call.out);
  }

  void backward_block() {
    against_keys(call.out, values, weights_grad);
    drop(weights_grad);
    for (Index row = 0; row < rows; ++row) softmax_backward(row);
    drop(weights);
    over_keys(weights_grad, call.q_grad);
    over_queries(weights_grad, call.q, keys_grad);
    over_queries(weights, call.out, values_grad);
  }

  Tensor head_of(Tensor x, Index index) const { return part(x, sample * call.length, call.length, index * size, size); }
  Tensor block_of(Tensor x) const { return part(head_of(x, head), top, rows, 0, size); }
  static INLINE Row floats(const Tensor& x, Index row) { return {x.row(row).data, Type::f32}; }

  Index earliest(Index query) const {
    const Index origin = sample * call.length;
    Index low = 0, high = call.starts.columns;
    while (high - low > 1) {
      const Index middle = (low + high) / 2;
      (call.starts.template at<int32_t>(0, middle) <= origin + query ? low : high) = middle;
    }
    const Index document = call.starts ? call.starts.template at<int32_t>(0, low) - origin : 0;
    return greater<Index>(greater<Index>(0, document), query - call.window);
  }

  // Each row of the block of `x`, times each key's row of `table`.
  LOOP void against_keys(Tensor x, Panels<PAIRS> table, Tensor scores) {
    pack(block_of(x), few);
    for (Index slab = 0; slab < seen; slab += KEY_SLAB) {
      const Tensor out = part(scores, 0, rows, slab, lesser(KEY_SLAB, seen - slab));
      multiply(few, table.from(first + slab, 0), size, out,
               [=](Index row, Span span, Real sums) { store(floats(out, row), Span{span.start}, sums); });
    }
  }

  LOOP void over_keys(Tensor scores, Tensor target) {
    const Tensor out = block_of(target);
    pack(part(scores, 0, rows, 0, seen), by_query);
    multiply(by_query, by_feature.from(0, first), seen, out,
             [=](Index row, Span span, Real sums) { store(out.row(row), span, sums); });
  }

  LOOP void over_queries(Tensor scores, Tensor x, Tensor totals) {
    pack(turned(block_of(x)), few_by_feature);
    for (Index slab = 0; slab < seen; slab += KEY_SLAB) {
      const Tensor out = part(totals, first + slab, lesser(KEY_SLAB, seen - slab), 0, size);
      pack(turned(part(scores, 0, rows, slab, out.rows)), by_key);
      multiply(by_key, few_by_feature, rows, out,
               [=](Index row, Span span, Real sums) { add_to(floats(out, row), span, sums); });
    }
  }

  // The scratch rows are padded, so these loops take whole vectors.
  template <class Function>
  static INLINE void each_vector(Index end, Function function) {
    for (Index start = 0; start < end; start += LANES) function(Span{start});
  }

  LOOP void softmax(Index index) {
    const Row row = floats(weights, index);
    const Index low = earliest(top + index) - first, high = top + index + 1 - first, end = pieces(seen, LANES) * LANES;
    float* scores = reinterpret_cast<float*>(row.data);
    for (Index key = 0; key < low; ++key) scores[key] = -INFINITE;
    for (Index key = high; key < end; ++key) scores[key] = -INFINITE;
    Real greatest = real(-INFINITE);
    each_vector(end, [&](Span span) { greatest = at_least(greatest, load(row, span)); });
    greatest = across_lanes(greatest, [](Real a, Real b) { return at_least(a, b); });
    const float exponent = scale * LOG2_E, share = 1 / sum_over(0, end, [&](Span span) {
                                                     const Real x = (load(row, span) - greatest) * exponent;
                                                     const Real weight = x < NEGLIGIBLE ? real(0) : power_of_two(x);
                                                     store(row, span, weight);
                                                     return weight;
                                                   });
    each_vector(end, [&](Span span) { store(row, span, load(row, span) * share); });
  }

  LOOP void softmax_backward(Index index) {
    const Row row = floats(weights, index), grad = floats(weights_grad, index);
    const Index end = pieces(seen, LANES) * LANES;
    const float mean = sum_over(0, end, [&](Span span) { return load(row, span) * load(grad, span); }), factor = scale;
    each_vector(end, [&](Span span) { store(grad, span, load(row, span) * (load(grad, span) - mean) * factor); });
  }

  LOOP void drop(Tensor scores) const {
    if (!call.dropout) return;
    const Dropout mask(call.dropout);
    for (Index index = 0; index < rows; ++index) {
      const RandomRow random(call.key, (sample * (call.q.columns / size) + head) * call.length + top + index);
      const Row row = floats(scores, index);
      each_span(0, seen, [&](Span span) {
        store(row, span, mask.applied(load(row, span), random.at((span + first).columns())));
      });
    }
  }

  static LOOP void copy(Tensor from, Tensor to) {
    for (Index row = 0; row < to.rows; ++row)
      each_span(0, to.columns, [&](Span span) { store(to.row(row), span, load(floats(from, row), span)); });
  }

  static constexpr float NEGLIGIBLE = -64;  // Weights under 2^-64 would make subnormal products, which are slow.

  const Attending call;
  const Index size;
  const float scale;
  Panels<PAIRS> keys, values, by_feature, few, few_by_feature, by_query, by_key;
  Tensor weights, weights_grad, keys_grad, values_grad;
  // The block at hand has `rows` queries from `top`, and `seen` keys from `first`.
  Index sample, head, top, rows, first, seen;
};

template <bool PAIRS>
void attend(const Context& context, const Attending& call) {
  Arena counter;
  KeyHead<PAIRS>(counter, call);
  const Index tasks = call.q.rows / call.length * (call.k.columns / call.head_size), bytes = counter.used;
  const Index shares = lesser(lesser<Index>(context.threads, tasks), context.workspace_bytes / bytes);
  if (bytes > context.workspace_bytes) throw std::bad_alloc();
  in_parallel(context, shares, call.q.rows * call.q.columns * call.length / 16, [=](Index first, Index last) {
    Arena arena{context.workspace + first * bytes};
    KeyHead<PAIRS> head(arena, call);
    for (Index task = tasks * first / shares; task < tasks * last / shares; ++task) head.run(task);
  });
}

void attention(const Context& context, Attending call) {
  if (!call.q.rows) return;
  takes_pairs(context, call.q.type) ? attend<true>(context, call) : attend<false>(context, call);
}

}  // namespace megafp8::BACKEND
