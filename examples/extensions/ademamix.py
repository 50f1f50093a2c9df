"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024): Adam with a second, much slower mean of the gradients.

    torchrun pretrain_gpt.py FLAGS --extension examples/extensions/ademamix.py:EXTENSION

It is an ordinary `torch.optim` class. The run shards and saves its state, and gives it the rate and the weight decay.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

import megafp8


class AdEMAMix(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Tensor], lr: float, alpha: float = 5.0, warmup: int = 10_000) -> None:
        """The slow mean's weight `alpha` and its half-life both grow linearly over `warmup` steps."""
        super().__init__(params, dict(lr=lr, betas=(0.9, 0.999, 0.9999), eps=1e-8, alpha=alpha, warmup=warmup))

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                self._update(weight, self.state[weight], group)

    def _update(self, weight: Tensor, state: dict, group: dict) -> None:
        if not state:
            state.update({name: torch.zeros_like(weight) for name in ("fast", "slow", "square")}, step=0)
        state["step"] += 1
        beta1, beta2, final_beta3 = group["betas"]
        warmed = min(1.0, state["step"] / group["warmup"])
        beta3 = math.exp(1 / ((1 - warmed) / math.log(beta1) + warmed / math.log(final_beta3)))
        state["fast"].lerp_(weight.grad, 1 - beta1)
        state["slow"].lerp_(weight.grad, 1 - beta3)
        state["square"].lerp_(weight.grad.square(), 1 - beta2)
        mean = state["fast"] / (1 - beta1 ** state["step"]) + warmed * group["alpha"] * state["slow"]
        root = (state["square"] / (1 - beta2 ** state["step"])).sqrt_().add_(group["eps"])
        weight.addcdiv_(mean, root, value=-group["lr"])


def optimizer(parameter: megafp8.ParameterInfo) -> megafp8.Rule | None:
    """Gains and biases stay with AdamW."""
    return None if parameter.kind == "vector" else megafp8.Rule(AdEMAMix, alpha=8.0)


EXTENSION = megafp8.Extension(optimizer=optimizer)
