"""Named sums that all ranks share through a step's one reduction, and its one read of the device. And maxima."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from megafp8.parallel.copies import to_device
from megafp8.parallel.group import Group


class Totals:
    """Every rank names the same sums in the same order, also those that it adds nothing to."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._places = {name: index for index, name in enumerate(names)}
        self._sums = torch.zeros(len(names), dtype=torch.float64, device=device)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Tensor:
        """FP64 `[1]`, to be added to."""
        return self._sums.narrow(0, self._places[name], 1)

    def stretch(self, first: str, count: int) -> Tensor:
        """FP64 `[count]`: the sums that were named from `first` on."""
        return self._sums.narrow(0, self._places[first], count)

    def read(self, group: Group, from_host: Mapping[str, float]) -> dict[str, float]:
        """The sums over the group, and those of the numbers that the host knows. On `meta` they are all zero."""
        return self.read_with(None, group, from_host)[0]

    def read_with(
        self, table: Tensor | None, group: Group, from_host: Mapping[str, float]
    ) -> tuple[dict[str, float], list[float]]:
        """As `read`, and in the same message the sum of an FP64 `table` whose entries have no names, flat."""
        host = to_device(np.array(list(from_host.values()), dtype=np.float64), self._sums.device)
        parts = [self._sums, host] if table is None else [self._sums, host, table.flatten()]
        names, sums = [*self._places, *from_host], _on_host(group.all_reduce(torch.cat(parts)).wait())
        return dict(zip(names, sums, strict=False)), sums[len(names) :]


class Maxima:
    """Named magnitudes, to be raised to the greatest on any rank. NaN counts as the greatest."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._places = {name: index for index, name in enumerate(names)}
        self._maxima = torch.zeros(len(names), dtype=torch.float32, device=device)

    def __getitem__(self, name: str) -> Tensor:
        """FP32 `[1]`."""
        return self._maxima.narrow(0, self._places[name], 1)

    def raise_to(self, name: str, magnitude: Tensor) -> None:
        maximum = self[name]
        torch.maximum(maximum, magnitude, out=maximum)

    def read(self, group: Group) -> dict[str, float]:
        group.all_reduce_amax(self._maxima).wait()
        return dict(zip(self._places, _on_host(self._maxima), strict=True))


def _on_host(vector: Tensor) -> list[float]:
    return [0.0] * len(vector) if vector.is_meta else vector.tolist()
