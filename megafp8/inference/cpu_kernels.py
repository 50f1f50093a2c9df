"""PyTorch's own operations, where they beat our kernels in FP32 on a CPU.

Our kernels are shaped for training: they cast in passing, and add in a fixed order. Inference needs neither, so a sink
here asks only for its `out`, and nothing is saved.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from megafp8.kernels import Kernels, Sink
from megafp8.kernels.arguments import Kernel

# Up to this many rows our kernels are the faster, since each is one call. But for a product of very few, ours spends a
# third of its time on packing the weight.
FEW_ROWS = 32
VERY_FEW_ROWS = 3


def for_fp32_inference(kernels: Kernels) -> Kernels:
    replacements: dict[str, Kernel] = {"gemm": _gemm, "norm_forward": _norm, "activation_forward": _activation}
    return kernels.wrapped(lambda name, ours: partial(replacements[name], ours) if name in replacements else ours)


def _gemm(ours: Kernel, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool) -> None:
    if accumulate or VERY_FEW_ROWS < a.shape[0] <= FEW_ROWS:
        ours(a, b, out, bias, accumulate)
    elif bias is None:
        torch.mm(a, b.t(), out=out)
    else:
        torch.addmm(bias, a, b.t(), out=out)


def _norm(
    ours: Kernel,
    x: Tensor,
    branch: Tensor | None,
    gain: Tensor,
    bias: Tensor | None,
    gain_offset: float,
    eps: float,
    sink: Sink,
    saved: None,
) -> None:
    if x.shape[0] <= FEW_ROWS:
        ours(x, branch, gain, bias, gain_offset, eps, sink, saved)
        return
    assert sink.out is not None
    total, multiplier = x if branch is None else branch.add_(x), gain + gain_offset
    if bias is None:
        mean_square = torch.linalg.vector_norm(total, dim=1, keepdim=True).square_().div_(len(gain))
        torch.mul(total, mean_square.add_(eps).rsqrt_(), out=sink.out).mul_(multiplier)
    else:
        sink.out.copy_(functional.layer_norm(total, gain.shape, multiplier, bias, eps))


def _activation(ours: Kernel, x: Tensor, kind: str, sink: Sink, saved: None) -> None:
    if x.shape[0] <= FEW_ROWS or kind != "swiglu":
        ours(x, kind, sink, saved)
        return
    gate, up = x.chunk(2, dim=1)
    torch.ops.aten.silu.out(gate, out=sink.out).mul_(up)
