"""Half a block, `x + dropout(second(core(first(norm(x)))))`, and what it saves for the backward pass."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from megafp8.fp8 import Amaxes
from megafp8.kernels import Fp8Tensor
from megafp8.kernels.definitions.sinks import Input
from megafp8.kernels.fp8_tensor import tensors_of
from megafp8.model.core import Core, CoreBackward
from megafp8.model.inputs import Inputs
from megafp8.model.layer import Residual
from megafp8.model.linear import Linear
from megafp8.model.norm import Norm
from megafp8.model.outlet import Outlet
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Gradient, Tape


@dataclass(slots=True)
class Saved:
    """What a sublayer keeps for its backward pass."""

    x: Input  # The norm's input.
    core: CoreBackward | None  # It holds the inner tensors. None if they are to be rebuilt.
    first_amax: Tensor | None
    second_amax: Tensor | None
    for_outlet: list[Tensor]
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
    outlet: Outlet
    saves_fp8: bool  # Save the norm's input and the MLP's inner activations in one byte.
    recomputes: bool  # Save only the norm's input, exactly, and rebuild the rest.
    postpones: bool  # Leave the first layer's weight gradient to the layer before, which must be a sublayer.

    @property
    def parameters(self) -> list[Parameter]:
        parts = self.norm, self.first, self.core, self.second, self.outlet
        return [parameter for part in parts for parameter in part.parameters]

    def forward(self, stream: Residual, inputs: Inputs, amaxes: Amaxes, tape: Tape | None, replay: bool) -> Residual:
        """In a `replay` the backward pass follows at once, so there is nothing to gain from saving less."""
        keeps_core = tape is not None and (replay or not self.recomputes)
        compress = self.saves_fp8 and keeps_core and not replay
        x = stream.x if stream.branch is None else stream.branch  # It holds the sum once the norm has run.
        saved_x = Fp8Tensor.empty(x.shape[0], x.shape[1], block_rows=1, device=x.device) if compress else None
        inner, first_amax = self.first.forward(self.norm.forward(stream.x, stream.branch, saved_x), amaxes)
        middle, core_backward = self.core.forward(inner, inputs, keeps_core, compress)
        branch, second_amax = self.second.forward(middle, amaxes)
        if tape is not None:
            inputs.guide.note_saved(*tensors_of(saved_x or x))
            core, for_outlet = core_backward if keeps_core else None, self.outlet.saved(branch, inputs)
            saved = Saved(saved_x or x, core, first_amax, second_amax, for_outlet, inputs, amaxes)
            tape.append(partial(self._backward, saved))
        return self.outlet.forward(x, branch, inputs, replay)

    def _backward(self, saved: Saved, gradient: Gradient) -> Gradient:
        """Nothing waits for a weight gradient, so those run while a transfer is on its way.

        Under sequence parallelism there are three: the gather of the output's gradient, which hides behind work that
        the last sublayer postponed; the gather of the input, which has until the end; and the sum of the input's
        gradient, which hides behind the weight gradients here.
        """
        amaxes = saved.amaxes
        if saved.core is None:
            saved.core = self._rebuilt_core(saved)
        second = self.second.backward(self.outlet.backward(gradient, saved.for_outlet, saved.inputs), amaxes)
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
        amax = amaxes.take() if self.second.recipe.measures and self.outlet.keeps_amax else None
        x_grad = self.norm.backward(normed_grad.wait(), saved.x, gradient.x, amax)
        return Gradient(x_grad, amax, partial(first.add_weight_gradient, normed) if self.postpones else None)

    def _rebuilt_core(self, saved: Saved) -> CoreBackward:
        inner, _ = self.first.forward(self.norm.forward(saved.x), saved.amaxes, saved.first_amax)
        return self.core.forward(inner, saved.inputs, recorded=True, compress=False)[1]
