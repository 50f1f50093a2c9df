"""AdamW over flat buckets, each rank updating the part whose state it holds."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.kernels.definitions.adam import AdamStep
from megafp8.kernels.definitions.random import make_key
from megafp8.model import GPT, Parameter, Runtime
from megafp8.optim.bucket import Bucket, Segment
from megafp8.optim.layout import make_buckets
from megafp8.optim.schedule import Rates
from megafp8.optim.sync import GradientSync
from megafp8.parallel import Piece

STOCHASTIC_ABOVE = 128  # Microbatches. Past this, rounding BF16 sums to nearest shrinks them by whole percents.


class Optimizer:
    """Owns every parameter's storage. A step is `begin_step`, the backward passes, `finish_gradients`, `update`."""

    def __init__(self, model: GPT, config: Config, runtime: Runtime) -> None:
        self._config, self._seed, self._runtime = config.optimizer, config.random.seed, runtime
        self._parameters = model.parameters
        self.buckets = make_buckets(model, config, runtime)
        self._sync = GradientSync(self.buckets, config.parallel)
        self._held = [list(bucket.segments(bucket.held)) for bucket in self.buckets]
        self._counted = [(bucket, span) for bucket in self.buckets for _, span in bucket.stretches(owns, bucket.shard)]

    def begin_step(self, microbatches: int, iteration: int) -> None:
        rounding = (self._seed, "gradient", iteration, self._runtime.grid.data.rank)
        for parameter in self._parameters:
            parameter.begin_step(microbatches, rounding if microbatches > STOCHASTIC_ABOVE else None)
        self._sync.begin()

    def finish_gradients(self, squares: Tensor) -> None:
        """Add to `squares`, FP64 `[1]`, a share of the squared gradient norm. All ranks' shares count each once."""
        self._sync.finish()
        for bucket, span in self._counted:
            self._runtime.kernels.sum_squares(bucket.grads[span], squares)

    def update(self, step: int, rates: Rates, grad_scale: float, grad_norm: float) -> None:
        """Take Adam's `step`, counted from 1. The true gradient is `grad_scale` times the stored one."""
        config = self._config
        if config.clip_grad:
            grad_scale *= min(1.0, config.clip_grad / (grad_norm + 1e-6))
        betas = config.adam_beta1, config.adam_beta2
        root_correction = 1 / math.sqrt(1 - config.adam_beta2**step)
        for bucket, segments in zip(self.buckets, self._held, strict=True):
            bucket.wait()
            for parameter, offset, weights, extra, grads, first, second in segments:
                lr = rates.embedding_lr if parameter.role == "words" else rates.lr
                decay = 1 - lr * rates.weight_decay * parameter.decays
                step_size = lr / (1 - config.adam_beta1**step)
                scalars = AdamStep(grad_scale, *betas, config.adam_eps, step_size, root_correction, decay)
                key = make_key(self._seed, "adam", parameter.name, step)
                self._runtime.kernels.adam(weights, extra, grads, first, second, scalars, key, offset)
            bucket.refresh()
        # Only now, since a cast's reduction would queue behind the gathers, and the next forward pass behind that.
        for bucket in self.buckets:
            bucket.send()

    def drain(self) -> None:
        """Wait for the weights that are still on their way."""
        for bucket in self.buckets:
            bucket.wait()

    def segments(self, whole: bool, longest: int) -> Iterator[Segment]:
        """All the state that this rank holds, or only the share that no other data-parallel rank also counts."""
        self.drain()
        for bucket in self.buckets:
            yield from bucket.segments(bucket.held if whole else bucket.shard, longest)

    def diagnostics(self) -> Tensor:
        """FP64 `[2]`: this rank's share of the weights' squared norm, and of the count of non-zero gradients."""
        self.drain()
        totals = torch.zeros(2, dtype=torch.float64, device=self._runtime.device)
        for bucket, span in self._counted:
            self._runtime.kernels.sum_squares(_held_part(bucket, span), totals[:1])
            for part in bucket.grads[span].split(1 << 22):
                totals[1] += part.count_nonzero()
        return totals


def owns(parameter: Parameter, piece: Piece) -> bool | None:
    """True on the one replica that speaks for a piece, in a norm or a checkpoint."""
    return (piece.replicas.rank == 0 and parameter.tied.rank == 0) or None


def _held_part(bucket: Bucket, span: slice) -> Tensor:
    return bucket.held_weights[span.start - bucket.held.start : span.stop - bucket.held.start]
