// A stand-in for cuBLASLt, written from its manual: column-major matrices, and Hopper's rules for FP8.
//
// It knows nothing of our tensors, so a wrong operand order, leading dimension or scale layout gives wrong numbers.
#include <map>
#include <string>
#include <vector>

#include "../../../csrc/cuda/cublaslt.h"
#include "simulator.h"

using namespace cublaslt;

EXPORTED int heuristic_count = 0, fast_count = 0;
EXPORTED int offered_bytes = 0, allowed_schemes = 0;  // To the latest heuristic.
EXPORTED int refused_depth = 0;                       // It finds no algorithm for a product with this K.
EXPORTED int descriptor_count = 0;                    // Of products and matrices, made and not yet destroyed.
EXPORTED int skips_arithmetic = 0;

// The sizes that this stand-in insists on. A test asks the real library whether they are right.
extern "C" EXPORTED size_t attribute_bytes(int attribute) {
  if (attribute == FAST_ACCUM) return 1;
  return attribute == BIAS_POINTER || attribute == A_SCALE_POINTER || attribute == B_SCALE_POINTER ? 8 : 4;
}
extern "C" EXPORTED size_t preference_bytes(int attribute) { return attribute == MAX_WORKSPACE_BYTES ? 8 : 4; }

namespace {

constexpr Status INVALID_VALUE = 7, NOT_SUPPORTED = 15;
using Settings = std::map<int, uint64_t>;

struct Layout {
  DataType type;
  int64_t rows, columns, leading;

  float get(const void* data, int64_t row, int64_t column) const {
    const int64_t at = row + column * leading;
    switch (type) {
      case R_8F_E4M3: return float(static_cast<const __nv_fp8_e4m3*>(data)[at]);
      case R_8F_E5M2: return float(static_cast<const __nv_fp8_e5m2*>(data)[at]);
      case R_16BF: return static_cast<const __nv_bfloat16*>(data)[at];
      case R_16F: return static_cast<const __half*>(data)[at];
      default: return static_cast<const float*>(data)[at];
    }
  }

  void set(void* data, int64_t row, int64_t column, float value) const {
    const int64_t at = row + column * leading;
    if (type == R_16BF) static_cast<__nv_bfloat16*>(data)[at] = value;
    else if (type == R_16F) static_cast<__half*>(data)[at] = value;
    else static_cast<float*>(data)[at] = value;
  }

  // An operand, which is K by M or K by N, with its scales applied.
  std::vector<double> scaled(const void* data, uint64_t mode, uint64_t scales) const {
    const int64_t padded_blocks = (rows + 511) / 512 * 4;
    std::vector<double> values;
    for (int64_t outer = 0; outer < columns; ++outer) {
      for (int64_t k = 0; k < rows; ++k) {
        const int64_t at = mode == SCALAR_32F   ? 0
                           : mode == VEC128_32F ? k / 128 * columns + outer
                                                : outer / 128 * padded_blocks + k / 128;
        values.push_back(double(get(data, k, outer)) * reinterpret_cast<const float*>(scales)[at]);
      }
    }
    return values;
  }
};

Settings& settings(Opaque object) { return *static_cast<Settings*>(object); }
const Layout& layout(Opaque object) { return *static_cast<Layout*>(object); }
bool aligned(const void* address, uint64_t bytes) { return reinterpret_cast<uintptr_t>(address) % bytes == 0; }

Status set(Opaque object, int attribute, const void* value, size_t bytes, size_t wanted) {
  if (bytes != wanted) return INVALID_VALUE;
  return memcpy(&(settings(object)[attribute] = 0), value, bytes), 0;
}

bool supported(Settings& given, const Layout& a, const Layout& b, const Layout& d) {
  const uint64_t mode_a = given[A_SCALE_MODE], mode_b = given[B_SCALE_MODE];
  const bool shapes = a.rows == b.rows && d.rows == a.columns && d.columns == b.columns;
  const bool leading = a.leading % 16 == 0 && b.leading % 16 == 0 && d.leading % 8 == 0;
  const bool types = a.type >= R_8F_E4M3 && b.type >= R_8F_E4M3 && (a.type == R_8F_E4M3 || b.type == R_8F_E4M3);
  const bool modes = mode_a ? std::min(mode_a, mode_b) == VEC128_32F && !given[FAST_ACCUM] : !mode_b;
  const bool scales =
      given[A_SCALE_POINTER] && given[B_SCALE_POINTER] && (given[A_SCALE_POINTER] | given[B_SCALE_POINTER]) % 16 == 0;
  const bool bias = given[EPILOGUE] != EPILOGUE_BIAS || given[BIAS_DATA_TYPE] == (d.type == R_16F ? R_16F : R_16BF);
  return given[TRANSA] == OP_T && shapes && leading && types && modes && scales && bias;
}

struct Functions {
  static Status Create(Opaque* handle) { return *handle = new char, 0; }
  static Status MatmulPreferenceCreate(Opaque* preference) { return *preference = new Settings, 0; }
  static Status MatmulPreferenceDestroy(Opaque preference) { return delete &settings(preference), 0; }
  static Status MatmulDescDestroy(Opaque operation) { return delete &settings(operation), --descriptor_count, 0; }
  static Status MatrixLayoutDestroy(Opaque made) { return delete &layout(made), --descriptor_count, 0; }

  static Status MatmulDescCreate(Opaque* operation, int32_t compute_type, DataType scale_type) {
    *operation = new Settings, ++descriptor_count;
    return compute_type == COMPUTE_32F && scale_type == R_32F ? 0 : NOT_SUPPORTED;
  }

  static Status MatmulDescSetAttribute(Opaque operation, Attribute attribute, const void* value, size_t bytes) {
    return set(operation, attribute, value, bytes, attribute_bytes(attribute));
  }

  static Status MatmulPreferenceSetAttribute(Opaque preference, Preference attribute, const void* value, size_t bytes) {
    return set(preference, attribute, value, bytes, preference_bytes(attribute));
  }

  static Status MatrixLayoutCreate(Opaque* made, DataType type, uint64_t rows, uint64_t columns, int64_t leading) {
    *made = new Layout{type, int64_t(rows), int64_t(columns), leading}, ++descriptor_count;
    return leading >= int64_t(rows) ? 0 : INVALID_VALUE;
  }

  // The algorithm relies on all the alignment and workspace that it was promised.
  static Status MatmulAlgoGetHeuristic(Opaque, Opaque operation, Opaque a, Opaque b, Opaque, Opaque d,
                                       Opaque preference, int, HeuristicResult* results, int* found) {
    if (!supported(settings(operation), layout(a), layout(b), layout(d))) return NOT_SUPPORTED;
    Settings& promised = settings(preference);
    offered_bytes = promised[MAX_WORKSPACE_BYTES], allowed_schemes = promised[REDUCTION_SCHEME_MASK];
    *results = {{promised[MAX_WORKSPACE_BYTES]}, promised[MAX_WORKSPACE_BYTES], 0, 1, {}};
    for (int matrix = 0; matrix < 4; ++matrix)
      results->algo[1 + matrix] = promised.emplace(MIN_ALIGNMENT_A_BYTES + matrix, 256).first->second;
    return *found = layout(a).rows != refused_depth, ++heuristic_count, 0;
  }

  static Status Matmul(Opaque handle, Opaque operation, const void* alpha, const void* a, Opaque a_layout,
                       const void* b, Opaque b_layout, const void* beta, const void* c, Opaque c_layout, void* d,
                       Opaque d_layout, const void* algo, void* workspace, size_t workspace_bytes, void*) {
    Settings& given = settings(operation);
    const uint64_t* needs = static_cast<const uint64_t*>(algo);
    const Layout &left = layout(a_layout), &right = layout(b_layout), &out = layout(d_layout);
    if (!handle || !supported(given, left, right, out) || workspace_bytes < needs[0] || !aligned(workspace, 256) ||
        !aligned(a, needs[1]) || !aligned(b, needs[2]) || !aligned(c, needs[3]) || !aligned(d, needs[4]))
      return NOT_SUPPORTED;
    memset(static_cast<char*>(workspace) + workspace_bytes - 4096, 0xFF, 4096);
    fast_count += given[FAST_ACCUM];
    if (skips_arithmetic) return 0;
    const auto x = left.scaled(a, given[A_SCALE_MODE], given[A_SCALE_POINTER]);
    const auto y = right.scaled(b, given[B_SCALE_MODE], given[B_SCALE_POINTER]);
    const Layout bias{DataType(given[BIAS_DATA_TYPE]), out.rows, 1, out.rows};
    const void* biases = given[EPILOGUE] == EPILOGUE_BIAS ? reinterpret_cast<void*>(given[BIAS_POINTER]) : nullptr;
    for (int64_t column = 0; column < out.columns; ++column) {
      for (int64_t row = 0; row < out.rows; ++row) {
        double sum = 0;
        for (int64_t k = 0; k < left.rows; ++k) sum += x[row * left.rows + k] * y[column * left.rows + k];
        sum *= *static_cast<const float*>(alpha);
        if (const float kept = *static_cast<const float*>(beta)) sum += kept * layout(c_layout).get(c, row, column);
        out.set(d, row, column, biases ? sum + bias.get(biases, row, 0) : sum);
      }
    }
    return 0;
  }
};

}  // namespace

void* simulator::cublaslt_function(const char* name) {
#define FIND(function, ...)                      \
  if (std::string(name) == "cublasLt" #function) \
    return reinterpret_cast<void*>(static_cast<Status (*)(__VA_ARGS__)>(Functions::function));
  CUBLASLT_FUNCTIONS(FIND)
  return nullptr;
}
