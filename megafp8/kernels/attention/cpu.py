"""Attention through the extension's CPU kernel."""

from torch import Tensor

from megafp8.kernels.arguments import Kernel
from megafp8.kernels.attention.definition import Attention, AttentionBackward, Mask, empty_gradients


class CpuAttention:
    """Sequences too long for the workspace, about 10,000 tokens at a head size of 128, go to the `definition`."""

    name = "native"

    def __init__(self, kernel: Kernel, definition: Attention) -> None:
        self.kernel = kernel
        self.definition = definition

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float, key: int, training: bool
    ) -> tuple[Tensor, AttentionBackward]:
        batch, length, _, head_size = q.shape
        window = length if mask.window is None else mask.window
        settings = mask.starts, length, head_size, window, dropout, key
        held = [q, k, v]

        def run(out: Tensor, *gradients: Tensor) -> None:
            # A view that cannot be one row a token raises here, so the kernel never sees other strides.
            tensors = [x.view(batch * length, -1) for x in (*held, out, *gradients)]
            # The fields of `Attending` in csrc/kernels.h. Without the three gradients it is the forward pass.
            absent = () if gradients else (None, None, None)
            self.kernel((*settings, *tensors, *absent))

        def backward(grad: Tensor) -> list[Tensor]:
            gradients = empty_gradients(*held)
            run(grad, *gradients)
            held.clear()
            return gradients

        out = q.new_empty(q.shape)
        try:
            run(out)
        except MemoryError:
            return self.definition(q, k, v, mask, dropout, key, training)
        return out, backward
