"""What the casts did to each linear layer's weights, activations and gradients during one step.

Where several ranks cast the same tensor, or a recomputation casts it again, each cast counts. That moves no share.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.kernels import Fp8Tensor
from megafp8.parallel import Group, Totals
from megafp8.parallel.totals import Maxima

ROLES = "input", "weight", "gradient"
COUNTED_AT_ONCE = 1 << 24  # Values. FP32 counts this far exactly.


class CastFigures(NamedTuple):
    """Of one tensor, over all ranks and microbatches. It is a row of the metrics."""

    layer: str
    tensor: str  # One of `ROLES`.
    amax: float
    scale: float  # The least factor that values were multiplied by.
    underflow: float  # The share of the values that were not zero and became zero.
    saturated: float


class Statistics:
    """The recipes record their casts here while it is `active`, which is from `begin` to `collect`."""

    def __init__(self) -> None:
        self.active = False

    def begin(self, linears: Iterable[str], device: torch.device) -> None:
        """Every rank names the same linear layers, also those that it does not hold."""
        self.active = True
        self._sites = {f"{linear} {role}": (linear, role) for linear in linears for role in ROLES}
        self._values = dict.fromkeys(self._sites, 0)
        self._lost = Totals([f"{site} {end}" for site in self._sites for end in ("underflow", "saturated")], device)
        self._maxima = Maxima([f"{site} {name}" for site in self._sites for name in ("amax", "scale")], device)

    def has_seen(self, linear: str, role: str) -> bool:
        return self._values[f"{linear} {role}"] > 0

    def record(self, linear: str, role: str, original: Tensor, cast: Fp8Tensor, may_saturate: bool = False) -> None:
        """Compare a tensor with its cast. It `may_saturate` only under one scale that is not from its own amax."""
        site = f"{linear} {role}"
        self._values[site] += original.numel()
        self._maxima.raise_to(f"{site} scale", cast.scales.max())
        parts = (each.reshape(-1).split(COUNTED_AT_ONCE) for each in (original, cast.data))
        for before, after in zip(*parts, strict=True):
            self._maxima.raise_to(f"{site} amax", torch.linalg.vector_norm(before, math.inf))
            self._lost[f"{site} underflow"].add_(_non_zeros(before) - _non_zeros(after.to(torch.bfloat16)))
            if may_saturate:
                ceiling = cast.scales * _saturation_point(cast.data.dtype)
                self._lost[f"{site} saturated"].add_(_non_zeros(before.abs().gt_(ceiling)))

    def collect(self, world: Group) -> list[CastFigures]:
        """Of each tensor that some rank has cast. This reads the device."""
        self.active = False
        sums, maxima = self._lost.read(world, self._values), self._maxima.read(world)
        return [
            CastFigures(
                layer=linear,
                tensor=role,
                amax=maxima[f"{site} amax"],
                scale=1 / maxima[f"{site} scale"],
                underflow=max(0.0, sums[f"{site} underflow"]) / sums[site],  # A scale of NaN leaves no zero.
                saturated=sums[f"{site} saturated"] / sums[site],
            )
            for site, (linear, role) in self._sites.items()
            if sums[site]
        ]


def _non_zeros(x: Tensor) -> Tensor:
    """It reads `x` once, where on a GPU `count_nonzero` would first write 9 bytes for each value."""
    return torch.linalg.vector_norm(x, 0, dtype=torch.float32)


def _saturation_point(format: torch.dtype) -> float:
    """A value saturates if it would have rounded past the format's largest value: from half a step beyond that."""
    numbers = torch.finfo(format)
    last_step = numbers.eps * 2 ** math.floor(math.log2(numbers.max))
    return numbers.max + last_step / 2
