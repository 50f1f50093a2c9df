"""Experts over four ranks give the gradients of one process, with transfers as strict as a GPU's."""

import functools
import math

import pytest

from tests import engines
from tests.model.experts.mixtures import BIASED, GATED, LOADS, SHARED, experts, loss_and_gradients
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close
from tests.runs import EVERYTHING, layout, relative_error
from tests.strict import strict_transfers

pytestmark = pytest.mark.slow

TP = layout(tp=2, sp=True)
BATCH = "--global-batch-size 8"
MIXED = f"{GATED} --num-layers 4 --moe-layer-freq [1,0,1,1] --hidden-dropout 0.1"
CAPPED = f"{SHARED} --moe-expert-capacity-factor 0.7"
FROZEN = rf"{BIASED} --freeze experts\.[01]\. layers\.1\.experts\..*\.up"
# A model, its load, and a layout.
EXACT = {
    "EP 4": (MIXED, "any", experts(ep=4)),
    "EP 2, EDP 2, sharded state": (MIXED, "any", f"{experts(ep=2)} {layout(sharded=True)}"),
    "EP 2, ETP 2, TP 2 in rounds": (MIXED, "any", f"{experts(2, 2)} {TP} --tp-comm-overlap"),
    "TP 2, whole experts": (MIXED, "any", f"{experts()} {TP} --fp32-residual-connection"),
    "EP 4, TP 2, CP 2, recomputed": (
        MIXED,
        "any",
        f"{experts(4)} {layout(2, 2, sp=True)} --recompute-granularity full",
    ),
    "EP 2, PP 2 interleaved": (MIXED, "any", f"{experts(2)} {layout(pp=2, virtual=2)} --moe-layer-recompute"),
    "EP 2, sharded and offloaded": (MIXED, "any", f"{experts(2)} --use-megatron-fsdp {EVERYTHING}"),
    "ETP 4 without TP, biases": (BIASED, "any", experts(etp=4)),
    "EP 2, ETP 2, dropped pairs": (CAPPED, "any", experts(2, 2)),
    "EP 2, some experts frozen": (FROZEN, "any", experts(2)),
    **{f"EP 4, {load}": (BIASED, load, f"{experts(4)} {EVERYTHING}") for load in list(LOADS)[1:]},
    **{f"EP 2, ETP 2, TP 2, {load}": (BIASED, load, f"{experts(2, 2)} {TP}") for load in list(LOADS)[2:]},
}
# Each token takes every expert, so that rounding cannot change a choice, and what remains is the casts' error.
EVERY = "--moe-router-topk 4 --bf16"
TENSORWISE = "--fp8-format hybrid"
ROUNDED = {
    "bf16": (f"{GATED} {EVERY}", "any", f"{experts(2, 2)} {TP}"),
    "tensorwise": (f"{GATED} {EVERY} {TENSORWISE}", "any", f"{experts(2, 2)} {TP}"),
    "delayed": (f"{GATED} {EVERY} {TENSORWISE} --fp8-recipe delayed", "any", experts(4)),
    "blockwise": (f"{GATED} {EVERY} --fp8-format e4m3 --fp8-recipe blockwise", "any", experts(2)),
    "no FP8 weight gradient": (f"{GATED} {EVERY} {TENSORWISE} --no-fp8-wgrad", "any", experts(4)),
    "biases, an idle rank": (f"{BIASED} {EVERY} {TENSORWISE} --moe-router-topk 2", "half idle", experts(2, 2)),
}


def strictly(cases, corpus):
    with strict_transfers() as open_transfers:
        found = {
            name: loss_and_gradients(f"{model} {BATCH} {corpus} {flags}", load)
            for name, (model, load, flags) in cases.items()
        }
    assert not open_transfers
    return found


@pytest.fixture(scope="module")
def on_ranks(corpus):
    return run_ranks(4, strictly, EXACT | ROUNDED, corpus)[0]


@functools.cache
def alone(model, load, corpus):
    return loss_and_gradients(f"{model} {BATCH} {corpus}", load)


@pytest.mark.parametrize("name", EXACT)
def test_fp32_matches_one_process(name, on_ranks, corpus):
    (loss, gradients), (expected_loss, expected) = on_ranks[name], alone(*EXACT[name][:2], corpus)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_tensors_close(gradients, expected)


@pytest.mark.parametrize("name", ROUNDED)
def test_narrow_types_are_as_close_to_fp32_as_in_one_process(name, on_ranks, corpus):
    """A layout adds a rounding to each sum over ranks. A quarter more error allows that, and no wrong scale."""
    model, load, _ = ROUNDED[name]
    in_fp32 = model.partition("--bf16")[0] + ("--moe-router-topk 2" if load == "half idle" else "")
    truth = {name: grad for name, grad in alone(in_fp32, load, corpus)[1].items() if ".experts." in name}
    assert relative_error(on_ranks[name][1], truth) < 1.25 * relative_error(alone(model, load, corpus)[1], truth)


def verdicts(corpus):
    """With each bad value in one weight that only the second rank has, and then without."""
    found = []
    for recipe in "tensorwise", "delayed", "blockwise":
        run = engines.build(CAPPED, corpus, experts(2), "--num-layers 1 --bf16 --fp8-format e4m3 --fp8-recipe", recipe)
        engines.step(run)  # Delayed scaling now saturates where it would have measured.
        weights = engines.masters(run)
        for value in math.nan, math.inf, 0:
            weights["layers.0.experts.3.up.weight"][0, 0] = value
            engines.set_weights(run, weights)
            found.append(engines.step(run, apply=False).finite)
    return found


def test_what_is_not_finite_on_one_rank_spoils_that_step_on_all_and_no_other(corpus):
    assert run_ranks(2, verdicts, corpus) == [[False, False, True] * 3] * 2
