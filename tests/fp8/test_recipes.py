"""Each recipe's three GEMMs against casts written out in plain PyTorch, and delayed scaling's history."""

from functools import partial

import pytest
import torch

from megafp8.fp8 import Amaxes, Source
from megafp8.model import Parameter
from megafp8.model.linear import Linear
from megafp8.model.parameter import Init, split
from tests import engines
from tests.ranks import run_ranks
from tests.reference import reference_gradients
from tests.runs import GPT, LLAMA, layout, relative_error

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = {
    "hybrid": "--fp8-format hybrid",
    "e4m3": "--fp8-format e4m3",
    "delayed": "--fp8-format hybrid --fp8-amax-history-len 4",  # Without a past, each tensor scales itself.
    "blockwise": "--fp8-format hybrid --fp8-recipe blockwise",
    "no wgrad": "--fp8-format hybrid --no-fp8-wgrad",
}


def cast(x, format=E4M3, block=None):
    """The float64 values that `x` has after a cast with one scale for each `block`, or for all of it."""
    height, width, top = *(block or x.shape), torch.finfo(format).max

    def rounded(tile):
        multiplier = torch.tensor(top) / tile.abs().max()
        return (tile * multiplier).clamp(-top, top).to(format).double() / multiplier

    return torch.cat(
        [torch.cat([rounded(tile) for tile in band.split(width, 1)], 1) for band in x.float().split(height)]
    )


def products(recipe, x, weight, grad):
    """The output, the input's gradient and the weight's."""
    rows, square = ((1, 128), (128, 128)) if recipe == "blockwise" else (None, None)
    gradient = partial(cast, format=E4M3 if recipe in ("e4m3", "blockwise") else E5M2, block=rows)
    weight_grad = grad.double().T @ x.double() if recipe == "no wgrad" else gradient(grad.T) @ cast(x.T, block=rows).T
    return cast(x, block=rows) @ cast(weight, block=square).T, gradient(grad) @ cast(weight, block=square), weight_grad


def linear_errors(recipe, tokens, inputs, outputs, *flags):
    """Of a column-parallel layer. The first tokens, and so the first rank's, are a hundred times the others."""
    engine = engines.build(GPT, "--mock-data", RECIPES[recipe], *flags).engine
    grid, random = engine.grid, torch.Generator().manual_seed(0)
    x, matrix, grad = (
        torch.randn(*s, generator=random) for s in ((tokens, inputs), (outputs, inputs), (tokens, outputs))
    )
    x[:4] *= 100
    weight = Parameter("weight", [split("weight", (outputs, inputs), 0, grid.tp)], "matrix", Init(), grid.data)
    own_x, weight.data, grad = (
        t.chunk(grid.tp.size, d)[grid.tp.rank].clone() for t, d in ((x, 0), (matrix, 0), (grad, 1))
    )
    weight.grad = torch.full_like(weight.data, torch.nan)
    recipe_of_layer, amaxes = engine.model.fp8.recipe(0, "qkv"), Amaxes(2, x.device)
    layer = Linear(weight, None, True, recipe_of_layer, engine.runtime, fp8_wgrad=recipe != "no wgrad")

    out, amax = layer.forward(Source.of(own_x), amaxes)
    backward = layer.backward(Source.of(grad), amaxes)
    x_grad = backward.input_gradient().wait()
    backward.add_weight_gradient(layer.input_again(Source.of(own_x), amax))
    expected = list(products(recipe, x, weight.data, grad))
    expected[1] = grid.tp.reduce_scatter(expected[1]).wait()
    return [relative_error(*pair) for pair in zip((out, x_grad, weight.grad), expected, strict=True)]


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("shape", [(144, 160, 272), (17, 48, 24), (130, 129, 1)], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_all_three_products_are_those_of_the_cast_operands(recipe, shape, kernels):
    """The validator holds the CPU to the hardware's multiples of 16, so the odd shapes pass only by padding."""
    assert max(linear_errors(recipe, *shape, "--kernels", kernels)) < 1e-6


def errors_of_each_recipe(*flags):
    return {recipe: max(linear_errors(recipe, 34, 160, 48, *flags)) for recipe in RECIPES}


@pytest.mark.slow
def test_gathered_bytes_share_one_scale_across_tensor_parallel_ranks():
    for errors in run_ranks(2, errors_of_each_recipe, layout(tp=2, sp=True)):
        assert max(errors.values()) < 1e-6, errors


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, recipe, x, weight):
        context.recipe, context.operands = recipe, (x.detach().flatten(0, 1), weight.detach())
        ones = torch.ones(len(context.operands[0]), len(weight))
        return products(recipe, *context.operands, ones)[0].unflatten(0, x.shape[:2])

    @staticmethod
    def backward(context, grad):
        _, x_grad, weight_grad = products(context.recipe, *context.operands, grad.flatten(0, 1))
        return None, x_grad.unflatten(0, grad.shape[:2]), weight_grad


@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_whole_model_casts_exactly_where_the_equations_do(recipe, model, corpus):
    """The casts move the gradient by about 10%, and we must match them to 1e-5.

    For about one set of weights in ten, FP32 noise carries a value across a rounding boundary, and which sets those
    are depends on the processor. A cast in the wrong place would spoil every set.
    """
    run = engines.build(model, corpus, RECIPES[recipe], "--no-fp8-activations --global-batch-size 2")

    def error(seed):
        engines.set_weights(run, weights := engines.random_weights(run, seed))
        _, expected = reference_gradients(run.config, weights, engines.next_batch(run), partial(Product.apply, recipe))
        _, without = reference_gradients(run.config, weights, engines.next_batch(run))
        assert relative_error(expected, without) > 0.03
        return relative_error(engines.gradients(run, engines.step(run, apply=False)), expected)

    assert any(error(seed) < 1e-5 for seed in range(6))


def test_the_outer_layers_can_stay_out_of_fp8(corpus):
    run = engines.build(
        LLAMA, corpus, RECIPES["hybrid"], "--num-layers 5 --first-last-layers-bf16 --num-layers-at-end-in-bf16 2"
    )
    assert {cast.layer.split(".")[1] for cast in engines.measured_step(run).casts} == {"1", "2"}


@pytest.mark.parametrize(("algorithm", "remembered"), [("max", [8, 8, 4, 4, 4]), ("most_recent", [8, 2, 4, 4, 1])])
def test_delayed_scaling_casts_with_the_past_and_its_margin(algorithm, remembered):
    flags = f"--fp8-format e4m3 --fp8-amax-history-len 2 --fp8-amax-compute-algo {algorithm} --fp8-margin 1"
    engine = engines.build(GPT, "--mock-data", flags).engine
    history, recipe, scales = engine.model.fp8.history, engine.model.fp8.recipe(0, "qkv"), []
    for magnitude in (8, 2, 4, 0, 1, 16):  # A tensor of zeros says nothing about the next.
        history.begin()
        x = Source.of(torch.full((16, 16), -1.0 * magnitude))
        rows, _ = recipe.cast("input", x, recipe.amax("input", x, Amaxes(1, x.like.device)), True, False)
        scales.append(rows.scales.item())
        history.commit(primed=True)
    assert scales == pytest.approx([8 / 448] + [2 * each / 448 for each in remembered])


@pytest.mark.slow
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_non_finite_value_reaches_the_guard_and_never_the_history(recipe, poison, corpus):
    """A saturating cast would turn infinity into 448, and the step would look healthy."""
    run = engines.build(LLAMA, corpus, "--bf16", RECIPES[recipe])
    engines.step(run)
    history, kernels = run.engine.model.fp8.history, run.engine.runtime.kernels
    past, real = history and history.past.clone(), kernels.activation_backward

    def poisoned(grad, *rest):
        grad[3, 5] = poison
        real(grad, *rest)

    kernels.activation_backward = poisoned
    assert not engines.step(run, apply=False).finite
    kernels.activation_backward = real
    assert history is None or torch.equal(history.past, past)
    assert engines.step(run).finite and (history is None or history.past.isfinite().all())
