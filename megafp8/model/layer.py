"""A block is a list of layers. Each adds one branch to the residual stream."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from megafp8.fp8 import Amaxes
from megafp8.model.inputs import Inputs
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Tape


class Residual(NamedTuple):
    """The residual stream, `x + branch`. The addition waits for the next norm, which does it in passing."""

    x: Tensor
    branch: Tensor | None = None

    def summed(self) -> Tensor:
        return self.x if self.branch is None else self.branch.add_(self.x)


class Layer(Protocol):
    @property
    def parameters(self) -> Sequence[Parameter]:
        """In the order of their use."""

    def forward(self, stream: Residual, inputs: Inputs, amaxes: Amaxes, tape: Tape | None, replay: bool) -> Residual:
        """Add the backward pass to the `tape`, if there is one. That calls `grad_ready` once on each parameter.

        It may overwrite `stream.branch`, but not `stream.x`, which an earlier layer may have saved. A `replay` repeats
        an earlier call for the sake of its tape, so it must give the same bits, and add nothing to the totals. The
        large tensors that it saves can be offloaded if it names them to `inputs.guide`.
        """
