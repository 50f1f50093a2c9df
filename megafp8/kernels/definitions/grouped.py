"""Products of grouped rows: each run of rows meets a matrix of its own. They are summed in FP32, and rounded to BF16.

`ends`, int32 `[count]`, says where each run ends. Each is a non-zero multiple of 16 long, and the last reaches the end.
These operations cover what a GPU does in one launch. `fp8/grouped_gemm.py` takes any other product a run at a time.

Nothing may share the memory of `out`, since a library that allocates its result may put that in its place.
"""

import itertools

from torch import Tensor

from megafp8.kernels.definitions.gemm import gemm, gemm_fp8
from megafp8.kernels.fp8_tensor import Fp8Tensor

GROUPED = "grouped_rows", "grouped_rows_fp8", "grouped_columns", "grouped_columns_fp8"
MAX_GROUPS = 1023  # PyTorch describes them to its kernel from one block of threads.


def grouped_rows(a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> None:
    """`out[run] = a[run] @ b[index].T`, all BF16. `a` is `[M, K]`, and `b` is `[count, N, K]` or a transposed view."""
    for run, matrix in zip(_runs(ends), b, strict=True):
        gemm(a[run], matrix, out[run], bias=None, accumulate=False)


def grouped_rows_fp8(a: Fp8Tensor, b: Fp8Tensor, ends: Tensor, out: Tensor, fast: bool) -> None:
    """The same in E4M3. `a` has one scale, and `b` is stacked as `[count * N, K]`, with one scale a matrix."""
    for run, matrix in zip(_runs(ends), b.unstacked(len(ends)), strict=True):
        gemm_fp8(a.rows(run), matrix, out[run], bias=None, accumulate=False, fast=fast)


def grouped_columns(a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> None:
    """`out[index] = a[:, run] @ b[:, run].T`, all BF16. `a` is `[N, M]` and `b` is `[K, M]`, both transposed views."""
    for run, matrix in zip(_runs(ends), out, strict=True):
        gemm(a[:, run], b[:, run], matrix, bias=None, accumulate=False)


def grouped_columns_fp8(a: Fp8Tensor, b: Fp8Tensor, ends: Tensor, out: Tensor) -> None:
    """The same of contiguous E4M3 operands, with one scale each."""
    for run, matrix in zip(_runs(ends), out, strict=True):
        gemm_fp8(a.columns(run), b.columns(run), matrix, bias=None, accumulate=False, fast=False)


def _runs(ends: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *ends.tolist()])]
