"""Zeroed scalars for kernels to raise to an amax."""

import torch
from torch import Tensor


class Amaxes:
    """Hands them out from a buffer that one launch clears, and starts another when that is used up."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._count, self._device = count, device
        self._unused: list[Tensor] = []

    def take(self) -> Tensor:
        """FP32 `[1]`."""
        if not self._unused:
            self._unused = list(torch.zeros(self._count, 1, dtype=torch.float32, device=self._device).unbind())
        return self._unused.pop()
