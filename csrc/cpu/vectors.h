// Vectors of floats, as wide as the instruction set that this copy of the kernels is compiled for.
#pragma once

#include <math.h>
#include <string.h>

#include "../kernels.h"

#define INLINE inline __attribute__((always_inline))

#if WIDTH == 512
#define BACKEND avx512
#define X86(name) _mm512_##name
#elif WIDTH == 256
#define BACKEND avx2
#define X86(name) _mm256_##name
#else
#define BACKEND portable
#endif

#ifdef X86
#include <immintrin.h>
#endif

namespace megafp8::BACKEND {

constexpr int LANES = WIDTH / 32;

typedef float Real __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int32_t Int __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

INLINE Real real(float x) { return x - Real{}; }
INLINE Bits bits(uint32_t x) { return x - Bits{}; }
INLINE Real as_real(Bits x) { return Real(x); }
INLINE Bits as_bits(Real x) { return Bits(x); }
INLINE Real to_real(Int x) { return __builtin_convertvector(x, Real); }
INLINE Int to_int(Real x) { return __builtin_convertvector(x, Int); }
INLINE Real quick_reciprocal(Real x) { return 1.0f / x; }

INLINE Bits lane_numbers() {
  Bits numbers{};
  for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
  return numbers;
}

// `at_most` and `at_least` keep a NaN in `x`.
#ifdef X86
INLINE Real at_most(Real x, Real limit) { return X86(min_ps)(limit, x); }
INLINE Real at_least(Real x, Real limit) { return X86(max_ps)(limit, x); }
INLINE Real fused(Real a, Real b, Real c) { return X86(fmadd_ps)(a, b, c); }
INLINE Real square_root(Real x) { return X86(sqrt_ps)(x); }
INLINE Real rounded_down(Real x) { return X86(floor_ps)(x); }
#else
INLINE Real at_most(Real x, Real limit) { return lesser(x, limit); }
INLINE Real at_least(Real x, Real limit) { return greater(x, limit); }
INLINE Real fused(Real a, Real b, Real c) { return a * b + c; }
INLINE Real square_root(Real x) { return Real{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
INLINE Real rounded_down(Real x) {
  const Real truncated = to_real(to_int(x));
  return truncated > x ? truncated - 1.0f : truncated;
}
#endif

template <int distance, class Vector>
INLINE Vector swapped_lanes(Vector x) {
#ifdef __clang__
  Vector swapped;
  for (int lane = 0; lane < LANES; ++lane) swapped[lane] = x[lane ^ distance];
  return swapped;
#else
  return __builtin_shuffle(x, lane_numbers() ^ distance);
#endif
}

// Join all lanes, and leave the result in each.
template <int distance = LANES / 2, class Vector, class Join>
INLINE Vector across_lanes(Vector x, Join join) {
  if constexpr (distance == 0) return x;
  else return across_lanes<distance / 2>(join(x, swapped_lanes<distance>(x)), join);
}

INLINE Bits group_maximum(Bits x) {
  return across_lanes(x, [](Bits a, Bits b) { return greater(a, b); });
}
INLINE float lane_sum(Real x) {
  return across_lanes(x, [](Real a, Real b) { return a + b; })[0];
}

}  // namespace megafp8::BACKEND

#include "../math/polynomial.h"

namespace megafp8::BACKEND {

// Within 2e-7. A result under 2^-126.5 is zero: subnormal numbers are slow, and nothing here needs one.
INLINE Real power_of_two(Real x) {
  constexpr float rounder = 0x1.8p23f + 127;  // Adding it leaves the nearest integer's exponent in the low bits.
  x = at_most(at_least(x, real(-127)), real(128));
  const Real shifted = x + rounder, fraction = x - (shifted - rounder);
  return as_real(as_bits(shifted) << 23) *
         polynomial(fraction, 1.0f, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151265f, 0.00132647271f);
}

// Within 3e-7, for `x` that is finite or NaN, and not negative. Zero gives -127.
INLINE Real logarithm_of_two(Real x) {
  const Int exponent = Int(as_bits(x) - 0x3F3504F3u) >> 23;  // Leaves a mantissa between sqrt(1/2) and sqrt(2).
  const Real excess = as_real(as_bits(x) - (Bits(exponent) << 23)) - 1.0f;
  const Real slope = polynomial(excess, 1.44269496f, -0.721352788f, 0.480923242f, -0.360239639f, 0.287098704f,
                                -0.248876876f, 0.234042338f, -0.145811612f);
  return x == x ? fused(excess, slope, to_real(exponent)) : x;
}

}  // namespace megafp8::BACKEND
