"""FP8 bytes together with the scales that decode them."""

from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.arithmetic import ceil_div, round_up

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
GROUP = 128  # Values that share a scale, wherever a tensor has more than one.


class Fp8Tensor(NamedTuple):
    """A matrix whose values are `data * scales`.

    `block_rows` says what one FP32 scale covers: 0 for the whole matrix, with `scales` of shape `[1]`; 1 or 128
    for that many rows by 128 columns, with `scales` of shape `[row blocks, column blocks]`.
    """

    data: Tensor  # [rows, columns], E4M3 or E5M2
    scales: Tensor
    block_rows: int = 0

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @classmethod
    def empty(cls, rows: int, columns: int, block_rows: int, device: torch.device) -> "Fp8Tensor":
        """Room for a block-scaled E4M3 matrix."""
        data = torch.empty(rows, columns, dtype=E4M3, device=device)
        return cls(data, block_scales(rows, columns, block_rows, device), block_rows)

    @classmethod
    def empty_stack(cls, count: int, rows: int, columns: int, block_rows: int, device: torch.device) -> "Fp8Tensor":
        """Room for `count` E4M3 matrices, stacked by rows, as are their scales: `[count, 1]` if each has one.

        Each matrix's scales start at a multiple of 16 bytes, as a product needs.
        """
        data = torch.empty(count * rows, columns, dtype=E4M3, device=device)
        if not block_rows:
            return cls(data, torch.empty(count, 4, dtype=torch.float32, device=device)[:, :1])
        return cls(data, block_scales(count * round_up(rows, block_rows), columns, block_rows, device), block_rows)

    def unstacked(self, count: int) -> list["Fp8Tensor"]:
        """Views of a stack's matrices."""
        scales = self.scales.tensor_split(count) if self.block_rows else self.scales.unbind()
        return [Fp8Tensor(*pair, self.block_rows) for pair in zip(self.data.tensor_split(count), scales, strict=True)]

    def tile(self, rows: slice, columns: slice) -> "Fp8Tensor":
        """A view of part of the matrix, which starts on a block's corner."""
        scales, height = self.scales, self.block_rows
        if height:
            row_blocks = slice(rows.start // height, ceil_div(rows.stop, height))
            column_blocks = slice(columns.start // GROUP, ceil_div(columns.stop, GROUP))
            scales = scales[row_blocks, column_blocks]
        return Fp8Tensor(self.data[rows, columns], scales, height)

    def rows(self, span: slice) -> "Fp8Tensor":
        """Some rows, laid out as a product needs. That takes a copy of their scales, if those are of 1 x 128 blocks."""
        assert self.block_rows <= 1
        scales = self.scales[span].mT.contiguous().mT if self.block_rows else self.scales
        return Fp8Tensor(self.data[span], scales, self.block_rows)

    def columns(self, span: slice) -> "Fp8Tensor":
        """Some columns, from a block's corner on, laid out as a product needs. That takes a copy of their data."""
        data, scales, height = self.tile(slice(0, len(self.data)), span)
        return Fp8Tensor(data.view(torch.uint8).contiguous().view(data.dtype), scales, height)

    def chunks(self, count: int) -> list["Fp8Tensor"]:
        """Equal runs of rows, each laid out as a product needs. That takes one copy of the scales of 1 x 128 blocks."""
        scales = [self.scales] * count
        if self.block_rows:
            assert self.block_rows == 1
            scales = list(self.scales.unflatten(0, (count, -1)).mT.contiguous().mT.unbind())
        return [Fp8Tensor(*pair, self.block_rows) for pair in zip(self.data.chunk(count), scales, strict=True)]


def tensors_of(x: Tensor | Fp8Tensor) -> tuple[Tensor, ...]:
    return (x,) if isinstance(x, Tensor) else (x.data, x.scales)


def block_scales(rows: int, columns: int, block_rows: int, device: torch.device) -> Tensor:
    """Room for the scales of a matrix's blocks, strided as cuBLASLt reads them."""
    row_blocks, column_blocks = ceil_div(rows, block_rows), ceil_div(columns, GROUP)
    if block_rows == 1:
        return torch.empty_strided((rows, column_blocks), (1, rows), dtype=torch.float32, device=device)
    padded = round_up(column_blocks, 4)
    if padded == column_blocks:
        return torch.empty(row_blocks, padded, dtype=torch.float32, device=device)
    return torch.zeros(row_blocks, padded, dtype=torch.float32, device=device)[:, :column_blocks]
