"""The extension that a combination's features ask for."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

import megafp8
from tests.extension import zoo


class _Heads(nn.Module):
    """With a scale for each head. It forms its scores itself, since for PyTorch's attention a plan is only a bound."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.scales = nn.Parameter(0.3 + 0.05 * torch.randn(heads, 1, 1))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return (self.scales * (q @ k.mT)).masked_fill(~mask, -torch.inf).softmax(dim=-1) @ v


def _own_layers(site: megafp8.Site) -> list:
    """Every door but the MLP's core, which experts refuse."""
    return [
        site.attention(core=_Heads) if site.layer == 1 else site.attention(),
        site.per_token("gate", lambda: zoo.Gate(site.hidden_size)),
        *([site.per_sequence("conv", lambda: zoo.Convolution(site.hidden_size))] if site.layer == 0 else []),
        site.mlp(after=lambda: nn.RMSNorm(site.hidden_size, eps=0.1)),
    ]


def _own_activation(site: megafp8.Site) -> list:
    return [site.attention(), site.mlp(core=lambda width: zoo.Channels(width, site.gated))]


def _own_rule(parameter: megafp8.ParameterInfo) -> megafp8.Rule | None:
    """It leaves some tensors of each kind to `--optimizer`. Its `exp_avg` is a first moment, as Adam's is."""
    is_own = parameter.kind in ("extension", "words") or any(name in parameter.name for name in ("qkv", "down"))
    return megafp8.Rule(torch.optim.Adamax, eps=1e-4) if is_own else None


def extension_for(features: Collection[str]) -> megafp8.Extension | None:
    doors = {
        "own layers": {"block": _own_layers},
        "own activation": {"block": _own_activation},
        "own loss": {"losses": {"own_loss": lambda t: 0.1 * (t.logsumexp - t.target).square()}},
        "own optimizer": {"optimizer": _own_rule},
    }
    given = {door: value for name in doors if name in features for door, value in doors[name].items()}
    return megafp8.Extension(**given) if given else None
