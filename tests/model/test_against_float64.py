"""The options that `transformers` has no model for, against the equations in float64."""

import math

import pytest
import torch

from megafp8.model.rope import rope_table
from tests import engines
from tests.reference import assert_tensors_close, reference_gradients
from tests.runs import GPT, LLAMA, config, relative_error

CASES = [
    f"{GPT} --squared-relu --apply-layernorm-1p --qk-layernorm",
    f"{GPT} --position-embedding-type none --disable-bias-linear",
    f"{GPT} --swiglu --position-embedding-type rope --rotary-percent 0.5 --rotary-interleaved --qk-layernorm",
    f"{GPT} --eod-mask-loss --reset-position-ids --reset-attention-mask",
    f"{GPT} --eod-mask-loss --calculate-per-token-loss --max-position-embeddings 20",
    f"{LLAMA} --apply-layernorm-1p --rotary-seq-len-interpolation-factor 3 --num-query-groups 1",
    f"{LLAMA} --hidden-size 30 --kv-channels 6 --ffn-hidden-size 35 --seq-length 17 --micro-batch-size 1",
    f"{LLAMA} --seq-length 300 --window-size 9,0 --reset-attention-mask",
]


def errors(corpus, *flags):
    run = engines.build(*flags, corpus)
    weights = {name: tensor.bfloat16().float() for name, tensor in engines.random_weights(run).items()}
    engines.set_weights(run, weights)
    loss, expected = reference_gradients(run.config, weights, engines.next_batch(run))
    outcome = engines.step(run, apply=False)
    return outcome, engines.gradients(run, outcome), loss, expected


@pytest.mark.parametrize("flags", CASES, ids=lambda flags: flags.removeprefix(LLAMA).removeprefix(GPT))
def test_loss_norm_and_every_gradient_match(flags, corpus):
    outcome, gradients, loss, expected = errors(corpus, flags)
    assert outcome.loss == pytest.approx(loss, rel=1e-6)
    assert outcome.grad_norm == pytest.approx(math.hypot(*(each.norm() for each in expected.values())), rel=1e-5)
    assert_tensors_close(gradients, expected)


@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
@pytest.mark.parametrize(("precision", "rounding"), [("--bf16", 2**-9), ("--fp16 --loss-scale 4096", 2**-12)])
def test_16_bit_gradients_are_off_by_a_few_roundings(model, precision, rounding, corpus):
    """A path through two blocks and back rounds about 50 times, and such errors add up as the root of that."""
    outcome, gradients, loss, expected = errors(corpus, model, precision)
    assert outcome.loss == pytest.approx(loss, rel=rounding)
    assert rounding < relative_error(gradients, expected) < 50**0.5 * rounding


@pytest.mark.parametrize("dropout", ["--hidden-dropout 0.3", "--attention-dropout 0.3"])
def test_the_gradient_under_dropout_is_the_slope_of_the_loss(dropout, corpus):
    """A step's masks are fixed, so a central difference applies. In FP32 it is good to three digits."""
    run, plain = engines.build(GPT, corpus, dropout), engines.build(GPT, corpus)
    weights = engines.random_weights(run)

    def outcome_at(run, weights):
        engines.set_weights(run, weights)
        return engines.step(run, apply=False)

    outcome = outcome_at(run, weights)
    gradients, reach = engines.gradients(run, outcome), 1e-2 / outcome.grad_norm
    above, below = (outcome_at(run, {n: w + by * gradients[n] for n, w in weights.items()}) for by in (reach, -reach))
    assert (above.loss - below.loss) / (2 * reach) == pytest.approx(outcome.grad_norm**2, rel=1e-3)
    assert relative_error(gradients, engines.gradients(plain, outcome_at(plain, weights))) > 0.1


def test_evaluation_has_no_dropout(corpus):
    runs = [engines.build(GPT, corpus, rates) for rates in ("--hidden-dropout 0.5 --attention-dropout 0.5", "")]
    assert len({run.engine.evaluate(engines.next_batch(run)).losses["lm_loss"] for run in runs}) == 1


def test_rotary_angles_keep_fp32_accuracy_in_a_bf16_model():
    model = config(LLAMA, "--bf16 --kv-channels 32").model
    table = rope_table(model, range(2048), torch.device("cpu"))
    for position in (1, 256, 257, 2047):
        angles = [position * 10000 ** (-pair / 16) for pair in range(16)]
        assert table[position].tolist() == pytest.approx([*map(math.cos, angles), *map(math.sin, angles)], abs=1e-7)


def test_initial_weights_have_megatrons_spread(corpus):
    weights = engines.masters(engines.build(GPT, corpus, "--hidden-size 256 --ffn-hidden-size 512 --num-layers 4"))
    for name, tensor in weights.items():
        if tensor.dim() == 1:
            assert (tensor == name.endswith("norm.weight")).all()
        else:
            writes_to_stream = name.endswith(("attention_out.weight", "down.weight"))
            assert tensor.std() == pytest.approx(0.1 / 8**0.5 if writes_to_stream else 0.1, rel=0.04), name
    rows = torch.cat([tensor[:, :8] / tensor.std() for tensor in weights.values() if tensor.dim() == 2])
    assert torch.pdist(rows).min() > 0.05, "two rows were drawn from the same numbers"
