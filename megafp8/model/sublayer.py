"""Half a block, `x + dropout(second(core(first(norm(x)))))`, and what it saves for the backward pass."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.fp8 import Amaxes, Source
from megafp8.kernels import Fp8Tensor, Kernels
from megafp8.kernels.definitions.sinks import Input
from megafp8.model.core import Core, CoreBackward
from megafp8.model.inputs import Inputs
from megafp8.model.linear import Linear
from megafp8.model.norm import Norm
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Gradient, Tape


class Residual(NamedTuple):
    """The residual stream, `x + branch`. The addition waits for the next norm, which does it in passing."""

    x: Tensor
    branch: Tensor | None = None

    def summed(self) -> Tensor:
        return self.x if self.branch is None else self.branch.add_(self.x)


@dataclass(frozen=True)
class Dropout:
    """Hidden dropout at one site. The mask follows from the tokens' identities, so none is saved."""

    rate: float
    key: int
    kernels: Kernels

    def forward(self, x: Tensor, bias: Tensor | None, residual: Tensor | None, inputs: Inputs) -> Residual:
        """`residual + dropout(x + bias)`, in place."""
        rate = self.rate if inputs.training else 0.0
        if not rate and bias is None:
            return Residual(x) if residual is None else Residual(residual, x)
        self.kernels.dropout(x, bias, residual, rate, self.key, inputs.identities, x)
        return Residual(x)

    def backward(self, grad: Tensor, inputs: Inputs) -> Tensor:
        if not (self.rate and inputs.training):
            return grad
        out = torch.empty_like(grad)
        self.kernels.dropout(grad, None, None, self.rate, self.key, inputs.identities, out)
        return out


@dataclass(slots=True)
class Saved:
    """What a sublayer keeps for its backward pass."""

    x: Input  # The norm's input.
    core: CoreBackward | None  # It holds the inner tensors. None if they are to be rebuilt.
    first_amax: Tensor | None
    second_amax: Tensor | None
    inputs: Inputs
    amaxes: Amaxes

    def take_core(self) -> CoreBackward:
        """Let go of it, so that the inner tensors are freed halfway through the backward pass."""
        core, self.core = self.core, None
        assert core is not None
        return core


@dataclass(frozen=True)
class Sublayer:
    norm: Norm
    first: Linear  # Column-parallel.
    core: Core
    second: Linear  # Row-parallel.
    bias: Parameter | None
    dropout: Dropout
    saves_fp8: bool  # Save the norm's input and the MLP's inner activations in one byte.
    recomputes: bool  # Save only the norm's input, exactly, and rebuild the rest.
    postpones: bool  # Leave the first layer's weight gradient to the sublayer before this one, which must exist.

    @property
    def parameters(self) -> list[Parameter]:
        parts = self.norm, self.first, self.core, self.second
        return [*(parameter for part in parts for parameter in part.parameters), *([self.bias] if self.bias else [])]

    def forward(self, stream: Residual, inputs: Inputs, amaxes: Amaxes, tape: Tape | None, replay: bool) -> Residual:
        """In a `replay` the backward pass follows at once, so there is nothing to gain from saving less."""
        keeps_core = tape is not None and (replay or not self.recomputes)
        compress = self.saves_fp8 and keeps_core and not replay
        x = stream.x if stream.branch is None else stream.branch  # The norm leaves the sum there.
        saved_x = Fp8Tensor.empty(x.shape[0], x.shape[1], 1, x.device) if compress else None
        inner, first_amax = self.first.forward(self.norm.forward(stream.x, stream.branch, saved_x), amaxes)
        middle, core_backward = self.core.forward(inner, inputs, keeps_core, compress)
        branch, second_amax = self.second.forward(middle, amaxes)
        if tape is not None:
            core = core_backward if keeps_core else None
            tape.append(partial(self._backward, Saved(saved_x or x, core, first_amax, second_amax, inputs, amaxes)))
        return self.dropout.forward(branch, self.bias.read() if self.bias else None, x, inputs)

    def _backward(self, saved: Saved, gradient: Gradient) -> Gradient:
        """Nothing waits for a weight gradient, so those run while a transfer is on its way.

        Under sequence parallelism there are three: the gather of the output's gradient, which hides behind work that
        the last sublayer postponed; the gather of the input, which has until the end; and the sum of the input's
        gradient, which hides behind the weight gradients here.
        """
        amaxes = saved.amaxes
        if saved.core is None:
            saved.core = self._rebuilt_core(saved)
        second = self.second.backward(self._branch_gradient(gradient, saved.inputs), amaxes)
        normed = self.first.input_again(self.norm.forward(saved.x), saved.first_amax)
        if gradient.postponed:
            gradient.postponed()
        inner_grad, middle = saved.take_core()(second.input_gradient().wait(), self.second, saved.second_amax)
        first = self.first.backward(inner_grad, amaxes)
        del inner_grad
        normed_grad = first.input_gradient()
        second.add_weight_gradient(middle)
        if not self.postpones:
            first.add_weight_gradient(normed)
        # The sublayer before this one casts the result as it is, unless dropout comes between.
        amax = amaxes.take() if self.second.recipe.measures and not self.dropout.rate else None
        x_grad = self.norm.backward(normed_grad.wait(), saved.x, gradient.x, amax)
        return Gradient(x_grad, amax, partial(first.add_weight_gradient, normed) if self.postpones else None)

    def _branch_gradient(self, gradient: Gradient, inputs: Inputs) -> Source:
        grad = self.dropout.backward(gradient.x, inputs)
        if self.bias:
            self.first.kernels.column_sums(grad, self.bias.grad_total())
            self.bias.grad_ready()
        return Source.of(grad, gradient.amax if grad is gradient.x else None)

    def _rebuilt_core(self, saved: Saved) -> CoreBackward:
        inner, _ = self.first.forward(self.norm.forward(saved.x), saved.amaxes, saved.first_amax)
        return self.core.forward(inner, saved.inputs, recorded=True, compress=False)[1]
