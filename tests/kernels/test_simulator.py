"""The shipped CUDA kernels on the CPU: training a model, and under the sanitizers."""

import os
import sys
from unittest.mock import patch

import pytest
import torch

from megafp8.kernels import Kernels
from megafp8.kernels.arguments import signature, tensors_in
from megafp8.kernels.checks.comparison import mismatch
from megafp8.kernels.table import definition_of
from tests.engines import trajectory
from tests.kernels import cards, test_casts, toolchain
from tests.kernels.harness import CPU, OPERATIONS, backend_named, problems, table_of
from tests.runs import GPT, LLAMA, relative_error

SMALL_STATE = "--use-distributed-optimizer --use-precision-aware-optimizer --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8"
SMALL_STATE += " --main-grads-dtype bf16"
EXPERTS = f"{LLAMA} --num-experts 4 --moe-ffn-hidden-size 32 --moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 0.001"
TILED = "quantize", "transpose", "norm_f", "activation", "qkv", "permute", "amax_stacked"


def train_on_the_simulator(*flags, steps=3):
    """Also holds the run's own calls to their definitions, the first of each shape. Returns what was called, too."""
    backend, seen = backend_named("simulated"), set()

    def watched(offer):
        def kernel(*arguments):
            call = (offer.operation, offer.source, signature(tuple(tensors_in(arguments))))
            if call not in seen:
                seen.add(call)
                assert mismatch(offer.kernel, definition_of(offer.operation), arguments, CPU, offer.error) == "", call
            offer.kernel(*arguments)

        return offer._replace(kernel=kernel)

    kernels = table_of(backend._replace(offers=[watched(offer) for offer in backend.offers]))
    with patch.object(Kernels, "select", return_value=kernels):
        return trajectory(*flags, steps=steps), {source for _, source, _ in seen}


@pytest.mark.slow
def test_the_start_up_check_passes_on_a_simulated_h100():
    with cards.card():
        kernels = Kernels.checked(backend_named("simulated"), True, lambda value: [value])
    assert [each for each in kernels.checks if each.problem] == []


@pytest.mark.parametrize("model", [f"{GPT} --hidden-dropout 0.1", LLAMA, EXPERTS], ids=["gpt", "llama", "experts"])
def test_an_fp32_model_trains_as_on_the_definitions(model, corpus):
    (ours, sources), theirs = train_on_the_simulator(model, corpus), trajectory(model, corpus, "--kernels reference")
    assert sources == {"native", "torch.mm"}
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-5)
    assert relative_error(ours.gradients, theirs.gradients) < 1e-5
    assert relative_error(ours.weights, theirs.weights) < 1e-3  # Adam magnifies the noise in a gradient of zero.


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        f"{LLAMA} {SMALL_STATE} --ffn-hidden-size 128 --fp8-weight-cache",  # Whole groups, which SwiGLU saves itself.
        f"{GPT} --fp8-recipe delayed",
        f"{LLAMA} --fp8-recipe blockwise",
        f"{EXPERTS} --fp8-weight-cache",
    ],
    ids=["tensorwise", "delayed", "blockwise", "experts"],
)
def test_an_fp8_model_trains_as_on_the_definitions(flags, corpus):
    """A rounding that tips the other way moves a code by an eighth. FP8's own error in these gradients is 0.1."""
    flags = flags, corpus, "--bf16 --fp8-format hybrid --train-iters 8"
    ours, sources = train_on_the_simulator(*flags, steps=8)
    assert sources == {"native", "torch.mm", "cuBLASLt"}
    theirs = trajectory(*flags, "--kernels reference", steps=8)
    assert relative_error(ours.gradients, theirs.gradients) < 0.02
    assert ours.losses == pytest.approx(theirs.losses, rel=0.01)
    assert ours.losses[-1] < ours.losses[0] - 0.2


PLANTED = """
#include "%s/csrc/cuda/launch.h"
using namespace megafp8;

__global__ void kernel(int fault, int* out) {
  __shared__ int staged[64];
  staged[threadIdx.x] = fault + 1;
  if (fault == 0 || (fault == 2 && threadIdx.x < 32)) __syncthreads();
  if (fault == 3 && threadIdx.x %% 2) __shfl_xor_sync(~0u, 0, 1);
  if (threadIdx.x == 0) *out = staged[63];  // Only the first order shows that a barrier is missing here.
}

int main() {
  for (int fault = 0, out; fault < 4; ++fault) {
    try {
      gpu::launch(Context{}, kernel, 1, 64, fault, &out);
      puts(out == fault + 1 ? "right" : "wrong");
    } catch (const std::runtime_error&) {
      puts("refused");
    }
  }
}
"""


def test_the_simulator_notices_missing_and_divergent_barriers(tmp_path):
    (tmp_path / "planted.cu").write_text(PLANTED % toolchain.ROOT)
    program = toolchain.linked([tmp_path / "planted.cu"], toolchain.PLAIN)
    assert toolchain.run(program).split() == ["right", "wrong", "refused", "refused"]


ON_ANOTHER_CARD = """
#include "%s/csrc/cuda/launch.h"
using namespace megafp8;
extern int current_context, opened_contexts;

__global__ void kernel(int* out) { *out = current_context; }

int main() {
  for (int before : {-1, 1, 2}) {
    current_context = before, opened_contexts = 0;
    int during;
    gpu::launch(Context{nullptr, 0, 1, 1}, kernel, 1, 32, &during);
    printf("%%d,%%d,%%d\\n", during, current_context, opened_contexts & ~2);
  }
}
"""


def test_a_launch_on_one_card_opens_no_other_and_leaves_the_threads_context_as_it_was(tmp_path):
    (tmp_path / "guard.cu").write_text(ON_ANOTHER_CARD % toolchain.ROOT)
    program = toolchain.linked([tmp_path / "guard.cu"], toolchain.PLAIN)
    assert toolchain.run(program).split() == ["1,-1,0", "1,1,0", "1,2,0"]


@pytest.mark.slow
def test_the_cuda_kernels_are_clean_under_the_sanitizers():
    """AddressSanitizer must be loaded first, so this file runs again in another process."""
    toolchain.simulator_path(toolchain.SANITIZED)
    preloaded = (toolchain.run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so"))
    settings = {"LD_PRELOAD": " ".join(preloaded), "OMP_NUM_THREADS": "1"}
    settings["ASAN_OPTIONS"] = "detect_leaks=0:detect_stack_use_after_return=0:quarantine_size_mb=16"
    command = sys.executable, "-m", "tests.kernels.test_simulator"
    assert toolchain.run(*command, env=os.environ | settings, cwd=toolchain.ROOT).split()[-1] == "clean"


def check_sanitized():
    with cards.card():
        backend = cards.gpu_backend(cards.extension(toolchain.SANITIZED, reverse=True))
    backend = backend._replace(offers=[o for o in backend.offers if o.source in ("native", "cuBLASLt")])
    # Without margins a tensor ends where its allocation does, so that one element too far is caught.
    shapes = [(7, 1, 0), (3, 7, 1), (9, 64, 0), (8, 136, 8)]
    for operation in OPERATIONS:
        wide = [(2, 4099, 0)] if operation.startswith(("norm", "loss", "combine")) else []
        high = [(131, 130, 0)] if operation.startswith(TILED) else []
        high += [(35, 8, 0)] if operation.startswith(("route", "sinkhorn")) else []
        assert operation == "gemm" or problems(backend, operation, shapes + wide + high) == []
    for format in torch.float8_e4m3fn, torch.float8_e5m2:  # This build converts as cards before Ada do.
        test_casts.test_all_65536_bf16_values_round_to_the_nearest_code(table_of(backend), format)
        test_casts.test_all_256_codes_decode_to_their_values(table_of(backend), format)
    print("clean")


if __name__ == "__main__":
    check_sanitized()
