// Random bits as a pure function of (key, row, column), and the roundings that use them.
#pragma once

#include "numbers.h"

namespace megafp8::BACKEND {

class RandomRow {
 public:
  INLINE RandomRow(uint64_t key, uint64_t row) {
    stream = row * 0x9E3779B97F4A7C15 + key;
    stream = (stream ^ (stream >> 30)) * 0xBF58476D1CE4E5B9;
    stream = (stream ^ (stream >> 27)) * 0x94D049BB133111EB;
    stream ^= stream >> 31;
  }

  INLINE Bits at(Bits column) const { return mixed(mixed(column ^ uint32_t(stream)) + uint32_t(stream >> 32)); }

  // A rounding needs only 16 random bits, so two neighbouring columns share one draw. They are the result's top half.
  INLINE Bits for_rounding(Bits pair, Bits second) const {
    const Bits both = at(pair);
    return (second != 0u ? both & 0xFFFF0000u : both << 16) | 0x8000u;
  }
  INLINE Bits for_rounding(Bits column) const { return for_rounding(column >> 1, column & 1u); }

 private:
  INLINE static Bits mixed(Bits x) {
    x = (x ^ (x >> 16)) * 0x7FEB352Du;
    x = (x ^ (x >> 15)) * 0x846CA68Bu;
    return x ^ (x >> 16);
  }

  uint64_t stream;
};

INLINE Real uniform(Bits random) { return to_real(Int(random >> 8)) * 0x1p-24f; }

// The result is a BF16 value, so storing it as one rounds no further.
INLINE Real rounded_stochastically(Real x, Bits random) {
  return magnitude(x) < INFINITE_BITS ? as_real((as_bits(x) + (random >> 16)) & 0xFFFF0000u) : x;
}

struct Dropout {
  uint32_t threshold;
  float boost;

  explicit Dropout(double rate) : threshold(uint32_t(rate * 0x1p32)), boost(1.0f / float(1 - rate)) {}

  // A product, not a choice, so that a dropped NaN stays NaN.
  INLINE Real applied(Real x, Bits random) const { return x * (random >= threshold ? real(boost) : real(0)); }
};

}  // namespace megafp8::BACKEND
