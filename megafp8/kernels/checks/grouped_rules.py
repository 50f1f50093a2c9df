"""The rules of the casts of stacked matrices, and of the grouped products. See `rules.py`."""

import torch
from torch import Tensor

from megafp8.arithmetic import ceil_div
from megafp8.kernels.arguments import misalignment
from megafp8.kernels.checks.rules import BF16, FLOATS, FP32, MATRIX
from megafp8.kernels.checks.validator import Call, Shape
from megafp8.kernels.definitions.grouped import MAX_GROUPS
from megafp8.kernels.fp8_tensor import E4M3, GROUP, Fp8Tensor


def amax_stacked(call: Call, x: Tensor, amaxes_out: Tensor) -> None:
    (count,) = call.writes(amaxes_out, FP32, (...,))
    _one_of(call, x, FLOATS, count)


def quantize_stacked(
    call: Call, x: Tensor, amaxes: Tensor, out: Fp8Tensor | None, transposed: Fp8Tensor | None
) -> None:
    (count,) = call.reads(amaxes, FP32, (...,))
    _casts(call, x, count, out, transposed, block_rows=0)


def quantize_blocks_stacked(
    call: Call, x: Tensor, count: int, out: Fp8Tensor | None, transposed: Fp8Tensor | None
) -> None:
    _casts(call, x, count, out, transposed, block_rows=GROUP)


def transpose_stacked(call: Call, data: Tensor, count: int, out: Tensor) -> None:
    rows, columns = _one_of(call, data, (E4M3,), count)
    call.writes(out, E4M3, (count * columns, rows))


def grouped_rows(call: Call, a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> None:
    rows, depth = call.strided(a, BF16, MATRIX)
    _, columns, _ = call.strided(b, BF16, (_count(call, ends), ..., depth))
    _product(call, a, b if b.is_contiguous() else b.mT, out, (rows, columns))


def grouped_rows_fp8(call: Call, a: Fp8Tensor, b: Fp8Tensor, ends: Tensor, out: Tensor, fast: bool) -> None:
    count = _count(call, ends)
    rows, depth = _e4m3(call, a, (..., ...), scales=(1,))
    _e4m3(call, b, (..., depth), scales=(count, 1))
    _product(call, a.data, b.data, out, (rows, _one_of(call, b.data, (E4M3,), count)[0]))


def grouped_columns(call: Call, a: Tensor, b: Tensor, ends: Tensor, out: Tensor) -> None:
    rows, depth = call.strided(a, BF16, MATRIX)
    columns, _ = call.strided(b, BF16, (..., depth))
    _product(call, a.t(), b.t(), out, (_count(call, ends), rows, columns))


def grouped_columns_fp8(call: Call, a: Fp8Tensor, b: Fp8Tensor, ends: Tensor, out: Tensor) -> None:
    rows, depth = _e4m3(call, a, (..., ...), scales=(1,))
    columns, _ = _e4m3(call, b, (..., depth), scales=(1,))
    _product(call, a.data, b.data, out, (_count(call, ends), rows, columns))


def _one_of(call: Call, x: Tensor, types: tuple[torch.dtype, ...], count: int) -> tuple[int, int]:
    """The shape of one matrix of the stack."""
    rows, columns = call.reads(x, types, MATRIX)
    call.require_of(x, count > 0 and rows % count == 0, f"must hold {count} equal matrices")
    return rows // count, columns


def _casts(
    call: Call, x: Tensor, count: int, out: Fp8Tensor | None, transposed: Fp8Tensor | None, block_rows: int
) -> None:
    shape = _one_of(call, x, FLOATS, count)
    for target, (rows, columns) in (out, shape), (transposed, shape[::-1]):
        if target is not None:
            call.require(target.block_rows == block_rows, f"an output's `block_rows` must be {block_rows}")
            call.writes(target.data, E4M3, (count * rows, columns))
            high, wide = (ceil_div(rows, GROUP), ceil_div(columns, GROUP)) if block_rows else (1, 1)
            call.strided(target.scales, FP32, (count * high, wide))
            call.require_apart(target.scales)


def _count(call: Call, ends: Tensor) -> int:
    (count,) = call.reads(ends, torch.int32, (...,))
    call.require_of(ends, 0 < count <= MAX_GROUPS, f"must have 1 to {MAX_GROUPS} runs")
    return count


def _e4m3(call: Call, x: Fp8Tensor, shape: Shape, scales: Shape) -> tuple[int, ...]:
    call.require(not x.block_rows, "an operand cannot have blocks")
    call.strided(x.scales, FP32, scales)
    return call.strided(x.data, E4M3, shape)


def _product(call: Call, a: Tensor, b: Tensor, out: Tensor, shape: tuple[int, ...]) -> None:
    """`a` and `b` are given as they lie in memory."""
    call.strided(out, BF16, shape)
    call.require_of(out, out.untyped_storage().nbytes() == out.nbytes, "must have its memory to itself")
    for x in a, b, out:
        aligned = x.is_contiguous() and not misalignment(x) and all(size % 16 == 0 for size in x.shape[-2:])
        call.require(aligned, "each matrix must be dense, with its address and sizes multiples of 16")
