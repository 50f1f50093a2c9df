// Sums over flat gradient buffers, and Adam.
#include "sweep.h"

#include "../math/adam.h"

namespace megafp8::gpu {
namespace {

constexpr int MAX_PARTS = 8192;

template <class A>
__global__ void __launch_bounds__(THREADS) squares_kernel(SweepOf<A> sweep, Tensor x, double* partials) {
  double sum = 0;
  sweep.each([&](Index, Span span) { return A::fetch(x.row(), span); },
             [&](Index, Span, const typename A::Stored& raw) {
               const Values values = A::widened(raw);
               Real mean = 0;  // Unlike their sum, the mean of finite squares cannot overflow.
               UNROLLED(i, PACK) mean = fused(values[i] * values[i], 1.0f / PACK, mean);
               sum += mean;
             });
  sum = across_row(sum, Plus());
  if (threadIdx.x == 0) partials[blockIdx.x] = sum * PACK;
}

__global__ void __launch_bounds__(THREADS) total_kernel(const double* partials, int parts, Tensor total) {
  double sum = 0;
#pragma unroll 8
  for (int part = threadIdx.x; part < parts; part += THREADS) sum += partials[part];
  sum = across_row(sum, Plus());
  if (threadIdx.x == 0) total.at<double>(0, 0) += sum;
}

INLINE Span own_span(Index count) { return span_at((Index(blockIdx.x) * THREADS + threadIdx.x) * PACK, count); }

template <class A, class Shard>
__global__ void __launch_bounds__(THREADS) shards_kernel(Tensor shards, Tensor out) {
  const Span span = own_span(out.columns);
  Values sum = values_of([](int) { return -0.0f; });  // Adding this changes nothing, not even a zero's sign.
  for (Index first = 0; first < shards.rows; first += 4) {
    Fetched<Shard, 4> in;
    UNROLLED(i, 4) {
      in.raw[i] = Shard::fetch(shards.row(first + i), {span.start, first + i < shards.rows ? span.count : 0});
    }
    UNROLLED(i, 4) if (first + i < shards.rows) sum = sum + in[i];
  }
  A::store(out.row(), span, sum);
}

INLINE Bits random_bits(const RandomRow& random, Span span, int i) {
  return random.for_rounding(Bits(span.start) % GROUP / 2 + i / 2, i % 2);
}

template <bool WHOLE>
__global__ void __launch_bounds__(THREADS) add_kernel(Tensor x, Tensor total, uint64_t key) {
  using Total = Access<Type::bf16, WHOLE>;
  const Span span = own_span(x.columns);
  const auto added = Floats<Total>::fetch(x.row(), span);
  const Values sum = Total::load(total.row(), span) + Floats<Total>::widened(added);
  const RandomRow random(key, span.start / GROUP);
  Total::store(total.row(), span,
               values_of([&](int i) { return rounded_stochastically(sum[i], random_bits(random, span, i)); }));
}

// One thread's pack of Adam's state. There are 72 combinations of types, so they are branches that the whole grid
// takes alike. The constructor only starts the loads.
template <bool WHOLE>
struct State {
  using Wide = Access<Type::f32, WHOLE>;
  using Narrow = Access<Type::bf16, WHOLE>;
  Row row;
  Span span;
  Raw<4> raw{};  // Narrower types fill only its start.

  INLINE State(const Tensor& x, Span span) : row(x.row()), span(span) {
    if (row.type == Type::f32) raw = fetch<4, WHOLE>(row, span);
    else if (row.type == Type::e4m3 || row.type == Type::u8) hold(fetch<1, WHOLE>(row, span));
    else if (row) hold(fetch<2, WHOLE>(row, span));
  }

  template <int BYTES>
  INLINE void hold(const Raw<BYTES>& fetched) {
    UNROLLED(i, 2 * BYTES) raw.words[i] = fetched.words[i];
  }
  INLINE Raw<1> bytes() const { return {raw.words[0], raw.words[1]}; }
  INLINE Raw<2> shorts() const { return {raw.words[0], raw.words[1], raw.words[2], raw.words[3]}; }
  INLINE Values values() const { return row.type == Type::f32 ? Wide::widened(raw) : Narrow::widened(shorts()); }
  INLINE void store(const Values& x) const {
    row.type == Type::f32 ? Wide::store(row, span, x) : Narrow::store(row, span, x);
  }
};

template <bool WHOLE>
struct MomentState : State<WHOLE> {
  float *top_at, *shape_at;  // Null unless it is stored in bytes.
  Real top = 0, shape = 0;

  INLINE MomentState(const Moment& moment, Span span) : State<WHOLE>(moment.values, span), top_at(nullptr) {
    if (!moment.scales || !span) return;
    top_at = &moment.scales.at<float>(span.start / GROUP, 0);
    shape_at = &moment.scales.at<float>(span.start / GROUP, 1);
    top = *top_at, shape = *shape_at;
  }

  // The whole warp must call this. Every lane has read the old scales before one overwrites them.
  INLINE void store_codes(const Raw<1>& codes, Real new_top, Real new_shape) const {
    put<1, WHOLE>(this->row, this->span, codes);
    __syncwarp();
    if (top_at && threadIdx.x % GROUP_LANES == 0) *top_at = new_top, *shape_at = new_shape;
  }
};

template <bool WHOLE>
INLINE Values decoded(const MomentState<WHOLE>& moment) {
  if (moment.row.type == Type::u8)
    return values_of([&](int i) { return decoded_second(moment.bytes().get(i), moment.top, moment.shape); });
  if (moment.row.type != Type::e4m3) return moment.values();
  const Values codes = from_fp8(moment.bytes(), Type::e4m3);
  const Real inverse_exponent = 1 / at_least(moment.shape, 1);
  return values_of([&](int i) { return decoded_first(codes[i], moment.top, inverse_exponent); });
}

template <bool WHOLE>
INLINE void encode_first(const MomentState<WHOLE>& moment, const Values& x) {
  if (moment.row.type != Type::e4m3) return moment.store(x);
  const FirstCode code{Range(x.at)};
  moment.store_codes(to_fp8(values_of([&](int i) { return code.of(x[i]); }), Type::e4m3), code.range.top(),
                     code.exponent);
}

template <bool WHOLE>
INLINE void encode_second(const MomentState<WHOLE>& moment, const Values& x, uint64_t key, Index offset) {
  if (moment.row.type == Type::f32) return moment.store(x);
  const RandomRow random(key, (offset + moment.span.start) / GROUP);
  if (moment.row.type == Type::bf16)
    return moment.store(
        values_of([&](int i) { return rounded_stochastically(x[i], random_bits(random, moment.span, i)); }));
  const SecondCode code{Range(x.at)};
  Raw<1> codes{};
  UNROLLED(i, PACK) codes.insert(i, code.of(x[i], random_bits(random, moment.span, i)));
  moment.store_codes(codes, code.range.top(), code.step);
}

template <bool WHOLE>
INLINE void store_masters(const Tensor& weights, const Tensor& extra, Span span, const Values& masters) {
  if (extra.type == Type::i16) {
    Raw<2> tops{}, remainders{};
    UNROLLED(i, PACK) {
      Bits top, remainder;
      split_master(masters[i], top, remainder);
      tops.insert(i, top), remainders.insert(i, remainder);
    }
    put<2, WHOLE>(weights.row(), span, tops);
    return put<2, WHOLE>(extra.row(), span, remainders);
  }
  Access<Type::f32, WHOLE>::store(extra ? extra.row() : weights.row(), span, masters);
  if (weights.type == Type::f16) Access<Type::f16, WHOLE>::store(weights.row(), span, masters);
  if (weights.type == Type::bf16) Access<Type::bf16, WHOLE>::store(weights.row(), span, masters);
}

// Half a warp holds a group. Threads past the end have empty spans, but stay for their warp's shuffles.
template <bool WHOLE>
__global__ void __launch_bounds__(THREADS, WHOLE ? 3 : 2)
    adam_kernel(Tensor weights, Tensor extra, Tensor grads, Moment first, Moment second, AdamStep step, uint64_t key,
                Index offset) {
  const Span span = own_span(weights.columns);
  const bool split = extra.type == Type::i16;
  const State<WHOLE> stored(extra ? extra : weights, span), stored_grads(grads, span);
  const Raw<2> tops = fetch<2, WHOLE>(weights.row(), {span.start, split ? span.count : 0});
  const MomentState<WHOLE> stored_first(first, span), stored_second(second, span);

  Values masters =
      split ? values_of([&](int i) { return joined_master(tops.get(i), stored.shorts().get(i)); }) : stored.values();
  Values means = decoded(stored_first), squares = decoded(stored_second);
  const Values raw_grads = stored_grads.values();
  UNROLLED(i, PACK) masters[i] = stepped(step, masters[i], raw_grads[i], means[i], squares[i]);
  store_masters<WHOLE>(weights, extra, span, masters);
  encode_first(stored_first, means);
  encode_second(stored_second, squares, key, offset);
}

Index blocks_for(const Tensor& flat) { return pieces(flat.columns, THREADS * PACK); }

}  // namespace

void sum_squares(const Context& context, Tensor x, Tensor total) {
  double* partials = reinterpret_cast<double*>(context.workspace);
  for_access(x.type, whole_packs(x), [&](auto access) {
    const SweepOf<decltype(access)> sweep(1, x.columns);
    const int parts = lesser<Index>(sweep.blocks(), MAX_PARTS);
    launch(context, squares_kernel<decltype(access)>, parts, THREADS, sweep, x, partials);
    launch(context, total_kernel, 1, THREADS, partials, parts, total);
  });
}

void sum_shards(const Context& context, Tensor shards, Tensor out) {
  for_access(out.type, whole_packs(shards, out), [&](auto access) {
    using A = decltype(access);
    const auto kernel = shards.type == out.type ? shards_kernel<A, A> : shards_kernel<A, Access<Type::bf16, A::WHOLE>>;
    launch(context, kernel, blocks_for(out), THREADS, shards, out);
  });
}

void add_stochastically(const Context& context, Tensor x, Tensor total, uint64_t key) {
  launch(context, whole_packs(x, total) ? add_kernel<true> : add_kernel<false>, blocks_for(x), THREADS, x, total, key);
}

void adam(const Context& context, Tensor weights, Tensor extra, Tensor grads, Moment first, Moment second,
          AdamStep step, uint64_t key, Index offset) {
  const auto kernel =
      whole_packs(weights, extra, grads, first.values, second.values) ? adam_kernel<true> : adam_kernel<false>;
  launch(context, kernel, blocks_for(weights), THREADS, weights, extra, grads, first, second, step, key, offset);
}

}  // namespace megafp8::gpu
