// One GPU thread's primitives: the numbers that csrc/math is written in, and reductions across threads.
#pragma once

#include <cuda_runtime.h>
#include <math.h>
#include <string.h>

#include "../kernels.h"

#define BACKEND gpu
#define INLINE __device__ __forceinline__
// For slow paths. A tile's kernel has them at a hundred places, and inlining those would treble the build's time.
#define CALLED static __device__ __attribute__((noinline))

namespace megafp8::gpu {

MEGAFP8_OPERATIONS(MEGAFP8_DECLARE)

using Real = float;
using Bits = uint32_t;
using Int = int32_t;

constexpr int WARP = 32;
constexpr int PACK = 8;                    // Adjacent elements that a thread takes together: 16 bytes of BF16.
constexpr int GROUP_LANES = GROUP / PACK;  // Threads that hold one group.

INLINE Real real(float x) { return x; }
INLINE Bits bits(uint32_t x) { return x; }
INLINE Real as_real(Bits x) { return __uint_as_float(x); }
INLINE Bits as_bits(Real x) { return __float_as_uint(x); }
INLINE Real to_real(Int x) { return Real(x); }
INLINE Int to_int(Real x) { return Int(x); }
INLINE Real at_most(Real x, Real limit) { return lesser(x, limit); }  // These two keep a NaN in `x`.
INLINE Real at_least(Real x, Real limit) { return greater(x, limit); }
INLINE Real fused(Real a, Real b, Real c) { return fmaf(a, b, c); }
INLINE Real rounded_down(Real x) { return floorf(x); }

#ifdef __CUDACC__  // The tests' simulator has its own.
// Within 2^-22, and free of branches. With `ftz`, subnormal numbers count as zero.
#define APPROXIMATE(name, instruction)         \
  INLINE Real name(Real x) {                   \
    asm(instruction ".f32 %0, %0;" : "+f"(x)); \
    return x;                                  \
  }
APPROXIMATE(power_of_two, "ex2.approx.ftz")
APPROXIMATE(logarithm_of_two, "lg2.approx.ftz")
APPROXIMATE(quick_reciprocal, "rcp.approx.ftz")
APPROXIMATE(square_root, "sqrt.approx")

INLINE void prefetch(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}
#endif

// `part / whole` for 0 <= part <= whole, nearly always to the last bit. A GPU's own division takes a branch, and
// this one shares its reciprocal among the parts of one whole.
INLINE Real fraction(Real part, Real whole) {
  const Real boost = whole < 1 ? 0x1p24f : 0x1p-2f;  // Keeps the divisor and its reciprocal normal.
  const Real inverse = quick_reciprocal(whole * boost), guess = part * boost * inverse;
  return fused(fused(-guess, whole * boost, part * boost), inverse, guess);
}

// Join `value` over each `lanes` adjacent threads, a power of two, and give all of them the result.
// The whole warp must take part: threads without work bring a value that changes nothing.
template <class Value, class Join>
INLINE Value across_lanes(Value value, int lanes, Join join) {
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    if (distance >= lanes) continue;
    Bits words[sizeof(Value) / 4];
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (Bits& word : words) word = __shfl_xor_sync(0xFFFFFFFF, word, distance);
    Value other;
    memcpy(&other, words, sizeof other);
    value = join(value, other);
  }
  return value;
}

// The same over the threads that share a `threadIdx.y`, in a fixed order. The whole block must take part.
// `blockDim.x` is a power of two under a warp, or else whole warps, and beyond one warp `blockDim.y` is 1.
template <class Value, class Join>
INLINE Value across_row(Value value, Join join) {
  __shared__ Value of_warp[WARP];
  value = across_lanes(value, blockDim.x, join);
  if (blockDim.x <= WARP) return value;
  __syncthreads();  // Slower warps may still be reading the last call's values.
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / WARP; ++warp) value = join(value, of_warp[warp]);
  return value;
}

struct Greater {
  INLINE Bits operator()(Bits a, Bits b) const { return greater(a, b); }
};

struct Plus {
  template <class Value>
  INLINE Value operator()(Value a, Value b) const {
    return a + b;
  }
};

INLINE Bits group_maximum(Bits x) { return across_lanes(x, GROUP_LANES, Greater()); }

INLINE Bits warp_maximum(Bits x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xFFFFFFFF, x);
#else
  return across_lanes(x, WARP, Greater());
#endif
}

// The whole block must take part, and every thread gets the result.
INLINE Bits block_maximum(Bits x) {
  __shared__ Bits of_warp[WARP];
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, lane = thread % WARP;
  x = warp_maximum(x);
  __syncthreads();  // Slower warps may still be reading the last call's values.
  if (lane == 0) of_warp[thread / WARP] = x;
  __syncthreads();
  return warp_maximum(lane * WARP < blockDim.x * blockDim.y ? of_warp[lane] : 0);
}

}  // namespace megafp8::gpu

#include "../math/numbers.h"
#include "../math/polynomial.h"
