"""LayerNorm and RMSNorm. The result is never saved: the backward pass forms it again from the input."""

import functools

import torch
from torch import Tensor

from megafp8.config import ModelConfig
from megafp8.fp8 import Source
from megafp8.kernels import Fp8Tensor, Sink
from megafp8.kernels.definitions.sinks import Input
from megafp8.model.parameter import Parameter, vector
from megafp8.model.runtime import Runtime
from megafp8.model.stream import StreamType


class Norm:
    """The residual addition before it is fused in, and so is the cast that saves its input."""

    def __init__(
        self, name: str, width: int, config: ModelConfig, runtime: Runtime, partial: bool, on_stream: bool = True
    ) -> None:
        """`partial` says that each tensor-parallel rank normalises different rows.

        One that is `on_stream` reads the stream's type, and computes in it. Any norm's result has the model's type.
        """
        self._type = StreamType.of(config, runtime) if on_stream else StreamType(runtime.dtype, runtime)
        self.kernels, self.eps = runtime.kernels, config.norm_epsilon
        self.offset = float(config.apply_layernorm_1p)
        self.gain = vector(f"{name}.weight", width, 1 - self.offset, runtime.grid, partial)
        self.bias = None
        if config.normalization == "LayerNorm":
            self.bias = vector(f"{name}.bias", width, 0.0, runtime.grid, partial)
        self.parameters = [self.gain, self.bias] if self.bias else [self.gain]

    def forward(self, x: Input, branch: Tensor | None = None, saved: Fp8Tensor | None = None) -> Source:
        """Normalise `x`, or `x + branch`. When the source is used, that sum replaces `branch` and fills `saved`."""
        like = self.gain.read()
        gain, bias = self._type.widened(like), self._type.widened(self.bias.read()) if self.bias else None
        total = x if branch is None else branch
        again = functools.partial(self._normalise, total, None, None, gain, bias)
        if branch is None and saved is None:
            return Source(x.shape, like, again)
        return Source(x.shape, like, functools.partial(self._normalise, x, branch, saved, gain, bias), again)

    def backward(
        self, grad: Tensor, x: Input, residual_grad: Tensor | None = None, amax_out: Tensor | None = None
    ) -> Tensor:
        """The gradient of `x`, which may take the place of `grad`. Its amax goes into `amax_out`."""
        grad, gain = self._type.widened(grad), self._type.widened(self.gain.read())
        gain_grad, bias_grad = _sums_for(self.gain, grad), _sums_for(self.bias, grad) if self.bias else None
        self.kernels.norm_backward(
            grad, x, gain, self.offset, self.eps, residual_grad, grad, gain_grad, bias_grad, amax_out
        )
        for parameter in self.parameters:
            if parameter.trains:
                parameter.grad_ready()
        return grad

    def _normalise(
        self, x: Input, branch: Tensor | None, saved: Fp8Tensor | None, gain: Tensor, bias: Tensor | None, sink: Sink
    ) -> None:
        if sink.out is None or not self._type.is_wider:
            self.kernels.norm_forward(x, branch, gain, bias, self.offset, self.eps, sink, saved)
            return
        wide = gain.new_empty(x.shape)  # The kernel writes FP8 or its own type, and no other.
        self.kernels.norm_forward(x, branch, gain, bias, self.offset, self.eps, sink._replace(out=wide), saved)
        self._type.copied(wide, sink.out)


def _sums_for(parameter: Parameter, grad: Tensor) -> Tensor:
    """The kernel sums a frozen vector's gradient too, in passing. That goes to scratch."""
    return parameter.grad_total() if parameter.trains else grad.new_zeros(parameter.shape, dtype=torch.float32)
