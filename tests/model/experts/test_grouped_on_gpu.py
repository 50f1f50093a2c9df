"""The grouped products on a real card: PyTorch's kernels where it has them, and the loop over the experts."""

import pytest
import torch

from megafp8.fp8.grouped_gemm import multiply_columns
from megafp8.kernels import E4M3, Fp8Tensor, Kernels
from megafp8.kernels.definitions.grouped import GROUPED
from megafp8.model.experts.runs import Runs
from tests.model.experts.grouped_checks import RECIPES, assert_matches_float64, both_passes, built

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16


@pytest.fixture(scope="module")
def device():
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(scope="module")
def kernels(device):
    return Kernels.select(device, "auto", dtype=BF16)


@pytest.fixture
def hopper(device):
    if torch.cuda.get_device_capability(device)[0] != 9:
        pytest.skip("needs a Hopper card")


def test_they_pass_their_check(kernels, hopper):
    assert {each.operation: each.problem for each in kernels.checks if each.operation in GROUPED} == dict.fromkeys(
        GROUPED, ""
    )


@pytest.mark.parametrize("width", [80, 68])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_layer_matches_float64(recipe, width, kernels, device):
    if recipe != "none" and not kernels.has_fp8_gemm:
        pytest.skip("this card has no FP8 GEMMs")
    linear = built(f"--bf16 {RECIPES[recipe]}", kernels, width, device)
    # One rounding to BF16 more than on a CPU, for the 13 bits of the tensor cores' sums or operands decoded to BF16.
    assert_matches_float64(linear, recipe, tolerance=3 * 2**-8, sum_tolerance=2**-7)


def test_a_weight_gradient_over_many_tokens_is_summed_in_fp32(kernels, device, hopper):
    """With fast accumulation, small terms would be lost behind the large ones of the first 128 tokens."""
    values = torch.full((16, 16384), 2.0**-2, device=device)
    values[:, :128] = 16
    x, out = Fp8Tensor(values.to(E4M3), torch.ones(1, device=device)), torch.empty(1, 16, 16, device=device)
    runs, like = Runs.of_counts([16384], 16, device), torch.empty(0, dtype=BF16, device=device)
    multiply_columns(kernels, x, x, runs, like, out, accumulate=False)
    torch.testing.assert_close(out, torch.full_like(out, 128 * 256 + 16256 / 16), rtol=2**-8, atol=0)


@pytest.mark.parametrize("recipe", ["none", "e4m3"])
def test_neither_pass_waits_for_the_card_and_both_repeat_exactly(recipe, kernels, device, hopper):
    linear = built(f"--bf16 {RECIPES[recipe]}", kernels, device=device)
    runs = Runs(torch.tensor([16, 1040, 1056, 4096], dtype=torch.int32, device=device), 4096, 16)
    x, grad = (torch.randn(4096, width, dtype=BF16, device=device) for width in (144, 160))
    first = *both_passes(linear, runs, x, grad), linear.weight.grad.clone()
    linear.weight.forget_gradient()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = *both_passes(linear, runs, x, grad), linear.weight.grad
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
