// What nvcc gives a kernel, for g++. Included ahead of each shipped .cu file, it makes that file run on the CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <math.h>
#include <string.h>

#include <algorithm>
#include <cstdint>
#include <functional>

#define EXPORTED __attribute__((visibility("default")))  // For the tests, through ctypes.

namespace simulator {

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
void meet_block();
uint32_t meet_warp(uint32_t offered, int distance);  // Returns what the lane `distance` away, by exclusive or, offered.
void* cublaslt_function(const char* name);
void* library_function(const char* name);  // The driver's, or cuBLASLt's.

template <class... Parameters, class... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments... arguments) {
  return run_grid(*config, [&] { kernel(arguments...); });
}

}  // namespace simulator

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ static  // One block runs at a time.
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __CUDA_ARCH__ SIMULATED_ARCH  // After NVIDIA's headers, which must take their host paths.
#define cudaLaunchKernelEx simulator::launch
#define dlopen(name, flags) (static_cast<void>(flags), const_cast<char*>(name))
#define dlsym(library, name) simulator::library_function(name)

inline void __syncthreads() { simulator::meet_block(); }
inline void __syncwarp() { simulator::meet_warp(0, 0); }
inline uint32_t __shfl_xor_sync(uint32_t, uint32_t value, int distance) {
  return simulator::meet_warp(value, distance);
}
inline uint32_t __reduce_max_sync(uint32_t mask, uint32_t value) {
  for (int distance = 16; distance; distance /= 2) value = std::max(value, __shfl_xor_sync(mask, value, distance));
  return value;
}
inline uint32_t __float_as_uint(float x) { return reinterpret_cast<uint32_t&>(x); }
inline float __uint_as_float(uint32_t x) { return reinterpret_cast<float&>(x); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

inline void atomicMax(uint32_t* target, uint32_t value) {
  if (value > *target) *target = value;
}

inline void atomicAdd(int* target, int value) { *target += value; }  // There is none for floats.

// The approximate instructions, made as wrong as the PTX manual allows, so that the start-up check is known to bear it.
namespace megafp8::gpu {

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float error_for(float x) { return __float_as_uint(x) * 0x9E3779B1u >> 31 ? 0x1p-22f : -0x1p-22f; }
inline float power_of_two(float x) { return flushed(exp2f(x) * (x == floorf(x) ? 1 : 1 + error_for(x) / 2)); }
inline float quick_reciprocal(float x) { return flushed(1 / flushed(x) * (x == 1 ? 1 : 1 + error_for(x) / 2)); }
inline float square_root(float x) { return sqrtf(x) * (1 + error_for(x) / 2); }

inline float logarithm_of_two(float x) {
  const float exact = log2f(flushed(x));
  return exact == floorf(exact) ? exact : exact + error_for(x) * fmaxf(1, fabsf(exact));
}

inline void prefetch(const char* address) { static_cast<void>(*static_cast<const volatile char*>(address)); }

}  // namespace megafp8::gpu
