"""Sums over flat gradient buffers."""

import torch
from torch import Tensor

from megafp8.kernels.definitions.random import flat_bits, round_stochastically
from megafp8.kernels.definitions.slicing import row_slices
from megafp8.kernels.fp8_tensor import GROUP


def sum_squares(x: Tensor, total: Tensor) -> None:
    """Add the squares of the flat `x` to `total`, FP64 `[1]`. A square beyond FP32's range makes it infinite."""
    for part in row_slices(x.numel(), 1):
        total += x[part].float().square().sum(dtype=torch.float64)


def sum_shards(shards: Tensor, out: Tensor) -> None:
    """Sum `[ranks, n]`, BF16 or like `out`, over its ranks, in their order and in FP32, and round once into `out`."""
    for part in row_slices(out.numel(), 1):
        total = shards[0, part].to(torch.float32, copy=True)
        for shard in shards[1:]:
            total += shard[part]
        out[part] = total


def add_stochastically(x: Tensor, total: Tensor, key: int) -> None:
    """Add the flat FP32 `x` to the flat BF16 `total`, with stochastic rounding."""
    for part in row_slices(x.numel(), 1, multiple=GROUP):
        bits = flat_bits(key, part.start, part.stop - part.start, x.device)
        total[part] = round_stochastically(total[part].float() + x[part], bits)
