"""The KV cache: each attention layer's keys and values, for samples of different lengths.

A sample's token number `p` has slot `p`. The prompts come padded on the right, so a short one leaves slots with the
padding's keys. Its new tokens overwrite those one by one, and a mask hides the slots that they have not reached.

A layer with a sliding window has only the `window + 1` slots that a token sees, as a ring: token `p` takes the place of
the one that has just left the window. The keys are rotated before they are kept, so their order does not matter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from megafp8.arithmetic import round_up
from megafp8.config import ModelConfig
from megafp8.model.rope import rope_table

SLOT_MULTIPLE = 256  # It grows by this many. A copy reads as much as one token's attention does.


class _View(NamedTuple):
    """Where the new tokens go, and what they see, in the layers that have one window."""

    slots: Tensor  # `[batch]`.
    seen: slice  # The slots that some of them see.
    visible: Tensor | None  # `[batch, 1, 1, seen]`, or None if each sees all of those.


class KvCache:
    """A `Past`. The prompts pass through first. Then `place` comes before each pass over new tokens."""

    def __init__(self, architecture: ModelConfig, device: torch.device, prompt_lengths: Sequence[int]) -> None:
        self.is_empty = True
        self._architecture = architecture
        self._device = device
        self._prompt_ends = torch.tensor(prompt_lengths, device=device).view(-1, 1) - 1
        self._kept: dict[object, Tensor] = {}  # By layer, `[2, batch, kv_heads, slots, d]`: keys, then values.
        self._windows: dict[object, int | None] = {}  # By layer.
        self._slots = 0
        self._table = self.angles = torch.empty(0)
        self._samples = self._positions = torch.empty(0)  # Where the new tokens go.
        self._views: dict[int | None, _View] = {}  # By window.

    def start(self, layer: object, k: Tensor, v: Tensor, window: int | None) -> None:
        if window is not None and k.shape[1] > window + 1:
            ends, slots = self._prompt_ends, torch.arange(window + 1, device=self._device)
            latest = (ends - (ends - slots) % (window + 1)).clamp(min=0)  # Of each prompt's tokens, for each slot.
            k, v = (each.take_along_dim(latest[:, :, None, None], dim=1) for each in (k, v))
        self._kept[layer] = torch.stack([k.transpose(1, 2), v.transpose(1, 2)])
        self._windows[layer] = window

    def place(self, positions: list[int]) -> Tensor:
        """Say where each sample's new token stands. Returns that on the device."""
        first, last = min(positions), max(positions)
        if last >= self._slots:
            self._grow(round_up(last + 1, SLOT_MULTIPLE))
        self.is_empty = False
        self._samples = torch.arange(len(positions), device=self._device)
        self._positions = torch.tensor(positions, device=self._device)
        self.angles = self._table[self._positions]
        self._views = {window: self._view(first, last, window) for window in set(self._windows.values())}
        return self._positions

    def attend(self, layer: object, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self._kept[layer].unbind()
        slots, seen, visible = self._views[self._windows[layer]]
        keys[self._samples, :, slots] = k[:, 0]
        values[self._samples, :, slots] = v[:, 0]
        # The Q heads that share a K head stand where a sequence of queries would, so no key is repeated.
        queries = q.view(q.shape[0], k.shape[2], -1, q.shape[3])
        out = functional.scaled_dot_product_attention(queries, keys[:, :, seen], values[:, :, seen], visible)
        return out.contiguous().view(q.shape)

    def keep(self, samples: list[int]) -> None:
        """Forget all other samples."""
        chosen = torch.tensor(samples, device=self._device)
        for layer, kept in self._kept.items():
            self._kept[layer] = kept.index_select(1, chosen)

    def _view(self, first: int, last: int, window: int | None) -> _View:
        used = _within(window, last + 1)
        visible = None
        if first + 1 < used:
            visible = torch.arange(used, device=self._device) <= self._positions.view(-1, 1, 1, 1)
        return _View(self._positions % used, slice(used), visible)

    def _grow(self, slots: int) -> None:
        self._slots = slots
        self._table = rope_table(self._architecture, range(slots), self._device)
        for layer, kept in self._kept.items():
            # Zeros, since a masked slot's value is still multiplied by its weight of 0.
            self._kept[layer] = functional.pad(kept, (0, 0, 0, _within(self._windows[layer], slots) - kept.shape[3]))


def _within(window: int | None, slots: int) -> int:
    return slots if window is None else min(slots, window + 1)
