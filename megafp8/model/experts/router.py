"""The router: which experts each token goes to, and what weight each one's result gets.

Its product takes operands in the model's type and is never rounded to that, so logits, scores and weights are FP32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.fp8.gemm import multiply
from megafp8.kernels.definitions.routing import weights_of
from megafp8.model.experts.capacity import capacity_of, over_capacity
from megafp8.model.experts.ledger import Votes
from megafp8.model.init import matrix_init
from megafp8.model.inputs import Inputs
from megafp8.model.linear import add_bias_gradient
from megafp8.model.parameter import Init, Kind, Parameter, replicated
from megafp8.model.runtime import Runtime

EXPERT_BIAS = "expert_bias"  # Its name, after the router's.
SINKHORN_CEILING = 30.0  # Of a logit. Its exponential, times a factor of up to 1e8, is far within FP32.


class Choice(NamedTuple):
    wanted: Tensor  # Int32 [tokens, k]
    dropped: Tensor | None  # Which of those were over an expert's capacity.


class _Saved(NamedTuple):
    """What the backward pass needs."""

    logits: Tensor  # FP32 [tokens, experts]
    wanted: Tensor  # The choices before any was dropped, since those still count in the weights' sum.
    dropped: Tensor | None
    loads: Tensor | None  # Int32 [experts], after dropping.
    votes: Votes | None
    inputs: Inputs


@dataclass(frozen=True)
class Routing:
    chosen: Tensor  # Int32 [tokens, k], with -1 for a dropped pair.
    weights: Tensor  # FP32 [tokens, k]
    _router: "Router"
    _saved: _Saved | None

    def backward(self, weights_grad: Tensor, x: Tensor, x_grad: Tensor) -> None:
        """Given the router's input again, add to its gradient in place. Call it once for each microbatch."""
        assert self._saved, "this pass was not recorded"
        self._router.backward(self._saved, weights_grad, x, x_grad)


class Router:
    """Every tensor-parallel rank holds all of it, and routes its own tokens."""

    def __init__(self, prefix: str, config: Config, runtime: Runtime) -> None:
        """`prefix` starts its tensors' names, as `layers.3.` does."""
        model, grid = config.model, runtime.grid
        assert model.num_experts
        self.name = f"{prefix}router"
        self._kernels, self._grid, self._balancing = runtime.kernels, grid, config.balancing
        self._experts, self._k = model.num_experts, model.moe_router_topk

        def parameter(name: str, shape: tuple[int, ...], kind: Kind, init: Init, trains: bool = True) -> Parameter:
            piece = replicated(f"{self.name}.{name}", shape, grid.tp, partial=trains and grid.sp.size > 1)
            return Parameter(piece.name, [piece], kind, init, grid.data, trains=trains)

        shape = self._experts, model.hidden_size
        self.weight = parameter("weight", shape, "matrix", matrix_init(config, *shape, branches=1))
        self.bias = self.expert_bias = None
        if not model.disable_bias_linear:
            self.bias = parameter("bias", shape[:1], "vector", Init(config.random.init_method_std, "normal"))
        if model.moe_router_enable_expert_bias:
            self.expert_bias = parameter(EXPERT_BIAS, shape[:1], "vector", Init(), trains=False)
            self.expert_bias.stays_fp32 = True  # BF16 would lose steps of 0.001 once it had reached 0.5.
        self.parameters = [each for each in (self.weight, self.bias, self.expert_bias) if each]
        self.on_choice: Callable[[Choice], object] | None = None  # These two are an audit's: see `choices.py`.
        self.given: Choice | None = None

        self._score, self._scale = model.moe_router_score_function, model.moe_router_topk_scaling_factor or 1.0
        is_softmax = self._score == "softmax"
        self._normalised = not model.moe_router_pre_softmax if is_softmax else self._k > 1
        self._groups = self._kept_groups = 1
        if model.moe_router_num_groups and model.moe_router_group_topk:
            self._groups, self._kept_groups = model.moe_router_num_groups, model.moe_router_group_topk
        # Scores rise with their logits, which no device rounds in its own way. Only a sum can tell the two apart.
        has_sums = self.expert_bias is not None or self._kept_groups < self._groups
        self._by_scores = has_sums and not (is_softmax and self._normalised)

    def forward(self, x: Tensor, inputs: Inputs, recorded: bool) -> Routing:
        """Route the normalised `[own tokens, hidden]`. Only a pass that is `recorded` has a backward pass.

        A recomputation may repeat it: it changes no state, and the backward pass does all the counting.
        """
        logits = x.new_empty((len(x), self._experts), dtype=torch.float32)
        multiply(self._kernels, x, self.weight.read(), logits, self.bias.read().float() if self.bias else None, False)
        ledger = inputs.ledger if recorded else None
        loads = votes = None
        if ledger:
            counts = x.new_zeros((1 + inputs.batch, self._experts), dtype=torch.int32)
            loads, votes = counts[0], counts[1:] if ledger.takes_votes else None
        wanted, weights = (x.new_empty((len(x), self._k), dtype=dtype) for dtype in (torch.int32, torch.float32))
        choosing = self._score, self._by_scores, self._groups, self._kept_groups
        weighting, place = (self._normalised, self._scale), self._place(x, inputs) if ledger else (0, 1)
        bias = self._choice_bias(logits, inputs)
        self._kernels.route(logits, bias, *choosing, *weighting, *place, wanted, weights, loads, votes)

        dropped = None
        if self.given:
            wanted, dropped = self.given
            weights = weights_of(logits, wanted, self._score, self._normalised) * self._scale
        elif factor := self._balancing.capacity_factor:
            capacity = capacity_of(wanted.numel(), self._experts, factor)
            dropped = over_capacity(
                wanted, weights if self._balancing.moe_token_drop_policy == "probs" else None, capacity
            )
            loads = None if loads is None else loads.clamp_(max=capacity)
        if self.on_choice:
            self.on_choice(Choice(wanted, dropped))
        chosen = wanted
        if dropped is not None:
            chosen, weights = wanted.masked_fill(dropped, -1), weights.masked_fill_(dropped, 0)
        if not recorded:
            return Routing(chosen, weights, self, None)
        shared_votes = ledger.share_votes(votes) if ledger and votes is not None else None
        return Routing(chosen, weights, self, _Saved(logits, wanted, dropped, loads, shared_votes, inputs))

    def backward(self, saved: _Saved, weights_grad: Tensor, x: Tensor, x_grad: Tensor) -> None:
        kernels, logits_grad = self._kernels, self._logits_gradient(saved, weights_grad, x)
        multiply(kernels, logits_grad, self.weight.read().t(), x_grad, bias=None, accumulate=True)

        def product(out: Tensor, accumulate: bool) -> None:
            multiply(kernels, logits_grad.t(), x.t(), out, bias=None, accumulate=accumulate)

        if self.bias:
            add_bias_gradient(self.bias, logits_grad, kernels)
        if self.weight.trains:
            self.weight.add_product(product, kernels)
            self.weight.grad_ready()

    def _logits_gradient(self, saved: _Saved, weights_grad: Tensor, x: Tensor) -> Tensor:
        """In the model's type. It takes in the auxiliary losses, and books the microbatch."""
        logits, wanted, dropped, loads, votes, inputs = saved
        ledger = inputs.ledger
        prices = ledger.prices(self.name, votes, inputs.batch) if ledger and votes else None
        factors = ledger.factors if ledger else None
        terms = None if factors is None else logits.new_empty((len(logits), len(factors)))
        if dropped is not None:
            weights_grad = weights_grad.masked_fill(dropped, 0)
        grad, weighting = x.new_empty(logits.shape), (self._score, self._normalised, self._scale)
        place = self._place(x, inputs)
        self._kernels.route_backward(logits, wanted, weights_grad, *weighting, *place, prices, factors, grad, terms)
        if ledger and loads is not None:
            ledger.book(self.name, loads, terms)
        return grad

    def _choice_bias(self, logits: Tensor, inputs: Inputs) -> Tensor | None:
        if self.expert_bias:
            return self.expert_bias.read()
        if not (self._balancing.uses_sinkhorn and inputs.training):
            return None
        # One exponential that overflowed would make its expert's factor NaN, so that no token chose it. Each token is
        # scaled to an even sum anyway, so its logits may be lowered together.
        logits = logits - (logits.amax(dim=1, keepdim=True) - SINKHORN_CEILING).clamp_(min=0)
        for group in self._grid.sp, self._grid.cp:  # It balances the whole microbatch, however that is split.
            logits = group.all_gather(logits).wait()
        bias = logits.new_empty(self._experts)
        self._kernels.sinkhorn(logits, bias)
        return bias

    def _place(self, x: Tensor, inputs: Inputs) -> tuple[int, int]:
        """Where this rank's tokens start in its stretch of the microbatch, and a sequence's length there."""
        return self._grid.sp.rank * len(x), self._grid.sp.size * len(x) // inputs.batch
