"""The two parts of Muon that work element by element."""

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.kernels import E4M3, Kernels
from megafp8.kernels.definitions.adam import AdamStep
from megafp8.kernels.definitions.state import Moment
from megafp8.model import Parameter
from megafp8.model.runtime import DTYPES
from megafp8.optim.offsets import cut
from megafp8.optim.rule import Segment, Slot, Update

MOMENTUM = "momentum_buffer"
CHUNK = 1 << 24  # Elements. It bounds the temporaries.


class Muon:
    name = "Muon"
    kinds = "matrix", "positions"  # As in Megatron, it takes all that has two axes but the vocabulary's matrices.

    def __init__(self, config: Config, kernels: Kernels) -> None:
        self._config = config.muon
        self._dtype = {**DTYPES, "fp8": E4M3}[config.optimizer.exp_avg_dtype]
        self._kernels = kernels

    def slots(self, parameter: Parameter) -> tuple[Slot, ...]:
        return (Slot(MOMENTUM, self._dtype if parameter.kind == "matrix" else torch.float32),)

    def advance(self, segment: Segment, grad_scale: float) -> None:
        """Step the momentum, and overwrite the gradients with the direction, from before the momentum is rounded."""
        beta = self._config.muon_momentum
        of_gradient, of_momentum = (1 - beta, beta) if self._config.muon_nesterov else (0.0, 1.0)
        step = _descent(grad_scale, beta, step_size=-of_momentum, decay=of_gradient * grad_scale)
        for at in cut(slice(0, len(segment.grads)), CHUNK):
            grads = segment.grads[at]
            direction = grads.to(torch.float32, copy=True)
            self._kernels.adam(direction, None, grads, segment.state[MOMENTUM].part(at), _zeros(grads), step, 0, 0)
            grads.copy_(direction)

    def update(self, segment: Segment, update: Update) -> None:
        """By now the gradients' buffer holds the orthogonalised direction."""
        step = _descent(grad_scale=1.0, beta=0.0, step_size=update.lr, decay=1 - update.lr * update.weight_decay)
        for at in cut(slice(0, len(segment.grads)), CHUNK):
            direction, extra = segment.grads[at], None if segment.extra is None else segment.extra[at]
            self._kernels.adam(segment.weights[at], extra, direction, _zeros(direction), _zeros(direction), step, 0, 0)


def _descent(grad_scale: float, beta: float, step_size: float, decay: float) -> AdamStep:
    """With a second moment that stays zero and an epsilon of 1, Adam's fused kernel is descent with momentum:

    `momentum = beta * momentum + (1 - beta) * grad_scale * grads`, then `x = decay * x - step_size * momentum`.
    """
    return AdamStep(grad_scale, beta1=beta, beta2=1.0, eps=1.0, step_size=step_size, root_correction=1.0, decay=decay)


def _zeros(like: Tensor) -> Moment:
    """A moment that is of no interest."""
    return Moment(torch.zeros_like(like, dtype=torch.bfloat16))
