"""What each operation accepts, on every backend: shapes, types, and the layouts that a GPU demands.

Each function has its definition's name and arguments. A native kernel that is given what passes here stays in bounds.
"""

import torch
from torch import Tensor

from megafp8.arithmetic import ceil_div, round_up
from megafp8.kernels.arguments import misalignment
from megafp8.kernels.checks.validator import Call, Shape
from megafp8.kernels.definitions.adam import AdamStep
from megafp8.kernels.definitions.prologues import ACTIVATIONS
from megafp8.kernels.definitions.sinks import Input, Sink
from megafp8.kernels.definitions.state import Moment
from megafp8.kernels.fp8_tensor import E4M3, E5M2, GROUP, Fp8Tensor

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
FLOATS, FORMATS = (FP32, BF16, FP16), (E4M3, E5M2)
MATRIX = (..., ...)
MAX_SUMMED_COLUMNS = 1 << 19  # So that partial sums over rows fit in the workspace.
MAX_TRANSPOSED_ROWS = 1 << 22  # So that a norm's statistics do.


def amax(call: Call, x: Tensor, amax_out: Tensor) -> None:
    call.reads(x, FLOATS, MATRIX)
    call.writes(amax_out, FP32, (1,))


def quantize(
    call: Call,
    x: Tensor,
    amax: Tensor,
    scale: Tensor,
    data: Tensor | None,
    transposed: Tensor | None,
    amax_out: Tensor | None,
) -> None:
    shape = call.reads(x, FLOATS, MATRIX)
    call.require(data is not None or transposed is not None, "`data` or `transposed` must be given")
    call.reads(amax, FP32, (1,))
    call.writes(scale, FP32, (1,))
    call.may_write(data, FORMATS, shape)
    call.may_write(transposed, FORMATS if data is None else data.dtype, shape[::-1])
    call.may_write(amax_out, FP32, (1,))


def transpose(call: Call, data: Tensor, out: Tensor) -> None:
    shape = call.reads(data, (*FORMATS, torch.uint8), MATRIX)
    call.writes(out, data.dtype, shape[::-1])


def quantize_blocks(call: Call, x: Tensor, out: Fp8Tensor | None, transposed: Fp8Tensor | None) -> None:
    shape = call.reads(x, FLOATS, MATRIX)
    for target, target_shape in (out, shape), (transposed, shape[::-1]):
        if target is not None:
            call.require(target.block_rows, "an output must have blocks")
            call.writes(target.data, E4M3, target_shape)
            _scales(call, target)
            call.require_apart(target.scales)


def dequantize(call: Call, x: Fp8Tensor, out: Tensor) -> None:
    call.writes(out, FLOATS, call.reads(x.data, FORMATS, MATRIX))
    _scales(call, x)


def gemm(call: Call, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool) -> None:
    _, depth = call.strided(a, FLOATS, MATRIX)
    call.strided(b, a.dtype, (..., depth))
    _product(call, a, b, out, bias, (a.dtype, FP32, BF16))


def gemm_fp8(
    call: Call, a: Fp8Tensor, b: Fp8Tensor, out: Tensor, bias: Tensor | None, accumulate: bool, fast: bool
) -> None:
    _, depth = call.strided(a.data, FORMATS, MATRIX)
    call.strided(b.data, FORMATS, (..., depth))
    _product(call, a.data, b.data, out, bias, FLOATS)
    call.require(E4M3 in (a.data.dtype, b.data.dtype), "the operands cannot both be E5M2")
    call.require(bias is None or out.dtype != FP32, "an FP32 `out` takes no bias")
    call.require(
        (a.block_rows, b.block_rows) in ((0, 0), (1, 1), (1, GROUP), (GROUP, 1)),
        "both operands must have one scale, or both blocks, and then at most one has blocks of 128 rows",
    )
    call.require(not (fast and a.block_rows), "blocks rule out `fast`")
    for x in a.data, b.data, out, bias:
        if x is not None:
            aligned = x.is_contiguous() and not misalignment(x) and all(size % 16 == 0 for size in x.shape)
            call.require_of(x, aligned, "must be contiguous, with its address and sizes multiples of 16")
    for operand in a, b:
        _scales(call, operand)
        if operand.block_rows:
            rows, columns = operand.scales.shape
            wanted = (1, rows) if operand.block_rows == 1 else (round_up(columns, 4), 1)
            axes = zip(operand.scales.shape, operand.scales.stride(), wanted, strict=True)
            laid_out = all(size <= 1 or stride == want for size, stride, want in axes)
            call.require_of(operand.scales, laid_out and not misalignment(operand.scales), "needs `Fp8Tensor.empty`")


def norm_forward(
    call: Call,
    x: Input,
    branch: Tensor | None,
    gain: Tensor,
    bias: Tensor | None,
    gain_offset: float,
    eps: float,
    sink: Sink,
    saved: Fp8Tensor | None,
) -> None:
    call.reads(gain, FLOATS, (...,))
    shape = reads_input(call, x, gain.dtype, (..., len(gain)))
    call.require(isinstance(x, Tensor) or (branch is None and saved is None), "a saved `x` is only normalised")
    call.may_write(branch, gain.dtype, shape)
    call.may_read(bias, gain.dtype, shape[1:])
    writes_sink(call, sink, gain.dtype, shape)
    call.require(not sink.transposed or shape[0] <= MAX_TRANSPOSED_ROWS, "there are too many rows to transpose")
    writes_sink(call, Sink(cast=saved), gain.dtype, shape)


def norm_backward(
    call: Call,
    grad: Tensor,
    x: Input,
    gain: Tensor,
    gain_offset: float,
    eps: float,
    residual_grad: Tensor | None,
    x_grad: Tensor,
    gain_grad: Tensor,
    bias_grad: Tensor | None,
    amax_out: Tensor | None,
) -> None:
    column_sums(call, grad, gain_grad)
    reads_input(call, x, grad.dtype, grad.shape)
    call.reads(gain, grad.dtype, grad.shape[1:])
    call.may_read(residual_grad, grad.dtype, grad.shape)
    call.writes(x_grad, grad.dtype, grad.shape)
    call.may_write(bias_grad, FP32, grad.shape[1:])
    call.may_write(amax_out, FP32, (1,))


def activation_forward(call: Call, x: Tensor, kind: str, sink: Sink, saved: Fp8Tensor | None) -> None:
    rows, columns = call.reads(x, FLOATS, MATRIX)
    halves = _halves(call, kind)
    call.require_of(x, columns % halves == 0, "must hold a gate and an up half")
    writes_sink(call, sink, x.dtype, (rows, columns // halves))
    _sink_in_halves(call, Sink(cast=saved), x.dtype, (rows, columns), halves)


def activation_backward(call: Call, grad: Tensor, x: Input, kind: str, sink: Sink, activated: Sink) -> None:
    rows, columns = call.reads(grad, FLOATS, MATRIX)
    halves = _halves(call, kind)
    shape = reads_input(call, x, grad.dtype, (rows, halves * columns))
    _sink_in_halves(call, sink, grad.dtype, shape, halves)
    writes_sink(call, activated, grad.dtype, (rows, columns))


def rope(call: Call, x: Tensor, table: Tensor, head_size: int, interleaved: bool) -> None:
    call.writes(x, FLOATS, MATRIX)
    _heads(call, x, table, head_size)


def qkv_gradient(
    call: Call,
    q_grad: Tensor,
    k_grad: Tensor,
    v_grad: Tensor,
    table: Tensor | None,
    head_size: int,
    interleaved: bool,
    sink: Sink,
) -> None:
    rows, _ = call.reads(q_grad, FLOATS, MATRIX)
    columns = 0
    for part in q_grad, k_grad, v_grad:
        columns += call.reads(part, q_grad.dtype, (rows, ...))[1]
        _heads(call, part, table, head_size)
    call.require(max(rows, columns) < 2**31 - GROUP, "the result must have under 2^31 rows and columns")
    writes_sink(call, sink, q_grad.dtype, (rows, columns))


def dropout(
    call: Call,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    rate: float,
    key: int,
    token_ids: Tensor,
    out: Tensor,
) -> None:
    shape = call.reads(x, FLOATS, MATRIX)
    call.may_read(bias, x.dtype, shape[1:])
    call.may_read(residual, x.dtype, shape)
    call.require(0 <= rate < 1, f"`rate` must be at least 0 and under 1, but is {rate}")
    call.reads(token_ids, torch.int64, shape[:1])
    call.writes(out, x.dtype, shape)


def column_sums(call: Call, x: Tensor, total: Tensor) -> None:
    _, columns = call.reads(x, FLOATS, MATRIX)
    call.require_of(x, 0 < columns <= MAX_SUMMED_COLUMNS, f"must have 1 to {MAX_SUMMED_COLUMNS} columns")
    call.writes(total, FP32, (columns,))


def loss_statistics(call: Call, logits: Tensor, targets: Tensor, statistics: Tensor) -> None:
    tokens, _ = call.reads(logits, FLOATS, MATRIX)
    call.reads(targets, torch.int64, (tokens,))
    call.writes(statistics, FP32, (3, tokens))


def loss_gradient(call: Call, logits: Tensor, targets: Tensor, maxima: Tensor, sums: Tensor, weights: Tensor) -> None:
    tokens, _ = call.writes(logits, FLOATS, MATRIX)
    call.reads(targets, torch.int64, (tokens,))
    for x in maxima, sums, weights:
        call.reads(x, FP32, (tokens,))


def sum_squares(call: Call, x: Tensor, total: Tensor) -> None:
    call.reads(x, FLOATS, (...,))
    call.writes(total, torch.float64, (1,))


def sum_shards(call: Call, shards: Tensor, out: Tensor) -> None:
    (count,) = call.writes(out, FLOATS, (...,))
    ranks, _ = call.reads(shards, (BF16, out.dtype), (..., count))
    call.require_of(shards, ranks, "must have a row")


def add_stochastically(call: Call, x: Tensor, total: Tensor, key: int) -> None:
    call.writes(total, BF16, call.reads(x, FP32, (...,)))


def adam(
    call: Call,
    weights: Tensor,
    extra: Tensor | None,
    grads: Tensor,
    first: Moment,
    second: Moment,
    step: AdamStep,
    key: int,
    offset: int,
) -> None:
    (count,) = call.writes(weights, FLOATS, (...,))
    call.require(
        count % GROUP == 0 and offset % GROUP == 0 and offset >= 0, "the length and `offset` must be whole groups"
    )
    call.require((extra is None) == (weights.dtype == FP32), "`extra` goes with 16-bit weights, and only with them")
    call.may_write(extra, (torch.int16, FP32) if weights.dtype == BF16 else FP32, (count,))
    call.reads(grads, (FP32, BF16), (count,))
    for moment, code_type in (first, E4M3), (second, torch.uint8):
        call.writes(moment.values, (FP32, BF16) if moment.scales is None else code_type, (count,))
        call.may_write(moment.scales, FP32, (count // GROUP, 2))


def _scales(call: Call, x: Fp8Tensor) -> None:
    call.require(x.block_rows in (0, 1, GROUP), f"`block_rows` must be 0, 1 or {GROUP}, but is {x.block_rows}")
    rows, columns = x.data.shape
    call.strided(x.scales, FP32, (ceil_div(rows, x.block_rows), ceil_div(columns, GROUP)) if x.block_rows else (1,))


def _product(
    call: Call, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, types: tuple[torch.dtype, ...]
) -> None:
    call.require_of(a, a.shape[1], "must have a column")
    call.strided(out, types, (len(a), len(b)))
    call.require_of(out, out.is_contiguous(), "must be contiguous")
    call.may_read(bias, out.dtype, (len(b),))


def reads_input(call: Call, x: Input, dtype: torch.dtype, shape: Shape) -> tuple[int, ...]:
    if not isinstance(x, Fp8Tensor):
        return call.reads(x, dtype, shape)
    call.require(x.block_rows == 1, "a saved input must have blocks of one row")
    found = call.reads(x.data, E4M3, shape)
    _scales(call, x)
    return found


def writes_sink(call: Call, sink: Sink, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    call.may_write(sink.out, dtype, shape)
    call.may_write(sink.amax_out, FP32, (1,))
    call.may_read(sink.amax, FP32, (1,))
    call.require(sink.amax is None or sink.cast or sink.transposed, "an amax needs a cast")
    formats: tuple[torch.dtype, ...] = (E4M3,) if sink.amax is None else FORMATS
    block_rows = 1 if sink.amax is None else 0
    for form, form_shape in (sink.cast, shape), (sink.transposed, shape[::-1]):
        if form is not None:
            call.require(form.block_rows == block_rows, "a cast needs either an amax or blocks of one row")
            call.writes(form.data, formats, form_shape)
            _scales(call, form)
            call.require_apart(form.scales)
            formats = (form.data.dtype,)


def _sink_in_halves(call: Call, sink: Sink, dtype: torch.dtype, shape: tuple[int, ...], halves: int) -> None:
    """SwiGLU's kernels write the gate's columns and the up half's apart, so no group may span both."""
    writes_sink(call, sink, dtype, shape)
    grouped = sink.cast is not None and sink.cast.block_rows
    call.require(not grouped or halves == 1 or shape[1] % (2 * GROUP) == 0, "each half must be whole groups")


def _halves(call: Call, kind: str) -> int:
    call.require(kind in ACTIVATIONS, f"`kind` must be one of {ACTIVATIONS}, but is {kind!r}")
    return 2 if kind == "swiglu" else 1


def _heads(call: Call, x: Tensor, table: Tensor | None, head_size: int) -> None:
    call.require_of(x, head_size > 0 and x.shape[1] % head_size == 0, f"must hold whole heads of {head_size}")
    if table is not None:
        positions, turned = call.reads(table, FP32, MATRIX)
        fits = 0 < positions < 2**31 and turned % 2 == 0 and 0 < turned <= head_size
        call.require_of(table, fits, "must hold pairs of one head")
