"""What the FP8 flags and `--freeze` do to routed experts, in whole steps."""

from unittest import mock

import pytest
import torch

from megafp8.engine.memory import cache_bytes
from megafp8.training.logs.summary import summary
from tests import engines
from tests.model.experts.mixtures import BIASED, SHARED, experts, loaded_run, loss_and_gradients
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close
from tests.runs import assert_identical, layout, relative_error, stored_state, train
from tests.strict import strict_transfers

FP8 = "--bf16 --fp8-format hybrid"
DELAYED = f"{FP8} --fp8-amax-history-len 3 --fp8-amax-compute-algo max"
BLOCKWISE = f"{FP8} --fp8-recipe blockwise"
EVERY_EXPERT = "--moe-router-topk 4"  # So that no rounding can change a choice.
ROUTED = [f"layers.{layer}.experts.{name}" for layer in (0, 1) for name in ("mlp_in", "down")]


def of_experts(tensors, part=""):
    return {name: x for name, x in tensors.items() if ".experts." in name and part in name}


@pytest.mark.parametrize("recipe", [FP8, "--bf16 --fp8-format e4m3", BLOCKWISE])
def test_each_recipe_rounds_the_experts_and_no_more(recipe, corpus):
    """With only the experts in FP8, whose three products each round by about 0.04, or by 0.06 with E5M2."""
    flags = f"{SHARED} {corpus} {EVERY_EXPERT}"
    _, exact = loss_and_gradients(f"{flags} --bf16")
    _, rounded = loss_and_gradients(f"{flags} {recipe} --bf16-layers qkv attention_out shared")
    for name, gradient in of_experts(exact).items():
        assert 0.02 < relative_error({name: rounded[name]}, {name: gradient}) < 0.2, name


@pytest.mark.parametrize("recipe", [DELAYED, BLOCKWISE])
def test_the_weight_cache_changes_no_bit_and_casts_once_a_step(recipe, corpus):
    flags = SHARED, corpus, recipe
    assert_identical(engines.trajectory(*flags, "--fp8-weight-cache").weights, engines.trajectory(*flags).weights)
    run = engines.build(*flags, "--fp8-weight-cache --bf16-layers qkv attention_out shared")
    kernels, name = run.engine.runtime.kernels, "quantize_stacked" if recipe == DELAYED else "quantize_blocks_stacked"
    with mock.patch.object(kernels, name, wraps=getattr(kernels, name)) as cast:
        engines.step(run, apply=False)
    assert cast.call_count == len(ROUTED) and cache_bytes(run.engine) == 2 * 4 * 3 * 24 * 32


@pytest.mark.parametrize(
    ("flags", "in_fp8"),
    [
        ("--bf16-layers experts", []),
        ("--bf16-layers layers.0.experts.2.up layers.1.experts.down", ROUTED[1:3]),
        ("--first-last-layers-bf16 --num-layers-at-start-in-bf16 1 --num-layers-at-end-in-bf16 0", ROUTED[2:]),
    ],
)
@pytest.mark.parametrize("recipe", [FP8, BLOCKWISE])
def test_experts_can_be_kept_out_of_fp8(recipe, flags, in_fp8, corpus):
    run = engines.build(SHARED, corpus, recipe, flags)
    casts = engines.measured_step(run).casts
    assert [each.layer for each in casts if each.layer in ROUTED and each.tensor == "weight"] == in_fp8


def test_without_fp8_weight_gradients_only_those_change(corpus):
    flags = f"{SHARED} {corpus} {FP8} --no-fp8-activations"
    (loss, usual), (same_loss, exact) = loss_and_gradients(flags), loss_and_gradients(f"{flags} --no-fp8-wgrad")
    assert loss == same_loss and torch.equal(usual["embedding.weight"], exact["embedding.weight"])
    assert 0.02 < relative_error(of_experts(usual), of_experts(exact)) < 0.1


def test_the_history_and_the_statistics_have_the_experts_amaxes(corpus):
    run, weights = loaded_run(f"{SHARED} {corpus} {DELAYED}")
    figures = {(each.layer, each.tensor): each for each in engines.measured_step(run).casts}
    history = run.engine.model.fp8.history
    assert history.primed
    for name in ROUTED:
        for role in "input", "gradient":
            assert history.slot(f"{name}.{role}").amax == figures[name, role].amax > 0
    amax = max(float(x.abs().max()) for x in of_experts(weights, "down").values())
    assert max(figures[name, "weight"].amax for name in ROUTED[1::2]) == amax
    assert all(figures[name, "weight"].scale == pytest.approx(448 / figures[name, "weight"].amax) for name in ROUTED)


def test_delayed_scaling_resumes_exactly(corpus, tmp_path):
    flags = SHARED, corpus, DELAYED, "--fp8-weight-cache --freeze experts.1.up"
    train(*flags, "--save", tmp_path / "whole")
    train(*flags, "--exit-interval 2 --save", tmp_path / "parts")
    train(*flags, "--save", tmp_path / "parts", "--load", tmp_path / "parts")
    assert_identical(stored_state(tmp_path / "parts"), stored_state(tmp_path / "whole"))


FROZEN = ["experts", r"experts\.\d\.down", r"experts\.\d\.up", r"experts\.[23]\.", r"experts\.1\.up\.bias"]


@pytest.mark.parametrize("pattern", FROZEN)
@pytest.mark.parametrize("precision", ["", f"{FP8} --fp8-weight-cache"])
def test_freezing_experts_leaves_the_other_gradients_as_they_were(precision, pattern, corpus):
    flags = f"{BIASED} --swiglu {corpus} {precision}"
    (loss, whole), (same_loss, kept) = loss_and_gradients(flags), loss_and_gradients(f"{flags} --freeze {pattern}")
    assert loss == same_loss and len(kept) < len(whole)
    assert_tensors_close(kept, {name: whole[name] for name in kept}, 1e-6)


def on_two_ranks(corpus):
    flags, found = (BIASED, "--swiglu", corpus), {}
    with strict_transfers():
        for pattern in FROZEN:
            for each in experts(ep=2), f"{experts(etp=2)} {layout(sharded=True)}":
                found[pattern, each] = engines.trajectory(*flags, each, "--freeze", pattern, steps=2)
        in_fp8 = *flags, DELAYED, experts(ep=2), "--fp8-weight-cache --freeze", FROZEN[3]
        run = engines.build(*in_fp8)
        figures = [engines.measured_step(run) for _ in range(2)][-1]
        found["delayed"] = run.engine.model.fp8.history.past, figures
        sharded = [
            engines.trajectory(SHARED, corpus, FP8, each) for each in ("--use-megatron-fsdp", layout(sharded=True))
        ]
        found["sharded"] = sharded
    return found


@pytest.fixture(scope="module")
def ranks(corpus):
    return run_ranks(2, on_two_ranks, corpus)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", FROZEN)
def test_frozen_experts_on_two_ranks_match_one_process(pattern, ranks, corpus):
    """One pattern freezes all of the second rank's experts, and none of the first one's."""
    alone = engines.trajectory(BIASED, "--swiglu", corpus, "--freeze", pattern, steps=2)
    for found in (found for key, found in ranks[0].items() if key[0] == pattern):
        assert found.losses == pytest.approx(alone.losses, rel=1e-5)
        assert_tensors_close(found.gradients, alone.gradients)


@pytest.mark.slow
def test_expert_parallel_ranks_share_one_history_and_one_set_of_statistics(ranks):
    (past, figures), (other_past, other_figures) = (each["delayed"] for each in ranks)
    assert torch.equal(past, other_past) and past[:, :2].all() and figures == other_figures
    assert {each.layer for each in figures.casts} >= set(ROUTED)


@pytest.mark.slow
def test_sharded_experts_are_gathered_whole_and_cast_as_they_would_be_anyway(ranks):
    streamed, kept = ranks[0]["sharded"]
    assert streamed.losses[0] == kept.losses[0]
    assert_tensors_close(of_experts(streamed.gradients), of_experts(kept.gradients))


def test_weights_held_in_fp8_leave_out_the_experts_and_the_summary_says_so(corpus):
    flags = SHARED, corpus, FP8, "--offload optimizer"
    run = engines.build(*flags, "--fp8-param-gather")
    held = {each.name for each in run.engine.model.parameters if each.scale is not None}
    assert "layers.0.shared.down.weight" in held and not of_experts(dict.fromkeys(held))
    assert "the routed experts' weights are neither held nor gathered in FP8" in summary(run)
    assert_identical(engines.trajectory(*flags, "--fp8-param-gather").weights, engines.trajectory(*flags).weights)
