// Casts of matrices that are stacked by rows. A call costs nothing here, so they take their turns.
#pragma once

#include "casts.h"

namespace megafp8::BACKEND {

inline Tensor one_of(const Tensor& stack, Index count, Index index) { return stack.matrix(index, stack.rows / count); }

inline Fp8Tensor one_of(const Fp8Tensor& stack, Index count, Index index) {
  return {one_of(stack.data, count, index), one_of(stack.scales, count, index), stack.block_rows};
}

void amax_stacked(const Context& context, Tensor x, Tensor amaxes_out) {
  const Index count = amaxes_out.columns;
  for (Index index = 0; index < count; ++index) amax(context, one_of(x, count, index), amaxes_out.from(0, index));
}

void quantize_stacked(const Context& context, Tensor x, Tensor amaxes, Fp8Tensor out, Fp8Tensor transposed) {
  const Index count = amaxes.columns;
  for (Index index = 0; index < count && (out || transposed); ++index) {
    const Fp8Tensor cast = one_of(out, count, index), turned = one_of(transposed, count, index);
    const Tensor scale = cast ? cast.scales : turned.scales;
    quantize(context, one_of(x, count, index), amaxes.from(0, index), scale, cast.data, turned.data, {});
    if (turned) turned.scales.at<float>(0, 0) = scale.at<float>(0, 0);
  }
}

void quantize_blocks_stacked(const Context& context, Tensor x, Index count, Fp8Tensor out, Fp8Tensor transposed) {
  for (Index index = 0; index < count; ++index)
    quantize_blocks(context, one_of(x, count, index), one_of(out, count, index), one_of(transposed, count, index));
}

void transpose_stacked(const Context& context, Tensor data, Index count, Tensor out) {
  for (Index index = 0; index < count; ++index)
    transpose(context, one_of(data, count, index), one_of(out, count, index));
}

}  // namespace megafp8::BACKEND
