// Casts to and from FP8, and the transpose of their bytes.
#include "tiles.h"

namespace megafp8::gpu {
namespace {

// With a maximum alone to find, index arithmetic would be most of the work. So a contiguous matrix is read as one
// row, of which a block takes one stretch at constant offsets.
constexpr int FLAT_DEPTH = 8;

template <class A>
__global__ void __launch_bounds__(THREADS) flat_amax_kernel(Row x, Index count, Tensor largest) {
  const Index start = (Index(blockIdx.x) * FLAT_DEPTH * THREADS + threadIdx.x) * PACK;
  const Row own{x.data + start * A::BYTES, x.type};
  const int remaining = lesser<Index>(count - start, INT32_MAX);
  typename A::Stored raw[FLAT_DEPTH];
  UNROLLED(i, FLAT_DEPTH) raw[i] = A::fetch(own, span_at(i * THREADS * PACK, remaining));
  Largest<A> found;
  UNROLLED(i, FLAT_DEPTH) found.add(raw[i]);
  found.raise(largest);
}

template <class A>
__global__ void __launch_bounds__(THREADS) sweep_kernel(SweepOf<A> sweep, Tensor x, Sink sink) {
  const Real multiplier = sink.limit ? start_cast(sink) : 0;
  Largest<A> found;
  sweep.each([&](Index row, Span span) { return A::fetch(x.row(row), span); },
             [&](Index row, Span span, const typename A::Stored& raw) {
               found.add(raw);
               if (!sink.cast) return;
               put<1, A::WHOLE>(sink.cast.codes.row(row), span, to_fp8(A::widened(raw) * multiplier, sink.format()));
             });
  found.raise(sink.largest);
}

// For a sink that has at most a maximum and a plain cast with one scale.
void sweep_into(const Context& context, Tensor x, Sink sink) {
  for_access(x.type, whole_packs(x, sink.cast.codes), [&](auto access) {
    const SweepOf<decltype(access)> sweep(x.rows, x.columns);
    launch(context, sweep_kernel<decltype(access)>, sweep.blocks(), THREADS, sweep, x, sink);
  });
}

template <class A>
__global__ void __launch_bounds__(THREADS) cast_transpose_kernel(Tensor x, Sink sink) {
  const Square square({x.rows, x.columns});
  Packs<A> raw;
  square.floats_in<A>(x).fetch(raw);
  const Largest<A> found = largest_of<A>(raw);
  put_scaled<A>(square, raw, start_cast(sink), sink.format(), sink.cast.codes, sink.transposed.codes);
  found.raise(sink.largest);
}

template <bool WHOLE>
__global__ void __launch_bounds__(THREADS) transpose_kernel(Tensor x, Tensor out) {
  const Square square({x.rows, x.columns});
  Raw<1> codes[PACK];
  square.bytes_in<WHOLE>(x).fetch(codes);
  square.put_transposed<WHOLE>(codes, out);
}

template <class A>
__global__ void __launch_bounds__(THREADS, (TILE_BLOCKS<A, 3>))
    blocks_kernel(Tensor x, Fp8Tensor out, Fp8Tensor transposed) {
  const Square square({x.rows, x.columns});
  Packs<A> raw;
  square.floats_in<A>(x).fetch(raw);
  if (out.block_rows == 1) put_row_groups<A>(square, raw, out);
  if (transposed.block_rows == 1) put_column_groups<A>(square, raw, transposed);
  const bool plain = out.block_rows == GROUP, turned = transposed.block_rows == GROUP;
  if (!plain && !turned) return;
  const Real multiplier = multiplier_for(as_real(block_maximum(largest_of<A>(raw).seen())), Type::e4m3);
  if (threadIdx.x == 0 && plain) out.scales.at<float>(square.top / GROUP, square.left / GROUP) = 1 / multiplier;
  if (threadIdx.x == 0 && turned) transposed.scales.at<float>(square.left / GROUP, square.top / GROUP) = 1 / multiplier;
  put_scaled<A>(square, raw, multiplier, Type::e4m3, plain ? out.codes : Tensor{},
                turned ? transposed.codes : Tensor{});
}

template <class A>
__global__ void __launch_bounds__(THREADS, 4) dequantize_kernel(Sweep<4> sweep, Fp8Tensor x, Tensor out) {
  struct Scaled {
    Raw<1> codes;
    Real scale;
  };
  sweep.each(
      [&](Index row, Span span) {
        const Index block_row = x.block_rows == 1 ? row : row / GROUP;
        const Real scale = x.scales.at<float>(x.block_rows ? block_row : 0, x.block_rows ? span.start / GROUP : 0);
        return Scaled{fetch<1, A::WHOLE>(x.codes.row(row), span), scale};
      },
      [&](Index row, Span span, const Scaled& in) {
        A::store(out.row(row), span, from_fp8(in.codes, x.codes.type) * in.scale);
      });
}

}  // namespace

void amax(const Context& context, Tensor x, Tensor largest) {
  if (x.row_bytes != x.columns * x.column_bytes) return sweep_into(context, x, {{}, largest, {}, {}, {}});
  const Index count = x.rows * x.columns;
  for_access(x.type, whole_packs(x), [&](auto access) {
    const Index blocks = pieces(count, FLAT_DEPTH * THREADS * PACK);
    launch(context, flat_amax_kernel<decltype(access)>, blocks, THREADS, x.row(), count, largest);
  });
}

void quantize(const Context& context, Tensor x, Tensor limit, Tensor scale, Tensor codes, Tensor transposed,
              Tensor largest) {
  const Sink sink{{}, largest, limit, {codes, scale}, {transposed, scale}};
  if (!transposed) return sweep_into(context, x, sink);
  for_access(x.type, whole_packs(x, codes, transposed), [&](auto access) {
    launch(context, cast_transpose_kernel<decltype(access)>, Tiling{x.rows, x.columns}.blocks(), THREADS, x, sink);
  });
}

void transpose(const Context& context, Tensor codes, Tensor out) {
  const auto kernel = whole_packs(codes, out) ? transpose_kernel<true> : transpose_kernel<false>;
  launch(context, kernel, Tiling{codes.rows, codes.columns}.blocks(), THREADS, codes, out);
}

void quantize_blocks(const Context& context, Tensor x, Fp8Tensor out, Fp8Tensor transposed) {
  const Index blocks = Tiling{x.rows, x.columns}.blocks();
  if (!blocks) return;
  for_access(x.type, whole_packs(x, out.codes, transposed.codes), [&](auto access) {
    launch(context, blocks_kernel<decltype(access)>, blocks, THREADS, x, out, transposed);
  });
}

void dequantize(const Context& context, Fp8Tensor x, Tensor out) {
  const Sweep<4> sweep(out.rows, out.columns);
  for_access(out.type, whole_packs(x.codes, out), [&](auto access) {
    launch(context, dequantize_kernel<decltype(access)>, sweep.blocks(), THREADS, sweep, x, out);
  });
}

}  // namespace megafp8::gpu
