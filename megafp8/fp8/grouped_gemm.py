"""One entry to the products of grouped rows: one launch where the device has a kernel for them, and otherwise a loop.

The loop gives each run to the ordinary product, so it takes every type, format and size, and is checked where that is.
But it must know the runs on the host, and its launches grow with their number.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from megafp8.arithmetic import ceil_div, round_up
from megafp8.fp8.gemm import ALIGNMENT, Matrix, multiply
from megafp8.kernels import E4M3, Fp8Tensor, Kernels
from megafp8.kernels.definitions.grouped import MAX_GROUPS


class Groups(Protocol):
    """Runs of rows, as `kernels/definitions/grouped.py` describes them."""

    ends: Tensor
    alignment: int

    def spans(self) -> list[slice]: ...


def multiply_rows(kernels: Kernels, a: Matrix, b: Matrix, runs: Groups, like: Tensor, fast: bool) -> Tensor:
    """Each run of `a` times its matrix of `b`, transposed. The result has the type and the device of `like`.

    `b` is `[count, N, K]`, or in FP8 a stack of `[count * N, K]`.
    """
    count = len(runs.ends)
    out = like.new_empty(a.shape[0], b.shape[1] if isinstance(b, Tensor) else b.shape[0] // count)
    if not _in_one_launch(kernels, "grouped_rows", a, runs, like.dtype, (out.shape[1], a.shape[1])):
        matrices: Sequence[Matrix] = b.unbind() if isinstance(b, Tensor) else b.unstacked(count)
        most_rows = _rows_at_once(a, out, runs)
        for run, matrix in zip(runs.spans(), matrices, strict=True):
            for start in range(run.start, run.stop, most_rows):
                part = slice(start, min(start + most_rows, run.stop))
                rows = a[part] if isinstance(a, Tensor) else a.rows(part)
                multiply(kernels, rows, matrix, out[part], bias=None, accumulate=False, fast=fast)
    elif isinstance(a, Tensor):
        assert isinstance(b, Tensor)
        kernels.grouped_rows(a, b, runs.ends, out)
    else:
        assert isinstance(b, Fp8Tensor)
        kernels.grouped_rows_fp8(a, b, runs.ends, out, fast)
    return out


def multiply_columns(
    kernels: Kernels, a: Matrix, b: Matrix, runs: Groups, like: Tensor, out: Tensor, accumulate: bool
) -> None:
    """`out[index] = a[:, run] @ b[:, run].T`, added to `out` if `accumulate`. `like` has the model's type.

    One launch rounds each product to BF16 before it is added. The loop does not.
    """
    if not _in_one_launch(kernels, "grouped_columns", a, runs, like.dtype, out.shape[1:]):
        for run, matrix in zip(runs.spans(), out.unbind(), strict=True):
            left, right = (x[:, run] if isinstance(x, Tensor) else x.columns(run) for x in (a, b))
            multiply(kernels, left, right, matrix, bias=None, accumulate=accumulate)
        return
    product = like.new_empty(out.shape)
    if isinstance(a, Tensor):
        assert isinstance(b, Tensor)
        kernels.grouped_columns(a, b, runs.ends, product)
    else:
        assert isinstance(b, Fp8Tensor)
        kernels.grouped_columns_fp8(a, b, runs.ends, product)
    add_or_copy(product, out, accumulate)


def add_or_copy(product: Tensor, out: Tensor, accumulate: bool) -> None:
    if accumulate:
        out.add_(product)
    else:
        out.copy_(product)


def loop_reason(
    kernels: Kernels, operation: str, a: Matrix, dtype: torch.dtype, count: int, sizes: Sequence[int]
) -> str | None:
    """Why a product of `count` matrices takes the loop, and what would avoid that. None if it takes one launch.

    `a` is the input or the gradient, of which only the form counts. `sizes` must be multiples of 16.
    """
    if dtype != torch.bfloat16:
        return "grouped kernels need --bf16, and a Hopper card"
    if (operation if isinstance(a, Tensor) else f"{operation}_fp8") not in kernels.sources:
        return "no grouped kernel is in use: they need a Hopper card, or in BF16 a B200, and --kernels auto or native"
    if isinstance(a, Fp8Tensor) and a.block_rows:
        return "grouped kernels take no block scales; --fp8-recipe tensorwise with --fp8-format e4m3 avoids that"
    if isinstance(a, Fp8Tensor) and a.data.dtype != E4M3:
        return "grouped kernels take no E5M2; --fp8-format e4m3 avoids that"
    if count > MAX_GROUPS:
        return f"grouped kernels take at most {MAX_GROUPS:,} experts; raise --expert-model-parallel-size"
    if any(size % ALIGNMENT for size in sizes):
        return "grouped kernels need --hidden-size, and a rank's share of --moe-ffn-hidden-size, in multiples of 16"
    return None


def _rows_at_once(a: Matrix, out: Tensor, runs: Groups) -> int:
    """A padded product has an FP32 copy of its result. So it takes an even run at most, which the plan allows for."""
    is_padded = isinstance(a, Fp8Tensor) and (a.shape[1] % ALIGNMENT or out.shape[1] % ALIGNMENT)
    return round_up(ceil_div(len(out), len(runs.ends)), runs.alignment) if is_padded else max(len(out), 1)


def _in_one_launch(
    kernels: Kernels, operation: str, a: Matrix, runs: Groups, dtype: torch.dtype, sizes: Sequence[int]
) -> bool:
    """`sizes` are those of one expert's matrix."""
    return not loop_reason(kernels, operation, a, dtype, len(runs.ends), (*sizes, runs.alignment))
