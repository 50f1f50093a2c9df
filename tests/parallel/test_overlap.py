"""`--tp-comm-overlap`: the same numbers and bytes, with every buffer poisoned until its transfer is waited for."""

import itertools
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from megafp8.fp8 import Amaxes, Source
from megafp8.model import Parameter, block
from megafp8.model.linear import Linear
from megafp8.model.parameter import Init, split
from megafp8.parallel import Group, Traffic
from megafp8.parallel.rounds import rounds
from tests import engines
from tests.fp8.test_recipes import RECIPES, products
from tests.parallel.test_layouts import MODELS, PRECISIONS, assert_same_numbers, one_process, strict_trajectories
from tests.parallel.test_traffic import sent_in_a_step
from tests.ranks import run_ranks
from tests.runs import GPT, LLAMA, assert_identical, layout, relative_error, stored_state, train
from tests.strict import strict_transfers

OVERLAP = "--tp-comm-overlap"
TP2 = f"{layout(tp=2, sp=True)} {OVERLAP}"
SELECTIVE = "--recompute-granularity selective --recompute-modules core_attn mlp"


@pytest.mark.parametrize("ranks", range(2, 20))
def test_the_rounds_meet_every_other_rank_once(ranks):
    assert [distance for each in rounds(ranks) for distance in each] == list(range(1, ranks))
    assert all(rounds(ranks)) and len(rounds(ranks)) <= 4


def test_on_a_gpu_the_host_waits_for_the_event_of_a_few_calls_ago(monkeypatch):
    numbers, awaited = itertools.count(), []
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=partial(awaited.append, next(numbers))))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    group = Group("tp", [0, 1], 0, None, Traffic())
    for _ in range(6):
        group.stay_within(4, torch.device("cuda", 0))
    assert awaited == [0, 1]


def postponing_every_other(*runs):
    """Only an MLP far wider than these would postpone a weight gradient by itself."""
    results = []
    for index, run in enumerate(runs):
        with patch.object(block, "HIDING_WIDTH", block.HIDING_WIDTH if index % 2 else 0):
            results += strict_trajectories(run)
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "flags", "sizes"),
    [
        (2, f"{layout(tp=2, sp=True)} {SELECTIVE}", "--num-layers 2"),
        (4, f"{layout(tp=4, sp=True)} --recompute-granularity full", "--num-layers 2"),
        (4, layout(tp=2, sp=True, cp=2), "--num-layers 2"),
        (8, layout(tp=8, sp=True), "--num-attention-heads 8 --num-layers 1"),  # Rounds with several peers.
        (8, layout(tp=2, sp=True, pp=2, virtual=2, sharded=True), ""),
    ],
    ids=["TP 2", "TP 4", "TP 2 CP 2", "TP 8", "TP 2 PP 2 DP 2"],
)
def test_fp32_matches_one_process(ranks, flags, sizes, corpus):
    models = [f"{model} --global-batch-size 4 {sizes}" for model in MODELS.values()]
    results = run_ranks(ranks, postponing_every_other, *((model, corpus, flags, OVERLAP) for model in models))
    for model, result in zip(models, results[0], strict=True):
        assert_same_numbers(result, one_process(model, corpus))


@pytest.mark.slow
def test_narrow_types_are_as_close_to_fp32_as_in_one_process(corpus):
    """The limits are those of the other layouts."""
    model = f"{MODELS['llama']} --num-layers 2 --global-batch-size 8"
    precisions = {flags: rounding for flags, rounding in PRECISIONS.items() if "grad-reduce" not in flags}
    precisions["--bf16 --fp8-format hybrid --no-fp8-wgrad --fp8-weight-cache"] = 2**-4
    truth = one_process(model, corpus)
    results = run_ranks(2, postponing_every_other, *((model, corpus, TP2, precision) for precision in precisions))
    for (precision, rounding), result in zip(precisions.items(), results[0], strict=True):
        alone = relative_error(one_process(model, corpus, precision).gradients, truth.gradients)
        assert relative_error(result.gradients, truth.gradients) < 1.25 * alone
        assert result.losses == pytest.approx(truth.losses, rel=rounding / 4)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["hybrid", "delayed", "blockwise"])
def test_postponing_a_weight_gradient_changes_no_bit(recipe, corpus):
    run = GPT, corpus, TP2, "--bf16 --recompute-granularity selective", RECIPES[recipe]
    postponing, plain = run_ranks(2, postponing_every_other, run, run)[0]
    assert_identical(postponing.weights, plain.weights)


def linear_errors(recipe, column, tokens):
    """Against casts written out in float64. The first rank's tokens are a hundred times the others."""
    engine = engines.build(GPT, "--mock-data", RECIPES[recipe], TP2).engine
    group, random = engine.grid.tp, torch.Generator().manual_seed(0)
    x, matrix, grad = (torch.randn(*s, generator=random) for s in ((tokens, 288), (320, 288), (tokens, 320)))
    x[:4] *= 100
    grad[:4] *= 100

    def own(whole, axis):
        return whole.chunk(group.size, axis)[group.rank].clone()

    weight = Parameter(
        "weight", [split("weight", matrix.shape, int(not column), group)], "matrix", Init(), engine.grid.data
    )
    weight.data = own(matrix, int(not column))
    weight.grad = torch.full_like(weight.data, torch.nan)
    layer = Linear(weight, None, column, engine.model.fp8.recipe(0, "qkv"), engine.runtime, recipe != "no wgrad", True)
    own_x, own_grad, amaxes = own(x, int(not column)), own(grad, int(column)), Amaxes(2, x.device)
    with strict_transfers() as open_transfers:
        out, amax = layer.forward(Source.of(own_x), amaxes)
        backward = layer.backward(Source.of(own_grad), amaxes)
        x_grad = backward.input_gradient().wait()
        backward.add_weight_gradient(layer.input_again(Source.of(own_x), amax))
    assert not open_transfers
    if column:
        _, x_term, weight_grad = products(recipe, x, weight.data, own_grad)
        by_shard = [
            products(recipe, *pair[:1], weight.data, pair[1])[0]
            for pair in zip(x.chunk(2), own_grad.chunk(2), strict=True)
        ]
        expected = torch.cat(by_shard), group.reduce_scatter(x_term).wait(), weight_grad
    else:
        out_term, *rest = products(recipe, own_x, weight.data, grad)
        expected = group.reduce_scatter(out_term).wait(), *rest
    return max(relative_error(*pair) for pair in zip((out, x_grad, weight.grad), expected, strict=True))


def errors_of_each_case():
    cases = [(recipe, column, tokens) for recipe in RECIPES for column in (True, False) for tokens in (34, 288)]
    return {case: linear_errors(*case) for case in cases}


@pytest.mark.slow
def test_a_shard_has_its_own_scale_forwards_and_all_share_one_in_the_weight_gradient():
    for errors in run_ranks(2, errors_of_each_case):
        assert max(errors.values()) < 1e-6, errors


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["hybrid", "delayed", "blockwise"])
def test_recomputation_changes_no_bit_and_a_run_resumes_exactly(recipe, corpus, tmp_path):
    flags = LLAMA, corpus, TP2, "--bf16 --no-fp8-activations --hidden-dropout 0.1 --fp8-weight-cache", RECIPES[recipe]
    train(*flags, "--save", tmp_path / "whole", ranks=2)
    train(*flags, SELECTIVE, "--exit-interval 2 --fp8-stats-interval 1 --save", tmp_path / "halves", ranks=2)
    train(*flags, "--recompute-granularity full --save", tmp_path / "halves", "--load", tmp_path / "halves", ranks=2)
    assert_identical(stored_state(tmp_path / "halves"), stored_state(tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "most"),
    [("", 1), ("--fp8-format hybrid", 1.001), ("--fp8-format hybrid --fp8-recipe blockwise", 0.93)],
)
def test_no_more_bytes_are_sent_but_the_scales_and_blockwise_inputs_travel_in_fp8(precision, most):
    plain, overlapped = (run_ranks(2, sent_in_a_step, flags, precision)[0] for flags in (layout(tp=2, sp=True), TP2))
    assert overlapped["tp", "send"] > 0 and sum(overlapped.values()) <= most * sum(plain.values())
