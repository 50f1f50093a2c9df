// Taking rows to their experts and back. Both ways are gathers, so each result has one thread that writes it.
#include "tiles.h"

#include "../math/pairs.h"

namespace megafp8::gpu {
namespace {

// What to read for an index that may stand for nothing. An empty span reads as zeros.
struct Source {
  Index row;
  Span span;

  INLINE Source(int index, Index rows, Span wanted)
      : row(within(index, rows) ? index : 0), span{wanted.start, within(index, rows) ? wanted.count : 0} {}
};

// Rows wait for their indices, so a third block is worth its registers. Without the FP8 instructions it would spill.
#if __CUDA_ARCH__ >= 890
constexpr int PERMUTE_BLOCKS = 3;
#else
constexpr int PERMUTE_BLOCKS = 2;
#endif

template <class A>
__global__ void __launch_bounds__(THREADS, (TILE_BLOCKS<A, PERMUTE_BLOCKS>))
    permute_kernel(Tensor x, Tensor pairs, int k, Tensor weights, const __grid_constant__ Sink sink) {
  const Square square({pairs.columns, x.columns});
  int own[PACK];
  UNROLLED(i, PACK) own[i] = i < square.rows.count ? pairs.at<int>(0, square.rows.start + i) : -1;
  Packs<A> raw;
  Values factors;
  UNROLLED(i, PACK) {
    const Source pair(own[i], x.rows * k, square.columns);
    raw[i] = A::fetch(x.row(unsigned(pair.row) / unsigned(k)), pair.span);
    factors[i] = weights && pair.span ? weights.at<float>(0, pair.row) : 0;
  }
  if (weights) UNROLLED(i, PACK) raw[i] = A::narrowed(A::padded(square.columns, A::widened(raw[i]) * factors[i]));
  emit_tile<A>(square, raw, sink);
}

// It copies bytes, and takes them as elements of `BYTES` whatever their type.
template <int BYTES, bool WHOLE>
__global__ void __launch_bounds__(THREADS) gather_kernel(Sweep<4> sweep, Tensor x, Tensor index, Tensor out) {
  sweep.each(
      [&](Index row, Span span) {
        const Source source(index.at<int>(0, row), x.rows, span);
        return fetch<BYTES, WHOLE>(x.row(source.row), source.span);
      },
      [&](Index row, Span span, const Raw<BYTES>& raw) { put<BYTES, WHOLE>(out.row(row), span, raw); });
}

// A thread sums one pack of a token, with several of its rows in flight.
template <class A>
__global__ void __launch_bounds__(THREADS)
    combine_kernel(Sweep<1> sweep, Tensor x, Tensor places, Tensor weights, Tensor base, Tensor out) {
  constexpr int DEPTH = 8 / A::BYTES;
  const int k = places.columns;
  sweep.each([&](Index token, Span span) { return A::fetch_if(base.row(token), span); },
             [&](Index token, Span span, const typename A::Stored& start) {
               Values sum{};
               int first = 0;
               do {
                 int rows[DEPTH];
                 Real factors[DEPTH];
                 UNROLLED(i, DEPTH) {
                   rows[i] = first + i < k ? places.at<int>(token, first + i) : -1;
                   factors[i] = first + i < k && weights ? weights.at<float>(token, first + i) : 1;
                 }
                 Fetched<A, DEPTH> terms;
                 UNROLLED(i, DEPTH) {
                   const Source source(rows[i], x.rows, span);
                   terms.raw[i] = A::fetch(x.row(source.row), source.span);
                 }
                 if (!first) sum = A::widened(start);  // Only now, so that no load has waited for it.
                 UNROLLED(i, DEPTH) if (first + i < k) sum = sum + terms[i] * factors[i];
               } while ((first += DEPTH) < k);
               A::store(out.row(token), span, sum);
             });
}

// A warp takes a pair. A token's pairs are neighbours, so its gradient comes from memory once.
template <class A>
__global__ void __launch_bounds__(THREADS)
    weights_gradient_kernel(Tensor grad, Input x, Tensor places, Tensor weights_grad) {
  constexpr int DEPTH = 8 / A::BYTES;
  const Index pair = Index(blockIdx.x) * blockDim.y + threadIdx.y;
  if (pair >= places.rows * places.columns) return;
  const Index token = pair / places.columns, choice = pair - token * places.columns;
  const int place = places.at<int>(token, choice);
  Real sum = 0;
  for (Index first = threadIdx.x * PACK; first < grad.columns; first += DEPTH * WARP * PACK) {
    const auto span = [&](int i) { return span_at(first + i * WARP * PACK, grad.columns); };
    Fetched<A, DEPTH> upstream, rows;
    UNROLLED(i, DEPTH) {
      const Source source(place, x.values.rows, span(i));
      rows.raw[i] = fetch_input<A>(x, source.row, source.span);
      upstream.raw[i] = A::fetch(grad.row(token), span(i));
    }
    UNROLLED(i, DEPTH) {
      const Values left = A::widened(decoded<A>(x, span(i), rows.raw[i])), right = upstream[i];
      UNROLLED(column, PACK) sum = fused(left[column], right[column], sum);
    }
  }
  sum = across_lanes(sum, WARP, Plus());
  if (threadIdx.x == 0) weights_grad.at<float>(token, choice) = sum;
}

}  // namespace

void permute(const Context& context, Tensor x, Tensor pairs, int k, Tensor weights, Sink sink) {
  const Index blocks = Tiling{pairs.columns, x.columns}.blocks();
  for_access(x.type, whole_packs(x) && whole_packs_in(sink), [&](auto access) {
    launch(context, permute_kernel<decltype(access)>, blocks, THREADS, x, pairs, k, weights, sink);
  });
}

void gather_rows(const Context& context, Tensor x, Tensor index, Tensor out) {
  const Index bytes = out.columns * bytes_of(out.type);
  const bool whole = (uintptr_t(x.data) | uintptr_t(out.data) | x.row_bytes | out.row_bytes | bytes) % 16 == 0;
  const Sweep<4> sweep(out.rows, whole ? bytes / 2 : bytes);
  const auto kernel = whole ? gather_kernel<2, true> : gather_kernel<1, false>;
  launch(context, kernel, sweep.blocks(), THREADS, sweep, x, index, out);
}

void combine(const Context& context, Tensor x, Tensor places, Tensor weights, Tensor base, Tensor out) {
  const Sweep<1> sweep(out.rows, out.columns);
  for_access(x.type, whole_packs(x, base, out), [&](auto access) {
    launch(context, combine_kernel<decltype(access)>, sweep.blocks(), THREADS, sweep, x, places, weights, base, out);
  });
}

void combine_backward(const Context& context, Tensor grad, Input x, Tensor places, Tensor weights_grad) {
  const dim3 threads(WARP, THREADS / WARP);
  const Index blocks = pieces(places.rows * places.columns, threads.y);
  for_access(grad.type, whole_packs(grad, x.values), [&](auto access) {
    launch(context, weights_gradient_kernel<decltype(access)>, blocks, threads, grad, x, places, weights_grad);
  });
}

}  // namespace megafp8::gpu
