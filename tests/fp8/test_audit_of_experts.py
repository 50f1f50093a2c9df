"""Both audits on a mixture of experts: they measure rounding, and not the choices that rounding tips."""

import contextlib
from unittest import mock

import pytest
import torch

from megafp8.engine import audit
from megafp8.engine.memory import Tracker
from megafp8.model.sketch import SIDE, Sketches
from tests import engines
from tests.checkpoint.models import save
from tests.cli import test_audit as command
from tests.fp8.test_audit_in_training import AUDIT, FP8, audited, by_two_runs, sketched_gradients
from tests.model.experts.mixtures import BIASED, GATED, SHARED, experts
from tests.planner.plans import SMALL, planned
from tests.ranks import run_ranks
from tests.runs import LLAMA, assert_identical, layout, relative_error, rows, stored_state, train

WIDE = "--moe-ffn-hidden-size 72"  # Its experts' rows are folded, and the second rank's start inside a fold.
BALANCED = "--moe-aux-loss-coeff 0.1 --moe-router-score-function sigmoid --moe-router-enable-expert-bias"


@pytest.mark.parametrize("flags", [GATED, rf"{BIASED} --freeze experts\.1\. --moe-router-topk-scaling-factor 2"])
def test_where_no_choice_can_change_the_figures_are_those_of_two_runs(flags, corpus):
    flags = flags, corpus, "--bf16 --moe-router-topk 4 --global-batch-size 2 --moe-aux-loss-coeff 0.1"
    found, expected = audited(*flags, "--fp8-format hybrid"), by_two_runs("--fp8-format hybrid", *flags)
    assert "layers.1.experts.down" in found.errors
    # The repeated choices come in FP8's order, so a few of the sums over them round apart in BF16.
    assert found.errors == pytest.approx(expected.errors, rel=0.02)


@pytest.mark.parametrize("capacity", ["", "--moe-expert-capacity-factor 1"])
def test_tipped_choices_do_not_count_as_errors(capacity, corpus):
    flags = LLAMA, corpus, FP8, "--num-experts 32 --moe-router-topk 4 --seq-length 64 --init-method-std 0.06", capacity
    repeated = audited(*flags).errors["layers.1.experts.down"]
    with mock.patch.object(audit, "given_choices", lambda *_: contextlib.nullcontext()):
        assert audited(*flags).errors["layers.1.experts.down"] > 1.5 * repeated


def test_an_audit_changes_no_bit_of_a_mixture_s_training(corpus, tmp_path):
    flags = SHARED, corpus, FP8, BALANCED
    train(*flags, "--save", tmp_path / "plain")
    train(*flags, AUDIT, 2, "--save", tmp_path / "audited", "--metrics-file", tmp_path / "metrics")
    assert_identical(stored_state(tmp_path / "audited"), stored_state(tmp_path / "plain"))
    assert all(0 < row["errors"]["layers.0.experts.mlp_in"] < 0.5 for row in rows(tmp_path / "metrics", "fp8_audit"))


def test_the_planner_takes_an_audited_step():
    flags = SMALL, FP8, "--num-experts 8 --num-layers 6"
    assert planned(*flags, AUDIT, 2)["peak_bytes"] >= planned(*flags)["peak_bytes"]


def both_ways(flags, layouts):
    return [(audited(*flags, each, FP8), by_two_runs(FP8, *flags, each)) for each in layouts]


def audited_with(flags, layouts):
    return [audited(*flags, each) for each in layouts]


def on_two_ranks(flags):
    shared = layout(tp=2, sp=True, etp=2), layout(tp=2, sp=True, ep=2, etp=1), layout(tp=2, sp=True, etp=1)
    one_microbatch = *flags, "--bf16 --moe-router-topk 4 --global-batch-size 2"
    replicated = "", experts(ep=2), "--use-megatron-fsdp"
    sketches = sketched_gradients(*flags, WIDE, shared[1])
    return both_ways(one_microbatch, shared), audited_with((*flags, FP8), replicated), sketches


@pytest.mark.slow
def test_the_experts_shares_add_up_over_the_ranks(corpus):
    first, second = run_ranks(2, on_two_ranks, (SHARED, corpus))
    assert first[:2] == second[:2]
    assert relative_error(first[2] + second[2], sketched_gradients(SHARED, corpus, WIDE)) < 1e-5
    for found, expected in first[0]:
        assert found.errors == pytest.approx(expected.errors, rel=0.02)
    # Over two replicas, experts in either layout get the same tokens, but with other scales.
    plain, parallel, sharded = (each.errors for each in first[1])
    assert sharded == pytest.approx(plain, rel=1e-6) and parallel == pytest.approx(plain, rel=0.3)


def test_the_command_blames_the_experts_that_have_an_outlier_and_its_advice_works(corpus, tmp_path):
    run = engines.build(SHARED, corpus, "--init-method-std 0.03")
    save(run, tmp_path / "sound")
    weights = engines.masters(run)
    weights["layers.1.experts.2.up.weight"][5] *= command.FACTOR
    weights["layers.1.experts.2.down.weight"][:, 5] /= command.FACTOR
    engines.set_weights(run, weights)
    save(run, tmp_path / "sick")
    data = f"--data-path {corpus.split()[1]} --device cpu --microbatches 2 --micro-batch-size 4"
    sound, sick = (command.audited(tmp_path / name, data) for name in ("sound", "sick"))
    assert sound["advice"] == [] and 0.02 < sound["layers"]["layers.0.experts.down"]["weight_gradient"] < 0.08
    assert set(sick["blamed"]) == {"layers.1.experts.mlp_in", "layers.1.experts.down"}
    assert sick["advised"]["error"] < min(0.5 * sick["error"], 1.1 * sound["error"])


def test_a_share_takes_the_same_memory_to_fold_wherever_it_starts():
    """The planner takes one rank for all, and another's share of an expert may lie across the fold."""
    peaks = []
    for first in 0, SIDE - 4:
        with Tracker() as tracker:
            folded = Sketches({}, torch.device("cpu"))._folded(torch.ones(12, 32), first, SIDE, axis=0)
        assert folded.any(dim=1).nonzero().flatten().tolist() == sorted(row % SIDE for row in range(first, first + 12))
        peaks.append(tracker.peak)
    assert peaks[0] == peaks[1]
