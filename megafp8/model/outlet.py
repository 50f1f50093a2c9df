"""How a branch joins the residual stream: `x + dropout(after(branch + bias))`."""

from dataclasses import dataclass

from torch import Tensor

from megafp8.fp8 import Source
from megafp8.model.dropout import Dropout
from megafp8.model.inputs import Inputs
from megafp8.model.layer import Residual
from megafp8.model.linear import add_bias_gradient
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Gradient
from megafp8.model.stream import StreamType
from megafp8.model.user.branches import TokenBranch


@dataclass(frozen=True)
class Outlet:
    bias: Parameter | None
    after: TokenBranch | None  # A user's module.
    dropout: Dropout
    stream_type: StreamType

    @property
    def parameters(self) -> list[Parameter]:
        return [*([self.bias] if self.bias else []), *(self.after.module.parameters if self.after else [])]

    @property
    def keeps_amax(self) -> bool:
        """True if the stream's gradient is cast as it is, with neither dropout nor a rounding between."""
        return not (self.dropout.rate or self.stream_type.is_wider)

    def saved(self, branch: Tensor, inputs: Inputs) -> list[Tensor]:
        """What `backward` needs: the input of `after`, if there is one."""
        kept = [branch] if self.after else []
        inputs.guide.note_saved(*kept)
        return kept

    def forward(self, x: Tensor, branch: Tensor, inputs: Inputs, replay: bool) -> Residual:
        bias = self.bias.read() if self.bias else None
        if self.after:
            if bias is not None:
                branch += bias
            branch, bias = self.after.forward(branch, inputs, replay), None
        widened = self.stream_type.widened
        return self.dropout.forward(widened(branch), None if bias is None else widened(bias), x, inputs)

    def backward(self, gradient: Gradient, saved: list[Tensor], inputs: Inputs) -> Source:
        """The branch's gradient. It empties `saved`."""
        grad = self.stream_type.narrowed(self.dropout.backward(gradient.x, inputs))
        if self.after:
            grad = self.after.backward(saved.pop(), grad, inputs)
        if self.bias:
            add_bias_gradient(self.bias, grad, self.dropout.kernels)
        return Source.of(grad, gradient.amax if grad is gradient.x else None)
