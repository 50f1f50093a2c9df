"""The experts' kernels where the sample calls do not reach: at their limits, on many blocks, and on extreme logits."""

import pytest
import torch
from torch.nn.functional import softplus

from megafp8.arithmetic import round_up
from megafp8.kernels import Fp8Tensor
from megafp8.kernels.checks.comparison import FP32_ERROR, copied, mismatch
from megafp8.kernels.checks.routing_rules import MOST_CHOICES, MOST_EXPERTS
from megafp8.kernels.checks.samples import SampleCalls
from megafp8.kernels.definitions import routing
from megafp8.kernels.table import definition_of
from tests.kernels import toolchain
from tests.kernels.harness import CPU, ON_CPU, ON_GPU, backend_named, same_bytes, table_of

on_native_backends = pytest.mark.parametrize(
    "backend", [*ON_CPU, "simulated", "simulated-reversed", ON_GPU], indirect=True
)


def assert_matches(backend, operation, *call, error=FP32_ERROR):
    kernel = getattr(table_of(backend), operation)
    assert mismatch(kernel, definition_of(operation), call, backend.device, error) == ""


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def sorting(tokens, k, experts, alignment):
    """The first experts get most of the pairs."""
    skewed = torch.rand(tokens, k, generator=torch.Generator().manual_seed(0)) ** 3
    rows = round_up(tokens * k + experts * alignment, max(1, alignment))
    tables = integers(experts), integers(experts), integers(tokens, k), integers(rows)
    return (skewed * (experts + 1)).int() - 1, alignment, *tables


def routed(logits, k, score="softmax", bias=None, groups=(1, 1), normalised=True, stretch=50):
    tokens, experts = logits.shape
    counts = integers(experts), integers(tokens // stretch + 2, experts)
    rule = score, bias is not None, *groups, normalised, 1.0
    return logits, bias, *rule, 7, stretch, integers(tokens, k), torch.zeros(tokens, k), *counts


@on_native_backends
@pytest.mark.parametrize(("tokens", "k", "experts", "alignment"), [(16_500, 8, 128, 16), (9_000, 4, 66_000, 0)])
def test_more_pairs_than_one_turn_of_the_blocks_takes_are_sorted(backend, tokens, k, experts, alignment):
    """The second has so many experts that the workspace limits the blocks."""
    assert_matches(backend, "sort_pairs", *sorting(tokens, k, experts, alignment))


@on_native_backends
@pytest.mark.parametrize(
    ("tokens", "experts", "k", "groups"),
    [(2, MOST_EXPERTS, MOST_CHOICES, (64, 32)), (3, 40, 32, (40, 32)), (120, 33, 3, (3, 1)), (5, 1, 1, (1, 1))],
)
def test_routing_matches_at_its_limits_and_across_blocks_and_sequences(backend, tokens, experts, k, groups):
    samples = SampleCalls(torch.float32, tokens, experts)
    logits, bias = samples.logits(experts), samples.normal(experts, spread=0.01)
    assert_matches(backend, "route", *routed(logits, k, "softmax", bias, groups, normalised=False))
    assert_matches(backend, "route", *routed(logits, k, groups=groups))
    # An expert that is chosen twice gets both gradients, and one out of range is taken as the nearest.
    chosen, prices = samples.indices(tokens, k, count=experts), samples.normal(4, 2 * experts).abs()
    upstream, factors = samples.normal(tokens, k), samples.normal(3)
    for score in routing.SCORES:
        outputs = samples.matrix(), samples.normal(tokens, 3)
        call = logits, chosen, upstream, score, False, 1.0, 7, 50, prices, factors, *outputs
        assert_matches(backend, "route_backward", *call)


@on_native_backends
def test_equal_logits_and_zeros_of_either_sign_go_to_the_first_experts(backend):
    logits = torch.zeros(3, 64)
    logits[1, :40], logits[2, ::2] = -0.0, torch.nan
    assert_matches(backend, "route", *routed(logits, 6, groups=(4, 2)))


@pytest.mark.parametrize("score", ["sigmoid", "sqrtsoftplus"])
def test_a_score_far_below_zero_keeps_its_digits(kernels, score):
    """Normalising makes such scores into weights of ordinary size. A logit of 40 is itself only good to 2e-6."""
    logits = torch.linspace(-40, 40, 161).unsqueeze(1)
    call = routed(logits, 1, score, normalised=False)
    kernels.route(*call)
    exact = logits.double().sigmoid() if score == "sigmoid" else softplus(logits.double(), threshold=50).sqrt()
    torch.testing.assert_close(call[-3].double(), exact, rtol=4e-6, atol=0)


@on_native_backends
def test_sinkhorn_goes_on_beyond_the_steps_that_have_a_launch_each(backend, monkeypatch):
    """Sharp logits settle slowly. Stopping a step apart moves the bias by the tolerance, hence the error allowed."""
    logits = torch.randn(40, 6, generator=torch.Generator().manual_seed(2)) * 15
    logits -= logits.amax(dim=1, keepdim=True)
    assert_matches(backend, "sinkhorn", logits, torch.zeros(6), error=5e-4)
    settled, early = torch.zeros(2, 6)
    routing.sinkhorn(logits, settled)
    monkeypatch.setattr(routing, "SINKHORN_STEPS", 65)
    routing.sinkhorn(logits, early)
    assert (early - settled).abs().max() > 2e-3 * settled.abs().max()


@on_native_backends
def test_sinkhorn_ends_without_tokens_and_on_logits_that_are_not_finite(backend):
    for logits in torch.zeros(0, 5), torch.full((40, 5), torch.nan), torch.full((40, 5), 100.0):
        assert_matches(backend, "sinkhorn", logits, torch.ones(5))


@pytest.mark.parametrize("backend", [ON_GPU], indirect=True)
@pytest.mark.parametrize(("experts", "k"), [(128, 8), (8, 2)])
def test_a_real_microbatch_is_routed_rightly_and_alike_every_time(backend, experts, k):
    """Here hundreds of blocks add to the same counts, and hand sums from launch to launch."""
    logits = SampleCalls(torch.float32, 16_384, experts).logits(experts)
    calls = {"route": routed(logits, k, stretch=4090), "sinkhorn": (logits, torch.zeros(experts))}
    calls["sort_pairs"] = sorting(len(logits), k, experts, 128)
    for operation, call in calls.items():
        assert_matches(backend, operation, *call, error=5e-3 if operation == "sinkhorn" else FP32_ERROR)
        results = [copied(call, backend.device) for _ in range(5)]
        for arguments in results:
            getattr(table_of(backend), operation)(*arguments)
        assert all(same_bytes(results[0], other) for other in results)


def test_the_launches_do_not_grow_with_the_experts():
    kernels, launches = table_of(backend_named("simulated")), []
    counter = toolchain.counter(toolchain.simulator(toolchain.PLAIN), "launch_count")
    for experts in 2, 64:
        samples, counter.value = SampleCalls(torch.bfloat16, 8, 8), 0
        weights, amaxes = samples.normal(8 * experts, 8), torch.zeros(experts)
        kernels.route(*routed(samples.logits(experts), 2))
        kernels.sort_pairs(*sorting(8, 2, experts, 16))
        kernels.amax_stacked(weights, amaxes)
        kernels.quantize_stacked(weights, amaxes, cast := Fp8Tensor.empty_stack(experts, 8, 8, 0, CPU), None)
        kernels.transpose_stacked(cast.data, experts, torch.empty_like(cast.data))
        launches.append(counter.value)
    assert launches == [8, 8]
