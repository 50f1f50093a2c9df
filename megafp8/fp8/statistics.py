"""What the casts did to each layer's weights, activations and gradients during one step."""

from typing import Any

import torch
from torch import Tensor

from megafp8.kernels import GROUP, Fp8Tensor
from megafp8.kernels.definitions.casts import decoded
from megafp8.kernels.definitions.slicing import row_slices
from megafp8.parallel.grid import Control


class Statistics:
    """Sums on the device while `active`. The sums are slow, so a run turns them on only every so many steps."""

    def __init__(self) -> None:
        self.active = False
        self._sums: dict[tuple[str, str], Tensor] = {}  # FP64: amax, largest scale, values, underflowed, saturated.

    def record(self, layer: str, role: str, original: Tensor | None, cast: Fp8Tensor) -> None:
        """Compare a matrix with its cast. Without the `original`, as for weights held in FP8, nothing underflows."""
        sums = self._sums.setdefault((layer, role), cast.scales.new_zeros(5, dtype=torch.float64))
        scale, columns = cast.scales.max(), slice(0, cast.data.shape[1])
        # A value saturates if it would have rounded past the largest code, which is half a step beyond it.
        ceiling = scale * torch.finfo(cast.data.dtype).max * (1 + 1 / 28)
        for rows in row_slices(len(cast.data), columns.stop, multiple=GROUP):
            rounded = decoded(cast, rows, columns)
            magnitude = (rounded if original is None else original[rows].float()).abs()
            sums[:2] = torch.maximum(sums[:2], torch.stack([magnitude.max(), scale]))
            sums[2] += magnitude.numel()
            sums[3:] += torch.stack([((magnitude > 0) & (rounded == 0)).sum(), (magnitude > ceiling).sum()])

    def collect(self, control: Control) -> list[dict[str, Any]]:
        """Join every rank's sums into one row a tensor, on rank 0, and start afresh. This reads the device."""
        values = torch.stack(list(self._sums.values())).tolist() if self._sums else []
        joined: dict[tuple[str, str], list[list[float]]] = {}
        for theirs in control.gather_on_first(dict(zip(self._sums, values, strict=True))):
            for site, sums in theirs.items():
                joined.setdefault(site, []).append(sums)
        self._sums = {}
        rows = []
        for (layer, role), parts in joined.items():
            amax, scale, count, underflowed, saturated = zip(*parts, strict=True)
            shares = dict(underflow=sum(underflowed) / sum(count), saturated=sum(saturated) / sum(count))
            rows.append(dict(layer=layer, tensor=role, amax=max(amax), scale=1 / max(scale), **shares))
        return rows
