"""What stands between a sublayer's two linear layers: attention, or the MLP's activation."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from megafp8.fp8 import Source
from megafp8.kernels import Sink
from megafp8.model.inputs import Inputs
from megafp8.model.operands import Operand
from megafp8.model.parameter import Parameter


class Following(Protocol):
    """The linear layer after a core, which needs the core's output again for its weight gradient."""

    def input_again(self, source: Source, amax: Tensor | None, /) -> Operand: ...

    def room_for_input(self, like: Tensor, amax: Tensor | None) -> tuple[Sink, Operand]: ...


# It takes the gradient of the core's output, the linear layer after it, and the amax that this layer cast with. It
# returns the gradient of the core's input, and its output again as that layer's operand. One kernel may write both, so
# the operand is valid only once the gradient has been used.
CoreBackward = Callable[[Tensor, Following, Tensor | None], tuple[Source, Operand]]


class Core(Protocol):
    @property
    def parameters(self) -> Sequence[Parameter]: ...

    def forward(self, x: Tensor, inputs: Inputs, recorded: bool, compress: bool) -> tuple[Source, CoreBackward]:
        """It may overwrite `x`. The backward pass is called once if `recorded`. With `compress`, it may hold FP8."""
