"""The grouped products on a GPU, through PyTorch's CUTLASS kernels. Those read the runs' ends on the device.

In FP8 they take a scale for each row of each operand, so a matrix's one scale is repeated.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megafp8.kernels.arguments import Kernel
from megafp8.kernels.fp8_tensor import Fp8Tensor


def kernels_for(major: int) -> list[tuple[Kernel, str]]:
    """By the first number of a card's compute capability, each with its source.

    On other cards PyTorch would loop as we do, but read the device for every product.
    """
    found: list[tuple[Kernel, str]] = []
    if major in (9, 10):
        found += [(grouped_rows, "F.grouped_mm"), (grouped_columns, "F.grouped_mm")]
    if major == 9 and hasattr(torch, "_scaled_grouped_mm"):
        found += [(grouped_rows_fp8, "torch._scaled_grouped_mm"), (grouped_columns_fp8, "torch._scaled_grouped_mm")]
    return found


def grouped_rows(a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> None:
    _in_place_of(out, lambda: F.grouped_mm(a, b.mT, offs=ends))


def grouped_columns(a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> None:
    _in_place_of(out, lambda: F.grouped_mm(a, b.t(), offs=ends))


def grouped_rows_fp8(a: Fp8Tensor, b: Fp8Tensor, ends: Tensor, out: Tensor, fast: bool) -> None:
    (rows, columns), count = out.shape, len(ends)
    scales = a.scales.expand(rows).contiguous(), b.scales.expand(count, columns).contiguous()
    _scaled(a.data, b.data.view(count, columns, -1).mT, *scales, ends, out, fast)


def grouped_columns_fp8(a: Fp8Tensor, b: Fp8Tensor, ends: Tensor, out: Tensor) -> None:
    scale_a, scale_b = (x.scales.expand(len(ends) * len(x.data)).contiguous() for x in (a, b))
    _scaled(a.data, b.data.t(), scale_a, scale_b, ends, out, fast=False)


def _scaled(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, ends: Tensor, out: Tensor, fast: bool) -> None:
    operands = a, b, scale_a, scale_b
    _in_place_of(out, lambda: torch._scaled_grouped_mm(*operands, ends, out_dtype=out.dtype, use_fast_accum=fast))


def _in_place_of(out: Tensor, product: Callable[[], Tensor]) -> None:
    """These calls allocate their result. `out` gives up its memory first, so there is neither a copy nor a second."""
    out.set_()  # type: ignore[call-overload]
    out.set_(product())  # type: ignore[call-overload]
