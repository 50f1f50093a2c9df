"""RoPE and its backward pass, dropout and bias gradients."""

import torch
from torch import Tensor

from megafp8.kernels.definitions.random import random_bits
from megafp8.kernels.definitions.sinks import Sink, bands, emit
from megafp8.kernels.definitions.slicing import row_slices


def rope(x: Tensor, table: Tensor, head_size: int, interleaved: bool) -> None:
    """Turn the heads of `x`, `[tokens, heads * head_size]`, in place.

    `table` is FP32 `[positions, 2 * pairs]`, cosines then sines, and row `t` of `x` uses its row `t % positions`.
    Pair `i` is channels `(2i, 2i + 1)` if interleaved, else `(i, i + pairs)`. Later channels stay as they are.
    """
    for rows in row_slices(*x.shape):
        _turn(x[rows], rows, table, head_size, interleaved, backwards=False)


def qkv_gradient(
    q_grad: Tensor, k_grad: Tensor, v_grad: Tensor, table: Tensor | None, head_size: int, interleaved: bool, sink: Sink
) -> None:
    """Set three matrices of whole heads side by side. With a `table`, turn the first two back, as in `rope`."""
    turned = q_grad.shape[1] + k_grad.shape[1]
    for rows in bands(len(q_grad), turned + v_grad.shape[1]):
        joined = torch.cat([q_grad[rows], k_grad[rows], v_grad[rows]], dim=1)
        if table is not None:
            _turn(joined[:, :turned], rows, table, head_size, interleaved, backwards=True)
        emit(joined, rows, sink)


def _turn(x: Tensor, rows: slice, table: Tensor, head_size: int, interleaved: bool, backwards: bool) -> None:
    """`x` holds these rows of the tokens."""
    pairs = table.shape[1] // 2
    if interleaved:
        lanes = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        lanes = slice(0, pairs), slice(pairs, 2 * pairs)
    positions = torch.arange(rows.start, rows.stop, device=x.device) % table.shape[0]
    cos, sin = table[positions].unsqueeze(1).chunk(2, dim=2)
    sin = -sin if backwards else sin
    first, second = (x.unflatten(1, (-1, head_size))[..., lane] for lane in lanes)
    turned = (first * cos - second * sin, second * cos + first * sin)
    first.copy_(turned[0])
    second.copy_(turned[1])


def dropout(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, rate: float, key: int, token_ids: Tensor, out: Tensor
) -> None:
    """`out = residual + dropout(x + bias)`, where `out` may be `x`. Without the two it is its own backward pass.

    An element is dropped if `random_bits(key, token_ids, columns)` is below `floor(rate * 2^32)` there.
    """
    for rows in row_slices(*x.shape):
        value = x[rows].float() if bias is None else x[rows].float() + bias.float()
        if rate:
            kept = random_bits(key, token_ids[rows], x.shape[1]) >= int(rate * 2**32)
            value = value * (kept / (1 - rate))
        out[rows] = value if residual is None else value + residual[rows].float()


def column_sums(x: Tensor, total: Tensor) -> None:
    """Add the sum of each column to the FP32 `total`."""
    for rows in row_slices(*x.shape):
        total += x[rows].sum(dim=0, dtype=torch.float32)
