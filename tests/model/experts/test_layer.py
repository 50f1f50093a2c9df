"""The layer of experts in one process, against its equations in float64."""

import pytest

from tests import engines
from tests.model.experts.mixtures import BIASED, GATED, LOADS, SHARED, loaded_run, loss_and_gradients
from tests.reference import assert_tensors_close, reference_gradients
from tests.runs import EVERYTHING, assert_identical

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
