// Casts of matrices that are stacked by rows. One grid takes the tiles of all of them, a matrix after another.
#include "tiles.h"

namespace megafp8::gpu {
namespace {

struct Stack {
  Tiling tiling;  // Of one matrix.
  Index count, tiles;

  // An empty matrix has a tile too, since its cast still has a scale.
  Stack(const Tensor& x, Index count)
      : tiling{x.rows / count, x.columns}, count(count), tiles(greater<Index>(1, tiling.blocks())) {}

  Index blocks() const { return count * tiles; }

  // This block's matrix, its tile of that, and its part of a stack of matrices or of their transposes.
  INLINE Index matrix() const { return blockIdx.x / unsigned(tiles); }
  INLINE unsigned tile() const { return blockIdx.x % unsigned(tiles); }
  INLINE Tensor plain(const Tensor& x) const { return x.matrix(matrix(), tiling.rows); }
  INLINE Tensor turned(const Tensor& x) const { return x.matrix(matrix(), tiling.columns); }
};

// It measures if it has `amaxes_out`. Otherwise it casts: with `amaxes` by matrix, and without them by tile.
template <class A>
__global__ void __launch_bounds__(THREADS, (TILE_BLOCKS<A, 3>))
    cast_kernel(Stack stack, Tensor x, Tensor amaxes_out, Tensor amaxes, Fp8Tensor out, Fp8Tensor transposed) {
  const Square square(stack.tiling, stack.tile());
  const Index matrix = stack.matrix();
  Packs<A> raw;
  square.floats_in<A>(stack.plain(x)).fetch(raw);
  if (amaxes_out) return amax_of<A>(raw).raise({&amaxes_out.at<char>(0, matrix), Type::f32});

  const Real amax = amaxes ? amaxes.at<float>(0, matrix) : as_real(block_maximum(amax_of<A>(raw).seen()));
  const Real multiplier = multiplier_for(amax, Type::e4m3);
  if (threadIdx.x == 0 && (!amaxes || stack.tile() == 0)) {
    const Index high = amaxes ? 1 : pieces(stack.tiling.rows, GROUP), down = square.top / GROUP;
    const Index wide = amaxes ? 1 : pieces(stack.tiling.columns, GROUP), across = square.left / GROUP;
    if (out) out.scales.at<float>(matrix * high + down, across) = 1 / multiplier;
    if (transposed) transposed.scales.at<float>(matrix * wide + across, down) = 1 / multiplier;
  }
  put_scaled<A>(square, raw, multiplier, Type::e4m3, stack.plain(out.data), stack.turned(transposed.data));
}

void cast(const Context& context, Tensor x, Index count, Tensor amaxes_out, Tensor amaxes, Fp8Tensor out,
          Fp8Tensor transposed) {
  const Stack stack(x, count);
  for_access(x.type, whole_packs(x, out.data, transposed.data), [&](auto access) {
    launch(context, cast_kernel<decltype(access)>, stack.blocks(), THREADS, stack, x, amaxes_out, amaxes, out,
           transposed);
  });
}

template <bool WHOLE>
__global__ void __launch_bounds__(THREADS) transpose_kernel(Stack stack, Tensor x, Tensor out) {
  const Square square(stack.tiling, stack.tile());
  Raw<1> data[PACK];
  square.bytes_in<WHOLE>(stack.plain(x)).fetch(data);
  square.put_transposed<WHOLE>(data, stack.turned(out));
}

}  // namespace

void amax_stacked(const Context& context, Tensor x, Tensor amaxes_out) {
  cast(context, x, amaxes_out.columns, amaxes_out, {}, {}, {});
}

void quantize_stacked(const Context& context, Tensor x, Tensor amaxes, Fp8Tensor out, Fp8Tensor transposed) {
  cast(context, x, amaxes.columns, {}, amaxes, out, transposed);
}

void quantize_blocks_stacked(const Context& context, Tensor x, Index count, Fp8Tensor out, Fp8Tensor transposed) {
  if (x.rows && x.columns) cast(context, x, count, {}, {}, out, transposed);
}

void transpose_stacked(const Context& context, Tensor data, Index count, Tensor out) {
  const Stack stack(data, count);
  const auto kernel = whole_packs(data, out) ? transpose_kernel<true> : transpose_kernel<false>;
  launch(context, kernel, stack.blocks(), THREADS, stack, data, out);
}

}  // namespace megafp8::gpu
