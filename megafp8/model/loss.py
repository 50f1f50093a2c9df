"""The output projection and the vocab-parallel loss, as one operation over chunks of tokens."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.extension.definition import TokenLogits
from megafp8.fp8.gemm import multiply
from megafp8.model.inputs import LM_LOSS, Inputs
from megafp8.model.linear import reduce_tokens
from megafp8.model.norm import Norm
from megafp8.model.parameter import Parameter
from megafp8.model.runtime import Runtime
from megafp8.model.user.losses import LogitLosses
from megafp8.model.z_loss import ZLoss
from megafp8.parallel import Group

GPU_CHUNK_TOKENS = 4096  # Under about 1,000, adding to the FP32 weight gradient makes the GEMM memory-bound.
CPU_CHUNK_BYTES = 128 << 20


class Head:
    """Logits exist for one chunk at a time, in the model's type, and their gradient overwrites them."""

    def __init__(self, weight: Parameter, config: Config, runtime: Runtime) -> None:
        self.weight, self.kernels, self.grid = weight, runtime.kernels, runtime.grid
        self.norm = Norm("final_norm", config.model.hidden_size, config.model, runtime, partial=self.grid.sp.size > 1)
        self.parameters = [*self.norm.parameters, weight]
        self.users_losses = LogitLosses(config.user_code.losses, runtime) if config.user_code.losses else None
        z_loss = ZLoss(config.optimizer.z_loss) if config.optimizer.z_loss else None
        self._added = [losses for losses in (z_loss, self.users_losses) if losses]
        self.chunk_tokens = GPU_CHUNK_TOKENS
        if config.compute.device == "cpu":
            fitting = CPU_CHUNK_BYTES // (weight.shape[0] * runtime.dtype.itemsize)
            self.chunk_tokens = min(GPU_CHUNK_TOKENS, max(64, fitting // 64 * 64))

    def logits(self, x: Tensor) -> Tensor:
        """All of this rank's logits at once, for inference."""
        hidden, weight = self.norm.forward(x).stored(), self.weight.read()
        out = hidden.new_empty((len(hidden), len(weight)))
        multiply(self.kernels, hidden, weight, out, bias=None, accumulate=False)
        return out[:, : self.weight.pieces[0].box.size[0]]

    def evaluate(self, x: Tensor, inputs: Inputs) -> Tensor:
        """Add the unmasked tokens' losses to the inputs' totals. Returns each sample's sum of them, FP64 `[batch]`."""
        losses = torch.cat(self.cross_entropy(self._hidden(x), inputs, hidden_grad=None)) * inputs.loss_mask
        return losses.view(inputs.batch, -1).sum(dim=1, dtype=torch.float64)

    def backward(self, x: Tensor, inputs: Inputs) -> Tensor:
        """As `evaluate`, and return the gradient of `x`."""
        hidden = self._hidden(x)
        hidden_grad = torch.empty_like(hidden)
        self.cross_entropy(hidden, inputs, hidden_grad)
        reduced = reduce_tokens(hidden_grad, self.grid)
        if self.weight.trains:
            self.weight.grad_ready()
        return self.norm.backward(reduced.wait(), x)

    def cross_entropy(self, hidden: Tensor, inputs: Inputs, hidden_grad: Tensor | None) -> list[Tensor]:
        """Each chunk's tokens' losses, from the normalised states.

        `hidden_grad` gets this rank's share of a sum over the vocabulary.
        """
        kernels, weight, box = self.kernels, self.weight.read(), self.weight.pieces[0].box
        targets, owned = inputs.labels - box.start[0], box.size[0]
        buffer = hidden.new_empty((min(len(hidden), self.chunk_tokens), len(weight)))
        losses = []
        for start in range(0, len(hidden), self.chunk_tokens):
            rows = slice(start, start + self.chunk_tokens)
            chunk, mask = hidden[rows], inputs.loss_mask[rows]
            logits, statistics = buffer[: len(chunk)], chunk.new_empty((3, len(chunk)), dtype=torch.float32)
            multiply(kernels, chunk, weight, logits, bias=None, accumulate=False)
            kernels.loss_statistics(logits[:, :owned], targets[rows], statistics)  # Padding takes no part.
            whole = _joined(statistics, self.grid.tp)
            losses.append(whole.cross_entropy)
            self._add_to_totals(LM_LOSS, inputs, mask, losses[-1])
            if self._added:
                self._with_added_losses(logits[:, :owned], targets[rows], whole, mask, inputs, hidden_grad is not None)
            elif hidden_grad is not None:
                kernels.loss_gradient(
                    logits[:, :owned], targets[rows], whole.maxima, whole.sums, mask * inputs.loss_weight
                )
            if hidden_grad is not None:
                logits[:, owned:].zero_()
                multiply(kernels, logits, weight.t(), hidden_grad[rows], bias=None, accumulate=False)
                if self.weight.trains:
                    self.weight.add_product(partial(self._weight_gradient, logits, chunk), kernels)
        return losses

    def _with_added_losses(
        self, logits: Tensor, targets: Tensor, whole: "_Statistics", mask: Tensor, inputs: Inputs, with_gradient: bool
    ) -> None:
        """Overwrite `logits` with `a * softmax + b * one_hot`, where a and b take in the language loss and the others.

        The kernel writes the first term, for targets that no rank owns. The target's own column is then replaced,
        from FP32 values, since there the two terms nearly cancel.
        """
        seen = TokenLogits(logsumexp=whole.maxima + whole.sums.log(), target=whole.target_logits)
        weights = mask * inputs.loss_weight
        a, b = weights, -weights
        for added in self._added:
            if with_gradient:
                losses, gradients = added.values_and_gradients(seen, weights)
                a, b = a + gradients.logsumexp, b + gradients.target
            else:
                losses = added.values(seen)
            for name, loss in losses.items():
                self._add_to_totals(name, inputs, mask, loss)
        if with_gradient:
            self.kernels.loss_gradient(logits, torch.full_like(targets, -1), whole.maxima, whole.sums, a)
            at_target = a * (whole.target_logits - whole.maxima).exp() / whole.sums + b
            _write_owned(logits, targets, at_target)

    def _add_to_totals(self, name: str, inputs: Inputs, mask: Tensor, losses: Tensor) -> None:
        if inputs.totals and self.grid.tp.rank == 0:  # Every tensor-parallel rank has the whole loss.
            inputs.totals[name].add_((losses * mask).sum(dtype=torch.float64))

    def _hidden(self, x: Tensor) -> Tensor:
        return self.grid.sp.all_gather(self.norm.forward(x).stored()).wait()

    def _weight_gradient(self, logits_grad: Tensor, hidden: Tensor, out: Tensor, accumulate: bool) -> None:
        multiply(self.kernels, logits_grad.t(), hidden.t(), out, bias=None, accumulate=accumulate)


class _Statistics(NamedTuple):
    """Of each token's logits over the whole vocabulary, as FP32 `[tokens]`."""

    maxima: Tensor
    sums: Tensor  # Of `exp(logit - maximum)`.
    target_logits: Tensor

    @property
    def cross_entropy(self) -> Tensor:
        return (self.maxima - self.target_logits) + self.sums.log()


def _joined(statistics: Tensor, group: Group) -> _Statistics:
    """From each rank's `[3, tokens]`. One gather replaces three all-reduces, whose cost is latency."""
    if group.size == 1:
        return _Statistics(*statistics.unbind())
    maxima, sums, target_logits = group.all_gather(statistics).wait().view(group.size, 3, -1).unbind(dim=1)
    top = maxima.amax(dim=0)
    return _Statistics(top, (sums * (maxima - top).exp()).sum(dim=0), target_logits.sum(dim=0))


def _write_owned(logits: Tensor, targets: Tensor, values: Tensor) -> None:
    """Put each row's value in its target's column, where that lies in this rank's slice of the vocabulary."""
    if not logits.shape[1]:
        return
    # By indexing, since on a CPU `gather` and `scatter_` would each copy all the 16-bit logits to FP32.
    rows, columns = torch.arange(len(logits), device=logits.device), targets.clamp(0, logits.shape[1] - 1)
    logits[rows, columns] = torch.where(columns == targets, values.to(logits.dtype), logits[rows, columns])
