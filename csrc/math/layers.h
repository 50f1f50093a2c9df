// The activations, the norms' gradient, RoPE and the loss, for one element.
#pragma once

#include <type_traits>

#include "numbers.h"

namespace megafp8::BACKEND {

struct Curve {
  Real value, slope;
};

INLINE Real sigmoid(Real x) { return quick_reciprocal(1.0f + exponential(-x)); }

INLINE Curve gelu(Real x) {
  // Abramowitz and Stegun's 7.1.26 gives the normal tail within 1e-7, from the exponential that the slope needs too.
  const Real t = quick_reciprocal(fused(absolute(x), real(0.3275911f * 0.70710678f), real(1)));
  const Real bell = power_of_two(x * x * (-0.5f * LOG2_E));
  const Real tail =
      0.5f * t * bell * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Real below = x < 0.0f ? tail : 1.0f - tail;
  return {x * below, fused(x * 0.39894228f, bell, below)};
}

// For SwiGLU this is the curve of the gate.
template <Activation kind>
INLINE Curve activated(Real x) {
  if constexpr (kind == Activation::gelu) {
    return gelu(x);
  } else if constexpr (kind == Activation::gelu_tanh) {
    constexpr float linear = 1.59576912f, cubic = linear * 0.044715f;  // (1 + tanh(u)) / 2 is sigmoid(2u).
    const Real gate = sigmoid(x * polynomial(x * x, linear, cubic));
    return {x * gate, fused(x * gate * (1.0f - gate), polynomial(x * x, linear, 3 * cubic), gate)};
  } else if constexpr (kind == Activation::squared_relu) {
    const Real positive = at_least(x, real(0));
    return {positive * positive, 2.0f * positive};
  } else {
    const Real gate = sigmoid(x);
    return {x * gate, gate * fused(x, 1.0f - gate, real(1))};
  }
}

// Call `function` with the kind as a constant.
template <class Function>
void for_activation(Activation kind, Function function) {
  switch (kind) {
    case Activation::gelu: return function(std::integral_constant<Activation, Activation::gelu>());
    case Activation::gelu_tanh: return function(std::integral_constant<Activation, Activation::gelu_tanh>());
    case Activation::squared_relu: return function(std::integral_constant<Activation, Activation::squared_relu>());
    case Activation::swiglu: return function(std::integral_constant<Activation, Activation::swiglu>());
  }
}

// One row of a norm. RMSNorm leaves both means at zero.
struct NormRow {
  float mean = 0, inverse_deviation = 0;
  float mean_scaled = 0, mean_aligned = 0;  // Of the gradient times the gain, and of that times the unit row.

  INLINE void set_deviation(float mean_square, float eps) { inverse_deviation = 1.0f / sqrtf(mean_square + eps); }
  INLINE Real unit(Real x) const { return (x - mean) * inverse_deviation; }
  INLINE Real gradient(Real unit, Real scaled) const {
    return (fused(unit, real(-mean_aligned), scaled) - mean_scaled) * inverse_deviation;
  }
};

INLINE void turn(Real& first, Real& second, Real cos, Real sin) {
  const Real turned = first * cos - second * sin;
  second = second * cos + first * sin;
  first = turned;
}

struct LossRow {
  float maximum, inverse_sum, weight;

  INLINE Real gradient(Real logit, Real one_hot) const {
    return fused(exponential(logit - maximum), real(inverse_sum), -one_hot) * weight;
  }
};

}  // namespace megafp8::BACKEND
