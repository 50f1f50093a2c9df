"""Frozen tensors keep their bits and cost nothing, and the others get the gradients that they would get anyway."""

import re

import pytest
import torch

from megafp8.errors import UserError
from megafp8.hardware import GPUS
from megafp8.model.outline import flops_per_token
from megafp8.planner.dry_run.step import dry_run
from megafp8.planner.estimate import estimate
from megafp8.planner.parts import Parts
from megafp8.planner.plan import make_plan
from tests import engines
from tests.extension import zoo
from tests.parallel.test_layouts import MODELS, assert_same_numbers, one_process, strict_trajectories
from tests.planner.plans import NARROW, SMALL, planned, settled
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close
from tests.runs import EVERYTHING, GPT, LLAMA, assert_identical, layout, rows, stored_state, train

# Whole parameters of every kind, and parts of both stacked ones.
SOME = r"embedding positions layers\.0\. layers\.1\.(k\.|up\.|attention_norm\.weight|down\.bias) final_norm"
ROPE = SOME.replace("positions ", "")
FP8 = "--bf16 --fp8-format hybrid"


@pytest.mark.parametrize(
    ("flags", "patterns"),
    [
        (GPT, SOME),
        (f"{LLAMA} --recompute-granularity full", f"{ROPE} output"),
        (f"{LLAMA} {FP8} --fp8-weight-cache", ROPE),
        (f"{LLAMA} {FP8} --fp8-recipe blockwise --hidden-size 256 --ffn-hidden-size 256", ROPE),
        (f"{GPT} {FP8} --fp8-recipe delayed --no-fp8-wgrad", SOME),
        (f"{LLAMA} {zoo.FLAG}", r"gate\.down mlp_core"),
    ],
    ids=["gpt", "llama", "tensorwise", "blockwise", "delayed", "extension"],
)
def test_the_rest_get_the_same_gradients_and_only_they_move(flags, patterns):
    whole, partly = (engines.build(flags, "--mock-data", more) for more in ("", f"--freeze {patterns}"))
    before = engines.masters(partly)
    expected = engines.gradients(whole, engines.step(whole))
    expected = {name: x for name, x in expected.items() if not re.search("|".join(patterns.split()), name)}
    outcome = engines.step(partly)
    assert_tensors_close(engines.gradients(partly, outcome), expected, 1e-6)
    assert outcome.grad_norm**2 == pytest.approx(sum(float(x.double().square().sum()) for x in expected.values()))
    engines.step(partly)
    moved = {name for name, x in engines.masters(partly).items() if not torch.equal(x, before[name])}
    assert moved == set(expected)


def test_a_stacked_weight_s_cast_follows_the_part_that_trains():
    flags = LLAMA, FP8, r"--mock-data --freeze \.q\. \.gate\."
    assert_identical(*(engines.trajectory(*flags, more).weights for more in ("", "--fp8-weight-cache")))


def trained_only(trajectory):
    return trajectory._replace(weights={name: trajectory.weights[name] for name in trajectory.gradients})


@pytest.mark.slow
def test_layouts_sharding_and_offloading_match_one_process(corpus):
    run = MODELS["gpt"], corpus, "--num-layers 2 --global-batch-size 8 --freeze", SOME
    layouts = [
        f"{layout(tp=2, sp=True)} --tp-comm-overlap --use-megatron-fsdp {EVERYTHING}",
        layout(pp=2, cp=2, sharded=True),  # All of the first stage is frozen.
    ]
    for result in run_ranks(4, strict_trajectories, *((*run, flags) for flags in layouts))[0]:
        assert_same_numbers(trained_only(result), trained_only(one_process(*run)))


def test_they_have_no_gradient_no_state_and_no_product():
    flags, hidden, tokens = (SMALL, r"--freeze layers\.[012]\. \.k\. output"), 1024, 2048
    frozen = 3 * (hidden * (4 * hidden + 3 * 2816) + 2 * hidden) + hidden * hidden + 4096 * hidden
    before, after = planned(SMALL), planned(*flags)
    assert before["gradient_bytes"] - after["gradient_bytes"] == 4 * frozen
    assert before["optimizer_bytes"] - after["optimizer_bytes"] == 8 * frozen
    settings, card = settled(*flags, "--micro-batch-size 8 --global-batch-size 24"), GPUS["h100"]
    saved = flops_per_token(settings) + 4 * tokens * hidden - dry_run(settings, card, 0, 1).total.flops / (8 * tokens)
    assert saved == 2 * (frozen - 3 * 2 * hidden)
    counted = make_plan(settings, card).largest_rank.total.device_seconds
    assert estimate(settings, Parts(card)).step_seconds == pytest.approx(counted, rel=0.03)


def test_a_restart_changes_no_bit_and_thawing_needs_a_new_optimizer(corpus, tmp_path, capsys):
    flags, freeze = (LLAMA, corpus, FP8, NARROW), f"--freeze {ROPE}"
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(*flags, freeze, "--save", whole, "--save-interval 2")
    assert "frozen     12,000 parameters in 14 tensors, 60.6%" in capsys.readouterr().out
    for _ in range(2):
        train(*flags, freeze, "--save", broken, "--load", broken, "--exit-interval 2")
    assert_identical(state := stored_state(broken), stored_state(whole))
    assert "exp_avg/layers.1.q.weight" in state and "exp_avg/layers.1.k.weight" not in state
    branch = "--load", whole, "--ckpt-step 2"
    with pytest.raises(UserError, match=r"embedding.weight trains, and was frozen by --freeze.*--no-load-optim"):
        train(*flags, *branch)
    train(*flags, *branch, "--no-load-optim")
    train(*flags, *branch, "--skip-train --eval-iters 1")
    train(*flags, *branch, freeze, r"\.v\. --metrics-file", tmp_path / "metrics")
    assert len(rows(tmp_path / "metrics")) == 2


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("embedding output", r"--freeze output matches no tensor.* embedding.weight, positions.weight, layers.N.atte"),
        ("*.bias", r"--freeze \*.bias is no regular expression"),
        ("weight bias", "leaves no tensor to train"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(patterns, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(GPT, "--mock-data --freeze", patterns)
    with pytest.raises(UserError, match=message):
        planned(GPT, "--freeze", patterns)
