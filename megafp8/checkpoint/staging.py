"""The host memory through which a save in the background passes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from megafp8.arithmetic import round_up

# PyTorch rounds each pinned allocation up to a power of two, so one buffer for all could take twice what it needs.
SLAB_BYTES = 2**26
_ALIGNMENT = 256


class Staging:
    """Pinned beside a GPU, so that the copies queue up at the link's full speed, and the host waits once for all.

    To pin memory takes longer than to fill it, so it is kept for the next save.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slabs: list[Tensor] = []

    def copies(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """They hold their values on return, and until the next call."""
        copies, slab, used = [], -1, 0
        for tensor in tensors:
            if slab < 0 or used + tensor.nbytes > len(self._slabs[slab]):
                slab, used = slab + 1, 0
                self._provide(slab, tensor.nbytes)
            copy = self._slabs[slab][used : used + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            # The source may be freed at once: whatever takes its memory next waits on the same stream.
            copies.append(copy.copy_(tensor, non_blocking=True))
            used += round_up(tensor.nbytes, _ALIGNMENT)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return copies

    def _provide(self, index: int, least_bytes: int) -> None:
        if index == len(self._slabs) or len(self._slabs[index]) < least_bytes:
            size, pinned = max(SLAB_BYTES, least_bytes), self._device.type == "cuda"
            self._slabs.insert(index, torch.empty(size, dtype=torch.uint8, pin_memory=pinned))
