"""Casts of equal matrices that are stacked by rows, such as a rank's experts. Each has scales of its own.

`count` matrices of `[rows, columns]` make one of `[count * rows, columns]`. Their transposes are stacked likewise, as
`[count * columns, rows]`. Each matrix gets exactly the bits that the operation of `casts` would give it alone.
"""

from torch import Tensor

from megafp8.kernels.definitions import casts
from megafp8.kernels.fp8_tensor import Fp8Tensor


def amax_stacked(x: Tensor, amaxes_out: Tensor) -> None:
    """Raise each of `amaxes_out`, FP32 `[count]`, to its matrix's amax."""
    for matrix, amax_out in zip(x.tensor_split(len(amaxes_out)), amaxes_out.split(1), strict=True):
        casts.amax(matrix, amax_out)


def quantize_stacked(x: Tensor, amaxes: Tensor, out: Fp8Tensor | None, transposed: Fp8Tensor | None) -> None:
    """Cast to E4M3 with one scale a matrix, from `amaxes`, FP32 `[count]`. An output's scales are `[count, 1]`."""
    count = len(amaxes)
    for matrix, amax, cast, turned in zip(
        x.tensor_split(count), amaxes.split(1), _each(out, count), _each(transposed, count), strict=True
    ):
        if cast:
            casts.quantize(matrix, amax, cast.scales, cast.data, transposed=None, amax_out=None)
        if turned:
            casts.quantize(matrix, amax, turned.scales, data=None, transposed=turned.data, amax_out=None)


def quantize_blocks_stacked(x: Tensor, count: int, out: Fp8Tensor | None, transposed: Fp8Tensor | None) -> None:
    """Cast to E4M3 in blocks of 128 x 128, which start anew in each matrix. The scales are stacked as the data is."""
    for matrix, cast, turned in zip(x.tensor_split(count), _each(out, count), _each(transposed, count), strict=True):
        casts.quantize_blocks(matrix, cast, turned)


def transpose_stacked(data: Tensor, count: int, out: Tensor) -> None:
    """Transpose each matrix of single bytes."""
    for matrix, turned in zip(data.tensor_split(count), out.tensor_split(count), strict=True):
        casts.transpose(matrix, turned)


def _each(x: Fp8Tensor | None, count: int) -> list[Fp8Tensor] | list[None]:
    return x.unstacked(count) if x else [None] * count
