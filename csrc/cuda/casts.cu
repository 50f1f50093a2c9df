// Casts to and from FP8, and the transpose of their bytes.
#include "tiles.h"

namespace megafp8::gpu {
namespace {

// With an amax alone to find, index arithmetic would be most of the work. So a contiguous matrix is read as one
// row, of which a block takes one stretch at constant offsets.
constexpr int FLAT_DEPTH = 8;

template <class A>
__global__ void __launch_bounds__(THREADS) flat_amax_kernel(Row x, Index count, Tensor amax_out) {
  const Index start = (Index(blockIdx.x) * FLAT_DEPTH * THREADS + threadIdx.x) * PACK;
  const Row own{x.data + start * A::BYTES, x.type};
  const int remaining = lesser<Index>(count - start, INT32_MAX);
  typename A::Stored raw[FLAT_DEPTH];
  UNROLLED(i, FLAT_DEPTH) raw[i] = A::fetch(own, span_at(i * THREADS * PACK, remaining));
  RunningAmax<A> found;
  UNROLLED(i, FLAT_DEPTH) found.add(raw[i]);
  found.raise(amax_out);
}

template <class A>
__global__ void __launch_bounds__(THREADS) sweep_kernel(SweepOf<A> sweep, Tensor x, Sink sink) {
  const Real multiplier = sink.amax ? start_cast(sink) : 0;
  RunningAmax<A> found;
  sweep.each([&](Index row, Span span) { return A::fetch(x.row(row), span); },
             [&](Index row, Span span, const typename A::Stored& raw) {
               found.add(raw);
               if (!sink.cast) return;
               put<1, A::WHOLE>(sink.cast.data.row(row), span, to_fp8(A::widened(raw) * multiplier, sink.format()));
             });
  found.raise(sink.amax_out);
}

// For a sink that has at most an amax to measure and a plain cast with one scale.
void sweep_into(const Context& context, Tensor x, Sink sink) {
  for_access(x.type, whole_packs(x, sink.cast.data), [&](auto access) {
    const SweepOf<decltype(access)> sweep(x.rows, x.columns);
    launch(context, sweep_kernel<decltype(access)>, sweep.blocks(), THREADS, sweep, x, sink);
  });
}

template <class A>
__global__ void __launch_bounds__(THREADS) cast_transpose_kernel(Tensor x, Sink sink) {
  const Square square({x.rows, x.columns});
  Packs<A> raw;
  square.floats_in<A>(x).fetch(raw);
  const RunningAmax<A> found = amax_of<A>(raw);
  put_scaled<A>(square, raw, start_cast(sink), sink.format(), sink.cast.data, sink.transposed.data);
  found.raise(sink.amax_out);
}

template <bool WHOLE>
__global__ void __launch_bounds__(THREADS) transpose_kernel(Tensor x, Tensor out) {
  const Square square({x.rows, x.columns});
  Raw<1> data[PACK];
  square.bytes_in<WHOLE>(x).fetch(data);
  square.put_transposed<WHOLE>(data, out);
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
  const Real multiplier = multiplier_for(as_real(block_maximum(amax_of<A>(raw).seen())), Type::e4m3);
  if (threadIdx.x == 0 && plain) out.scales.at<float>(square.top / GROUP, square.left / GROUP) = 1 / multiplier;
  if (threadIdx.x == 0 && turned) transposed.scales.at<float>(square.left / GROUP, square.top / GROUP) = 1 / multiplier;
  put_scaled<A>(square, raw, multiplier, Type::e4m3, plain ? out.data : Tensor{}, turned ? transposed.data : Tensor{});
}

template <class A>
__global__ void __launch_bounds__(THREADS, 4) dequantize_kernel(Sweep<4> sweep, Fp8Tensor x, Tensor out) {
  struct Scaled {
    Raw<1> data;
    Real scale;
  };
  sweep.each(
      [&](Index row, Span span) {
        const Index block_row = x.block_rows == 1 ? row : row / GROUP;
        const Real scale = x.scales.at<float>(x.block_rows ? block_row : 0, x.block_rows ? span.start / GROUP : 0);
        return Scaled{fetch<1, A::WHOLE>(x.data.row(row), span), scale};
      },
      [&](Index row, Span span, const Scaled& in) {
        A::store(out.row(row), span, from_fp8(in.data, x.data.type) * in.scale);
      });
}

}  // namespace

void amax(const Context& context, Tensor x, Tensor amax_out) {
  if (x.row_bytes != x.columns * x.column_bytes) {
    Sink sink;
    sink.amax_out = amax_out;
    return sweep_into(context, x, sink);
  }
  const Index count = x.rows * x.columns;
  for_access(x.type, whole_packs(x), [&](auto access) {
    const Index blocks = pieces(count, FLAT_DEPTH * THREADS * PACK);
    launch(context, flat_amax_kernel<decltype(access)>, blocks, THREADS, x.row(), count, amax_out);
  });
}

void quantize(const Context& context, Tensor x, Tensor amax, Tensor scale, Tensor data, Tensor transposed,
              Tensor amax_out) {
  const Sink sink{{}, amax_out, amax, {data, scale}, {transposed, scale}};
  if (!transposed) return sweep_into(context, x, sink);
  for_access(x.type, whole_packs(x, data, transposed), [&](auto access) {
    launch(context, cast_transpose_kernel<decltype(access)>, Tiling{x.rows, x.columns}.blocks(), THREADS, x, sink);
  });
}

void transpose(const Context& context, Tensor data, Tensor out) {
  const auto kernel = whole_packs(data, out) ? transpose_kernel<true> : transpose_kernel<false>;
  launch(context, kernel, Tiling{data.rows, data.columns}.blocks(), THREADS, data, out);
}

void quantize_blocks(const Context& context, Tensor x, Fp8Tensor out, Fp8Tensor transposed) {
  const Index blocks = Tiling{x.rows, x.columns}.blocks();
  if (!blocks) return;
  for_access(x.type, whole_packs(x, out.data, transposed.data), [&](auto access) {
    launch(context, blocks_kernel<decltype(access)>, blocks, THREADS, x, out, transposed);
  });
}

void dequantize(const Context& context, Fp8Tensor x, Tensor out) {
  const Sweep<4> sweep(out.rows, out.columns);
  for_access(out.type, whole_packs(x.data, out), [&](auto access) {
    launch(context, dequantize_kernel<decltype(access)>, sweep.blocks(), THREADS, sweep, x, out);
  });
}

}  // namespace megafp8::gpu
