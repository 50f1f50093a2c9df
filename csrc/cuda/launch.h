// The host's side of a kernel: its device, its stream, its variant and its errors.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "packs.h"

namespace megafp8::gpu {

inline void require_success(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// The driver's own calls for a thread's current context. The runtime has loaded the driver by the time they are needed.
struct Driver {
  int (*get_context)(void**);
  int (*set_context)(void*);

  static const Driver& loaded() {
    static const Driver driver = [] {
      void* library = dlopen("libcuda.so.1", RTLD_LAZY);
      const Driver found{reinterpret_cast<decltype(get_context)>(dlsym(library, "cuCtxGetCurrent")),
                         reinterpret_cast<decltype(set_context)>(dlsym(library, "cuCtxSetCurrent"))};
      if (!library || !found.get_context || !found.set_context) throw std::runtime_error("CUDA: libcuda was not found");
      return found;
    }();
    return driver;
  }
};

// Makes a device current for a while. It restores the thread's context and not its device number, since
// `cudaSetDevice` would open a context on a card that the thread never used, and take memory there.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    int current;
    require_success(cudaGetDevice(&current));
    if (Driver::loaded().get_context(&before)) before = nullptr;
    changed = !before || current != device;
    if (changed) require_success(cudaSetDevice(device));
  }
  ~OnDevice() {
    if (changed) Driver::loaded().set_context(before);
  }

 private:
  void* before;
  bool changed;
};

// There is always a block, even for an empty tensor, since a cast of one still writes its scale.
template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Index blocks, dim3 threads, Arguments... arguments) {
  if (blocks > INT32_MAX) throw std::runtime_error("CUDA: a tensor needs more blocks than a grid has");
  const OnDevice guard(context.device);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(greater<Index>(blocks, 1)));
  config.blockDim = threads;
  config.stream = static_cast<cudaStream_t>(context.stream);
  require_success(cudaLaunchKernelEx(&config, kernel, arguments...));
}

inline int multiprocessors(const Context& context) {
  int count;
  require_success(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, context.device));
  return count;
}

// Whether every pack of these tensors is full and aligned. Absent tensors pass.
template <class... Tensors>
bool whole_packs(const Tensors&... tensors) {
  const auto whole = [](const Tensor& x) {
    const uintptr_t alignment = x.column_bytes == 1 ? PACK : 16;
    return x.columns % PACK == 0 && (reinterpret_cast<uintptr_t>(x.data) | x.row_bytes) % alignment == 0;
  };
  return (whole(tensors) && ...);
}

// Call `function` with an `Access` for the type.
template <class Function>
void for_access(Type type, bool whole, Function function) {
  if (type == Type::bf16) whole ? function(Access<Type::bf16, true>()) : function(Access<Type::bf16, false>());
  else if (type == Type::f16) whole ? function(Access<Type::f16, true>()) : function(Access<Type::f16, false>());
  else whole ? function(Access<Type::f32, true>()) : function(Access<Type::f32, false>());
}

}  // namespace megafp8::gpu
