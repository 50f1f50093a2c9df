"""LayerNorm and RMSNorm. The result is never saved: the backward pass forms it again from the input."""

from torch import Tensor

from megafp8.config import ModelConfig
from megafp8.fp8 import Source
from megafp8.kernels import Fp8Tensor, Sink
from megafp8.kernels.definitions.sinks import Input
from megafp8.model.parameter import Init, replicated
from megafp8.model.runtime import Runtime


class Norm:
    """The residual addition before it is fused in, and so is the cast that saves its input."""

    def __init__(self, name: str, width: int, config: ModelConfig, runtime: Runtime, partial: bool) -> None:
        """`partial` says that each tensor-parallel rank normalises different rows."""
        self.kernels, self.eps = runtime.kernels, config.norm_epsilon
        self.offset = float(config.apply_layernorm_1p)
        self.gain = replicated(f"{name}.weight", (width,), Init(1 - self.offset), runtime.grid.tp, partial)
        self.bias = None
        if config.normalization == "LayerNorm":
            self.bias = replicated(f"{name}.bias", (width,), Init(), runtime.grid.tp, partial)
        self.parameters = [self.gain, self.bias] if self.bias else [self.gain]

    def forward(self, x: Input, branch: Tensor | None = None, saved: Fp8Tensor | None = None) -> Source:
        """Normalise `x`, or `x + branch`. When the source is used, that sum replaces `branch` and fills `saved`."""
        gain, bias = self.gain.read(), self.bias.read() if self.bias else None
        kernel, offset, eps = self.kernels.norm_forward, self.offset, self.eps

        def first(sink: Sink) -> None:
            kernel(x, branch, gain, bias, offset, eps, sink, saved)

        def again(sink: Sink) -> None:
            kernel(x if branch is None else branch, None, gain, bias, offset, eps, sink, None)

        return Source(x.shape, gain, first, again)

    def backward(
        self, grad: Tensor, x: Input, residual_grad: Tensor | None = None, largest: Tensor | None = None
    ) -> Tensor:
        """The gradient of `x`, which takes the place of `grad`. It raises `largest` to its amax."""
        gain_grad, bias_grad = self.gain.grad_total(), self.bias.grad_total() if self.bias else None
        self.kernels.norm_backward(
            grad, x, self.gain.read(), self.offset, self.eps, residual_grad, grad, gain_grad, bias_grad, largest
        )
        for parameter in self.parameters:
            parameter.grad_ready()
        return grad
