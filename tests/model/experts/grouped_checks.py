"""Hold a grouped linear layer to float64, with each expert's operands rounded here as its recipe says."""

import torch
import torch.nn.functional as F

from megafp8.fp8 import Amaxes, Fp8State, Source
from megafp8.kernels import E4M3, E5M2
from megafp8.kernels.attention.definition import DryAttention
from megafp8.model import Runtime
from megafp8.model.experts.runs import Runs
from megafp8.model.experts.stacks import expert_linears
from megafp8.model.runtime import DTYPES
from tests import runs

CPU = torch.device("cpu")
COUNTS = [37, 0, 150, 1]
MODEL = f"{runs.GPT} --num-experts 4 --swiglu --hidden-size 144 --moe-ffn-hidden-size"
RECIPES = {
    "none": "",
    "e4m3": "--fp8-format e4m3 --fp8-recipe tensorwise",
    "hybrid": "--fp8-format hybrid --fp8-recipe tensorwise",
    "blockwise": "--fp8-format e4m3 --fp8-recipe blockwise",
}


def built(flags, kernels, width=80, device=CPU):
    """`mlp_in`, with random weights that differ in size from one expert to the next."""
    config = runs.config(MODEL, width, flags)
    runtime = Runtime(device, DTYPES[config.precision.dtype_name], kernels, DryAttention())
    names = ["layers.0.experts.mlp_in"] if config.precision.fp8_format else []
    linear = expert_linears(0, config, runtime, Fp8State(config, {0: names}, kernels, device))[
        "layers.0.experts.mlp_in"
    ]
    generator = torch.Generator().manual_seed(0)
    for parameter in linear.parameters:
        values = torch.randn(parameter.shape, generator=generator)
        values.view(4, -1).mul_(torch.tensor([[1], [3], [0.011], [70]]))
        parameter.data = values.to(device, runtime.dtype)
        parameter.grad = torch.full(parameter.shape, torch.nan, device=device)
    return linear


def padded(groups, width, like, seed):
    x = torch.randn(groups.rows, width, generator=torch.Generator().manual_seed(seed))
    for run, count in zip(groups.spans(), COUNTS, strict=True):
        x[run][count:] = 0
    return x.to(like)


def both_passes(linear, groups, x, grad):
    amaxes = Amaxes(2, x.device)
    out, amax = linear.forward(Source.of(x), groups, amaxes)
    backward = linear.backward(Source.of(grad), groups, amaxes)
    x_grad = backward.input_gradient()
    backward.add_weight_gradient(linear.input_again(Source.of(x), amax))
    return out, x_grad


def rounded(x, recipe, format=E4M3, height=1):
    """In float64. Blocks run along the rows."""
    if recipe == "none":
        return x.double()
    rows, columns = x.shape
    height, width = (height, 128) if recipe == "blockwise" else x.shape
    whole = F.pad(x.float(), (0, -columns % width, 0, -rows % height))
    blocks = whole.reshape(len(whole) // height, height, -1, width)
    amax, largest = blocks.abs().amax(dim=(1, 3), keepdim=True), torch.finfo(format).max
    factor = torch.where(amax > 0, torch.full_like(amax, largest) / amax, 1)
    cast = (blocks * factor).clamp(-largest, largest).to(format)
    return (cast.double() / factor).view(whole.shape)[:rows, :columns]


def expected(linear, groups, x, grad, recipe, wgrad_recipe=None):
    """For each expert: the output, the input's gradient and the weight's."""
    x, grad, format = x.cpu(), grad.cpu(), E5M2 if recipe == "hybrid" else E4M3
    x_rows, grad_rows = rounded(x, recipe), rounded(grad, recipe, format)
    x_columns, grad_columns = rounded(x.t(), wgrad_recipe or recipe), rounded(grad.t(), wgrad_recipe or recipe, format)
    for expert, run in enumerate(groups.spans()):
        weight = rounded(linear.weight.read().cpu().chunk(4)[expert], recipe, height=128)
        bias = linear.bias.read().cpu().chunk(4)[expert] if linear.bias else 0
        yield x_rows[run] @ weight.t() + bias, grad_rows[run] @ weight, grad_columns[:, run] @ x_columns[:, run].t()


def assert_near(ours, theirs, tolerance):
    assert (ours.cpu().double() - theirs).abs().max() <= tolerance * theirs.abs().max()


def assert_matches_float64(linear, recipe, wgrad_recipe=None, tolerance=2**-7, sum_tolerance=1e-5):
    """Over two microbatches. A BF16 output is rounded to 2^-8, and again after its bias."""
    like = linear.weight.read()
    groups = Runs.of_counts(COUNTS, linear.alignment, like.device, rows=768)
    x, grad = padded(groups, 144, like, seed=1), padded(groups, len(like) // 4, like, seed=2)
    for _ in range(2):
        out, x_grad = both_passes(linear, groups, x, grad)
    wanted = expected(linear, groups, x, grad, recipe, wgrad_recipe)
    for expert, (run, (its_out, its_x_grad, weight_grad)) in enumerate(zip(groups.spans(), wanted, strict=True)):
        assert_near(out[run], its_out, tolerance)
        assert_near(x_grad[run], its_x_grad, tolerance)
        assert_near(linear.weight.grad.chunk(4)[expert], 2 * weight_grad, sum_tolerance)
        if linear.bias:
            assert_near(linear.bias.grad.chunk(4)[expert], 2 * grad[run].cpu().double().sum(dim=0), 1e-5)
