"""Whole steps with auxiliary losses and an expert bias, against float64, at several layouts."""

import pytest
import torch

import megafp8
from megafp8.engine.audit import StepAudit
from megafp8.errors import UserError
from megafp8.model.outline import frozen_names
from tests.engines import build, gradients, masters, measured_step, random_weights, set_weights, step
from tests.model.experts.test_router import ALL_LOSSES, BIASED, GROUPS
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close
from tests.reference_routing import balanced_step
from tests.runs import EVERYTHING, LLAMA, assert_identical, config, layout, relative_error, train
from tests.strict import strict_transfers

MIXTURE = f"""{LLAMA} --num-layers 4 --moe-layer-freq [1,0,1,1] --num-experts 8 --moe-ffn-hidden-size 16
    --global-batch-size 12 --eod-mask-loss"""
# Large enough for the losses to make much of every gradient.
BALANCED = f"{MIXTURE} {ALL_LOSSES} --moe-aux-loss-coeff 0.3 0.5 0.7 --moe-z-loss-coeff 0.05 {GROUPS} {BIASED} sigmoid"
SINKHORN = f"{MIXTURE} --moe-router-load-balancing-type sinkhorn"
CAPACITY = f"{BALANCED} --moe-expert-capacity-factor 0.8"
FULL = "--recompute-granularity full --recompute-num-layers 2"
RATE = 1e-3


def biases(weights):
    return torch.stack([tensor for name, tensor in weights.items() if name.endswith("expert_bias")])


def assert_step_matches_float64(*flags):
    run = build(*flags)
    set_weights(run, weights := random_weights(run))
    replicas, size = run.engine.grid.dp.size, run.batches.final_size
    by_replica = [run.streams.train.microbatches(0, size, replica) for replica in range(replicas)]
    losses, loads, exact = balanced_step(config(*flags), weights, by_replica)
    outcome = step(run, apply=False)
    assert outcome.logged_losses == pytest.approx(losses, rel=1e-5), flags
    assert outcome.balance.loads.tolist() == loads.tolist(), flags
    assert_tensors_close(gradients(run, outcome), exact)
    if run.config.model.moe_router_enable_expert_bias:
        step(run)
        moves = RATE * (loads.float().mean(dim=1, keepdim=True) - loads).sign()
        assert torch.equal(biases(masters(run)), biases(weights) + moves), flags


def assert_steps_match_float64(cases, corpus):
    with strict_transfers():
        for flags in cases:
            assert_step_matches_float64(flags, corpus)


@pytest.mark.parametrize(
    "flags",
    [
        BALANCED,
        f"{BALANCED} --calculate-per-token-loss --moe-layer-recompute",
        f"{CAPACITY} {FULL} {EVERYTHING}",
        f"{SINKHORN} {FULL}",
    ],
    ids=["plain", "per token", "capacity", "sinkhorn"],
)
def test_one_process_follows_the_equations_and_counts_no_token_twice(flags, corpus):
    assert_step_matches_float64(flags, corpus)


@pytest.mark.slow
def test_every_layout_follows_them(corpus):
    cases = [
        f"{BALANCED} {layout(tp=2, cp=2, sp=True, ep=2)} --micro-batch-size 3",  # A rank's tokens end in mid-sequence.
        f"{BALANCED} {layout(tp=2, sp=True, ep=4, etp=1, sharded=True)} --calculate-per-token-loss {FULL}",
        f"{BALANCED} {layout(pp=2, virtual=2, ep=2)} --micro-batch-size 1 --moe-layer-recompute",
        f"{CAPACITY} {layout(ep=2)} --micro-batch-size 1 --data-parallel-sharding-strategy optim_grads_params",
        f"{SINKHORN} {layout(tp=2, cp=2, sp=True)}",
    ]
    run_ranks(4, assert_steps_match_float64, cases, corpus)


def test_the_loss_scale_reaches_the_auxiliary_losses(corpus):
    """With an output matrix of zeros, they are all that any gradient of a block comes from."""
    found = []
    for flags in "", "--fp16 --loss-scale 1024":
        run = build(BALANCED, corpus, flags)
        weights = {name: tensor.half().float() for name, tensor in random_weights(run).items()}
        set_weights(run, weights | {"output.weight": 0 * weights["output.weight"]})
        found.append(gradients(run, step(run, apply=False))["layers.0.router.weight"])
    assert relative_error(*found) < 0.05


def test_the_audit_s_microbatch_counts_nothing_and_has_the_same_losses(corpus):
    """These make nearly all of the gradients, so the error would be large if its pass went without them."""
    flags = BALANCED, corpus, "--num-layers 1 --moe-layer-freq 1 --bf16 --fp8-format hybrid --moe-z-loss-coeff 10"
    plain, audited = build(*flags), build(*flags)
    with StepAudit(audited.engine).taken() as findings:
        ours = step(audited, apply=False)
    theirs = step(plain, apply=False)
    assert ours.logged_losses == theirs.logged_losses and (ours.balance.loads == theirs.balance.loads).all()
    assert_identical(gradients(audited, ours), gradients(plain, theirs))
    assert findings.errors["layers.0.qkv"] < 0.3


@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --loss-scale 8", f"--bf16 {EVERYTHING}"])
def test_the_bias_takes_steps_that_16_bits_would_lose(precision, corpus):
    run = build(BALANCED, corpus, precision, "--lr 0")
    set_weights(run, {name: tensor + 8 * name.endswith("bias") for name, tensor in random_weights(run).items()})
    before = biases(masters(run))
    step(run)
    read = {each.name: each.read() for each in run.engine.model.parameters if each.stays_fp32}
    assert torch.equal(biases(read), biases(masters(run)))
    assert float((biases(read) - before).abs().max()) == pytest.approx(RATE, rel=1e-2)


@pytest.mark.parametrize("pattern", [r"layers\.2\.router\.weight", r"layers\.2\.", r"2\.router\.expert_bias"])
def test_a_frozen_router_keeps_its_bias(pattern, corpus):
    run = build(BALANCED, corpus, "--freeze", pattern)
    step(run)
    assert biases(masters(run)).any(dim=1).tolist() == [True, False, True]


def test_an_expert_bias_has_no_optimizer_state_that_could_keep_a_run_from_resuming(corpus, tmp_path):
    flags = BALANCED, corpus, "--train-iters 2 --save", tmp_path, "--load", tmp_path
    train(*flags, "--freeze router --exit-interval 1")
    for pattern in "router", r"router\.weight":
        assert build(*flags, "--freeze", pattern).progress.iteration == 1
    watching = megafp8.Extension(callbacks=[megafp8.Callback()])
    assert build(*flags, "--freeze router", extension=watching).progress.iteration == 1


def test_the_expert_biases_alone_are_nothing_to_train():
    with pytest.raises(UserError, match="leaves no tensor to train"):
        frozen_names(config(BALANCED, "--mock-data --freeze weight$"))


def test_the_expert_bias_is_no_weight_in_the_layers_statistics(corpus):
    run = build(BALANCED, corpus)
    set_weights(run, weights := random_weights(run))
    own = [each.flatten() for name, each in weights.items() if name.startswith("layers.2.") and name.endswith("weight")]
    norm = measured_step(run).layers["layers.2"]["weight_norm"]
    assert norm == pytest.approx(float(torch.cat(own).double().norm()), rel=1e-6)


def test_evaluation_drops_tokens_too_but_has_no_auxiliary_loss_and_counts_nothing(corpus):
    run = build(CAPACITY, corpus)
    set_weights(run, weights := random_weights(run))
    microbatches = run.streams.train.microbatches(0, 12, 0)
    sums = run.engine.evaluate(microbatches)
    losses, _, _ = balanced_step(run.config, weights, [microbatches])
    assert sums.losses == {"lm_loss": pytest.approx(losses["lm_loss"] * sums.tokens, rel=1e-6)}
    assert torch.equal(biases(masters(run)), biases(weights))


def test_an_extension_s_loss_may_not_take_a_router_s_column(corpus):
    extension = megafp8.Extension(losses={"z_loss": lambda logits: logits.logsumexp.square()})
    with pytest.raises(UserError, match="a loss called z_loss"):
        build(BALANCED, corpus, extension=extension)


def test_an_extension_s_further_mlp_is_not_taken_for_a_layer_of_experts(corpus):
    extension = megafp8.Extension(block=lambda site: [site.attention(), site.mlp(), site.mlp(name="more")])
    balance = step(build(MIXTURE, corpus, "--moe-aux-loss-coeff 0.1", extension=extension), apply=False).balance
    assert balance.mean_losses["load_balancing_loss"] > 0.99  # Even loads give 1.
    assert balance.loads.sum(axis=1).tolist() == [balance.pairs] * 3
