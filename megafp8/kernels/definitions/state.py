"""How master weights and Adam's moments are stored. All tensors are flat, in whole groups of 128."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.kernels.definitions.casts import saturating_cast
from megafp8.kernels.definitions.random import flat_bits, round_stochastically, uniform
from megafp8.kernels.fp8_tensor import E4M3, GROUP

EXPANDED_OCTAVES = math.log2(100352)  # The range of E4M3 that a group of first moments is stretched over.
MAX_EXPONENT = 32.0
MAX_OCTAVES = 32.0  # The widest range of a group of second moments; smaller values are raised to its floor.
TINY = 2.0**-126


class Moment(NamedTuple):
    """One of Adam's moments: FP32, BF16, or a byte a value with FP32 `[groups, 2]` scales.

    E4M3 bytes are the first moment's code, and decode to `sign * top * (|code| / 448)^(1 / exponent)`, with the scales
    (top, exponent). Unsigned bytes are the second's, and decode to `top * 2^((code - 255) * step)`, with the scales
    (top, step), or to zero for code 0. All-zero storage decodes to zeros.
    """

    values: Tensor
    scales: Tensor | None = None

    def part(self, span: slice) -> "Moment":
        groups = slice(span.start // GROUP, span.stop // GROUP)
        return Moment(self.values[span], None if self.scales is None else self.scales[groups])


def join_master(weights: Tensor, extra: Tensor | None) -> Tensor:
    """The FP32 masters. `extra` is None for FP32 weights, an int16 remainder for BF16, or the masters for FP16."""
    if extra is None:
        return weights
    if extra.dtype == torch.float32:
        return extra
    return ((weights.view(torch.int16).int() << 16) + extra).view(torch.float32)


def split_master(master: Tensor, weights: Tensor, extra: Tensor | None) -> None:
    """Store FP32 masters without loss. A BF16 weight is the nearest one, with ties away from zero."""
    if extra is not None and extra.dtype == torch.int16:
        bits = master.nan_to_num(torch.nan, torch.inf, -torch.inf).view(torch.int32)  # A GPU's NaN would round to zero.
        extra.copy_(bits)  # The lower half.
        weights.view(torch.int16).copy_(bits.add_(0x8000).bitwise_right_shift_(16))
        return
    weights.copy_(master)
    if extra is not None:
        extra.copy_(master)


def decode_moment(moment: Moment) -> Tensor:
    if moment.scales is None:
        return moment.values.float()
    codes = moment.values.float().view(-1, GROUP)
    top, shape = moment.scales.unsqueeze(2).unbind(dim=1)
    if moment.values.dtype == E4M3:
        return (codes.sign() * top * ((codes.abs() / 448).log2() / shape.clamp(min=1)).exp2()).flatten()
    return ((codes > 0) * (top * ((codes - 255) * shape).exp2()).clamp(min=TINY)).flatten()


def encode_first_moment(x: Tensor, moment: Moment) -> None:
    """Round to nearest: noise in the first moment goes straight into the update."""
    if moment.scales is None:
        moment.values.copy_(x)
        return
    groups = x.view(-1, GROUP)
    ratio, top, octaves = _ranges(groups.abs())
    exponent = (EXPANDED_OCTAVES / octaves.clamp(min=TINY)).clamp(1, MAX_EXPONENT)
    moment.values.copy_(saturating_cast(448 * groups.sign() * (ratio.log2() * exponent).exp2(), E4M3).flatten())
    moment.scales.copy_(torch.cat([top, exponent], dim=1))


def encode_second_moment(x: Tensor, moment: Moment, key: int, offset: int) -> None:
    """Round stochastically, with the bits of the elements from `offset` on.

    At beta2 0.999 a step changes the value by less than half a code, so rounding to nearest would freeze it.
    A value that is not zero never becomes zero, which would make the next update enormous.
    """
    if moment.values.dtype == torch.float32:
        moment.values.copy_(x)
        return
    bits = flat_bits(key, offset, x.numel(), x.device)
    if moment.scales is None:
        moment.values.copy_(round_stochastically(x, bits))
        return
    groups = x.view(-1, GROUP)
    ratio, top, octaves = _ranges(groups)
    step = octaves.clamp(max=MAX_OCTAVES) / 254
    below = (ratio.log2() / step.clamp(min=TINY)).floor().clamp(-254, 0)
    # The chance of rounding up is linear in the value, not in its logarithm, so the mean is kept.
    threshold = (below * step).exp2() * (1 + uniform(bits).view(-1, GROUP) * (step.exp2() - 1))
    codes = (below + 255 + (ratio > threshold)).nan_to_num(255).clamp(max=255)
    moment.values.copy_(torch.where(groups == 0, 0, codes).flatten())
    moment.scales.copy_(torch.cat([top, step], dim=1))


def _ranges(magnitudes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each value over its group's greatest; that greatest; and the octaves down to the least that is not zero."""
    top = magnitudes.amax(dim=1, keepdim=True)
    ratio = magnitudes / torch.where(top > 0, top, 1.0)
    return ratio, top, -torch.where(magnitudes > 0, ratio, 1.0).amin(dim=1, keepdim=True).log2()
