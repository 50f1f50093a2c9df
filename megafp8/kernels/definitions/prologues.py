"""Norms and activations: the cheap steps before a GEMM, which hand it their result already cast."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from megafp8.kernels.definitions.casts import amax
from megafp8.kernels.definitions.sinks import Input, Sink, bands, emit, rows_of, save
from megafp8.kernels.fp8_tensor import Fp8Tensor

ACTIVATIONS = ("gelu", "gelu_tanh", "squared_relu", "swiglu")


def norm_forward(
    x: Input,
    branch: Tensor | None,
    gain: Tensor,
    bias: Tensor | None,
    gain_offset: float,
    eps: float,
    sink: Sink,
    saved: Fp8Tensor | None,
) -> None:
    """LayerNorm of each row if there is a `bias`, else RMSNorm. The multiplier is `gain + gain_offset`.

    With a `branch`, first add `x` into it in place, and normalise that rounded sum instead. What is normalised is
    also cast into `saved`.
    """
    for rows, source in norm_inputs(x, branch, saved, gain.dtype):
        y = _standardize(source, bias is not None, eps)[0] * (gain.float() + gain_offset)
        emit((y if bias is None else y + bias.float()).to(gain.dtype), rows, sink)


def norm_inputs(
    x: Input, branch: Tensor | None, saved: Fp8Tensor | None, dtype: torch.dtype
) -> Iterator[tuple[slice, Tensor]]:
    """Each band of what `norm_forward` normalises, once it has been added into `branch` and cast into `saved`."""
    for rows in bands(*x.shape):
        source = rows_of(x, rows, dtype)
        if branch is not None:
            source = branch[rows].add_(source)
        save(source, rows, saved)
        yield rows, source


def norm_backward(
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
    """Fill `x_grad`, plus `residual_grad`, raise `amax_out` to its amax, and add to the FP32 gradients of the rest.

    It is LayerNorm if there is a `bias_grad`. `x_grad` may be `grad` itself. The statistics are taken afresh from
    `x`, which may have been rounded since the forward pass.
    """
    for rows in bands(*x.shape):
        unit, inverse_deviation = _standardize(rows_of(x, rows, grad.dtype), bias_grad is not None, eps)
        upstream = grad[rows].float()
        gain_grad += (upstream * unit).sum(dim=0)
        scaled = upstream * (gain.float() + gain_offset)
        result = scaled - unit * (scaled * unit).mean(dim=1, keepdim=True)
        if bias_grad is not None:
            bias_grad += upstream.sum(dim=0)
            result -= scaled.mean(dim=1, keepdim=True)
        result *= inverse_deviation
        x_grad[rows] = result if residual_grad is None else result + residual_grad[rows].float()
    if amax_out is not None:
        amax(x_grad, amax_out)


def activation_forward(x: Tensor, kind: str, sink: Sink, saved: Fp8Tensor | None) -> None:
    """Apply one of `ACTIVATIONS`, and cast `x` into `saved`.

    SwiGLU reads each row as gate then up, and gives half as many columns.
    """
    for rows in bands(*x.shape):
        save(x[rows], rows, saved)
        emit(_activated(x[rows].float(), kind).to(x.dtype), rows, sink)


def activation_backward(grad: Tensor, x: Input, kind: str, sink: Sink, activated: Sink) -> None:
    """Put the gradient of `x` into `sink`, whose `out` may be `x` itself, and the activation again into `activated`."""
    for rows in bands(*x.shape):
        value, upstream = rows_of(x, rows, grad.dtype).float(), grad[rows].float()
        if any(part is not None for part in activated):
            emit(_activated(value, kind).to(grad.dtype), rows, activated)
        if kind == "swiglu":
            gate, up = value.chunk(2, dim=1)
            sigmoid = gate.sigmoid()
            result = torch.cat([upstream * up * sigmoid * (1 + gate * (1 - sigmoid)), upstream * gate * sigmoid], dim=1)
        elif kind == "squared_relu":
            result = upstream * 2 * value.relu()
        else:
            result = torch.ops.aten.gelu_backward(
                upstream, value, approximate="tanh" if kind == "gelu_tanh" else "none"
            )
        emit(result.to(grad.dtype), rows, sink)


def _activated(x: Tensor, kind: str) -> Tensor:
    if kind == "swiglu":
        gate, up = x.chunk(2, dim=1)
        return F.silu(gate) * up
    if kind == "squared_relu":
        return x.relu().square()
    return F.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")


def _standardize(x: Tensor, centre: bool, eps: float) -> tuple[Tensor, Tensor]:
    value = x.float()
    if centre:
        value = value - value.mean(dim=1, keepdim=True)
    inverse_deviation = (value.square().mean(dim=1, keepdim=True) + eps).rsqrt()
    return value * inverse_deviation, inverse_deviation
