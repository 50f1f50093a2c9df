// The norms, and the sums over rows that give the gradients of gains and biases.
#include "tiles.h"

#include "../math/layers.h"

namespace megafp8::gpu {
namespace {

constexpr int ROW_THREADS = 512;  // At most, so that each may have 128 registers.

// The packs of a row that one thread takes. It keeps the first `HELD` in registers between its passes over them.
// Only a row too wide for that has more, and those come back from the cache.
template <int HELD>
struct Share {
  int columns;  // None for a thread past the last row, which must still join its block's reductions.

  INLINE Span span(int slot) const { return span_at<int>((slot * blockDim.x + threadIdx.x) * PACK, columns); }

  // Call `function(span, slot)`. The slot is a constant, and `HELD` for any pack that is not held.
  template <class Function>
  INLINE void each(Function function) const {
    UNROLLED(slot, HELD) if (span(slot)) function(span(slot), slot);
#pragma unroll 1
    for (int slot = HELD; span(slot); ++slot) function(span(slot), HELD);
  }

  // The same for every thread of the block, with empty spans past the row's end, so that `function` may use shuffles.
  template <class Function>
  INLINE void each_together(int width, Function function) const {
    const auto reached = [&](int slot) { return Index(slot) * blockDim.x * PACK < width; };
    UNROLLED(slot, HELD) if (reached(slot)) function(span(slot), slot);
#pragma unroll 1
    for (int slot = HELD; reached(slot); ++slot) function(span(slot), HELD);
  }

  // Narrow rows share a warp. Half a warp is the least, so that it always holds one group.
  static dim3 threads(Index columns) {
    const Index wanted = pieces(columns, HELD * PACK);
    if (wanted > WARP) return dim3(lesser<Index>(ROW_THREADS, pieces(wanted, WARP) * WARP));
    const int across = wanted > GROUP_LANES ? WARP : GROUP_LANES;
    return dim3(across, 4 * WARP / across);
  }
};

template <class A, int HELD>
struct HeldRow {
  Input x;
  Index row;
  typename A::Stored raw[HELD];

  // This only starts the loads. An absent tensor reads as zeros.
  INLINE HeldRow(const Input& x, Index row, Share<HELD> share) : x(x), row(row) {
    UNROLLED(slot, HELD) raw[slot] = fetch_input<A>(x, row, x.values ? share.span(slot) : Span{});
  }
  INLINE HeldRow(const Tensor& x, Index row, Share<HELD> share) : HeldRow(Input{x, {}}, row, share) {}

  // An input that may be saved needs this once, before the rest.
  INLINE void decode(Share<HELD> share) { UNROLLED(slot, HELD) raw[slot] = decoded<A>(x, share.span(slot), raw[slot]); }

  INLINE typename A::Stored stored(Span span, int slot) const {
    return slot < HELD ? raw[slot % HELD] : decoded<A>(x, span, fetch_input<A>(x, row, span));
  }
  INLINE Values at(Span span, int slot) const { return A::widened(stored(span, slot)); }
};

// What the registers hold without spilling: for BF16, rows of 16,384 forward and 8,192 backward.
template <class A>
constexpr int HELD_FORWARD = A::WHOLE ? 8 / A::BYTES : 1;
template <class A>
constexpr int HELD_BACKWARD = A::WHOLE ? 4 / A::BYTES : 1;

template <class A, int HELD>
INLINE Real mean_of(const HeldRow<A, HELD>& x, Share<HELD> share, Index columns) {
  Real sum = 0;
  share.each([&](Span span, int slot) {
    const Values values = x.at(span, slot);
    UNROLLED(i, PACK) sum += values[i];
  });
  return across_row(sum, Plus()) / columns;
}

template <class A>
INLINE Values deviations(Span span, const Values& x, Real mean) {
  return A::padded(span, values_of([&](int i) { return x[i] - mean; }));
}

template <class A>
INLINE Values times_gain(const Values& x, const Tensor& gain, Span span, Real offset) {
  const Values gains = A::load(gain.row(), span);
  return values_of([&](int i) { return x[i] * (gains[i] + offset); });
}

struct Forward {
  Input x;
  Tensor branch, gain, bias;
  float gain_offset, eps;

  // The gain and bias of some columns, which many rows may share.
  template <class A, bool CENTRED>
  struct Weights {
    Span span;
    Values gains, biases;

    INLINE Weights(const Forward& in, Span span) : span(span), gains(A::load(in.gain.row(), span)) {
      UNROLLED(i, PACK) gains[i] += in.gain_offset;
      if (CENTRED) biases = A::load(in.bias.row(), span);
    }

    // Zero beyond the span.
    INLINE typename A::Stored applied(const NormRow& norm, const Values& x) const {
      const Values y = values_of([&](int i) { return norm.unit(x[i]); }) * gains;
      return span ? A::narrowed(A::padded(span, CENTRED ? y + biases : y)) : typename A::Stored{};
    }
  };
};

// With `statistics`, each row's mean and inverse deviation go there, and the result is left to `tiles_kernel`.
template <class A, bool CENTRED>
__global__ void __launch_bounds__(ROW_THREADS)
    forward_kernel(Forward in, Sink sink, Fp8Tensor saved, float2* statistics) {
  constexpr int HELD = HELD_FORWARD<A>;
  const Index row = Index(blockIdx.x) * blockDim.y + threadIdx.y;
  const int columns = in.x.values.columns;
  const Share<HELD> share{row < in.x.values.rows ? columns : 0};
  HeldRow<A, HELD> source(in.x, row, share);
  if (in.branch) {
    const HeldRow<A, HELD> added(in.branch, row, share);
    share.each([&](Span span, int slot) {
      const auto sum = A::narrowed(source.at(span, slot) + added.at(span, slot));
      A::put(in.branch.row(row), span, sum);
      if (slot < HELD) source.raw[slot % HELD] = sum;
    });
    source.x.values = in.branch;
  }
  source.decode(share);
  if (saved)
    share.each_together(columns,
                        [&](Span span, int slot) { put_group<A>(saved, row, span, source.stored(span, slot)); });
  Emitter<A> emitter(sink);
  NormRow norm;
  if (CENTRED) norm.mean = mean_of(source, share, columns);
  Real squares = 0;
  share.each([&](Span span, int slot) {
    const Values deviation = deviations<A>(span, source.at(span, slot), norm.mean);
    UNROLLED(i, PACK) squares = fused(deviation[i], deviation[i], squares);
  });
  norm.set_deviation(across_row(squares, Plus()) / columns, in.eps);
  if (statistics) {
    if (share.columns && threadIdx.x == 0) statistics[row] = {norm.mean, norm.inverse_deviation};
    return;
  }
  share.each_together(columns, [&](Span span, int slot) {
    emitter.emit(row, span, Forward::Weights<A, CENTRED>(in, span).applied(norm, source.at(span, slot)));
  });
  emitter.finish();
}

// A transposed result needs tiles, and a tile does not span a row. So the rows' statistics come from a pass of their
// own.
template <class A, bool CENTRED>
__global__ void __launch_bounds__(THREADS, TILE_BLOCKS<A>)
    tiles_kernel(Forward in, Sink sink, const float2* statistics) {
  const Square square({in.x.values.rows, in.x.values.columns});
  Packs<A> raw;
  fetch_square<A>(square, in.x, 0, raw);
  const Forward::Weights<A, CENTRED> weights(in, square.columns);
  float2 found[PACK] = {};
  UNROLLED(i, PACK) if (i < square.rows.count) found[i] = statistics[square.rows.start + i];
  UNROLLED(i, PACK) {
    const Values x = A::widened(decoded<A>(in.x, square.columns, raw[i]));
    if (i < square.rows.count) raw[i] = weights.applied({CENTRED ? found[i].x : 0, found[i].y}, x);
  }
  emit_tile<A>(square, raw, sink);
}

template <class A, bool CENTRED>
void run_forward(const Context& context, Forward in, Sink sink, Fp8Tensor saved) {
  const Tiling tiling{in.x.values.rows, in.x.values.columns};
  const dim3 threads = Share<HELD_FORWARD<A>>::threads(tiling.columns);
  float2* statistics = sink.transposed ? reinterpret_cast<float2*>(context.workspace) : nullptr;
  launch(context, forward_kernel<A, CENTRED>, pieces(tiling.rows, threads.y), threads, in, statistics ? Sink{} : sink,
         saved, statistics);
  if (!statistics) return;
  if (in.branch) in.x.values = in.branch;
  launch(context, tiles_kernel<A, CENTRED>, tiling.blocks(), THREADS, in, sink, statistics);
}

// Partial sums over rows, in the workspace. A second kernel adds them up in a fixed order, where atomics would not.
struct Partials {
  using Sums = Access<Type::f32, true>;
  char* data;
  Index width, parts;

  // As many as `wanted` blocks of `rows_per_block` parts fit, for each of `totals`.
  Partials(const Context& context, Index columns, int totals, Index wanted, int rows_per_block)
      : data(context.workspace), width(pieces(columns, PACK) * PACK) {
    const Index fitting = context.workspace_bytes / (4 * width * totals * rows_per_block);
    parts = greater<Index>(1, lesser(wanted, fitting)) * rows_per_block;
  }

  INLINE Row row(int total, Index part) const { return {data + (total * parts + part) * width * 4, Type::f32}; }
};

constexpr int TOTAL_LANES = 16;

__global__ void __launch_bounds__(WARP* TOTAL_LANES) totals_kernel(Partials partials, Tensor first, Tensor second) {
  __shared__ Real sums[TOTAL_LANES][WARP];
  const unsigned blocks = pieces(first.columns, WARP), total = blockIdx.x / blocks;
  const Index column = blockIdx.x % blocks * WARP + threadIdx.x;
  Real sum = 0;
  if (column < first.columns) {
#pragma unroll 8
    for (Index part = threadIdx.y; part < partials.parts; part += TOTAL_LANES)
      sum += reinterpret_cast<const float*>(partials.row(total, part).data)[column];
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y || column >= first.columns) return;
  for (int lane = 1; lane < TOTAL_LANES; ++lane) sum += sums[lane][threadIdx.x];
  reinterpret_cast<float*>(total ? second.data : first.data)[column] += sum;
}

void add_totals(const Context& context, Partials partials, Tensor first, Tensor second) {
  const Index blocks = pieces(first.columns, WARP) * (second ? 2 : 1);
  launch(context, totals_kernel, blocks, dim3(WARP, TOTAL_LANES), partials, first, second);
}

// One thread's columns of a partial sum.
template <int HELD>
struct HeldSums {
  Row row;
  Values held[HELD] = {};

  INLINE void start(Span span, int slot) {
    if (slot == HELD) Partials::Sums::store(row, span, Values{});
  }
  INLINE void add(Span span, int slot, const Values& terms) {
    if (slot < HELD) held[slot % HELD] = held[slot % HELD] + terms;
    else Partials::Sums::store(row, span, Partials::Sums::load(row, span) + terms);
  }
  INLINE void finish(Span span, int slot) {
    if (slot < HELD) Partials::Sums::store(row, span, held[slot % HELD]);
  }
};

struct Backward {
  Input x;
  Tensor grad, gain, residual_grad, x_grad, amax_out;
  float gain_offset, eps;
};

struct RowSums {
  Real squares, aligned, scaled;

  INLINE RowSums operator+(RowSums other) const {
    return {squares + other.squares, aligned + other.aligned, scaled + other.scaled};
  }
};

template <class A, bool CENTRED, int HELD>
INLINE void backward_row(const Backward& in, Index row, HeldSums<HELD>& gain_sums, HeldSums<HELD>& bias_sums,
                         RunningAmax<A>& found) {
  const Index columns = in.grad.columns;
  const Share<HELD> share{row < in.grad.rows ? int(columns) : 0};
  HeldRow<A, HELD> x(in.x, row, share);
  const HeldRow<A, HELD> grad(in.grad, row, share), residual(in.residual_grad, row, share);
  x.decode(share);
  NormRow norm;
  if (CENTRED) norm.mean = mean_of(x, share, columns);
  RowSums sums{};
  share.each([&](Span span, int slot) {
    const Values deviation = deviations<A>(span, x.at(span, slot), norm.mean);
    const Values scaled = times_gain<A>(grad.at(span, slot), in.gain, span, in.gain_offset);
    UNROLLED(i, PACK) {
      sums = {fused(deviation[i], deviation[i], sums.squares), fused(scaled[i], deviation[i], sums.aligned),
              CENTRED ? sums.scaled + scaled[i] : 0};
    }
  });
  sums = across_row(sums, Plus());
  norm.set_deviation(sums.squares / columns, in.eps);
  norm.mean_aligned = sums.aligned * norm.inverse_deviation / columns;
  if (CENTRED) norm.mean_scaled = sums.scaled / columns;
  share.each([&](Span span, int slot) {
    const Values values = x.at(span, slot), upstream = grad.at(span, slot);
    const Values scaled = times_gain<A>(upstream, in.gain, span, in.gain_offset);
    const Values result = values_of([&](int i) { return norm.gradient(norm.unit(values[i]), scaled[i]); });
    const auto rounded = A::narrowed(A::padded(span, in.residual_grad ? result + residual.at(span, slot) : result));
    A::put(in.x_grad.row(row), span, rounded);
    found.add(rounded);
    gain_sums.add(span, slot, values_of([&](int i) { return upstream[i] * norm.unit(values[i]); }));
    if (CENTRED) bias_sums.add(span, slot, upstream);
  });
}

// The grid is one wave of blocks, each of which takes many rows so that there are few partial sums.
template <class A, bool CENTRED>
__global__ void __launch_bounds__(ROW_THREADS) backward_kernel(Backward in, Partials partials) {
  constexpr int HELD = HELD_BACKWARD<A>;
  const Index part = Index(blockIdx.x) * blockDim.y + threadIdx.y;
  const Share<HELD> share{int(in.grad.columns)};
  HeldSums<HELD> gain_sums{partials.row(0, part)}, bias_sums{partials.row(CENTRED, part)};
  share.each([&](Span span, int slot) {
    gain_sums.start(span, slot);
    if (CENTRED) bias_sums.start(span, slot);
  });
  RunningAmax<A> found;
  for (Index row = part; row - threadIdx.y < in.grad.rows; row += partials.parts) {
    // So few threads cannot keep the memory busy through their reductions, unless the next row is on its way.
    if (const Index next = row + partials.parts; next < in.grad.rows) {
      share.each([&](Span span, int) {
        prefetch(in.x.values.row(next).data + span.start * (in.x.scales ? 1 : A::BYTES));
        prefetch(in.grad.row(next).data + span.start * A::BYTES);
        if (in.residual_grad) prefetch(in.residual_grad.row(next).data + span.start * A::BYTES);
      });
    }
    backward_row<A, CENTRED>(in, row, gain_sums, bias_sums, found);
  }
  found.raise(in.amax_out);
  share.each([&](Span span, int slot) {
    gain_sums.finish(span, slot);
    if (CENTRED) bias_sums.finish(span, slot);
  });
}

constexpr int SUM_ROWS = 4;  // A block is a warp wide and this many parts deep.

template <class A>
__global__ void __launch_bounds__(WARP* SUM_ROWS) column_sums_kernel(Tensor x, Partials partials) {
  constexpr int DEPTH = 16 / A::BYTES;
  const unsigned across = pieces(x.columns, WARP * PACK);
  const Span span = span_at<Index>((blockIdx.x % across * WARP + threadIdx.x) * PACK, x.columns);
  const Index part = blockIdx.x / across * SUM_ROWS + threadIdx.y;
  Values sums{};
  for (Index first = part; first < x.rows; first += DEPTH * partials.parts) {
    typename A::Stored raw[DEPTH];
    UNROLLED(i, DEPTH) {
      const Index row = first + i * partials.parts;
      raw[i] = A::fetch(x.row(row), {span.start, row < x.rows ? span.count : 0});
    }
    UNROLLED(i, DEPTH) sums = sums + A::widened(raw[i]);
  }
  Partials::Sums::store(partials.row(0, part), span, sums);
}

}  // namespace

void norm_forward(const Context& context, Input x, Tensor branch, Tensor gain, Tensor bias, float gain_offset,
                  float eps, Sink sink, Fp8Tensor saved) {
  const bool whole = whole_packs(x.values, branch, gain, bias, saved.data) && whole_packs_in(sink);
  for_access(gain.type, whole, [&](auto access) {
    const auto run = bias ? run_forward<decltype(access), true> : run_forward<decltype(access), false>;
    run(context, {x, branch, gain, bias, gain_offset, eps}, sink, saved);
  });
}

void norm_backward(const Context& context, Tensor grad, Input x, Tensor gain, float gain_offset, float eps,
                   Tensor residual_grad, Tensor x_grad, Tensor gain_grad, Tensor bias_grad, Tensor amax_out) {
  for_access(grad.type, whole_packs(grad, x.values, gain, residual_grad, x_grad), [&](auto access) {
    using A = decltype(access);
    const dim3 threads = Share<HELD_BACKWARD<A>>::threads(grad.columns);
    const Index wave = multiprocessors(context) * (ROW_THREADS / (threads.x * threads.y));
    const Index blocks = lesser(wave, pieces(grad.rows, threads.y));
    const Partials partials(context, grad.columns, bias_grad ? 2 : 1, blocks, threads.y);
    const auto kernel = bias_grad ? backward_kernel<A, true> : backward_kernel<A, false>;
    launch(context, kernel, partials.parts / threads.y, threads,
           Backward{x, grad, gain, residual_grad, x_grad, amax_out, gain_offset, eps}, partials);
    add_totals(context, partials, gain_grad, bias_grad);
  });
}

void column_sums(const Context& context, Tensor x, Tensor total) {
  const Index across = pieces(x.columns, WARP * PACK), down = pieces(4 * multiprocessors(context), across);
  const Partials partials(context, x.columns, 1, lesser(down, pieces(x.rows, SUM_ROWS)), SUM_ROWS);
  for_access(x.type, whole_packs(x), [&](auto access) {
    launch(context, column_sums_kernel<decltype(access)>, across * partials.parts / SUM_ROWS, dim3(WARP, SUM_ROWS), x,
           partials);
  });
  add_totals(context, partials, total, {});
}

}  // namespace megafp8::gpu
