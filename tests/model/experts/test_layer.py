"""The layer of experts in one process, against its equations in float64."""

import pytest
import torch
from torch import nn

import megafp8
from megafp8.errors import UserError
from megafp8.fp8 import Amaxes
from megafp8.model.layer import Residual
from megafp8.model.outline import logical_shapes
from tests import engines
from tests.model.experts.mixtures import BIASED, EXPERTS, GATED, LOADS, SHARED, loaded_run, loss_and_gradients
from tests.reference import Variant, assert_tensors_close, reference_gradients, reference_step
from tests.runs import EVERYTHING, GPT, LLAMA, assert_identical, config, relative_error

MODELS = {
    "biases": BIASED,
    "squared ReLU, dense between": f"{BIASED} --squared-relu --num-layers 3 --moe-layer-freq 2",
    "SwiGLU with biases, every expert": f"{BIASED} --swiglu --moe-router-topk 4",
    "shared": f"{SHARED} --moe-router-score-function sigmoid --moe-router-enable-expert-bias",
    "gated": f"{GATED} --seq-length 17 --hidden-size 30 --kv-channels 6 --moe-ffn-hidden-size 7",
}


def assert_matches_float64(flags, load="any"):
    run, weights = loaded_run(flags, load)
    loss, expected = reference_gradients(run.config, weights, engines.next_batch(run))
    outcome = engines.step(run, apply=False)
    gradients = engines.gradients(run, outcome)
    assert outcome.loss == pytest.approx(loss, rel=1e-6)
    assert_tensors_close(gradients, {name: grad for name, grad in expected.items() if "expert_bias" not in name})
    return gradients


@pytest.mark.parametrize("model", MODELS)
def test_the_loss_and_every_gradient_match(model, corpus):
    assert_matches_float64(f"{MODELS[model]} {corpus}")


@pytest.mark.parametrize("load", list(LOADS)[1:])
def test_so_do_they_with_idle_experts_whose_gradients_are_zero(load, corpus):
    gradients = assert_matches_float64(f"{BIASED} {corpus}", load)
    assert not any(grad.any() for name, grad in gradients.items() if ".experts.1." in name)


@pytest.mark.parametrize(
    "saving",
    [
        "--recompute-granularity selective --recompute-modules moe core_attn",
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2",
        EVERYTHING,
        f"{EVERYTHING} --moe-layer-recompute",
    ],
)
@pytest.mark.parametrize("precision", ["--bf16 --fp32-residual-connection", "--bf16 --fp8-format hybrid"])
def test_recomputing_and_offloading_change_no_bit(precision, saving, corpus):
    flags = f"{GATED} {corpus} {precision} --no-fp8-activations --hidden-dropout 0.1 --moe-aux-loss-coeff 0.1"
    (loss, ours), (expected, theirs) = (loss_and_gradients(f"{flags} {more}") for more in (saving, ""))
    assert loss == expected
    assert_identical(ours, theirs)


RECIPES = {
    "tensorwise": "--fp8-format hybrid",
    "e4m3": "--fp8-format e4m3",
    "delayed": "--fp8-format hybrid --fp8-recipe delayed",
    "blockwise": "--fp8-format e4m3 --fp8-recipe blockwise",
}


def error_from_float64(flags, load="any"):
    """Of a second step, which delayed scaling casts with the first one's amaxes."""
    run, weights = loaded_run(flags, load)
    engines.step(run)
    engines.set_weights(run, weights)
    _, expected = reference_gradients(run.config, weights, engines.next_batch(run))
    return relative_error(engines.gradients(run, engines.step(run, apply=False)), expected)


@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_is_as_close_as_in_a_dense_model(recipe, corpus):
    """No rounding can change these choices. The errors of like models differ by up to a quarter."""
    fp8 = f"{corpus} --bf16 {RECIPES[recipe]}"
    assert 0.03 < error_from_float64(f"{GATED} --moe-router-topk 4 {fp8}") < 1.25 * error_from_float64(f"{LLAMA} {fp8}")
    assert 0.03 < error_from_float64(f"{BIASED} {fp8}", "half idle") < 1.25 * error_from_float64(f"{GPT} {fp8}")


def test_the_gradient_under_dropout_is_the_slope_of_the_loss(corpus):
    """A step's masks are fixed, and so are these choices. In FP32 a central difference is good to three digits."""
    run, weights = loaded_run(f"{BIASED} {corpus} --hidden-dropout 0.3", "half idle")
    outcome = engines.step(run, apply=False)
    gradients, reach, losses = engines.gradients(run, outcome), 1e-2 / outcome.grad_norm, []
    for by in reach, -reach:
        engines.set_weights(run, {name: weight + by * gradients[name] for name, weight in weights.items()})
        losses.append(engines.step(run, apply=False).loss)
    assert (losses[0] - losses[1]) / (2 * reach) == pytest.approx(outcome.grad_norm**2, rel=1e-3)


class Normed(Variant):
    def after(self, weights, name, branch):
        if "mlp" not in name:
            return branch
        return branch / (branch.square().mean(-1, keepdim=True) + 0.1).sqrt() * weights[f"{name}.weight"]


def normed_after(site):
    return [site.attention(), site.mlp(after=lambda: nn.RMSNorm(site.hidden_size, eps=0.1))]


@pytest.mark.parametrize("saving", ["", "--moe-layer-recompute", EVERYTHING])
def test_an_extension_s_module_may_follow_the_mixture(saving, corpus):
    run, weights = loaded_run(f"{GATED} {corpus} {saving}", extension=megafp8.Extension(block=normed_after))
    _, expected = reference_step(run.config, weights, engines.next_batch(run), variant=Normed())
    assert_tensors_close(engines.gradients(run, engines.step(run, apply=False)), expected)


def test_an_extension_s_further_mlps_and_those_of_dense_layers_are_as_ever():
    def block(site):
        return [site.attention(), site.mlp(name="more"), site.mlp(core=nn.ReLU if site.layer else None)]

    model = config(BIASED, "--mock-data --moe-layer-freq 2").replace(vocabulary=67).model
    shapes = logical_shapes(model, megafp8.Extension(block=block))
    assert shapes["layers.0.more.up.weight"] == shapes["layers.1.up.weight"] == (48, 32)
    assert [name for name in shapes if name.endswith("3.up.weight")] == ["layers.0.experts.3.up.weight"]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (lambda site: [site.attention(), site.mlp(core=nn.ReLU)], r"site.mlp\(core=...\) cannot replace"),
        (lambda site: [site.attention(), site.mlp(name="mine")], r"no site.mlp\(\) without a name"),
    ],
)
def test_an_extension_that_would_replace_the_experts_is_refused(block, message):
    with pytest.raises(UserError, match=f"Layer 0 has experts .--num-experts.*{message}"):
        engines.build(BIASED, "--mock-data", extension=megafp8.Extension(block=block))


def test_a_token_saves_a_byte_for_its_input_and_for_each_expert_s_inner_values_and_output():
    """Beyond that there are the scales, the runs' padding, and the router's logits and tables."""
    sizes = "--hidden-size 256 --moe-ffn-hidden-size 128 --seq-length 256 --num-layers 1"
    run = engines.build(LLAMA, EXPERTS, sizes, "--mock-data --bf16 --fp8-format hybrid")
    (stage,), tape = run.engine.model.stages, []
    inputs = run.engine.inputs(engines.next_batch(run)[0], 1.0, training=True)
    stream = Residual(torch.randn(512, 256, generator=torch.Generator().manual_seed(0)).bfloat16())
    before = engines.live_bytes()
    stage.spans[0].blocks[0].layers[1].forward(stream, inputs, Amaxes(4, stream.x.device), tape, replay=False)
    assert 1 < (engines.live_bytes() - before) / (512 * (256 + 2 * (2 * 128 + 256))) < 1.15


@pytest.mark.parametrize(("precision", "rounding"), [("--bf16", 2**-9), ("--fp16 --loss-scale 4096", 2**-12)])
def test_16_bit_gradients_are_off_by_a_few_roundings(precision, rounding, corpus):
    """As in a dense model, a path through two blocks and back rounds about 50 times."""
    error = error_from_float64(f"{GATED} --moe-router-topk 4 {corpus} {precision}")
    assert rounding < error < 50**0.5 * rounding
