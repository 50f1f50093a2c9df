"""The output projection and the vocab-parallel loss, as one operation over chunks of tokens."""

from functools import partial

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.model.inputs import LM_LOSS, Inputs
from megafp8.model.linear import reduce_tokens
from megafp8.model.norm import Norm
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Runtime
from megafp8.parallel import Group

GPU_CHUNK_TOKENS = 4096  # Under about 1,000, adding to the FP32 weight gradient makes the GEMM memory-bound.
CPU_CHUNK_BYTES = 128 << 20


class Head:
    """Logits exist for one chunk at a time, in the model's type, and their gradient overwrites them."""

    def __init__(self, weight: Parameter, config: Config, runtime: Runtime) -> None:
        self.weight, self.kernels, self.grid = weight, runtime.kernels, runtime.grid
        self.norm = Norm("final_norm", config.model.hidden_size, config.model, runtime, partial=self.grid.sp.size > 1)
        self.parameters = [*self.norm.parameters, weight]
        self.chunk_tokens = GPU_CHUNK_TOKENS
        if config.compute.device == "cpu":
            fitting = CPU_CHUNK_BYTES // (weight.shape[0] * runtime.dtype.itemsize)
            self.chunk_tokens = min(GPU_CHUNK_TOKENS, max(64, fitting // 64 * 64))

    def logits(self, x: Tensor) -> Tensor:
        """All of this rank's logits at once, for inference."""
        hidden, weight = self.norm.forward(x).stored(), self.weight.read()
        out = x.new_empty((len(hidden), len(weight)))
        self.kernels.gemm(hidden, weight, out, None, False)
        return out[:, : self.weight.pieces[0].box.size[0]]

    def evaluate(self, x: Tensor, inputs: Inputs) -> None:
        """Add the unmasked tokens' losses to the inputs' totals."""
        self.cross_entropy(self._hidden(x), inputs, hidden_grad=None)

    def backward(self, x: Tensor, inputs: Inputs) -> Tensor:
        """As `evaluate`, and return the gradient of `x`."""
        hidden = self._hidden(x)
        hidden_grad = torch.empty_like(hidden)
        self.cross_entropy(hidden, inputs, hidden_grad)
        reduced = reduce_tokens(hidden_grad, self.grid)
        self.weight.grad_ready()
        return self.norm.backward(reduced.wait(), x)

    def cross_entropy(self, hidden: Tensor, inputs: Inputs, hidden_grad: Tensor | None) -> None:
        """The loss from the normalised states. `hidden_grad` gets this rank's share of a sum over the vocabulary."""
        kernels, weight, box = self.kernels, self.weight.read(), self.weight.pieces[0].box
        targets, owned = inputs.labels - box.start[0], box.size[0]
        buffer = hidden.new_empty((min(len(hidden), self.chunk_tokens), len(weight)))
        for start in range(0, len(hidden), self.chunk_tokens):
            rows = slice(start, start + self.chunk_tokens)
            chunk, mask = hidden[rows], inputs.loss_mask[rows]
            logits, statistics = buffer[: len(chunk)], chunk.new_empty((3, len(chunk)), dtype=torch.float32)
            kernels.gemm(chunk, weight, logits, None, False)
            kernels.loss_statistics(logits[:, :owned], targets[rows], statistics)  # Padding takes no part.
            maxima, sums, target_logits = _joined(statistics, self.grid.tp)
            if inputs.totals and self.grid.tp.rank == 0:  # Every tensor-parallel rank has the whole loss.
                inputs.totals[LM_LOSS].add_((((maxima - target_logits) + sums.log()) * mask).sum(dtype=torch.float64))
            if hidden_grad is not None:
                kernels.loss_gradient(logits[:, :owned], targets[rows], maxima, sums, mask * inputs.loss_weight)
                logits[:, owned:].zero_()
                kernels.gemm(logits, weight.t(), hidden_grad[rows], None, False)
                self.weight.add_product(partial(self._weight_gradient, logits, chunk), kernels)

    def _hidden(self, x: Tensor) -> Tensor:
        return self.grid.sp.all_gather(self.norm.forward(x).stored()).wait()

    def _weight_gradient(self, logits_grad: Tensor, hidden: Tensor, out: Tensor, accumulate: bool) -> None:
        self.kernels.gemm(logits_grad.t(), hidden.t(), out, None, accumulate)


def _joined(statistics: Tensor, group: Group) -> tuple[Tensor, ...]:
    """The statistics of the whole vocabulary. One gather replaces three all-reduces, whose cost is latency."""
    if group.size == 1:
        return statistics.unbind()
    maxima, sums, target_logits = group.all_gather(statistics).wait().view(group.size, 3, -1).unbind(dim=1)
    top = maxima.amax(dim=0)
    return top, (sums * (maxima - top).exp()).sum(dim=0), target_logits.sum(dim=0)
