"""Matrix products, `out = a @ b.T`, summed in FP32."""

from collections.abc import Callable

import torch
from torch import Tensor

from megafp8.kernels.definitions.casts import decoded
from megafp8.kernels.fp8_tensor import Fp8Tensor

TILE = 2048
Tiles = Callable[[slice, slice], Tensor]  # Gives a tile of an operand in FP32.


def gemm(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool) -> None:
    """`a` is `[M, K]` and `b` is `[N, K]`, of one float type, and either may be a transposed view.

    `out` is `[M, N]`, in their type, FP32 or BF16. `bias` is `[N]` in `out`'s type. `accumulate` adds to `out`;
    otherwise its old contents are never read.
    """
    tiled_product(lambda *at: a[at].float(), lambda *at: b[at].float(), a.shape[1], out, bias, accumulate)


def gemm_fp8(a: Fp8Tensor, b: Fp8Tensor, out: Tensor, bias: Tensor | None, accumulate: bool, fast: bool) -> None:
    """As `gemm`, under Hopper's rules: contiguous data, M, N and K multiples of 16, and never two E5M2 operands.

    Both operands have one scale, or both have blocks, and then at most one has blocks of 128 rows. `fast` lets a
    GPU skip its periodic promotion of partial sums, which suits only the forward pass with one scale.
    """
    tiled_product(lambda *at: decoded(a, *at), lambda *at: decoded(b, *at), a.data.shape[1], out, bias, accumulate)


def tiled_product(a: Tiles, b: Tiles, depth: int, out: Tensor, bias: Tensor | None, accumulate: bool) -> None:
    for rows in _tiles(out.shape[0]):
        for columns in _tiles(out.shape[1]):
            target = out[rows, columns]
            if accumulate or out.dtype == torch.float32:
                total = target.float()
            else:
                total = torch.empty_like(target, dtype=torch.float32)
            for inner in _tiles(depth):
                total.addmm_(a(rows, inner), b(columns, inner).t(), beta=int(accumulate or inner.start > 0))
            if bias is not None:
                total += bias[columns]
            if total is not target:
                target.copy_(total)


def _tiles(size: int) -> list[slice]:
    return [slice(start, min(size, start + TILE)) for start in range(0, size, TILE)]
