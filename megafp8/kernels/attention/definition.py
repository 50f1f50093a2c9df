"""Causal attention: the interface of every backend, and its definition in plain PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megafp8.kernels.table import Kernels

QUERY_BLOCK = 128
# From the output's gradient to new tensors with those of q, k and v.
AttentionBackward = Callable[[Tensor], Sequence[Tensor]]


class Mask(NamedTuple):
    """What a token may not see, besides later tokens."""

    window: int | None = None  # It sees itself and this many before it.
    starts: Tensor | None = None  # Int32 offsets into the flattened batch where a document starts, then its end.
    longest: int = 0  # Tokens in the longest of those documents.


class Attention(Protocol):
    name: str

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float, key: int, training: bool
    ) -> tuple[Tensor, AttentionBackward]:
        """Attend with `q`, `[batch, seq, heads, d]`, over `k` and `v`, which may have fewer heads. All are views.

        Returns the contiguous output and, if `training`, a backward pass to call once. That holds only the four
        tensors and a number for each head and token, until it is called. The same `key` gives the same dropout.
        """


class DryAttention:
    """Holds what a real backend holds, and computes nothing."""

    name = "none"

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float, key: int, training: bool
    ) -> tuple[Tensor, AttentionBackward]:
        held = [q, k, v, q.new_empty(*q.shape)]

        def backward(grad: Tensor) -> list[Tensor]:
            gradients = empty_gradients(*held[:3])
            held.clear()
            return gradients

        return held[-1], backward


class BlockedAttention:
    """The definition: FP32 scores for a block of queries at a time, formed again in the backward pass."""

    name = "blocked PyTorch"

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float, key: int, training: bool
    ) -> tuple[Tensor, AttentionBackward]:
        length, groups, scale = q.shape[1], k.shape[2], q.shape[3] ** -0.5
        held = [(q, k, v)]
        out = q.new_empty(q.shape)
        keys, values = _stacked(k, groups), _stacked(v, groups)

        def drop(weights: Tensor, rows: slice, seen: slice) -> Tensor:
            return self._drop(weights, dropout, key, length, rows, seen) if dropout else weights

        for rows, seen, _, weights in _softmax_blocks(q, keys, mask):
            _unstack(drop(weights, rows, seen) @ values[:, seen], out[:, rows])

        def backward(grad: Tensor) -> list[Tensor]:
            q, k, v = held.pop()
            q_grad, k_grad, v_grad = gradients = empty_gradients(q, k, v)
            keys, values = _stacked(k, groups), _stacked(v, groups)
            keys_grad, values_grad = torch.zeros_like(keys), torch.zeros_like(values)
            for rows, seen, queries, weights in _softmax_blocks(q, keys, mask):
                upstream = _stacked(grad[:, rows], groups)
                values_grad[:, seen] += drop(weights, rows, seen).mT @ upstream
                weights_grad = drop(upstream @ values[:, seen].mT, rows, seen)
                scores_grad = torch.ops.aten._softmax_backward_data(weights_grad, weights, -1, torch.float32)
                keys_grad[:, seen] += scores_grad.mT @ queries
                _unstack((scores_grad @ keys[:, seen]).mul_(scale), q_grad[:, rows])
            _unstack(keys_grad, k_grad)
            _unstack(values_grad, v_grad)
            return gradients

        return out, backward

    def _drop(self, weights: Tensor, rate: float, key: int, length: int, rows: slice, seen: slice) -> Tensor:
        """A weight's fate follows from its sample, head, query and key, whatever the blocks."""
        flat = torch.nn.functional.pad(weights, (seen.start, 0)).flatten(0, 1)
        every = torch.arange(len(flat) // (rows.stop - rows.start) * length, device=flat.device)
        out = torch.empty_like(flat)
        self.kernels.dropout(flat, None, None, rate, key, every.view(-1, length)[:, rows].flatten(), out)
        return out[:, seen].view_as(weights)


def empty_gradients(*inputs: Tensor) -> list[Tensor]:
    return [x.new_empty(*x.shape) for x in inputs]


def _softmax_blocks(q: Tensor, keys: Tensor, mask: Mask) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """For each block of queries: its rows, the keys it may see, the scaled queries, and the attention weights."""
    batch, length, _, head_size = q.shape
    position = torch.arange(length, device=q.device)
    earliest = _earliest_visible(mask, batch, position)
    for start in range(0, length, QUERY_BLOCK):
        rows = slice(start, min(length, start + QUERY_BLOCK))
        seen = slice(0 if mask.window is None else max(0, start - mask.window), rows.stop)
        queries = _stacked(q[:, rows], len(keys) // batch).mul_(head_size**-0.5)
        scores = queries @ keys[:, seen].mT
        by_head = scores.view(batch, -1, rows.stop - start, scores.shape[2])
        by_head[..., start - seen.start :].masked_fill_(position[rows] > position[rows, None], -torch.inf)
        if earliest is not None:
            by_head.masked_fill_(position[seen] < earliest[:, None, rows, None], -torch.inf)
        yield rows, seen, queries, scores.softmax(dim=-1)


def _earliest_visible(mask: Mask, batch: int, position: Tensor) -> Tensor | None:
    """`[batch or 1, seq]`: the first key that each query sees, or None if that is always 0."""
    earliest = None if mask.window is None else (position - mask.window).unsqueeze(0)
    if mask.starts is not None:
        token = torch.arange(batch * len(position), dtype=torch.int32, device=position.device)
        first = mask.starts[torch.searchsorted(mask.starts, token, right=True) - 1].view(batch, -1) % len(position)
        earliest = first if earliest is None else torch.maximum(first, earliest)
    return earliest


def _stacked(x: Tensor, groups: int) -> Tensor:
    """An FP32 copy of `[batch, seq, heads, d]` as `[batch * groups, heads / groups * seq, d]`."""
    by_head = x.transpose(1, 2)
    return torch.empty(by_head.shape, device=x.device).copy_(by_head).view(len(x) * groups, -1, x.shape[3])


def _unstack(stacked: Tensor, out: Tensor) -> None:
    out.transpose(1, 2).copy_(stacked.view(out.transpose(1, 2).shape))
