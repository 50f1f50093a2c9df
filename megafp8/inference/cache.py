"""The KV cache: each attention layer's keys and values, for samples of different lengths.

A sample's token number `p` has slot `p`. The prompts come padded on the right, so a short one leaves slots with the
padding's keys. Its new tokens overwrite those one by one, and a mask hides the slots that they have not reached.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from megafp8.arithmetic import round_up
from megafp8.config import ModelConfig
from megafp8.model.rope import rope_table

SLOT_MULTIPLE = 256  # It grows by this many. A copy reads as much as one token's attention does.


class _View(NamedTuple):
    """What the new tokens see through one window."""

    seen: slice  # The slots that some of them see.
    visible: Tensor | None  # `[batch, 1, 1, seen]`, or None if each sees all of those.


class KvCache:
    """A `Past`. The prompts pass through first. Then `place` comes before each pass over new tokens."""

    def __init__(self, architecture: ModelConfig, device: torch.device) -> None:
        self.is_empty = True
        self._architecture = architecture
        self._device = device
        self._kept: dict[object, Tensor] = {}  # By layer, `[2, batch, kv_heads, slots, d]`: keys, then values.
        self._slots = 0
        self._table = self.angles = torch.empty(0)
        self._samples = self._positions = torch.empty(0)  # Where the new tokens go.
        self._windows = set(architecture.windows)
        self._views: dict[int | None, _View] = {}  # By window.

    def start(self, layer: object, k: Tensor, v: Tensor) -> None:
        self._kept[layer] = torch.stack([k.transpose(1, 2), v.transpose(1, 2)])

    def place(self, positions: list[int]) -> Tensor:
        """Say where each sample's new token stands. Returns that on the device."""
        first, last = min(positions), max(positions)
        if last >= self._slots:
            self._grow(round_up(last + 1, SLOT_MULTIPLE))
        self.is_empty = False
        self._samples = torch.arange(len(positions), device=self._device)
        self._positions = torch.tensor(positions, device=self._device)
        self.angles = self._table[self._positions]
        self._views = {window: self._view(first, last, window) for window in self._windows}
        return self._positions

    def attend(self, layer: object, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        keys, values = self._kept[layer].unbind()
        keys[self._samples, :, self._positions] = k[:, 0]
        values[self._samples, :, self._positions] = v[:, 0]
        # The Q heads that share a K head stand where a sequence of queries would, so no key is repeated.
        queries = q.view(q.shape[0], k.shape[2], -1, q.shape[3])
        seen, visible = self._views[window]
        out = functional.scaled_dot_product_attention(queries, keys[:, :, seen], values[:, :, seen], visible)
        return out.contiguous().view(q.shape)

    def keep(self, samples: list[int]) -> None:
        """Forget all other samples."""
        chosen = torch.tensor(samples, device=self._device)
        for layer, kept in self._kept.items():
            self._kept[layer] = kept.index_select(1, chosen)

    def _view(self, first: int, last: int, window: int | None) -> _View:
        seen = slice(0 if window is None else max(0, first - window), last + 1)
        if first == last:
            return _View(seen, None)
        behind = self._positions.view(-1, 1, 1, 1) - torch.arange(seen.start, seen.stop, device=self._device)
        return _View(seen, behind >= 0 if window is None else (behind >= 0) & (behind <= window))

    def _grow(self, slots: int) -> None:
        self._slots = slots
        self._table = rope_table(self._architecture, range(slots), self._device)
        for layer, kept in self._kept.items():
            # Zeros, since a masked slot's value is still multiplied by its weight of 0.
            self._kept[layer] = functional.pad(kept, (0, 0, 0, slots - kept.shape[3]))
