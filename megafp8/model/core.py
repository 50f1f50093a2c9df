"""What stands between a sublayer's two linear layers: attention, or the MLP's activation."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from megafp8.fp8 import Source
from megafp8.model.inputs import Inputs
from megafp8.model.linear import Linear
from megafp8.model.operands import Operand
from megafp8.model.parameter import Parameter

# It takes the gradient of the core's output, the linear layer after it, and the amax that this layer cast with. It
# returns the gradient of the core's input, and its output again as that layer's operand. One kernel may write both, so
# the operand is valid only once the gradient has been used.
CoreBackward = Callable[[Tensor, Linear, Tensor | None], tuple[Source, Operand]]


class Core(Protocol):
    @property
    def parameters(self) -> Sequence[Parameter]: ...

    def forward(self, x: Tensor, inputs: Inputs, recorded: bool, compress: bool) -> tuple[Source, CoreBackward]:
        """It may overwrite `x`. The backward pass is called once if `recorded`. With `compress`, it may hold FP8."""
