"""`--z-loss-coeff`: a penalty on the square of each token's logsumexp.

Cross entropy does not change if all of a token's logits move together, so nothing else keeps them from drifting to
where BF16 rounds them coarsely. The penalty's gradient is a multiple of the softmax, which the loss's kernel writes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from megafp8.extension.definition import TokenLogits

Z_LOSS = "output_z_loss"  # Its name in the totals, the metrics and the log.


@dataclass(frozen=True)
class ZLoss:
    """It has the methods of an extension's `LogitLosses`, with the gradient written out."""

    coefficient: float

    def values(self, logits: TokenLogits) -> dict[str, Tensor]:
        return {Z_LOSS: self.coefficient * logits.logsumexp.square()}

    def values_and_gradients(self, logits: TokenLogits, weights: Tensor) -> tuple[dict[str, Tensor], TokenLogits]:
        slope = 2 * self.coefficient * logits.logsumexp * weights
        return self.values(logits), TokenLogits(logsumexp=slope, target=torch.zeros_like(slope))
