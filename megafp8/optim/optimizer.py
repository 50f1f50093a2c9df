"""The optimizer's step over flat buckets, each rank updating the part whose state it holds."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from megafp8.config import Config
from megafp8.model import GPT, Parameter, Runtime
from megafp8.optim.adamw import AdamW
from megafp8.optim.bucket import Flat
from megafp8.optim.layout import make_buckets
from megafp8.optim.muon import Directions, Muon
from megafp8.optim.offsets import cut
from megafp8.optim.portions import portions_of, update_each
from megafp8.optim.rule import Segment, SegmentUpdate, Update, UpdateRule
from megafp8.optim.schedule import Rates
from megafp8.optim.sync import GradientSync
from megafp8.optim.torch_rule import users_rule

STOCHASTIC_ABOVE = 128  # Microbatches. Past this, rounding BF16 sums to nearest shrinks them by whole percents.
MEASURED_AT_ONCE = 1 << 22  # Elements, for the diagnostics.


class Optimizer:
    """Owns every parameter's storage. A step is `begin_step`, the backward passes, `finish_gradients`, `update`."""

    def __init__(self, model: GPT, config: Config, runtime: Runtime) -> None:
        self._clip = config.optimizer.clip_grad
        self._seed = config.random.seed
        self._kernels = runtime.kernels
        self.link = runtime.link
        self.device = runtime.device
        adamw, muon = AdamW(config, runtime.kernels), Muon(config, runtime.kernels)
        by_kind: dict[str, UpdateRule] = dict.fromkeys(Muon.kinds if config.optimizer.uses_muon else (), muon)
        self.rules: dict[Parameter, UpdateRule] = {
            parameter: users_rule(config.user_code, parameter.info, runtime.around_user_code)
            or by_kind.get(parameter.kind, adamw)
            for parameter in model.parameters
            if parameter.trains
        }
        self.buckets = make_buckets(model, self.rules, config, runtime)
        self.bucket_of = {parameter: bucket for bucket in self.buckets for parameter in bucket.parameters}
        self.sync = GradientSync([bucket.gradients for bucket in self.buckets if bucket.gradients], runtime.device)
        self._trained = [bucket for bucket in self.buckets if bucket.gradients]
        of_muon = [bucket for bucket in self._trained if bucket.storage.rule is Muon]
        self.directions = Directions(muon, of_muon, config.muon, runtime)
        self._portions = []
        for bucket in self._trained:
            taken = bucket.held._replace(state={}) if bucket.storage.rule is Muon else bucket.held
            self._portions += portions_of(bucket, taken, runtime.link)
        # Muon overwrites the gradients, so for the log they are counted before its update.
        self._counts_early = bool(of_muon) and config.log.log_num_zeros_in_grad
        self._non_zero: Tensor | None = None

    def begin_step(self, microbatches: int, iteration: int, already_done: int = 0) -> None:
        """A dry run counts some microbatches as `already_done`, since a long step sums in another way."""
        stochastic = microbatches + already_done > STOCHASTIC_ABOVE
        for parameter in self.rules:
            rounding = (self._seed, "gradient", iteration, parameter.data_parallel.rank) if stochastic else None
            parameter.begin_step(microbatches, rounding)
        self.sync.begin()
        self._non_zero = None

    def finish_gradients(self, squares: Tensor) -> None:
        """Add to `squares`, FP64 `[1]`, a share of the squared gradient norm. All ranks' shares count each once."""
        self.sync.finish(squares)

    def update(
        self,
        step: int,
        rates: Rates,
        grad_scale: float,
        grad_norm: float,
        wrap: Callable[[SegmentUpdate], SegmentUpdate] = lambda update: update,
    ) -> None:
        """Take the optimizer's `step`, counted from 1. The true gradient is `grad_scale` times the stored one.

        Every change of a weight is made within the function that `wrap` returns, so that it can be measured.
        """
        if self._clip:
            grad_scale *= min(1.0, self._clip / (grad_norm + 1e-6))
        if self._counts_early:
            self._non_zero = self._count_non_zero()
        self.directions.replace_gradients(grad_scale)

        def update(segment: Segment) -> None:
            parameter = segment.parameter
            lr = rates.embedding_lr if parameter.kind == "words" else rates.lr
            weight_decay = rates.weight_decay if parameter.decays else 0.0
            self.rules[parameter].update(segment, Update(step, lr, weight_decay, grad_scale))

        update_each(self._portions, wrap(update))
        # Only now, since a cast's reduction would queue behind the gathers, and the next forward pass behind that.
        for bucket in self._trained:
            bucket.weights.send()

    def drain(self) -> None:
        """Wait for the weights that are still on their way, and for the host's buffers to be whole."""
        for bucket in self.buckets:
            bucket.weights.wait()
        self.link.synchronize()

    def segments(self, whole: bool, longest: int) -> Iterator[Segment]:
        """All the state that this rank holds, or only the share that no other data-parallel rank also counts.

        Each tensor is a view of the live state, on the device or on the host.
        """
        self.drain()
        for bucket in self.buckets:
            yield from bucket.segments(bucket.offsets.held if whole else bucket.offsets.own, longest)

    def diagnostics(self, gradients: bool) -> Tensor:
        """FP64 `[2]`: this rank's share of the weights' squared norm, and if asked of the non-zero gradients' count."""
        self.drain()
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        squares, non_zero = totals.split(1)
        for held, span in self._counted():
            self._kernels.sum_squares(self.link.borrow(held.weights[span], "checks").wait(), squares)
        if gradients:
            non_zero += self._count_non_zero() if self._non_zero is None else self._non_zero
        return totals

    def _count_non_zero(self) -> Tensor:
        count = torch.zeros((), dtype=torch.int64, device=self.device)
        for held, span in self._counted():
            count += self.link.borrow(held.grads[span], "checks").wait().count_nonzero()
        return count

    def _counted(self) -> Iterator[tuple[Flat, slice]]:
        """The held elements that no other rank also counts, a few at a time. An expert bias is no weight."""
        for bucket in (each for each in self.buckets if not each.storage.stays_fp32):
            for counted in bucket.offsets.counted:
                for span in cut(counted, MEASURED_AT_ONCE):
                    yield bucket.held, span
