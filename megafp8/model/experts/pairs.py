"""(Token, expert) pairs in the order of their experts: from tokens to such rows, and from the rows back to tokens."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megafp8.fp8 import Source
from megafp8.kernels import Kernels
from megafp8.kernels.definitions.sinks import Input


@dataclass(frozen=True)
class Pairs:
    """The two tables of `kernels/definitions/dispatch.py`. All `weights` are FP32 `[tokens, k]`."""

    places: Tensor  # int32 [tokens, k]: each pair's row, or -1 if it was dropped.
    pairs: Tensor  # int32 [rows]: each row's pair, or -1 if it is padding.
    kernels: Kernels

    @classmethod
    def sorted(
        cls, chosen: Tensor, experts: int, rows: int, alignment: int, kernels: Kernels
    ) -> tuple["Pairs", Tensor, Tensor]:
        """The pairs, each expert's count of them, and the ends of the runs. An `alignment` of 0 pads no run."""
        counts, ends = chosen.new_empty(experts), chosen.new_empty(experts)
        places, pairs = chosen.new_empty(chosen.shape), chosen.new_empty(rows)
        kernels.sort_pairs(chosen, alignment, counts, ends, places, pairs)
        return cls(places, pairs, kernels), counts, ends

    @classmethod
    def in_order(cls, tokens: int, device: torch.device, kernels: Kernels) -> "Pairs":
        """For one expert that takes every token."""
        rows = torch.arange(tokens, dtype=torch.int32, device=device)
        return cls(rows.unsqueeze(1), rows, kernels)

    def permuted(self, x: Tensor, weights: Tensor | None = None, amax: Tensor | None = None) -> Source:
        """Each row's token of `x`, times its pair's weight. No row is beyond the `amax`, if one is given."""
        flat = None if weights is None else weights.reshape(-1)
        write = partial(self.kernels.permute, x, self.pairs, self.places.shape[1], flat)
        return Source((len(self.pairs), x.shape[1]), x, write, amax=amax)

    def combined(self, rows: Tensor, weights: Tensor | None = None, base: Tensor | None = None) -> Tensor:
        """For each token, the weighted sum of its rows. Given a `base`, it is added into that."""
        out = rows.new_empty(len(self.places), rows.shape[1]) if base is None else base
        self.kernels.combine(rows, self.places, weights, base, out)
        return out

    def weights_gradient(self, grad: Tensor, rows: Input) -> Tensor:
        """From the gradient of what `combined` made of these rows."""
        out = grad.new_empty(self.places.shape, dtype=torch.float32)
        self.kernels.combine_backward(grad, rows, self.places, out)
        return out
