"""What the operations of `definitions/routing.py` accept."""

import torch
from torch import Tensor

from megafp8.kernels.checks.rules import FLOATS, FP32, MATRIX
from megafp8.kernels.checks.validator import Call
from megafp8.kernels.definitions.routing import SCORES

INT32 = torch.int32
MOST_EXPERTS, MOST_CHOICES, MOST_LOSSES = 1024, 32, 3  # The flags' limits keep within these.


def route(
    call: Call,
    logits: Tensor,
    bias: Tensor | None,
    score: str,
    by_scores: bool,
    groups: int,
    kept_groups: int,
    normalised: bool,
    scale: float,
    first: int,
    stretch: int,
    chosen: Tensor,
    weights: Tensor,
    loads: Tensor | None,
    votes: Tensor | None,
) -> None:
    tokens, experts = _logits(call, logits)
    call.may_read(bias, FP32, (experts,))
    _, k = call.writes(chosen, INT32, (tokens, ...))
    _choices(call, score, k, experts)
    call.require(1 <= kept_groups <= min(groups, k) and experts % groups == 0, "the groups must divide the experts")
    call.require(k <= kept_groups * experts // groups, "the kept groups must hold `k` experts")
    call.writes(weights, FP32, (tokens, k))
    call.may_write(loads, INT32, (experts,))
    if votes is not None:
        _sequences(call, call.writes(votes, INT32, (..., experts))[0], tokens, first, stretch)


def route_backward(
    call: Call,
    logits: Tensor,
    chosen: Tensor,
    weights_grad: Tensor,
    score: str,
    normalised: bool,
    scale: float,
    first: int,
    stretch: int,
    prices: Tensor | None,
    factors: Tensor | None,
    logits_grad: Tensor,
    terms: Tensor | None,
) -> None:
    tokens, experts = _logits(call, logits)
    _, k = call.reads(chosen, INT32, (tokens, ...))
    _choices(call, score, k, experts)
    call.reads(weights_grad, FP32, (tokens, k))
    call.writes(logits_grad, FLOATS, (tokens, experts))
    if factors is None or terms is None:
        call.require(prices is None and factors is None and terms is None, "losses need `factors` and `terms`")
        return
    losses = call.reads(factors, FP32, (...,))[0] - 1
    call.require(0 <= losses <= MOST_LOSSES and (prices is None) == (not losses), "each loss needs its prices")
    call.writes(terms, FP32, (tokens, losses + 1))
    if prices is not None:
        _sequences(call, call.reads(prices, FP32, (..., losses * experts))[0], tokens, first, stretch)


def sinkhorn(call: Call, logits: Tensor, bias: Tensor) -> None:
    call.writes(bias, FP32, _logits(call, logits)[1:])


def _logits(call: Call, logits: Tensor) -> tuple[int, ...]:
    shape = call.reads(logits, FP32, MATRIX)
    call.require_of(logits, 1 <= shape[1] <= MOST_EXPERTS, f"must have from 1 to {MOST_EXPERTS} experts")
    return shape


def _choices(call: Call, score: str, k: int, experts: int) -> None:
    call.require(score in SCORES, f"`score` must be one of {', '.join(SCORES)}")
    call.require(1 <= k <= min(experts, MOST_CHOICES), f"`k` must be from 1 to {MOST_CHOICES}, and within the experts")


def _sequences(call: Call, sequences: int, tokens: int, first: int, stretch: int) -> None:
    call.require(first >= 0 and stretch > 0 and first + tokens <= sequences * stretch, "each token needs a sequence")
