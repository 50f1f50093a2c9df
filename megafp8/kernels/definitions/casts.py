"""Casts to and from FP8, with one scale for a tensor or one for each block."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megafp8.arithmetic import ceil_div
from megafp8.kernels.definitions.slicing import row_slices
from megafp8.kernels.fp8_tensor import GROUP, Fp8Tensor

MAX_MULTIPLIER = 2.0**126  # Keeps the multiplier and its reciprocal normal, however small the tensor is.


def multiplier_for(amax: Tensor, format: torch.dtype) -> Tensor:
    """What maps `amax` to the format's largest value: 1 if it is 0, and NaN if it is not finite.

    Saturation would hide an infinity. The NaN makes sure that it reaches the step's guard instead.
    """
    # Two tensors, because PyTorch divides a number by a tensor through a reciprocal, which rounds twice.
    ratio = (torch.full_like(amax, torch.finfo(format).max) / amax).clamp(max=MAX_MULTIPLIER)
    return torch.where(amax.isfinite(), torch.where(amax > 0, ratio, 1.0), torch.nan)


def saturating_cast(x: Tensor, format: torch.dtype) -> Tensor:
    largest = torch.finfo(format).max
    return x.clamp(-largest, largest).to(format)  # PyTorch's own overflow differs by format and version.


def amax(x: Tensor, amax_out: Tensor) -> None:
    """Raise `amax_out`, FP32 `[1]`, to the greatest magnitude in the matrix `x`. NaN counts as the greatest.

    `amax_out` must itself hold a magnitude, such as zero, and not a negative number.
    """
    _raise_amax(x, amax_out)


def quantize(
    x: Tensor, amax: Tensor, scale: Tensor, data: Tensor | None, transposed: Tensor | None, amax_out: Tensor | None
) -> None:
    """Cast the matrix `x` so that the magnitude `amax`, FP32 `[1]`, becomes the format's largest value.

    Fills the FP8 `data`, its transpose, and the `scale` that decodes them. Raises `amax_out` to the amax of `x`.
    """
    target = data if data is not None else transposed
    assert target is not None
    multiplier = multiplier_for(amax, target.dtype)
    scale.copy_(multiplier.reciprocal())
    for rows in row_slices(*x.shape):
        cast = saturating_cast(x[rows].float() * multiplier, target.dtype)
        if data is not None:
            data[rows] = cast
        if transposed is not None:
            transposed[:, rows] = cast.t()
    if amax_out is not None:
        _raise_amax(x, amax_out)


def transpose(data: Tensor, out: Tensor) -> None:
    """Transpose a matrix of single bytes."""
    out.view(torch.uint8).copy_(data.view(torch.uint8).t())


def quantize_blocks(x: Tensor, out: Fp8Tensor | None, transposed: Fp8Tensor | None) -> None:
    """Cast the matrix `x`, its transpose or both to E4M3, each block scaled by its own amax."""
    if out is not None and x.numel():
        _quantize_blocks(x, out)
    if transposed is not None and x.numel():
        _quantize_blocks(x.t(), transposed)


def dequantize(x: Fp8Tensor, out: Tensor) -> None:
    """Decode `x`, whatever its scales cover, into `out` of any float type."""
    for rows in row_slices(len(out), out.shape[1], GROUP):
        out[rows] = decoded(x, rows, slice(0, out.shape[1]))


def decoded(x: Fp8Tensor, rows: slice, columns: slice) -> Tensor:
    """A tile of `x` in FP32. It starts on a block's corner."""
    data, scales, height = x.tile(rows, columns)
    if height:
        scales = scales.repeat_interleave(height, dim=0).repeat_interleave(GROUP, dim=1)[: len(data), : data.shape[1]]
    return data.float() * scales


def _raise_amax(x: Tensor, amax_out: Tensor) -> None:
    for rows in row_slices(*x.shape):
        torch.maximum(amax_out, x[rows].abs().max().float(), out=amax_out)


def _quantize_blocks(x: Tensor, out: Fp8Tensor) -> None:
    height, format = out.block_rows, out.data.dtype
    for rows in row_slices(len(x), x.shape[1], height):
        count, columns = x[rows].shape
        padded = F.pad(x[rows].float(), (0, -columns % GROUP, 0, -count % height))
        blocks = padded.reshape(-1, height, padded.shape[1] // GROUP, GROUP)
        multiplier = multiplier_for(blocks.abs().amax(dim=(1, 3), keepdim=True), format)
        out.data[rows] = saturating_cast(blocks * multiplier, format).reshape(padded.shape)[:count, :columns]
        out.scales[rows.start // height : ceil_div(rows.stop, height)] = multiplier.reciprocal()[:, 0, :, 0]
