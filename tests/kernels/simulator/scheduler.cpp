// The simulated GPU: a fiber for each CUDA thread, one block at a time, and the few runtime calls that the kernels make.
//
// Each warp runs as far as it can before the next starts, so a missing barrier gives wrong numbers in one of the two
// orders. Not simulated: races between blocks, streams and speed.
#include <ucontext.h>

#include <algorithm>
#include <memory>

#include "simulator.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

EXPORTED int reversed_order = 0, multiprocessor_count = 132, launch_count = 0;
// The thread's context is that of this device, or none for -1. The second has a bit for each device that has one.
EXPORTED int current_context = -1, opened_contexts = 0;

namespace simulator {
namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 256 << 10;

enum class State { fresh, at_warp, at_block, done };
using Place = void* [5];  // For jumps that, unlike swapcontext, make no system call.

struct Fiber {
  std::unique_ptr<char[]> stack;
  Place start, paused;
  State state;
  unsigned meetings;
  uint32_t offers[2];  // In turn, since a lane may reach the next shuffle before its neighbour has read this one.
};

Fiber fibers[MAX_THREADS], *current;
Place scheduler;
const std::function<void()>* kernel;
const char* failure = "";

// Callers must not look inside these, or they would keep values in registers that another fiber overwrites.
[[gnu::noipa]] void jump(Place place) { __builtin_longjmp(place, 1); }

[[gnu::noipa]] void switch_to(Place target, Place saved) {
  if (!__builtin_setjmp(saved)) jump(target);
}

void fiber_main() {
  if (__builtin_setjmp(current->start)) {
    (*kernel)();
    current->state = State::done;
  }
  jump(scheduler);
}

[[gnu::noipa]] void create(Fiber& fiber) {
  fiber.stack.reset(new char[STACK_BYTES]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  current = &fiber;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void pause(State state) {
  current->state = state;
  switch_to(scheduler, current->paused);
}

unsigned ordered(unsigned index, unsigned count) { return reversed_order ? count - 1 - index : index; }

bool together(const Fiber* first, unsigned count) {
  return std::all_of(first, first + count, [&](const Fiber& fiber) { return fiber.state == first->state; });
}

bool run_warp(unsigned first) {
  do {
    for (unsigned lane = 0; lane < WARP; ++lane) {
      const unsigned index = first + ordered(lane, WARP);
      current = &fibers[index];
      threadIdx = {index % blockDim.x, index / blockDim.x, 0};
      switch_to(current->state == State::fresh ? current->start : current->paused, scheduler);
    }
    if (!together(fibers + first, WARP)) return false;
  } while (fibers[first].state == State::at_warp);
  return true;
}

bool run_block(unsigned threads) {
  for (unsigned index = 0; index < threads; ++index) {
    if (!fibers[index].stack) create(fibers[index]);
    fibers[index].state = State::fresh, fibers[index].meetings = 0;
  }
  while (fibers[0].state != State::done) {
    for (unsigned warp = 0; warp < threads / WARP; ++warp)
      if (!run_warp(ordered(warp, threads / WARP) * WARP)) return false;
    if (!together(fibers, threads)) return false;
  }
  return true;
}

cudaError_t failed(const char* reason) {
  failure = reason;
  return cudaErrorLaunchFailure;
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  gridDim = config.gridDim, blockDim = config.blockDim, kernel = &thread, ++launch_count;
  const unsigned threads = blockDim.x * blockDim.y;
  if (!gridDim.x || !threads || threads > MAX_THREADS || threads % WARP) return failed("a launch has a bad shape");
  for (unsigned block = 0; block < gridDim.x; ++block) {
    blockIdx = {ordered(block, gridDim.x), 0, 0};
    if (!run_block(threads)) return failed("some threads missed a barrier or a shuffle");
  }
  return cudaSuccess;
}

void meet_block() { pause(State::at_block); }

uint32_t meet_warp(uint32_t offered, int distance) {
  const unsigned turn = current->meetings++ % 2;
  current->offers[turn] = offered;
  pause(State::at_warp);
  return fibers[(current - fibers) ^ distance].offers[turn];
}

void* library_function(const char* name) {
  int (*get)(void**) = [](void** context) { return *context = reinterpret_cast<void*>(current_context + 1L), 0; };
  int (*set)(void*) = [](void* context) { return current_context = reinterpret_cast<long>(context) - 1, 0; };
  if (!strcmp(name, "cuCtxGetCurrent")) return reinterpret_cast<void*>(get);
  if (!strcmp(name, "cuCtxSetCurrent")) return reinterpret_cast<void*>(set);
  return cublaslt_function(name);
}

}  // namespace simulator

const char* cudaGetErrorString(cudaError_t) { return simulator::failure; }
cudaError_t cudaSetDevice(int device) { return opened_contexts |= 1 << (current_context = device), cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = std::max(current_context, 0), cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = multiprocessor_count, cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return memcpy(target, source, bytes), cudaSuccess;
}
