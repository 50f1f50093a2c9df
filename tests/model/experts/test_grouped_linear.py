"""The grouped linear layer on the CPU's products, an expert at a time."""

import pytest
import torch

from megafp8.fp8 import Amaxes, Source
from megafp8.kernels import Kernels
from megafp8.model.experts.runs import Runs
from tests.model.experts.grouped_checks import COUNTS, CPU, RECIPES, assert_matches_float64, both_passes, built, padded


@pytest.fixture(scope="module")
def kernels():
    return Kernels.select(CPU, "native", dtype=torch.bfloat16)


def test_fp32_products_and_biases(kernels):
    assert_matches_float64(built("", kernels, width=37), "none", tolerance=1e-5)


@pytest.mark.parametrize("cache", ["", "--fp8-weight-cache"])
@pytest.mark.parametrize("width", [80, 68])  # Neither is whole blocks, and the second is not whole tiles.
@pytest.mark.parametrize("recipe", ["e4m3", "hybrid", "blockwise"])
def test_each_expert_s_weights_have_scales_of_their_own(recipe, width, cache, kernels):
    assert_matches_float64(built(f"--bf16 {RECIPES[recipe]} {cache}", kernels, width), recipe)


def test_a_weight_gradient_can_stay_out_of_fp8(kernels):
    assert_matches_float64(built(f"--bf16 {RECIPES['hybrid']} --no-fp8-wgrad", kernels), "hybrid", "none")


def test_rows_that_are_already_cast_give_the_same_bits(kernels):
    linear = built(f"--bf16 {RECIPES['hybrid']} --disable-bias-linear", kernels)
    assert linear.takes_cast_gradient
    groups, amaxes = Runs.of_counts(COUNTS, linear.alignment, CPU), Amaxes(2, CPU)
    x, grad = padded(groups, 144, torch.bfloat16, seed=1), padded(groups, 160, torch.bfloat16, seed=2)
    wanted = *both_passes(linear, groups, x, grad), linear.weight.grad.clone()

    def cast(role, original):
        source = Source.of(original)
        return linear.recipe.cast(role, source, linear.recipe.amax(role, source, amaxes), True, False)[0]

    linear.weight.forget_gradient()
    out, _ = linear.forward(cast("input", x), groups, amaxes)
    backward = linear.backward(cast("gradient", grad), groups, amaxes)
    x_grad = backward.input_gradient()
    backward.add_weight_gradient(linear.input_again(cast("input", x), None))
    assert all(map(torch.equal, (out, x_grad, linear.weight.grad), wanted))


@pytest.mark.parametrize("alignment", [1, 16, 128])
def test_the_bound_on_rows_holds_however_the_tokens_fall(alignment):
    for counts in [0, 0, 0, 259], [1, 1, 1, 256], [129, 129, 1, 0], [65, 65, 65, 64]:
        assert Runs.of_counts(counts, alignment, CPU).rows <= Runs.most_rows(259, 4, alignment)
