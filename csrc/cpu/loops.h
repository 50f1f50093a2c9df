// Loops over threads and vectors, and the reductions whose order must not depend on the thread count.
#pragma once

#include "memory.h"

namespace megafp8::BACKEND {

constexpr Index THREAD_ELEMENTS = 1 << 15;  // Less work than this does not pay for waking a thread.

// Share `items` of about `elements` each among the threads, as calls of `function(begin, end)`.
// Each thread calls a copy of the function, since a store through `char*` would make it reload what others can reach.
template <class Function>
void in_parallel([[maybe_unused]] const Context& context, Index items, [[maybe_unused]] Index elements,
                 Function function) {
  const auto run = [&](Index begin, Index end) __attribute__((noinline, flatten)) { Function{function}(begin, end); };
#ifdef _OPENMP
  const Index shares = lesser(lesser<Index>(context.threads, items), items * elements / THREAD_ELEMENTS);
  if (shares > 1) {
    // Always the whole team: libgomp ends the threads that a smaller one leaves out, and must start them again.
#pragma omp parallel for num_threads(context.threads) schedule(static, 1)
    for (Index share = 0; share < shares; ++share) run(items * share / shares, items * (share + 1) / shares);
    return;
  }
#endif
  run(0, items);
}

template <class Function>
INLINE void each_span(Index begin, Index end, Function function) {
  for (; begin + LANES <= end; begin += LANES) function(Span{begin});
  if (begin < end) function(Span{begin, int(end - begin)});
}

// The sum of `term(span)` over a row. Short runs in FP32 are joined in FP64, so a long row loses no precision.
template <class Term>
INLINE double sum_over(Index begin, Index end, Term term) {
  double total = 0;
  for (; begin < end; begin += 64 * LANES) {
    Real run{};
    each_span(begin, lesser<Index>(end, begin + 64 * LANES), [&](Span span) { run += span.padded(term(span)); });
    total += lane_sum(run);
  }
  return total;
}

// The greatest magnitude that one thread has seen.
struct RunningAmax {
  Bits seen{};

  INLINE void add(Real x) { seen = greater(seen, magnitude(x)); }

  INLINE void raise(const Tensor& amax_out) const {
    if (!amax_out) return;
    int32_t *target = &amax_out.at<int32_t>(0, 0), old = __atomic_load_n(target, __ATOMIC_RELAXED);
    const int32_t found = group_maximum(seen)[0];
    while (old < found && (old & ~SIGN) <= INFINITE_BITS &&
           !__atomic_compare_exchange_n(target, &old, found, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }
};

// Fill a tensor's `scale`, and return the multiplier of its cast.
INLINE float start_cast(const Tensor& amax, const Tensor& scale, Type format) {
  const float multiplier = multiplier_for(real(amax.at<float>(0, 0)), format)[0];
  scale.at<float>(0, 0) = 1.0f / multiplier;
  return multiplier;
}

// Add sums over rows to one or two `totals`. `function(row, first, second)` adds a row's terms to two partial sums.
// The shape alone decides which rows share a partial sum.
template <class Function>
void sum_rows(const Context& context, Index rows, Tensor first_total, Tensor second_total, Function function) {
  const Index columns = first_total.columns, width = pieces(columns, GROUP) * GROUP,
              stride = second_total ? 2 * width : width;
  const Index parts = lesser(lesser<Index>(pieces(rows, 32), 128), context.workspace_bytes / 4 / stride);
  float* partials = reinterpret_cast<float*>(context.workspace);
  if (!parts) return;
  in_parallel(context, parts, rows / parts * columns, [=](Index begin, Index end) {
    for (Index part = begin; part < end; ++part) {
      float* sums = partials + part * stride;
      memset(sums, 0, stride * 4);
      for (Index row = rows * part / parts; row < rows * (part + 1) / parts; ++row)
        function(row, floats_at(sums), floats_at(sums + width));
    }
  });
  in_parallel(context, stride / GROUP, parts * GROUP, [=](Index begin, Index end) {
    for (Index start = begin * GROUP; start < end * GROUP; start += GROUP) {
      const Index offset = start < width ? 0 : width;
      const Row total = offset ? second_total.row() : first_total.row();
      each_span(start - offset, lesser(columns, start - offset + GROUP), [&](Span span) {
        Real sum{};
        for (Index part = 0; part < parts; ++part)
          sum += load(floats_at(partials + part * stride + offset), Span{span.start});
        store(total, span, load(total, span) + sum);
      });
    }
  });
}

INLINE void add_to(Row partial, Span span, Real x) {
  store(partial, Span{span.start}, load(partial, Span{span.start}) + x);
}

}  // namespace megafp8::BACKEND
