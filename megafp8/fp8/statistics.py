"""What the casts did to each linear layer's weights, activations and gradients during one step.

Where several ranks cast the same tensor, or a recomputation casts it again, each cast counts. That moves no share.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.kernels import GROUP, Fp8Tensor, Kernels
from megafp8.kernels.definitions.slicing import row_slices
from megafp8.parallel import Group, Totals
from megafp8.parallel.totals import Maxima

ROLES = "input", "weight", "gradient"
COMPARED_AT_ONCE = 1 << 25  # Values, which take 64 MB of scratch.
_COUNTS = "non-zero", "still non-zero", "saturated"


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

    def begin(self, linears: Iterable[str], kernels: Kernels, device: torch.device) -> None:
        """Every rank names the same linear layers, also those that it does not hold."""
        self.active = True
        self._kernels = kernels
        self._sites = {f"{linear} {role}": (linear, role) for linear in linears for role in ROLES}
        self._values = dict.fromkeys(self._sites, 0)
        self._counts = Totals([f"{site} {name}" for site in self._sites for name in _COUNTS], device)
        self._maxima = Maxima([f"{site} {name}" for site in self._sites for name in ("amax", "scale")], device)

    def has_seen(self, linear: str, role: str) -> bool:
        return self._values[f"{linear} {role}"] > 0

    def record(self, linear: str, role: str, original: Tensor, cast: Fp8Tensor, may_saturate: bool = False) -> None:
        """Compare a matrix with its cast. It `may_saturate` only under one scale that is not from its own amax."""
        site, (height, width) = f"{linear} {role}", original.shape
        self._values[site] += original.numel()
        self._kernels.amax(original, self._maxima[f"{site} amax"])
        self._maxima.raise_to(f"{site} scale", cast.scales.max())
        for rows in row_slices(height, width, GROUP, COMPARED_AT_ONCE):
            part = original[rows]
            scratch = part.sign()
            self._count(f"{site} non-zero", scratch)
            self._kernels.dequantize(cast.tile(rows, slice(0, width)), scratch)
            self._count(f"{site} still non-zero", scratch.sign_())
            if may_saturate:
                ceiling = cast.scales * _saturation_point(cast.data.dtype)
                self._count(f"{site} saturated", torch.abs(part, out=scratch).gt_(ceiling))

    def collect(self, world: Group) -> list[CastFigures]:
        """Of each tensor that some rank has cast. This reads the device."""
        self.active = False
        counts, maxima = self._counts.read(world, self._values), self._maxima.read(world)
        found = []
        for site, (linear, role) in self._sites.items():
            if not counts[site]:
                continue
            amax, scale = maxima[f"{site} amax"], 1 / maxima[f"{site} scale"]
            non_zero, still_non_zero, saturated = (counts[f"{site} {name}"] for name in _COUNTS)
            values = counts[site] if math.isfinite(amax * scale) else math.nan  # Such a tensor has no shares.
            found.append(
                CastFigures(linear, role, amax, scale, (non_zero - still_non_zero) / values, saturated / values)
            )
        return found

    def _count(self, name: str, signs: Tensor) -> None:
        """Of values that are 0, 1 or -1. On a GPU, `count_nonzero` would first write 9 bytes for each."""
        self._kernels.sum_squares(signs.view(-1), self._counts[name])


def _saturation_point(format: torch.dtype) -> float:
    """A value saturates if it would have rounded past the format's largest value: from half a step beyond that."""
    numbers = torch.finfo(format)
    last_step = numbers.eps * 2 ** math.floor(math.log2(numbers.max))
    return numbers.max + last_step / 2
