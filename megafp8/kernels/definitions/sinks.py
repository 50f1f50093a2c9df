"""What the fused operations share: a sink for their result, and an input that may have been saved in FP8."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.kernels.definitions.casts import amax, decoded, quantize, quantize_blocks
from megafp8.kernels.definitions.slicing import row_slices
from megafp8.kernels.fp8_tensor import GROUP, Fp8Tensor

# A matrix, or its cast with a scale for each 128 values of a row. That is decoded and rounded to the operation's type.
Input = Tensor | Fp8Tensor


class Sink(NamedTuple):
    """Where an operation puts its result: any of the matrix, its amax, its cast and its transposed cast.

    With an `amax` the casts have one scale, as in `quantize`. Without one they have a scale for each 128 values of
    their rows, as in `quantize_blocks`. The result is first rounded to the operation's type, so fusing a cast changes
    no bit.
    """

    out: Tensor | None = None
    amax_out: Tensor | None = None  # Raised as in `amax`.
    amax: Tensor | None = None
    cast: Fp8Tensor | None = None
    transposed: Fp8Tensor | None = None


def bands(rows: int, columns: int) -> Iterator[slice]:
    """Slices of rows that split no group of a transposed cast."""
    return row_slices(rows, columns, GROUP)


def rows_of(x: Input, rows: slice, dtype: torch.dtype) -> Tensor:
    return x[rows] if isinstance(x, Tensor) else decoded(x, rows, slice(0, x.shape[1])).to(dtype)


def save(x: Tensor, rows: slice, saved: Fp8Tensor | None) -> None:
    """Cast `x`, which is these rows of an input, for the backward pass."""
    emit(x, rows, Sink(cast=saved))


def emit(y: Tensor, rows: slice, sink: Sink) -> None:
    """Put `y`, which is one of the result's `bands`, into every part of the sink."""
    if sink.out is not None:
        sink.out[rows] = y
    if sink.amax_out is not None:
        amax(y, sink.amax_out)
    columns = slice(0, y.shape[1])
    cast = sink.cast.tile(rows, columns) if sink.cast else None
    transposed = sink.transposed.tile(columns, rows) if sink.transposed else None
    if sink.amax is None:
        quantize_blocks(y, cast, transposed)
        return
    if cast:
        quantize(y, sink.amax, cast.scales, cast.data, transposed=None, amax_out=None)
    if transposed:
        quantize(y, sink.amax, transposed.scales, data=None, transposed=transposed.data, amax_out=None)
