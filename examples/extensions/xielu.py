"""A learned activation inside the MLP: xIELU (Huang and Schlag, 2024).

    torchrun pretrain_gpt.py FLAGS --extension examples/extensions/xielu.py:EXTENSION

The linear layers around it stay in FP8 and tensor-parallel. It has no gate, so leave out --swiglu.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import megafp8

SLOPE = 0.5  # At zero.


class XIELU(nn.Module):
    """A parabola above zero and an exponential below, each with a learned curvature."""

    def __init__(self, curvature: float = 0.8) -> None:
        super().__init__()
        # Softplus keeps both positive, so they start at its inverse.
        self.positive = nn.Parameter(torch.tensor(math.log(math.expm1(curvature))))
        self.negative = nn.Parameter(torch.tensor(math.log(math.expm1(curvature - SLOPE))))

    def forward(self, x: Tensor) -> Tensor:
        above, below = x.clamp(min=0), x.clamp(max=0)
        parabola = F.softplus(self.positive) * above.square()
        exponential = (SLOPE + F.softplus(self.negative)) * (torch.expm1(below) - below)
        return SLOPE * x + parabola + exponential


def block(site: megafp8.Site) -> list:
    return [site.attention(), site.mlp(core=XIELU)]


EXTENSION = megafp8.Extension(block=block)
