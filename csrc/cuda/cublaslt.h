// The few declarations of cuBLASLt that the FP8 GEMM needs, so that the build does without its half-gigabyte package.
//
// A test holds them to NVIDIA's header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cublaslt {

enum DataType : int32_t { R_32F = 0, R_16F = 2, R_16BF = 14, R_8F_E4M3 = 28, R_8F_E5M2 = 29 };
enum ScaleMode : int32_t { SCALAR_32F = 0, VEC128_32F = 4, BLK128x128_32F = 5 };
enum Attribute : int32_t {
  TRANSA = 3,
  EPILOGUE = 7,
  BIAS_POINTER = 8,
  A_SCALE_POINTER = 17,
  B_SCALE_POINTER = 18,
  FAST_ACCUM = 25,
  BIAS_DATA_TYPE = 26,
  A_SCALE_MODE = 31,
  B_SCALE_MODE = 32,
};
enum Preference : int32_t {
  MAX_WORKSPACE_BYTES = 1,
  REDUCTION_SCHEME_MASK = 3,
  MIN_ALIGNMENT_A_BYTES = 5,
  MIN_ALIGNMENT_B_BYTES = 6,
  MIN_ALIGNMENT_C_BYTES = 7,
  MIN_ALIGNMENT_D_BYTES = 8,
};
constexpr int32_t COMPUTE_32F = 68, OP_T = 1, STATUS_NOT_SUPPORTED = 15;
constexpr uint32_t EPILOGUE_BIAS = 4, REDUCTION_SCHEME_COMPUTE_TYPE = 2, ANY_REDUCTION_SCHEME = 7;

using Status = int32_t;  // Zero is success.
using Opaque = void*;

struct HeuristicResult {
  uint64_t algo[8];
  size_t workspace_bytes;
  Status state;
  float waves;
  int reserved[4];
};

// Each is named `cublasLt` and then this.
#define CUBLASLT_FUNCTIONS(X)                                                                                      \
  X(Create, Opaque* handle)                                                                                        \
  X(MatmulDescCreate, Opaque* operation, int32_t compute_type, DataType scale_type)                                \
  X(MatmulDescDestroy, Opaque operation)                                                                           \
  X(MatmulDescSetAttribute, Opaque operation, Attribute attribute, const void* value, size_t bytes)                \
  X(MatrixLayoutCreate, Opaque* layout, DataType type, uint64_t rows, uint64_t columns, int64_t leading)           \
  X(MatrixLayoutDestroy, Opaque layout)                                                                            \
  X(MatmulPreferenceCreate, Opaque* preference)                                                                    \
  X(MatmulPreferenceSetAttribute, Opaque preference, Preference attribute, const void* value, size_t bytes)        \
  X(MatmulPreferenceDestroy, Opaque preference)                                                                    \
  X(MatmulAlgoGetHeuristic, Opaque handle, Opaque operation, Opaque a, Opaque b, Opaque c, Opaque d,               \
    Opaque preference, int wanted, HeuristicResult* results, int* found)                                           \
  X(Matmul, Opaque handle, Opaque operation, const void* alpha, const void* a, Opaque a_layout, const void* b,     \
    Opaque b_layout, const void* beta, const void* c, Opaque c_layout, void* d, Opaque d_layout, const void* algo, \
    void* workspace, size_t workspace_bytes, void* stream)

}  // namespace cublaslt
