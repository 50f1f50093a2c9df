"""A mixture of experts in the MLP's place: `x + dropout(shared(n) + sum of weight * expert(n))`, with `n = norm(x)`.

For its backward pass it saves the norm's input, the input of the experts' activation, and their outputs, from which the
router's gradient comes. With FP8 activations each takes one byte. The tokens that the experts received are not saved:
they are normed and sent again, and only the last weight gradient waits for them.

    forwards    counts | shared, first half       backwards   gradients, then tokens | shared's input gradient
                tokens | shared, second half                  the experts' input gradients
                the experts, and the way back                 the way back | all weight gradients

A transfer runs beside the work on its right.
"""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from megafp8.fp8 import Amaxes
from megafp8.kernels import Fp8Tensor
from megafp8.kernels.definitions.sinks import Input
from megafp8.kernels.fp8_tensor import tensors_of
from megafp8.model.activation import Activation
from megafp8.model.core import CoreBackward
from megafp8.model.experts.dispatcher import Arrival, Dispatcher, Journey
from megafp8.model.experts.grouped import GroupedLinear
from megafp8.model.experts.router import Router, Routing
from megafp8.model.experts.shared import SharedExpert, SharedPass
from megafp8.model.inputs import Inputs
from megafp8.model.layer import Residual
from megafp8.model.norm import Norm
from megafp8.model.outlet import Outlet
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Gradient, Tape, unwind


class Saved:
    """What a microbatch's passes hand on. The large tensors are deleted after their last use."""

    x: Input  # The norm's input.
    routing: Routing
    weights: Tensor  # The router's, for each share of each choice.
    journey: Journey
    shared: SharedPass | None
    first_amax: Tensor | None
    second_amax: Tensor | None
    activation_backward: CoreBackward  # It holds the activation's input.
    outputs: Input  # The experts', in the order of this rank's pairs.
    for_outlet: list[Tensor]

    def __init__(self, inputs: Inputs, amaxes: Amaxes) -> None:
        self.inputs, self.amaxes = inputs, amaxes


@dataclass(frozen=True)
class ExpertLayer:
    norm: Norm
    router: Router
    dispatcher: Dispatcher
    first: GroupedLinear
    activation: Activation
    second: GroupedLinear
    shared: SharedExpert | None
    outlet: Outlet
    saves_fp8: bool
    recomputes: bool  # Save only the norm's input, exactly, and take the whole layer again.

    @property
    def parameters(self) -> list[Parameter]:
        parts = self.norm, self.router, self.shared, self.first, self.second, self.outlet
        return [parameter for part in parts if part for parameter in part.parameters]

    def forward(self, stream: Residual, inputs: Inputs, amaxes: Amaxes, tape: Tape | None, replay: bool) -> Residual:
        """In a `replay` the backward pass follows at once, so there is nothing to gain from saving less."""
        recorded = tape is not None and (replay or not self.recomputes)
        compress = self.saves_fp8 and recorded and not replay
        x = stream.x if stream.branch is None else stream.branch  # It holds the sum once the norm has run.
        saved_x = Fp8Tensor.empty(x.shape[0], x.shape[1], block_rows=1, device=x.device) if compress else None
        saved = Saved(inputs, amaxes)
        source = self.norm.forward(stream.x, stream.branch, saved_x)
        source.keeps = True  # So the pass that measures it also stores it.
        saved.first_amax = self.first.recipe.amax("input", source, amaxes)
        saved.x, normed = saved_x or x, source.stored()
        saved.routing = self.router.forward(normed, inputs, recorded)
        branch = self._mixture(normed, saved, recorded, compress)
        if tape is not None:
            inputs.guide.note_saved(*tensors_of(saved.x))
            if recorded:
                saved.for_outlet = self.outlet.saved(branch, inputs)
            tape.append(partial(self._backward, saved) if recorded else partial(self._recompute, x, inputs, amaxes))
        return self.outlet.forward(x, branch, inputs, replay)

    def _mixture(self, normed: Tensor, saved: Saved, recorded: bool, compress: bool) -> Tensor:
        inputs, amaxes, recipe = saved.inputs, saved.amaxes, self.first.recipe
        alignment = max(self.first.alignment, self.second.alignment)
        counted = self.dispatcher.plan(saved.routing.chosen, alignment, inputs.training)
        saved.weights = self.dispatcher.for_shares(saved.routing.weights)
        shared = saved.shared = SharedPass(self.shared, amaxes) if self.shared else None
        if shared:
            shared.begin(normed)
        journey = saved.journey = counted()
        tokens = journey.pairs.permuted(normed, amax=saved.first_amax)
        arrival = journey.send(tokens, "input", recipe if recipe.one_scale else None, amaxes)
        base = shared.output(normed, inputs, recorded, compress) if shared else None

        inner, _ = self.first.forward(arrival(), journey.runs, amaxes)
        del tokens, arrival
        middle, saved.activation_backward = self.activation.forward(inner, inputs, recorded, compress)
        in_runs, saved.second_amax = self.second.forward(middle, journey.runs, amaxes)
        del inner, middle
        way_back = journey.send_back(in_runs)
        del in_runs
        outputs = saved.outputs = way_back.wait()
        if compress:
            saved.outputs = Fp8Tensor.empty(len(outputs), outputs.shape[1], block_rows=1, device=outputs.device)
            self.first.kernels.quantize_blocks(outputs, saved.outputs, None)
        if recorded:
            inputs.guide.note_saved(*tensors_of(saved.outputs))
        return journey.pairs.combined(outputs, saved.weights, base)

    def _recompute(self, x: Tensor, inputs: Inputs, amaxes: Amaxes, gradient: Gradient) -> Gradient:
        tape: Tape = []
        self.forward(Residual(x), inputs, amaxes, tape, replay=True)
        return unwind(tape, gradient)

    def _backward(self, saved: Saved, gradient: Gradient) -> Gradient:
        assert gradient.postponed is None
        grad = self.outlet.backward(gradient, saved.for_outlet, saved.inputs).stored()
        normed = self.norm.forward(saved.x).stored()
        normed_grad, weights_grad = self._mixture_backward(grad, normed, saved)
        saved.routing.backward(self.dispatcher.over_shares(weights_grad), normed, normed_grad)
        amax = saved.amaxes.take() if self.first.recipe.measures and self.outlet.keeps_amax else None
        return Gradient(self.norm.backward(normed_grad, saved.x, gradient.x, amax), amax)

    def _mixture_backward(self, grad: Tensor, normed: Tensor, saved: Saved) -> tuple[Tensor, Tensor]:
        """The gradients of the normed input, but for the router's term, and of the pairs' weights."""
        amaxes, journey, shared = saved.amaxes, saved.journey, saved.shared
        pairs, runs = journey.pairs, journey.runs
        recipe = self.second.recipe if self.second.takes_cast_gradient else None
        gradients = journey.send(pairs.permuted(grad, saved.weights), "gradient", recipe, amaxes)
        tokens = self._send_again(normed, saved)
        weights_grad = pairs.weights_gradient(grad, saved.outputs)
        del saved.outputs
        base = shared.input_gradient(grad, normed) if shared else None

        second = self.second.backward(gradients(), runs, amaxes)
        del gradients
        inner_grad, middle = saved.activation_backward(second.input_gradient(), self.second, saved.second_amax)
        del saved.activation_backward
        first = self.first.backward(inner_grad, runs, amaxes)
        del inner_grad
        way_back = journey.send_back(first.input_gradient())
        second.add_weight_gradient(middle)
        del second, middle
        if tokens:
            first.add_weight_gradient(self.first.input_again(tokens(), saved.first_amax))
        del first, tokens
        if shared:
            shared.add_weight_gradients()
        return pairs.combined(way_back.wait(), base=base), weights_grad

    def _send_again(self, normed: Tensor, saved: Saved) -> Arrival | None:
        """Only the weight gradient needs the tokens."""
        if not self.first.weight.trains:
            return None
        tokens = saved.journey.pairs.permuted(normed, amax=saved.first_amax)
        recipe = self.first.recipe if self.first.takes_cast_input_again else None
        return saved.journey.send(tokens, "input again", recipe, saved.amaxes)
