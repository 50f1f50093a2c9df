"""The norms on NVIDIA's apex, for `--norm-backend apex`."""

import importlib

import torch
from torch import Tensor

from megafp8.errors import UserError
from megafp8.kernels.definitions.casts import amax
from megafp8.kernels.definitions.prologues import norm_inputs
from megafp8.kernels.definitions.sinks import Input, Sink, bands, emit, rows_of
from megafp8.kernels.fp8_tensor import Fp8Tensor


class ApexNorms:
    """Apex is given FP32 slices. In 16 bits it would round before the gain, and round the gain's gradient.

    The casts around it are the definitions'.
    """

    def __init__(self) -> None:
        try:
            self.apex = importlib.import_module("apex.normalization.fused_layer_norm")
            importlib.import_module("fused_layer_norm_cuda")  # Apex installs without it, and fails at the first call.
        except ImportError as error:
            raise UserError(
                f"--norm-backend apex: {error}. Build NVIDIA's apex from its repository with APEX_CUDA_EXT=1"
                " (the package of that name on PyPI is unrelated), or pass --norm-backend native."
            ) from error

    def norm_forward(
        self,
        x: Input,
        branch: Tensor | None,
        gain: Tensor,
        bias: Tensor | None,
        gain_offset: float,
        eps: float,
        sink: Sink,
        saved: Fp8Tensor | None,
    ) -> None:
        parameters = [gain.float() + gain_offset]
        if bias is not None:
            parameters.append(bias.float())
        for rows, source in norm_inputs(x, branch, saved, gain.dtype):
            emit(self._normalized(source.float(), parameters, eps).to(gain.dtype), rows, sink)

    def norm_backward(
        self,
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
        """Apex's backward pass needs the statistics of its forward pass, so that runs again."""
        totals = [gain_grad]
        parameters = [gain.float() + gain_offset]
        if bias_grad is not None:
            totals.append(bias_grad)
            parameters.append(torch.zeros_like(bias_grad))  # No gradient depends on the bias's value.
        for rows in bands(*x.shape):
            with torch.enable_grad():
                leaves = rows_of(x, rows, grad.dtype).float(), *parameters
                inputs = [leaf.detach().requires_grad_() for leaf in leaves]
                y = self._normalized(inputs[0], inputs[1:], eps)
            result, *sums = torch.autograd.grad(y, inputs, grad[rows].float())
            x_grad[rows] = result if residual_grad is None else result + residual_grad[rows]
            for total, terms in zip(totals, sums, strict=True):
                total += terms
        if amax_out is not None:
            amax(x_grad, amax_out)

    def _normalized(self, x: Tensor, parameters: list[Tensor], eps: float) -> Tensor:
        norm = self.apex.fused_layer_norm_affine if len(parameters) == 2 else self.apex.fused_rms_norm_affine
        return norm(x, *parameters, (x.shape[1],), eps)
