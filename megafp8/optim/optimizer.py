"""The optimizer's step over flat buckets, each rank updating the part whose state it holds."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.model import GPT, Parameter, Runtime
from megafp8.optim.adamw import AdamW
from megafp8.optim.bucket import Bucket
from megafp8.optim.layout import make_buckets
from megafp8.optim.rule import Segment, Update, UpdateRule
from megafp8.optim.schedule import Rates
from megafp8.optim.sync import GradientSync
from megafp8.optim.torch_rule import users_rule
from megafp8.parallel import Piece

STOCHASTIC_ABOVE = 128  # Microbatches. Past this, rounding BF16 sums to nearest shrinks them by whole percents.


class Optimizer:
    """Owns every parameter's storage. A step is `begin_step`, the backward passes, `finish_gradients`, `update`."""

    def __init__(self, model: GPT, config: Config, runtime: Runtime) -> None:
        self._clip = config.optimizer.clip_grad
        self._seed = config.random.seed
        self._kernels = runtime.kernels
        self.device = runtime.device
        adamw = AdamW(config, runtime.kernels)
        self.rules: dict[Parameter, UpdateRule] = {
            parameter: users_rule(config.user_code, parameter.info, runtime.around_user_code) or adamw
            for parameter in model.parameters
            if parameter.trains
        }
        self.buckets = make_buckets(model, self.rules, config, runtime)
        self._sync = GradientSync([bucket for bucket in self.buckets if bucket.storage.grads], config.parallel)
        self._updated = [list(bucket.segments(bucket.held)) if bucket.storage.grads else [] for bucket in self.buckets]
        self._counted = [(bucket, span) for bucket in self.buckets for _, span in bucket.stretches(owns, bucket.shard)]

    def begin_step(self, microbatches: int, iteration: int, already_done: int = 0) -> None:
        """A dry run counts some microbatches as `already_done`, since a long step sums in another way."""
        stochastic = microbatches + already_done > STOCHASTIC_ABOVE
        for parameter in self.rules:
            rounding = (self._seed, "gradient", iteration, parameter.data_parallel.rank) if stochastic else None
            parameter.begin_step(microbatches, rounding)
        self._sync.begin()

    def finish_gradients(self, squares: Tensor) -> None:
        """Add to `squares`, FP64 `[1]`, a share of the squared gradient norm. All ranks' shares count each once."""
        self._sync.finish()
        for bucket, span in self._counted:
            if bucket.storage.grads:
                self._kernels.sum_squares(bucket.grads[span], squares)

    def update(self, step: int, rates: Rates, grad_scale: float, grad_norm: float) -> None:
        """Take the optimizer's `step`, counted from 1. The true gradient is `grad_scale` times the stored one."""
        if self._clip:
            grad_scale *= min(1.0, self._clip / (grad_norm + 1e-6))
        for bucket, segments in zip(self.buckets, self._updated, strict=True):
            bucket.wait()
            for segment in segments:
                parameter = segment.parameter
                lr = rates.embedding_lr if parameter.kind == "words" else rates.lr
                weight_decay = rates.weight_decay if parameter.decays else 0.0
                self.rules[parameter].update(segment, Update(step, lr, weight_decay, grad_scale))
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
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        squares, non_zero = totals.split(1)
        for bucket, span in self._counted:
            self._kernels.sum_squares(_held_part(bucket, span), squares)
            for part in bucket.grads[span].split(1 << 22):
                non_zero += part.count_nonzero()
        return totals


def owns(parameter: Parameter, piece: Piece) -> bool | None:
    """True on the one replica that speaks for a piece, in a norm or a checkpoint."""
    return (piece.replicas.rank == 0 and parameter.tied.rank == 0) or None


def _held_part(bucket: Bucket, span: slice) -> Tensor:
    return bucket.held_weights[span.start - bucket.held.start : span.stop - bucket.held.start]
