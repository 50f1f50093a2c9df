// The CPU kernels for one instruction set. The build compiles this file once for each, with WIDTH its vectors' bits.
#include "attention.h"
#include "casts.h"
#include "dispatch.h"
#include "gemm.h"
#include "optimizer.h"
#include "pointwise.h"
#include "prologues.h"
#include "routing.h"
#include "stacked.h"

namespace megafp8::BACKEND {

extern const Kernels KERNELS{MEGAFP8_OPERATIONS(MEGAFP8_LIST) gemm_fp8, gemm, attention};

}  // namespace megafp8::BACKEND
