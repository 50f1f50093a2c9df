// Floats seen as bits, and the scale of a cast to FP8.
//
// The headers of this folder are compiled into every backend's namespace, after its own primitives. `Real`, `Bits` and
// `Int` are one number on a GPU and a vector on the CPU, where `?:` chooses lane by lane. Compilers are told not to
// fuse a product with a sum, so a formula rounds as it is written, and as its definition does.
#pragma once

namespace megafp8::BACKEND {

constexpr float TINY = 0x1p-126f, INFINITE = __builtin_huge_valf(), LOG2_E = 1.44269504f;
constexpr uint32_t SIGN = 0x80000000, INFINITE_BITS = 0x7F800000, NAN_BITS = 0x7FC00000;

// As integers, magnitudes keep their order and NaN is the greatest. A float maximum would drop it.
INLINE Bits magnitude(Real x) { return as_bits(x) & ~SIGN; }
INLINE Real absolute(Real x) { return as_real(magnitude(x)); }
INLINE Real with_sign_of(Real sign, Real positive) { return as_real(as_bits(positive) | (as_bits(sign) & SIGN)); }
INLINE Real clamped(Real x, float low, float high) { return at_most(at_least(x, real(low)), real(high)); }
INLINE Real exponential(Real x) { return power_of_two(x * LOG2_E); }

INLINE float largest_in(Type format) { return format == Type::e4m3 ? 448.0f : 57344.0f; }

INLINE Real multiplier_for(Real amax, Type format) {
  const Real ratio = amax > 0.0f ? at_most(largest_in(format) / amax, real(0x1p126f)) : real(1);
  return magnitude(amax) < INFINITE_BITS ? ratio : as_real(bits(NAN_BITS));
}

// Round to a float format with `E` exponent and `M` mantissa bits, saturating at `limit`.
template <int E, int M>
INLINE Bits narrowed(Real x, float limit) {
  constexpr uint32_t least_exponent = (129u - (1u << (E - 1))) << 23;
  const Real size = at_most(absolute(x), real(limit));
  const Bits exponent = greater(as_bits(size) & INFINITE_BITS, bits(least_exponent));
  // Adding this power of two rounds to nearest even, and leaves the significand in the sum's low bits.
  const Bits rounder = exponent + ((23u - M) << 23);
  const Bits code = as_bits(size + as_real(rounder)) - rounder + ((exponent - least_exponent) >> (23 - M));
  return (x == x ? code : bits((1u << (E + M)) - 1)) | ((as_bits(x) & SIGN) >> (31 - E - M));
}

INLINE Bits fp8_code(Real x, Type format) {
  return format == Type::e4m3 ? narrowed<4, 3>(x, 448) : narrowed<5, 2>(x, 57344);
}

// An E5M2 byte is the upper half of an FP16. This gives the FP16 that is 1/256 of an E4M3 byte in that place.
template <class Halves>
INLINE Halves e4m3_as_half(Halves upper) {
  const Halves size = (upper & 0x7F00) >> 1;
  return (upper & 0x8000) | size | ((size + 0x80) & 0x4000);  // Only NaN carries into the vacant bit.
}

}  // namespace megafp8::BACKEND
