// The operations, as every backend declares them. megafp8/kernels/definitions says what each one computes.
//
// Arguments have passed megafp8/kernels/checks/rules.py, so a kernel trusts their shapes and types.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define EVERYWHERE __host__ __device__ __forceinline__
#else
#define EVERYWHERE inline __attribute__((always_inline))
#endif

namespace megafp8 {

using Index = int64_t;

constexpr int GROUP = 128;  // Values that share a scale.

enum class Type { none, f32, bf16, f16, e4m3, e5m2, u8, i16, i32, i64, f64 };
enum class Activation { gelu, gelu_tanh, squared_relu, swiglu };
enum class Score { softmax, sigmoid, sqrtsoftplus };

// Adjacent elements of one type.
struct Row {
  char* data;
  Type type;

  EVERYWHERE explicit operator bool() const { return type != Type::none; }
};

// A matrix, or a vector as its one row, or Python's None. Only scales may have gaps between their columns.
struct Tensor {
  char* data = nullptr;
  Type type = Type::none;
  Index rows = 0, columns = 0, row_bytes = 0, column_bytes = 0;

  EVERYWHERE explicit operator bool() const { return type != Type::none; }
  EVERYWHERE Row row(Index index = 0) const { return {data + index * row_bytes, type}; }
  template <class T>
  EVERYWHERE T& at(Index row, Index column) const {
    return *reinterpret_cast<T*>(data + row * row_bytes + column * column_bytes);
  }

  // The part that starts at this row and column.
  Tensor from(Index row, Index column) const {
    if (!*this) return {};
    return {&at<char>(row, column), type, rows - row, columns - column, row_bytes, column_bytes};
  }

  // One of the matrices of `height` rows that are stacked in this one.
  EVERYWHERE Tensor matrix(Index index, Index height) const {
    return {row(index * height).data, type, height, columns, row_bytes, column_bytes};
  }
};

struct Fp8Tensor {
  Tensor data, scales;
  int block_rows = 0;

  EVERYWHERE explicit operator bool() const { return bool(data); }

  // The part that starts at this row and column, which is a block's corner.
  Fp8Tensor from(Index row, Index column) const {
    return {data.from(row, column), block_rows ? scales.from(row / block_rows, column / GROUP) : scales, block_rows};
  }
};

// A matrix of floats, or one that was saved as E4M3 `values` with a scale for each group of a row.
struct Input {
  Tensor values, scales;
};

// Where a kernel puts its result. With an `amax` the two casts have one scale, and without one a scale for each group.
struct Sink {
  Tensor out;
  Tensor amax_out;  // Raised to the result's greatest magnitude.
  Tensor amax;      // The magnitude that the casts map to the format's largest value.
  Fp8Tensor cast, transposed;

  EVERYWHERE explicit operator bool() const { return out || amax_out || cast || transposed; }
  EVERYWHERE Type format() const { return cast ? cast.data.type : transposed.data.type; }

  // The sink for the result's columns from this one on.
  Sink from(Index column) const {
    return {out.from(0, column), amax_out, amax, cast.from(0, column), transposed.from(column, 0)};
  }
};

struct Moment {
  Tensor values, scales;
};

struct AdamStep {
  float grad_scale, beta1, beta2, eps, step_size, root_correction, decay;
  float rest1, rest2;  // 1 - beta, formed in double precision.
};

// Tensors are [tokens, heads * head_size]. With the three gradients to fill, `out` is the output's gradient.
struct Attending {
  Tensor starts;
  Index length, head_size, window;
  double dropout;
  uint64_t key;
  Tensor q, k, v, out, q_grad, k_grad, v_grad;
};

// Where a kernel runs. Every call shares the workspace, so calls that use it must share a stream too.
struct Context {
  char* workspace;
  Index workspace_bytes;
  int threads;  // On the CPU.
  int device;   // On a GPU, as is the stream.
  void* stream;
  bool pairs = false;  // On the CPU: multiply BF16 and FP8 operands two at a time, with AVX-512's BF16 instruction.
};

#define MEGAFP8_DENSE_OPERATIONS(X)                                                                             \
  X(amax, Tensor x, Tensor amax_out)                                                                            \
  X(quantize, Tensor x, Tensor amax, Tensor scale, Tensor data, Tensor transposed, Tensor amax_out)             \
  X(transpose, Tensor data, Tensor out)                                                                         \
  X(quantize_blocks, Tensor x, Fp8Tensor out, Fp8Tensor transposed)                                             \
  X(dequantize, Fp8Tensor x, Tensor out)                                                                        \
  X(norm_forward, Input x, Tensor branch, Tensor gain, Tensor bias, float gain_offset, float eps, Sink sink,    \
    Fp8Tensor saved)                                                                                            \
  X(norm_backward, Tensor grad, Input x, Tensor gain, float gain_offset, float eps, Tensor residual_grad,       \
    Tensor x_grad, Tensor gain_grad, Tensor bias_grad, Tensor amax_out)                                         \
  X(activation_forward, Tensor x, Activation kind, Sink sink, Fp8Tensor saved)                                  \
  X(activation_backward, Tensor grad, Input x, Activation kind, Sink sink, Sink activated)                      \
  X(qkv_gradient, Tensor q_grad, Tensor k_grad, Tensor v_grad, Tensor table, int head_size, bool interleaved,   \
    Sink sink)                                                                                                  \
  X(rope, Tensor x, Tensor table, int head_size, bool interleaved)                                              \
  X(dropout, Tensor x, Tensor bias, Tensor residual, double rate, uint64_t key, Tensor token_ids, Tensor out)   \
  X(column_sums, Tensor x, Tensor total)                                                                        \
  X(loss_statistics, Tensor logits, Tensor targets, Tensor statistics)                                          \
  X(loss_gradient, Tensor logits, Tensor targets, Tensor maxima, Tensor sums, Tensor weights)                   \
  X(sum_squares, Tensor x, Tensor total)                                                                        \
  X(sum_shards, Tensor shards, Tensor out)                                                                      \
  X(add_stochastically, Tensor x, Tensor total, uint64_t key)                                                   \
  X(adam, Tensor weights, Tensor extra, Tensor grads, Moment first, Moment second, AdamStep step, uint64_t key, \
    Index offset)

#define MEGAFP8_EXPERT_OPERATIONS(X)                                                                              \
  X(route, Tensor logits, Tensor bias, Score score, bool by_scores, int groups, int kept_groups, bool normalised, \
    float scale, Index first, Index stretch, Tensor chosen, Tensor weights, Tensor loads, Tensor votes)           \
  X(route_backward, Tensor logits, Tensor chosen, Tensor weights_grad, Score score, bool normalised, float scale, \
    Index first, Index stretch, Tensor prices, Tensor factors, Tensor logits_grad, Tensor terms)                  \
  X(sinkhorn, Tensor logits, Tensor bias)                                                                         \
  X(sort_pairs, Tensor chosen, int alignment, Tensor counts, Tensor ends, Tensor places, Tensor pairs)            \
  X(permute, Tensor x, Tensor pairs, int k, Tensor weights, Sink sink)                                            \
  X(gather_rows, Tensor x, Tensor index, Tensor out)                                                              \
  X(combine, Tensor x, Tensor places, Tensor weights, Tensor base, Tensor out)                                    \
  X(combine_backward, Tensor grad, Input x, Tensor places, Tensor weights_grad)                                   \
  X(amax_stacked, Tensor x, Tensor amaxes_out)                                                                    \
  X(quantize_stacked, Tensor x, Tensor amaxes, Fp8Tensor out, Fp8Tensor transposed)                               \
  X(quantize_blocks_stacked, Tensor x, Index count, Fp8Tensor out, Fp8Tensor transposed)                          \
  X(transpose_stacked, Tensor data, Index count, Tensor out)

#define MEGAFP8_OPERATIONS(X) MEGAFP8_DENSE_OPERATIONS(X) MEGAFP8_EXPERT_OPERATIONS(X)

#define MEGAFP8_MEMBER(name, ...) void (*name)(const Context& context, __VA_ARGS__);
#define MEGAFP8_DECLARE(name, ...) void name(const Context& context, __VA_ARGS__);
#define MEGAFP8_LIST(name, ...) name,

// One backend's kernel for each operation.
struct Kernels {
  MEGAFP8_OPERATIONS(MEGAFP8_MEMBER)
  void (*gemm_fp8)(const Context&, Fp8Tensor a, Fp8Tensor b, Tensor out, Tensor bias, bool accumulate,
                   bool fast) = nullptr;
  // Only on the CPU. On a GPU these are PyTorch's and flash-attn's.
  void (*gemm)(const Context&, Tensor a, Tensor b, Tensor out, Tensor bias, bool accumulate) = nullptr;
  void (*attention)(const Context&, Attending call) = nullptr;
};

template <class T>
EVERYWHERE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
EVERYWHERE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

EVERYWHERE constexpr Index pieces(Index size, Index piece) { return (size + piece - 1) / piece; }

// `column_bytes` is not always this, since a tensor with one column may have any stride.
constexpr int bytes_of(Type type) {
  if (type == Type::i64 || type == Type::f64) return 8;
  if (type == Type::f32 || type == Type::i32) return 4;
  return type == Type::bf16 || type == Type::f16 || type == Type::i16 ? 2 : 1;
}

}  // namespace megafp8
