"""Experts in the optimizer: however their state is shared out and wherever it lives, they step as in one process."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megafp8
from megafp8.engine.layer_statistics import LayerStatistics
from megafp8.optim.muon.newton_schulz import NewtonSchulz
from megafp8.training.guards.weight_checks import diverged_ranks
from tests import engines
from tests.engine.test_layer_statistics import flattened
from tests.model.experts.mixtures import BIASED, GATED, SHARED
from tests.optim.test_muon import check_against_float64, in_small_pieces
from tests.parallel.test_layouts import assert_same_numbers, one_process, strict_trajectories
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close
from tests.runs import EVERYTHING, assert_identical, layout, relative_error

# See tests/parallel/test_layouts.py for the epsilon.
STEPS = "--num-layers 1 --global-batch-size 8 --clip-grad 0.5 --adam-eps 1e-4"
FSDP, TWICE = "--use-megatron-fsdp", "--num-distributed-optimizer-instances 2"
NARROW = "--bf16 --use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8"
WITH_BIAS = f"{SHARED} --moe-router-score-function sigmoid --moe-router-enable-expert-bias"
ONE_FROZEN = rf"{SHARED} --freeze experts\.0\.gate experts\.[23]\.down"
RUNS = [
    (BIASED, layout(ep=2, sharded=True)),
    (BIASED, f"{layout(etp=2, sharded=True)} --offload gradients"),  # Two ranks hold each last bias.
    (BIASED, f"{layout(tp=4, sp=True, etp=1, ep=2)} {FSDP}"),  # Only the experts have copies.
    (GATED, f"{layout(ep=4)} {FSDP}"),  # Only they have none.
    (GATED, f"{layout(ep=2)} {FSDP} {TWICE} {EVERYTHING}"),
    (WITH_BIAS, f"{layout(tp=2, sp=True, etp=1)} {FSDP} {TWICE}"),
    (WITH_BIAS, f"{layout(cp=2, ep=2)} {FSDP} {EVERYTHING}"),
    (ONE_FROZEN, f"{layout(ep=2, sharded=True)} {TWICE}"),  # The ranks' buckets differ.
]


@pytest.mark.slow
def test_fp32_matches_one_process(corpus):
    found = run_ranks(4, strict_trajectories, *((model, STEPS, corpus, flags) for model, flags in RUNS))[0]
    for (model, _), ours in zip(RUNS, found, strict=True):
        assert_same_numbers(ours, one_process(model, STEPS, corpus))


def matrix_bytes(*flags):
    """Of gradients and of moments that this rank keeps on the device, for each of the model's expert weights."""
    run = engines.build(*flags)
    buckets = [each for each in run.engine.optimizer.buckets if ".experts." in each.parameters[0].name]
    grads = sum(bucket.gradients.kept.nbytes for bucket in buckets)
    moments = sum(moment.values.nbytes for bucket in buckets for moment in bucket.held.state.values())
    return grads / (4 * 3 * 32 * 32), moments / (4 * 3 * 32 * 32)


def narrow_runs(corpus):
    flags = SHARED, STEPS, corpus, NARROW, "--moe-ffn-hidden-size 32"
    sharded = layout(ep=2, sharded=True)
    frozen = rf"{sharded} {TWICE} --freeze experts\.0\.gate --ddp-bucket-size 1"
    runs = strict_trajectories(*((*flags, each) for each in (sharded, f"{sharded} {EVERYTHING}", frozen)))
    layouts = layout(ep=2), sharded, f"{layout(tp=4, sp=True, etp=1, ep=2)} {FSDP}"
    return runs, [matrix_bytes(*flags, each) for each in layouts]


@pytest.mark.slow
def test_narrow_state_is_divided_among_the_copies_and_offloading_changes_no_bit(corpus):
    (ours, offloaded, frozen), sizes = run_ranks(4, narrow_runs, corpus)[0]
    assert sizes == [(1, 1), (1, 0.5), (0.5, 0.5)]
    assert offloaded[:2] == ours[:2]
    assert_identical(offloaded.weights, ours.weights)
    alone = engines.trajectory(SHARED, STEPS, corpus, NARROW, "--moe-ffn-hidden-size 32", steps=1)
    assert_tensors_close(ours.gradients, alone.gradients, tolerance=0.02)  # A few roundings to BF16.
    assert relative_error(ours.gradients, frozen.gradients) < 0.01


MUON_LAYOUTS = [
    f"{GATED} {layout(ep=2, sharded=True)}",
    f"{GATED} {layout(tp=2, sp=True, etp=1, ep=2)}",
    f"{GATED} {layout(etp=2)} {FSDP} {EVERYTHING}",
    f"{GATED} {layout(tp=2, sp=True, ep=2)}",
]


def check_muon(corpus):
    """Returns how many matrices of each shape this rank orthogonalised at each layout, in three steps."""
    counts, iterate = [], NewtonSchulz.__call__

    def counted(self, batch, *scratch):
        counts[-1][batch.shape[1:]] += len(batch)
        iterate(self, batch, *scratch)

    with patch.object(NewtonSchulz, "__call__", counted):
        for flags in MUON_LAYOUTS:
            counts.append(Counter())
            check_against_float64(flags, corpus, "--num-layers 1 --global-batch-size 8 --num-experts 10")
    in_small_pieces()
    check_against_float64(BIASED, layout(etp=2, sharded=True), corpus, "--num-layers 1 --global-batch-size 8")
    return counts


@pytest.mark.slow
def test_muon_takes_each_experts_matrices_once_and_follows_float64(corpus):
    experts, router, shared = {(48, 32): 10, (32, 24): 10}, {(10, 32): 1}, {(80, 32): 1, (32, 40): 1, (1, 32): 1}
    a_step = {(32, 32): 2, (16, 32): 2, **experts, **router, **shared}
    for flags, counts in zip(MUON_LAYOUTS, zip(*run_ranks(4, check_muon, corpus), strict=True), strict=True):
        assert sum(counts, Counter()) == {shape: 3 * count for shape, count in a_step.items()}, flags


def test_muon_joins_gate_and_up_of_the_experts_beside_a_frozen_one(corpus):
    check_against_float64(ONE_FROZEN, corpus, "--num-layers 1")


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def launches_of_updates(corpus):
    counts = []
    for experts in 8, 32:
        flags = layout(etp=2), "--optimizer muon --kernels reference --num-experts", experts
        run = engines.build(SHARED, STEPS, corpus, *flags)
        outcome = engines.step(run, apply=False)
        with run.engine.observed_by(LayerStatistics(run.engine)), Launches() as launches:
            run.engine.apply(outcome, 1, run.schedule.at(0))
        counts.append(launches.count)
    return counts


def test_a_measured_update_takes_no_launch_for_each_expert(corpus):
    for few, many in run_ranks(2, launches_of_updates, corpus):
        assert many - few < 32 - 8  # The router's shape changes too, and with it who orthogonalises what.


def sgd_for_the_stacks(parameter):
    """Chosen by the shape, which must be the whole model's on every rank."""
    return megafp8.Rule(torch.optim.SGD, momentum=0.9) if parameter.shape in ((192, 32), (128, 24)) else None


def measured(*flags):
    run = engines.build(*flags, extension=megafp8.Extension(optimizer=sgd_for_the_stacks))
    figures = flattened(engines.measured_step(run))
    totals = run.engine.grid.world.all_reduce(run.engine.optimizer.diagnostics(gradients=True)).wait()
    rules = Counter(rule.name for rule in run.engine.optimizer.rules.values())
    return figures, float(totals[0]), rules, engines.masters(run)


@pytest.mark.slow
def test_a_users_rule_and_the_statistics_by_layer_match_one_process(corpus):
    flags = BIASED, STEPS, corpus, "--swiglu"
    figures, squares, rules, weights = run_ranks(4, measured, *flags, layout(ep=2, etp=2, sharded=True))[0]
    alone = measured(*flags)
    assert figures == pytest.approx(alone[0], rel=1e-5) and squares == pytest.approx(alone[1], rel=1e-6)
    assert rules == alone[2] and rules["SGD(momentum_buffer)"] == 2
    assert_tensors_close(weights, alone[3])


def verdicts(corpus):
    """After a sound step; with an expert's weight changed on rank 1; and with the expert bias changed on rank 2."""
    run = engines.build(WITH_BIAS, STEPS, corpus, "--bf16", layout(ep=2, sharded=True))
    engines.step(run)
    found, by_name = [diverged_ranks(run.engine)], {each.name: each for each in run.engine.model.parameters}
    for rank, name in (1, "layers.0.experts.down.weight"), (2, "layers.0.router.expert_bias"):
        weights = by_name[name].read()
        sound = weights.clone()
        weights.view(-1)[-1] += run.control.rank == rank
        found.append(diverged_ranks(run.engine))
        weights.copy_(sound)
    return found


@pytest.mark.slow
def test_an_expert_is_compared_with_its_own_copies(corpus):
    assert run_ranks(4, verdicts, corpus)[0] == [[], [1, 3], [2]]
