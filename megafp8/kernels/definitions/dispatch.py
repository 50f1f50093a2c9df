"""Take tokens to their experts and back: sort the (token, expert) pairs, permute rows, and combine them.

Pair `t * k + j` is token `t` with the `j`-th of its `k` choices. Sorting gives each pair a row, and two tables that are
each other's inverse: `places`, int32 `[tokens, k]`, has each pair's row, and `pairs`, int32 `[rows]`, each row's pair.
So both directions are gathers, and no sum is atomic. An index outside its range, such as -1, stands for nothing.
"""

import torch
from torch import Tensor

from megafp8.kernels.definitions.casts import decoded
from megafp8.kernels.definitions.sinks import Input, Sink, bands, emit
from megafp8.kernels.definitions.slicing import row_slices


def sort_pairs(chosen: Tensor, alignment: int, counts: Tensor, ends: Tensor, places: Tensor, pairs: Tensor) -> None:
    """Give each expert a run of rows, which holds its pairs in their order and then padding. All tensors are int32.

    `chosen`, `[tokens, k]`, has each pair's expert. `counts`, `[experts]`, gets the number of each one's pairs, and
    `ends` the row after its run. With an `alignment`, a run's length is a non-zero multiple of that, and the last run
    reaches the end of `pairs`. With 0 the runs have no padding. Entries of the tables that stand for nothing are -1.
    """
    experts = len(counts)
    keys = chosen.flatten().long()
    keys = keys.where(_within(keys, experts), experts)
    tally = keys.new_zeros(experts + 1).index_add_(0, keys, torch.ones_like(keys))
    lengths = (
        (tally + alignment - 1).div(alignment, rounding_mode="floor").clamp(min=1) * alignment if alignment else tally
    )
    counts.copy_(tally[:experts])
    ends.copy_(lengths[:experts].cumsum(0))
    if alignment:
        ends[-1:].fill_(len(pairs))
    padding = lengths - tally
    sorted_keys, order = keys.sort(stable=True)
    rows = torch.arange(len(keys), device=keys.device) + (padding.cumsum(0) - padding)[sorted_keys]
    rows = rows.where(sorted_keys < experts, -1)
    places.copy_(torch.empty_like(rows).scatter_(0, order, rows).view(places.shape))
    with_spare = keys.new_full((len(pairs) + 1,), -1)  # Row -1 is the spare one.
    with_spare[rows] = order
    pairs.copy_(with_spare[:-1])


def permute(x: Tensor, pairs: Tensor, k: int, weights: Tensor | None, sink: Sink) -> None:
    """Each row of the result is its pair's token, of `x`, `[tokens, width]`. A row without a pair is zeros.

    With `weights`, FP32 `[tokens * k]`, it is multiplied by its pair's. That is the gradient of `combine`'s rows.
    """
    for rows in bands(len(pairs), x.shape[1]):
        band = pairs[rows]
        result = _rows_at(x, band.div(k, rounding_mode="floor"))
        if weights is not None:
            result = (result.float() * _rows_at(weights.unsqueeze(1), band)).to(x.dtype)
        emit(result, rows, sink)


def gather_rows(x: Tensor, index: Tensor, out: Tensor) -> None:
    """Row `r` of `out` is row `index[r]` of `x`, or zeros. It copies bytes, so it serves for FP8 data too."""
    if x.itemsize == 1:
        x, out = x.view(torch.uint8), out.view(torch.uint8)
    for rows in row_slices(*out.shape):
        out[rows] = _rows_at(x, index[rows])


def combine(x: Tensor, places: Tensor, weights: Tensor | None, base: Tensor | None, out: Tensor) -> None:
    """Each token's row of `out` is its row of `base`, plus its pairs' rows of `x` in their order.

    With `weights`, FP32 `[tokens, k]`, each is multiplied by its pair's. `out` may be `base`.
    """
    for tokens in row_slices(*out.shape):
        total = torch.zeros_like(out[tokens], dtype=torch.float32) if base is None else base[tokens].float()
        for choice in range(places.shape[1]):
            term = _rows_at(x, places[tokens, choice]).float()
            total = total + (term if weights is None else term * weights[tokens, choice, None])
        out[tokens] = total


def combine_backward(grad: Tensor, x: Input, places: Tensor, weights_grad: Tensor) -> None:
    """The gradient of `combine`'s weights: the product of each pair's row of `x` with its token's row of `grad`."""
    if not isinstance(x, Tensor):
        saved, x = x, grad.new_empty(x.shape)
        for rows in row_slices(*x.shape):
            x[rows] = decoded(saved, rows, slice(0, x.shape[1]))
    for tokens in row_slices(*grad.shape):
        upstream = grad[tokens].float()
        for choice in range(places.shape[1]):
            weights_grad[tokens, choice] = (_rows_at(x, places[tokens, choice]).float() * upstream).sum(dim=1)


def _within(index: Tensor, count: int) -> Tensor:
    return (index >= 0) & (index < count)


def _rows_at(x: Tensor, index: Tensor) -> Tensor:
    if not len(x):
        return x.new_zeros(len(index), x.shape[1])
    rows = x.index_select(0, index.clamp(0, len(x) - 1))
    return rows.masked_fill_(~_within(index, len(x)).unsqueeze(1), 0)
