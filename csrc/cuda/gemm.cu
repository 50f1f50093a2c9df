// The FP8 GEMM on cuBLASLt, and the table of all the GPU's kernels.
//
// cuBLAS is column-major, and takes FP8 only as `transpose(A) * B`. Our row-major `out = a @ b.T` is therefore its
// `D = transpose(A) * B` with A = b and B = a, and the scales change places with their operands.
#include <dlfcn.h>

#include <array>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "cublaslt.h"
#include "launch.h"

namespace megafp8::gpu {
namespace {

using namespace cublaslt;

constexpr Index SCALE_BYTES = 256;  // At the workspace's end, for copies of unaligned scales.
// A dense run has a few dozen shapes. Products that are taken an expert at a time have new ones as the loads change.
constexpr size_t MAX_PLANS = 4096;

void require(Status status, const char* step) {
  if (status)
    throw std::runtime_error("cuBLASLt: " + std::string(step) + " failed with status " + std::to_string(status));
}

struct Library {
#define DECLARE(name, ...) Status (*name)(__VA_ARGS__);
  CUBLASLT_FUNCTIONS(DECLARE)

  Library() {
    void* library = nullptr;
    for (int only_if_loaded : {RTLD_NOLOAD, 0})  // PyTorch's own copy suits the driver, so it comes first.
      for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"})
        if (!library) library = dlopen(name, RTLD_LAZY | only_if_loaded);
    if (!library) throw std::runtime_error("cuBLASLt: libcublasLt.so was not found");
#define LOAD(name, ...)                                                      \
  name = reinterpret_cast<decltype(name)>(dlsym(library, "cublasLt" #name)); \
  if (!name) throw std::runtime_error("cuBLASLt: cublasLt" #name " was not found");
    CUBLASLT_FUNCTIONS(LOAD)
  }

  template <class Value>
  void set(Opaque operation, Attribute attribute, Value value) const {
    require(MatmulDescSetAttribute(operation, attribute, &value, sizeof value), "setting an attribute");
  }

  template <class Value>
  void prefer(Opaque preference, Preference attribute, Value value) const {
    require(MatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value), "setting a preference");
  }
};

DataType data_type(const Tensor& x) {
  switch (x.type) {
    case Type::e4m3: return R_8F_E4M3;
    case Type::e5m2: return R_8F_E5M2;
    case Type::bf16: return R_16BF;
    case Type::f16: return R_16F;
    default: return R_32F;
  }
}

ScaleMode scale_mode(const Fp8Tensor& x) {
  return x.block_rows == GROUP ? BLK128x128_32F : x.block_rows ? VEC128_32F : SCALAR_32F;
}

using Key = std::array<Index, 12>;

// A product in cuBLAS's order of operands.
struct Product {
  Fp8Tensor a, b;
  Tensor d, bias;
  bool fast;

  uint32_t alignment() const {
    uintptr_t addresses = 0;
    for (const char* address : {a.data.data, b.data.data, d.data, bias.data, a.scales.data, b.scales.data})
      addresses |= reinterpret_cast<uintptr_t>(address);
    return addresses % 256 ? 16 : 256;
  }

  // All that a plan depends on.
  Key key(int device) const {
    const Index m = d.rows, n = d.columns, k = a.data.columns;
    const Index a_type = data_type(a.data), b_type = data_type(b.data), d_type = data_type(d);
    return {device, m, n, k, a_type, b_type, d_type, a.block_rows, b.block_rows, bool(bias), fast, alignment()};
  }

  void point(const Library& library, Opaque operation) const {
    library.set(operation, A_SCALE_POINTER, a.scales.data);
    library.set(operation, B_SCALE_POINTER, b.scales.data);
    if (bias) library.set(operation, BIAS_POINTER, bias.data);
  }
};

// Descriptors and an algorithm. They live on the host, so a plan may go while its last product is still queued.
struct Plan {
  Opaque operation, a, b, d;
  HeuristicResult choice;
  std::list<std::unique_ptr<void, Status (*)(Opaque)>> owned;  // Destroys them, also if the constructor throws.

  Plan(const Library& library, Opaque handle, const Product& product, uint64_t workspace_bytes) {
    require(library.MatmulDescCreate(&operation, COMPUTE_32F, R_32F), "describing the product");
    owned.emplace_back(operation, library.MatmulDescDestroy);
    library.set(operation, TRANSA, OP_T);
    library.set(operation, FAST_ACCUM, int8_t(product.fast));
    if (product.a.block_rows) {  // Versions before 12.8 do not know these attributes.
      library.set(operation, A_SCALE_MODE, scale_mode(product.a));
      library.set(operation, B_SCALE_MODE, scale_mode(product.b));
    }
    if (product.bias) {
      library.set(operation, EPILOGUE, EPILOGUE_BIAS);
      library.set(operation, BIAS_DATA_TYPE, data_type(product.bias));
    }
    product.point(library, operation);  // The heuristic looks at the pointers.
    for (auto [layout, x] : {std::pair{&a, product.a.data}, {&b, product.b.data}, {&d, product.d}}) {
      require(library.MatrixLayoutCreate(layout, data_type(x), x.columns, x.rows, x.columns), "describing a matrix");
      owned.emplace_back(*layout, library.MatrixLayoutDestroy);
    }

    Opaque preference;
    require(library.MatmulPreferenceCreate(&preference), "creating a preference");
    library.prefer(preference, MAX_WORKSPACE_BYTES, workspace_bytes);
    // The parts of a split sum must stay in FP32. In an FP32 output they do, so there every scheme is allowed.
    const bool wide = product.d.type == Type::f32;
    library.prefer(preference, REDUCTION_SCHEME_MASK, wide ? ANY_REDUCTION_SCHEME : REDUCTION_SCHEME_COMPUTE_TYPE);
    for (Preference matrix :
         {MIN_ALIGNMENT_A_BYTES, MIN_ALIGNMENT_B_BYTES, MIN_ALIGNMENT_C_BYTES, MIN_ALIGNMENT_D_BYTES})
      library.prefer(preference, matrix, product.alignment());
    int found = 0;
    const Status status = library.MatmulAlgoGetHeuristic(handle, operation, a, b, d, d, preference, 1, &choice, &found);
    library.MatmulPreferenceDestroy(preference);
    // Python sees this as a ValueError, and gives the product to the next kernel. Nothing has been written yet.
    if (status == STATUS_NOT_SUPPORTED || (!status && !found))
      throw std::domain_error("cuBLASLt: no algorithm suits this product");
    require(status, "choosing an algorithm");
  }
};

// The plans that were used last.
class Plans {
 public:
  // One that is not there yet is made from the `arguments`.
  template <class... Arguments>
  const Plan& get(const Key& key, const Arguments&... arguments) {
    if (const auto found = by_key.find(key); found != by_key.end()) {
      latest_first.splice(latest_first.begin(), latest_first, found->second);
    } else {
      latest_first.emplace_front(key, Plan(arguments...));
      by_key[key] = latest_first.begin();
    }
    if (latest_first.size() > MAX_PLANS) {
      by_key.erase(latest_first.back().first);
      latest_first.pop_back();
    }
    return latest_first.front().second;
  }

 private:
  using List = std::list<std::pair<Key, Plan>>;
  List latest_first;
  std::map<Key, List::iterator> by_key;
};

// Block scales must be aligned. A single one is given the same care, since it may be any element of a vector.
void align_scale(const Context& context, Fp8Tensor& x, char* room) {
  if (reinterpret_cast<uintptr_t>(x.scales.data) % 16 == 0) return;
  require_success(
      cudaMemcpyAsync(room, x.scales.data, 4, cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(context.stream)));
  x.scales.data = room;
}

void gemm_fp8(const Context& context, Fp8Tensor a, Fp8Tensor b, Tensor out, Tensor bias, bool accumulate, bool fast) {
  if (!out.rows || !out.columns) return;
  static const Library library;
  static std::map<int, Opaque> handles;
  static Plans& plans = *new Plans;  // Never destroyed, since at exit the library may go first.
  static std::mutex mutex;           // Python's lock is not held, and a call writes pointers into its plan.
  const std::lock_guard lock(mutex);
  const OnDevice guard(context.device);

  Opaque& handle = handles[context.device];
  if (!handle) require(library.Create(&handle), "starting");
  const Index workspace_bytes = context.workspace_bytes - SCALE_BYTES;
  align_scale(context, a, context.workspace + workspace_bytes);
  align_scale(context, b, context.workspace + workspace_bytes + 16);
  const Product product{b, a, out, bias, fast};
  const Plan& plan = plans.get(product.key(context.device), library, handle, product, workspace_bytes);
  product.point(library, plan.operation);
  const float alpha = 1, beta = accumulate;
  require(
      library.Matmul(handle, plan.operation, &alpha, b.data.data, plan.a, a.data.data, plan.b, &beta, out.data, plan.d,
                     out.data, plan.d, plan.choice.algo, context.workspace, workspace_bytes, context.stream),
      "the product");
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const Kernels* megafp8_cuda_kernels() {
  static const Kernels kernels{MEGAFP8_OPERATIONS(MEGAFP8_LIST) gemm_fp8};
  return &kernels;
}

}  // namespace megafp8::gpu
