"""The MLP's activation. Only its input is saved, and the backward kernel forms its output again."""

from functools import partial

from torch import Tensor

from megafp8.fp8 import Source
from megafp8.kernels import GROUP, Fp8Tensor, Kernels, Sink
from megafp8.kernels.definitions.sinks import Input
from megafp8.kernels.fp8_tensor import tensors_of
from megafp8.model.core import CoreBackward, Following
from megafp8.model.inputs import Inputs
from megafp8.model.operands import Operand

NOWHERE = Sink()


class Activation:
    parameters = ()

    def __init__(self, kind: str, width: int, kernels: Kernels) -> None:
        """`width` is that of this rank's output. SwiGLU's input is a gate half and an up half of that width."""
        self.kind, self.width, self.kernels = kind, width, kernels
        # Its kernels write the halves apart, so they cannot cast a group that reaches from one into the other.
        self._casts_groups = kind != "swiglu" or width % GROUP == 0

    def forward(self, x: Tensor, inputs: Inputs, recorded: bool, compress: bool) -> tuple[Source, CoreBackward]:
        tokens, features = x.shape
        saved = fused = Fp8Tensor.empty(tokens, features, 1, x.device) if compress else None
        if saved and not self._casts_groups:
            self.kernels.quantize_blocks(x, saved, None)
            fused = None
        out = Source((tokens, self.width), x, partial(self._write, x, fused), partial(self._write, x, None))
        if recorded:
            inputs.guide.note_saved(*tensors_of(saved or x))
        return out, partial(self._backward, saved or x)

    def _write(self, x: Tensor, saved: Fp8Tensor | None, sink: Sink) -> None:
        self.kernels.activation_forward(x, self.kind, sink, saved)

    def _backward(self, x: Input, grad: Tensor, after: Following, amax: Tensor | None) -> tuple[Source, Operand]:
        kernel, kind = self.kernels.activation_backward, self.kind
        activated, operand = after.room_for_input(grad, amax)

        def write(sink: Sink) -> None:
            # A pass that only measures has few bytes to hide arithmetic behind, so the activation waits for the next.
            measures = sink.out is None and sink.cast is None and sink.transposed is None
            kernel(grad, x, kind, sink, NOWHERE if measures else activated)

        room = x if isinstance(x, Tensor) else None  # It is the largest tensor in a block.
        x_grad = Source(x.shape, grad, write, room=room, casts_groups=self._casts_groups)
        return x_grad, operand
