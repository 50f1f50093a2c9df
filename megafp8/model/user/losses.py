"""A user's losses on the logits, through two numbers a token.

Each sees a token's logsumexp and its target's logit. The first has the softmax as its gradient and the second a one-hot
row. So whatever the losses are, autograd need only give two weights a token, and whole logits still never exist.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from megafp8.extension.definition import TokenLogits
from megafp8.model.runtime import Runtime
from megafp8.model.user.blame import blamed
from megafp8.model.user.module import gradients_of, require_one_for_each_token


class LogitLosses:
    def __init__(self, functions: Mapping[str, Callable[[TokenLogits], Tensor]], runtime: Runtime) -> None:
        self.functions = functions
        self._runtime = runtime

    def values(self, logits: TokenLogits, trial: bool = False) -> dict[str, Tensor]:
        losses = {}
        for name, function in self.functions.items():
            with blamed(f"the extension's loss {name}", self._runtime.device, trial), self._runtime.around_user_code():
                losses[name] = function(logits)
            require_one_for_each_token(losses[name], logits.target.shape, f"The extension's loss {name}")
        return losses

    def values_and_gradients(self, logits: TokenLogits, weights: Tensor) -> tuple[dict[str, Tensor], TokenLogits]:
        """The gradients are those of the losses' sum, under these `weights` of the tokens."""
        leaves = TokenLogits(*(each.detach().requires_grad_() for each in logits))
        with torch.enable_grad():
            losses = self.values(leaves)
            with blamed("the gradient of the extension's losses", self._runtime.device):
                gradients = gradients_of([(loss, weights) for loss in losses.values()], leaves)
        return {name: loss.detach() for name, loss in losses.items()}, TokenLogits(*gradients)
