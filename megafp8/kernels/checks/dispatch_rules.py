"""What the operations of `definitions/dispatch.py` accept. No rule sees an index, so their kernels check each one."""

import torch
from torch import Tensor

from megafp8.kernels.checks.rules import FLOATS, FORMATS, FP32, MATRIX, reads_input, writes_sink
from megafp8.kernels.checks.validator import Call
from megafp8.kernels.definitions.sinks import Input, Sink

INT32 = torch.int32
MAX_SORTED_EXPERTS = 1 << 20  # So that their tallies fit in the workspace.


def sort_pairs(
    call: Call, chosen: Tensor, alignment: int, counts: Tensor, ends: Tensor, places: Tensor, pairs: Tensor
) -> None:
    shape = call.reads(chosen, INT32, MATRIX)
    (experts,) = call.writes(counts, INT32, (...,))
    call.require_of(counts, 0 < experts <= MAX_SORTED_EXPERTS, f"must have from 1 to {MAX_SORTED_EXPERTS} experts")
    call.writes(ends, INT32, (experts,))
    call.writes(places, INT32, shape)
    (rows,) = call.writes(pairs, INT32, (...,))
    call.require(alignment >= 0 and rows % max(1, alignment) == 0, "the rows must be a multiple of `alignment`")
    most = (chosen.numel() // alignment + experts) * alignment if alignment else chosen.numel()
    call.require_of(pairs, most <= rows < 2**31, f"must have from {most} to 2^31 rows, enough for any choices")


def permute(call: Call, x: Tensor, pairs: Tensor, k: int, weights: Tensor | None, sink: Sink) -> None:
    tokens, width = call.reads(x, FLOATS, MATRIX)
    (rows,) = call.reads(pairs, INT32, (...,))
    call.require(k > 0 and tokens * k < 2**31, "`k` must be positive, and the pairs under 2^31")
    call.may_read(weights, FP32, (tokens * k,))
    writes_sink(call, sink, x.dtype, (rows, width))


def gather_rows(call: Call, x: Tensor, index: Tensor, out: Tensor) -> None:
    _, width = call.reads(x, (*FLOATS, *FORMATS), MATRIX)
    (rows,) = call.reads(index, INT32, (...,))
    call.writes(out, x.dtype, (rows, width))


def combine(call: Call, x: Tensor, places: Tensor, weights: Tensor | None, base: Tensor | None, out: Tensor) -> None:
    _, width = call.reads(x, FLOATS, MATRIX)
    tokens, k = call.reads(places, INT32, MATRIX)
    call.may_read(weights, FP32, (tokens, k))
    call.may_read(base, x.dtype, (tokens, width))
    call.writes(out, x.dtype, (tokens, width))


def combine_backward(call: Call, grad: Tensor, x: Input, places: Tensor, weights_grad: Tensor) -> None:
    tokens, width = call.reads(grad, FLOATS, MATRIX)
    reads_input(call, x, grad.dtype, (..., width))
    call.writes(weights_grad, FP32, call.reads(places, INT32, (tokens, ...)))
