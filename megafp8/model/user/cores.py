"""A user's module between two of our linear layers, where it gets their FP8 and their tensor parallelism."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.errors import UserError
from megafp8.extension.site import Make
from megafp8.fp8 import Source
from megafp8.kernels import Fp8Tensor
from megafp8.kernels.attention.definition import AttentionBackward, Mask
from megafp8.kernels.definitions.sinks import Input
from megafp8.kernels.fp8_tensor import tensors_of
from megafp8.model.core import CoreBackward, Following
from megafp8.model.inputs import Inputs
from megafp8.model.operands import Operand
from megafp8.model.runtime import Runtime
from megafp8.model.user.branches import documents
from megafp8.model.user.module import Call, UserModule, Width, fresh


class UserActivation:
    """An MLP's core, on this rank's channels. As with our own, only its input is saved."""

    def __init__(self, name: str, make: Make, config: Config, runtime: Runtime) -> None:
        grid = runtime.grid
        self._kernels = runtime.kernels
        self.halves = 2 if config.model.swiglu else 1  # Of the input: the gate's channels, then as many more.
        width = Width(config.model.ffn_size, "channels", grid.tp)
        self.module = UserModule(name, make, config, runtime, sharers=(grid.cp, grid.tp), width=width)
        self.parameters = self.module.parameters

    def call(self, x: Tensor) -> Call:
        return Call([x], {}, (len(x), x.shape[1] // self.halves))

    def forward(self, x: Tensor, inputs: Inputs, recorded: bool, compress: bool) -> tuple[Source, CoreBackward]:
        saved: Input = x
        if compress:
            saved = Fp8Tensor.empty(x.shape[0], x.shape[1], block_rows=1, device=x.device)
            self._kernels.quantize_blocks(x, saved, None)
        if recorded:
            inputs.guide.note_saved(*tensors_of(saved))
        out = self.module.forward(self.call(x), inputs)
        return Source.of(fresh(out.x, x.dtype)), partial(self._backward, saved, inputs)

    def _backward(
        self, saved: Input, inputs: Inputs, grad: Tensor, after: Following, amax: Tensor | None
    ) -> tuple[Source, Operand]:
        if isinstance(saved, Tensor):
            x = saved
        else:
            x = grad.new_empty(saved.shape)
            self._kernels.dequantize(saved, x)
        out, (x_grad,) = self.module.backward(self.call(x), inputs, grad)
        return Source.of(fresh(x_grad, x.dtype)), after.input_again(Source.of(fresh(out, x.dtype)), amax)


class UserAttention:
    """Attention proper, after the QK norm and RoPE: the whole sequence of this rank's heads."""

    def __init__(self, name: str, make: Make, config: Config, runtime: Runtime) -> None:
        grid = runtime.grid
        width = Width(config.model.num_attention_heads, "heads", grid.tp, grid.cp)
        self.module = UserModule(name, make, config, runtime, sharers=(grid.cp, grid.tp), width=width)
        self._takes_mask = self.module.takes("mask")
        if not self._takes_mask and (config.model.window is not None or config.data.masks_documents):
            raise UserError(
                f"The extension's core {name} takes no mask, so it would ignore --window-size and the borders between "
                "documents. Give its forward an argument called mask, or drop those flags."
            )

    def call(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Call:
        """Each is `[batch, heads, seq, d]`."""
        keywords = {"mask": _visible(mask, len(q), q.shape[2], q.device)} if self._takes_mask else {}
        return Call([q, k, v], keywords, tuple(q.shape))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, inputs: Inputs) -> tuple[Tensor, AttentionBackward]:
        """As a backend does. The module gets a K and a V head for each Q head, so that it need not know of groups."""
        group = q.shape[2] // k.shape[2]

        def call() -> Call:
            keys, values = (x.repeat_interleave(group, dim=2) if group > 1 else x for x in (k, v))
            return self.call(q.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), mask)

        def backward(grad: Tensor) -> Sequence[Tensor]:
            _, gradients = self.module.backward(call(), inputs, grad.transpose(1, 2))
            q_grad, k_grad, v_grad = (gradient.transpose(1, 2) for gradient in gradients)
            if group > 1:
                k_grad, v_grad = (x.unflatten(2, (-1, group)).sum(dim=3) for x in (k_grad, v_grad))
            return [fresh(gradient, q.dtype) for gradient in (q_grad, k_grad, v_grad)]

        return fresh(self.module.forward(call(), inputs).x.transpose(1, 2), q.dtype), backward


def _visible(mask: Mask, batch: int, length: int, device: torch.device) -> Tensor:
    """Bool `[batch or 1, 1, seq, seq]`, True where a query may see a key, as PyTorch's attention takes it."""
    visible = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril_()
    if mask.window is not None:
        visible.triu_(-mask.window)
    if mask.starts is None:
        return visible
    numbers = documents(mask, batch, length, device).unsqueeze(1)
    return visible & (numbers.unsqueeze(3) == numbers.unsqueeze(2))
