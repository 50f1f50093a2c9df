"""The shared expert: a dense MLP that every token takes, perhaps times `sigmoid(gate . x)`.

It needs nothing from the other experts' ranks. So each of its passes comes in two halves, for the layer to put where it
would otherwise wait.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from megafp8.fp8 import Amaxes, Source
from megafp8.model.activation import Activation
from megafp8.model.core import CoreBackward
from megafp8.model.experts.pairs import Pairs
from megafp8.model.inputs import Inputs
from megafp8.model.linear import BackwardPass, Linear
from megafp8.model.operands import Operand
from megafp8.model.parameter import Parameter


@dataclass(frozen=True)
class SharedExpert:
    first: Linear  # Column-parallel.
    activation: Activation
    second: Linear  # Row-parallel.
    gate: Parameter | None  # [1, hidden]

    @property
    def parameters(self) -> list[Parameter]:
        return [*self.first.parameters, *self.second.parameters, *([self.gate] if self.gate else [])]


class SharedPass:
    """One microbatch's. Call the four methods once each, in their order, or only the first two."""

    _inner: Tensor
    _activation_backward: CoreBackward
    _gated: tuple[Tensor, Tensor]  # The MLP's output, and each token's gate, FP32 `[tokens, 1]`.
    _products: list[tuple[BackwardPass, Operand]]

    def __init__(self, expert: SharedExpert, amaxes: Amaxes) -> None:
        self._expert, self._amaxes, self._kernels = expert, amaxes, expert.first.kernels

    def begin(self, x: Tensor) -> None:
        """`x` is the normed `[own tokens, hidden]`, here and below."""
        self._inner, self._first_amax = self._expert.first.forward(Source.of(x), self._amaxes)

    def output(self, x: Tensor, inputs: Inputs, recorded: bool, compress: bool) -> Tensor:
        """The caller may overwrite it."""
        expert = self._expert
        middle, self._activation_backward = expert.activation.forward(self._inner, inputs, recorded, compress)
        del self._inner
        out, self._second_amax = expert.second.forward(middle, self._amaxes)
        if expert.gate is None:
            return out
        logits = x.new_empty(len(x), 1, dtype=torch.float32)
        self._kernels.gemm(x, expert.gate.read(), logits, None, False)
        self._gated = out, logits.sigmoid_()
        if recorded:
            inputs.guide.note_saved(out)
        return Pairs.in_order(len(x), x.device, self._kernels).combined(*self._gated)

    def input_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        expert, amaxes = self._expert, self._amaxes
        out_grad, logits_grad = self._through_gate(grad) if expert.gate else (Source.of(grad), None)
        second = expert.second.backward(out_grad, amaxes)
        normed = expert.first.input_again(Source.of(x), self._first_amax)
        inner_grad, middle = self._activation_backward(second.input_gradient().wait(), expert.second, self._second_amax)
        del self._activation_backward
        first = expert.first.backward(inner_grad, amaxes)
        del inner_grad
        self._products = [(second, middle), (first, normed)]
        x_grad = first.input_gradient().wait()
        if expert.gate and logits_grad is not None:
            self._add_gate_gradients(expert.gate, logits_grad, x, x_grad)
        return x_grad

    def add_weight_gradients(self) -> None:
        while self._products:
            product, operand = self._products.pop(0)
            product.add_weight_gradient(operand)

    def _through_gate(self, grad: Tensor) -> tuple[Source, Tensor]:
        """The gradients of the MLP's output and of the gate's logits."""
        (out, gates), pairs = self._gated, Pairs.in_order(len(grad), grad.device, self._kernels)
        del self._gated
        logits_grad = pairs.weights_gradient(grad, out) * gates * (1 - gates)
        return pairs.permuted(grad, gates), logits_grad.to(grad.dtype)

    def _add_gate_gradients(self, gate: Parameter, logits_grad: Tensor, x: Tensor, x_grad: Tensor) -> None:
        kernels = self._kernels
        kernels.gemm(logits_grad, gate.read().t(), x_grad, None, True)
        if gate.trains:
            gate.add_product(lambda out, add: kernels.gemm(logits_grad.t(), x.t(), out, None, add), kernels)
            gate.grad_ready()
