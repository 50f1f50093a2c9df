"""What the casts did to each layer's weights, activations and gradients during one step."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megafp8.kernels import GROUP, Fp8Tensor
from megafp8.kernels.definitions.casts import decoded
from megafp8.kernels.definitions.slicing import row_slices
from megafp8.parallel.grid import Control


class Sums(NamedTuple):
    """What one rank has seen of one tensor. On the device it is an FP64 vector in this order."""

    amax: float
    largest_scale: float
    values: float  # This and the next two are counts.
    underflowed: float
    saturated: float


MAXIMA, VALUES, LOST = slice(0, 2), 2, slice(3, 5)  # Places in that vector.


class Statistics:
    """Sums on the device while `active`. The sums are slow, so a run turns them on only every so many steps."""

    def __init__(self) -> None:
        self.active = False
        self._sums: dict[tuple[str, str], Tensor] = {}  # By layer and role.

    def record(self, layer: str, role: str, original: Tensor | None, cast: Fp8Tensor) -> None:
        """Compare a matrix with its cast. Without the `original`, as for weights held in FP8, nothing underflows."""
        sums = self._sums.setdefault((layer, role), cast.scales.new_zeros(len(Sums._fields), dtype=torch.float64))
        scale = cast.scales.max()
        columns = slice(0, cast.data.shape[1])
        ceiling = scale * _saturation_point(cast.data.dtype)
        for rows in row_slices(len(cast.data), columns.stop, multiple=GROUP):
            rounded = decoded(cast, rows, columns)
            magnitude = (rounded if original is None else original[rows].float()).abs()
            sums[MAXIMA] = torch.maximum(sums[MAXIMA], torch.stack([magnitude.max(), scale]))
            sums[VALUES] += magnitude.numel()
            underflowed = ((magnitude > 0) & (rounded == 0)).sum()
            saturated = (magnitude > ceiling).sum()
            sums[LOST] += torch.stack([underflowed, saturated])

    def collect(self, control: Control) -> list[dict[str, Any]]:
        """Join every rank's sums into one row a tensor, on rank 0, and start afresh. This reads the device."""
        values = torch.stack(list(self._sums.values())).tolist() if self._sums else []
        joined: dict[tuple[str, str], list[Sums]] = {}
        for theirs in control.gather_on_first(dict(zip(self._sums, values, strict=True))):
            for site, sums in theirs.items():
                joined.setdefault(site, []).append(Sums(*sums))
        self._sums = {}
        return [_row(layer, role, by_rank) for (layer, role), by_rank in joined.items()]


def _saturation_point(format: torch.dtype) -> float:
    """A value saturates if it would have rounded past the format's largest value: from half a step beyond that."""
    numbers = torch.finfo(format)
    last_step = numbers.eps * 2 ** math.floor(math.log2(numbers.max))
    return numbers.max + last_step / 2


def _row(layer: str, role: str, by_rank: list[Sums]) -> dict[str, Any]:
    values = sum(sums.values for sums in by_rank)
    return dict(
        layer=layer,
        tensor=role,
        amax=max(sums.amax for sums in by_rank),
        scale=1 / max(sums.largest_scale for sums in by_rank),
        underflow=sum(sums.underflowed for sums in by_rank) / values,
        saturated=sum(sums.saturated for sums in by_rank) / values,
    )
