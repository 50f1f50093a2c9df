"""PyTorch's grouped products, on stand-ins that keep its rules: which products take them, and what those compute."""

import functools
from collections import Counter

import pytest
import torch

from megafp8.errors import UserError
from megafp8.kernels import Kernels
from megafp8.kernels.backends import discovery
from megafp8.kernels.checks.samples import SampleCalls
from megafp8.kernels.definitions.grouped import GROUPED
from megafp8.kernels.table import check, definition_of
from megafp8.model.experts.runs import Runs
from megafp8.planner.expert_products import expert_products
from tests import runs
from tests.kernels import cards
from tests.kernels.harness import CPU
from tests.model.experts.grouped_checks import MODEL, RECIPES, assert_matches_float64, both_passes, built

ONE_LAUNCH, LOOP = "all experts in one launch", "one expert at a time"


def table(offers, strict=True):
    return Kernels.checked(discovery.Backend(CPU, offers), strict, lambda findings: [findings])


@functools.cache
def on(capability):
    return table(cards.grouped_offers(capability))


def counted(kernels):
    calls = Counter()
    return calls, kernels.wrapped(lambda name, kernel: lambda *arguments: (calls.update([name]), kernel(*arguments))[1])


@pytest.mark.parametrize(
    ("capability", "operations"),
    [(cards.HOPPER, GROUPED), ((10, 0), ["grouped_rows", "grouped_columns"]), (cards.ADA, []), ((12, 0), [])],
)
def test_each_card_gets_the_grouped_products_that_it_has_and_they_pass_their_check(capability, operations):
    assert set(on(capability).sources) == set(operations)


@pytest.mark.parametrize("operation", GROUPED)
def test_the_check_notices_a_product_that_misplaces_a_run(operation):
    def shifted(a, b, ends, *rest):
        definition_of(operation)(a, b, ends + torch.tensor([0, 16, 0], dtype=torch.int32), *rest)

    assert "differ" in check(discovery.Offer(operation, "", shifted, discovery.BF16_ERROR), CPU).problem


def test_products_that_fail_their_check_give_way_to_the_loop():
    def refuses(*arguments):
        raise RuntimeError("cutlass cannot implement")

    offers = [offer._replace(kernel=refuses) for offer in cards.grouped_offers()]
    with pytest.raises(UserError, match="cutlass cannot implement"):
        table(offers)
    with pytest.warns(RuntimeWarning, match="grouped_rows"):
        kernels = table(offers, strict=False)
    assert_matches_float64(built(f"--bf16 {RECIPES['e4m3']}", kernels), "e4m3")


@pytest.mark.parametrize(
    ("flags", "width", "recipe", "in_one_launch", "advice"),
    [
        ("--bf16", 80, "none", 3, ""),
        ("--bf16", 80, "e4m3", 3, ""),
        ("--bf16 --fp8-weight-cache", 80, "e4m3", 3, ""),
        ("--bf16", 80, "hybrid", 1, "--fp8-format e4m3"),
        ("--bf16 --no-fp8-wgrad", 80, "hybrid", 2, "--fp8-format e4m3"),
        ("--bf16", 80, "blockwise", 0, "--fp8-recipe tensorwise"),
        ("--bf16", 68, "e4m3", 0, "multiples of 16"),
        ("", 80, "none", 0, "--bf16"),
    ],
)
def test_the_layer_is_right_either_way_and_the_summary_says_which(flags, width, recipe, in_one_launch, advice):
    flags = f"{flags} {RECIPES[recipe]}"
    calls, kernels = counted(on(cards.HOPPER))
    wgrad_recipe = "none" if "--no-fp8-wgrad" in flags else None
    rounds_sums = in_one_launch > 1  # To BF16, whose values are up to 2^-8 off.
    assert_matches_float64(
        built(flags, kernels, width), recipe, wgrad_recipe, sum_tolerance=2**-8 if rounds_sums else 1e-5
    )
    assert sum(calls[name] for name in GROUPED) == 2 * in_one_launch
    lines = expert_products(runs.config(MODEL, width, flags).replace(device="cuda"), kernels)
    assert sum(len(line.split(":")[0].split(",")) for line in lines if ONE_LAUNCH in line) == in_one_launch
    assert all(advice in line for line in lines if LOOP in line)


@pytest.mark.parametrize(("kept", "loops"), [("experts", False), (r"0\.experts experts\.mlp_in", True)])
def test_the_summary_tells_of_a_loop_only_while_bf16_layers_leaves_some_experts_in_fp8(kept, loops):
    config = runs.config(MODEL, 80, "--bf16 --fp8-format hybrid --fp8-recipe delayed --bf16-layers", kept)
    assert any(LOOP in line for line in expert_products(config.replace(device="cuda"), on(cards.HOPPER))) == loops


@pytest.mark.parametrize("flags", ["", RECIPES["e4m3"], f"{RECIPES['e4m3']} --fp8-weight-cache"])
def test_launches_do_not_grow_with_the_experts_and_the_runs_stay_on_the_device(flags, monkeypatch):
    monkeypatch.setattr(Runs, "spans", lambda _: pytest.fail("the runs were read"))
    launches = []
    for count in 4, 16:
        calls, kernels = counted(on(cards.HOPPER))
        linear = built(f"--bf16 {flags} --num-experts {count}", kernels)
        groups = Runs.of_counts([3] * count, linear.alignment, CPU)
        both_passes(linear, groups, *(torch.ones(groups.rows, width, dtype=torch.bfloat16) for width in (144, 160)))
        launches.append(calls)
    assert launches[0] == launches[1]


def test_a_result_that_shares_its_memory_is_refused():
    a, b, ends, out = next(SampleCalls(torch.bfloat16, 16, 16).grouped_rows())
    with pytest.raises(ValueError, match="must have its memory to itself"):
        on(cards.HOPPER).grouped_rows(a, b, ends, torch.cat([out, out])[: len(out)])
