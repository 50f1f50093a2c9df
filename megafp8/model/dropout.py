"""Hidden dropout, fused with the bias and the residual addition around it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megafp8.kernels import Kernels
from megafp8.model.inputs import Inputs
from megafp8.model.layer import Residual


@dataclass(frozen=True)
class Dropout:
    """Hidden dropout at one site. The mask follows from the tokens' identities, so none is saved."""

    rate: float
    key: int
    kernels: Kernels

    def forward(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, inputs: Inputs) -> Residual:
        """`residual + dropout(x + bias)`, in place."""
        rate = self.rate if inputs.training else 0.0
        if not rate and bias is None:
            return Residual(x) if residual is None else Residual(residual, x)
        self.kernels.dropout(x, bias, residual, rate, self.key, inputs.identities, x)
        return Residual(x)

    def backward(self, grad: Tensor, inputs: Inputs) -> Tensor:
        if not (self.rate and inputs.training):
            return grad
        out = torch.empty_like(grad)
        self.kernels.dropout(grad, None, None, self.rate, self.key, inputs.identities, out)
        return out
