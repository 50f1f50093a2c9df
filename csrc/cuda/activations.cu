// The activations, forward and backward.
//
// Both are one kernel, since the backward pass also forms the activation again, for the weight gradient after it. A
// thread's registers cannot hold three results at once. So a block emits its tile of the activation first, and then
// takes the same tile of the input from the cache for the gradients.
#include "tiles.h"

#include "../math/layers.h"

namespace megafp8::gpu {
namespace {

// With SwiGLU, `x` is a gate half and an up half, and `saved` and `x_grad` have an entry for each.
struct Pass {
  Tiling tiling;  // Of the activation.
  Activation kind;
  Input x;
  Fp8Tensor saved[2];
  Sink activated;
  Tensor grad;  // None in the forward pass.
  Sink x_grad[2];
};

struct Curves {
  Values value, slope;
};

template <Activation kind>
INLINE Curves curves_of(const Values& x) {
  Curves curves;
  UNROLLED(i, PACK) {
    const Curve curve = activated<kind>(x[i]);
    curves.value[i] = curve.value, curves.slope[i] = curve.slope;
  }
  return curves;
}

// The kinds without a gate share a kernel, which keeps the build short. The whole grid takes the same branch.
template <bool GATED>
INLINE Curves curves_for(Activation kind, const Values& x) {
  if constexpr (GATED) return curves_of<Activation::swiglu>(x);
  else if (kind == Activation::gelu) return curves_of<Activation::gelu>(x);
  else if (kind == Activation::gelu_tanh) return curves_of<Activation::gelu_tanh>(x);
  else return curves_of<Activation::squared_relu>(x);
}

template <class A, bool GATED>
INLINE void emit_activation(const Pass& pass, const Square& square) {
  const Input& x = pass.x;
  const Index width = pass.tiling.columns;
  Packs<A> gate, up;
  fetch_square<A>(square, x, 0, gate);
  if (GATED) fetch_square<A>(square, x, width, up);
  if (pass.saved[0]) put_row_groups<A>(square, gate, pass.saved[0]);
  if (GATED && pass.saved[1]) put_row_groups<A>(square, up, pass.saved[1]);
  UNROLLED(i, PACK) {
    Values value = curves_for<GATED>(pass.kind, A::widened(decoded<A>(x, square.columns, gate[i]))).value;
    if (GATED) value = value * A::widened(decoded<A>(x, square.columns + width, up[i]));
    gate[i] = A::narrowed(value);
  }
  emit_tile<A>(square, gate, pass.activated);
}

template <class A, bool GATED>
INLINE void emit_gradients(const Pass& pass, const Square& square) {
  constexpr int IN_FLIGHT = 8 / A::BYTES;  // Rows of the three inputs, beside the results so far.
  const Input& x = pass.x;
  const Index width = pass.tiling.columns;
  Packs<A> gate, up, grad;
  UNROLLED(turn, PACK / IN_FLIGHT) {
    fetch_square<A, IN_FLIGHT>(square, {pass.grad, {}}, 0, grad, turn * IN_FLIGHT);
    fetch_square<A, IN_FLIGHT>(square, x, 0, gate, turn * IN_FLIGHT);
    if (GATED) fetch_square<A, IN_FLIGHT>(square, x, width, up, turn * IN_FLIGHT);
    UNROLLED(slot, IN_FLIGHT) {
      const int i = turn * IN_FLIGHT + slot;
      const Curves curves = curves_for<GATED>(pass.kind, A::widened(decoded<A>(x, square.columns, gate[i])));
      const Values upstream = A::widened(grad[i]);
      const Values gated = GATED ? upstream * A::widened(decoded<A>(x, square.columns + width, up[i])) : upstream;
      gate[i] = A::narrowed(gated * curves.slope);
      if (GATED) up[i] = A::narrowed(upstream * curves.value);
    }
  }
#pragma unroll 1
  for (int half = 0; half <= GATED; ++half) {
    emit_tile<A>(square, gate, pass.x_grad[half]);
    if (GATED) UNROLLED(i, PACK) gate[i] = up[i];
  }
}

template <class A, bool GATED>
__global__ void __launch_bounds__(THREADS, TILE_BLOCKS<A>) activation_kernel(const __grid_constant__ Pass pass) {
  const Square square(pass.tiling);
  if (!pass.grad || pass.activated) emit_activation<A, GATED>(pass, square);
  if (pass.grad) emit_gradients<A, GATED>(pass, square);
}

void run(const Context& context, Type type, const Pass& pass) {
  const bool whole = whole_packs(pass.x.values, pass.saved[0].data, pass.grad) && whole_packs_in(pass.activated) &&
                     whole_packs_in(pass.x_grad[0]) && pass.tiling.columns % PACK == 0;
  for_access(type, whole, [&](auto access) {
    using A = decltype(access);
    const auto kernel = pass.kind == Activation::swiglu ? activation_kernel<A, true> : activation_kernel<A, false>;
    launch(context, kernel, pass.tiling.blocks(), THREADS, pass);
  });
}

}  // namespace

void activation_forward(const Context& context, Tensor x, Activation kind, Sink sink, Fp8Tensor saved) {
  const bool gated = kind == Activation::swiglu;
  const Index width = gated ? x.columns / 2 : x.columns;
  const Fp8Tensor saved_up = gated ? saved.from(0, width) : Fp8Tensor{};
  run(context, x.type, {{x.rows, width}, kind, {x, {}}, {saved, saved_up}, sink, {}, {}});
}

void activation_backward(const Context& context, Tensor grad, Input x, Activation kind, Sink sink, Sink activated) {
  const Sink up_sink = kind == Activation::swiglu ? sink.from(grad.columns) : Sink{};
  run(context, grad.type, {{grad.rows, grad.columns}, kind, x, {}, activated, grad, {sink, up_sink}});
}

}  // namespace megafp8::gpu
