"""Learning rate and weight decay, as functions of the samples trained on."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from megafp8.config import RateConfig
from megafp8.config.batches import BatchSchedule
from megafp8.errors import UserError

# Each falls from 1 to 0 as its argument goes from 0 to 1.
_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "exponential": lambda x: 2 * 0.5**x - 1,
    "minus_sqrt": lambda x: 1 - math.sqrt(x),
}


class Rates(NamedTuple):
    lr: float
    embedding_lr: float
    weight_decay: float


@dataclass(frozen=True)
class Schedule:
    """All lengths are in samples."""

    config: RateConfig
    warmup: float
    decay: int  # Where the decay ends, warm-up included.
    tail: int  # Of WSD.
    total: int

    @classmethod
    def of(cls, config: RateConfig, batches: BatchSchedule) -> "Schedule":
        """A length in steps means the samples that so many steps take, also while the batch grows."""
        total = max(1, batches.samples)
        decay = config.lr_decay_samples or batches.samples_after(config.lr_decay_iters or 0) or total
        warmup: float = config.lr_warmup_samples or batches.samples_after(config.lr_warmup_iters)
        if config.lr_warmup_fraction is not None:
            warmup = config.lr_warmup_fraction * decay
        if warmup >= decay and batches.iterations:
            raise UserError(
                f"The warm-up ({warmup:g} samples) must end before the decay does ({decay} samples). "
                "Shorten --lr-warmup-iters or --lr-warmup-samples, or lengthen --lr-decay-iters or the run."
            )
        tail = config.lr_wsd_decay_samples or (config.lr_wsd_decay_iters or 0) * batches.final_size
        return cls(config, warmup, decay, tail, total)

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "Schedule":
        return cls(**{**state, "config": RateConfig(**state["config"])})

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def same_lengths(self, other: "Schedule") -> set[str]:
        """The flags that may differ between the two to no effect, since they are other ways to give one length."""
        ways = {
            "warmup": ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"),
            "decay": ("lr_decay_iters", "lr_decay_samples"),
            "tail": ("lr_wsd_decay_iters", "lr_wsd_decay_samples"),
        }
        return {name for length in ways if getattr(self, length) == getattr(other, length) for name in ways[length]}

    @property
    def embedding_floor(self) -> float:
        """Under a decoupled rate."""
        return self.config.min_lr if self.config.decoupled_min_lr is None else self.config.decoupled_min_lr

    def at(self, samples: int) -> Rates:
        config = self.config
        lr = self._lr(samples, config.lr or 0.0, config.min_lr)
        if config.decoupled_lr is None:
            return Rates(lr, lr, self._weight_decay(samples))
        return Rates(lr, self._lr(samples, config.decoupled_lr, self.embedding_floor), self._weight_decay(samples))

    def _lr(self, samples: int, peak: float, floor: float) -> float:
        style, start = self.config.lr_decay_style, self.config.lr_warmup_init
        if self.warmup and samples <= self.warmup:
            return start + (peak - start) * samples / self.warmup
        if style == "constant":
            return peak
        if samples > self.decay:
            return floor
        if style == "inverse-square-root":
            return max(floor, peak * math.sqrt(max(self.warmup, 1) / max(samples, 1)))
        if style == "WSD":
            height = _CURVES[self.config.lr_wsd_decay_style](max(0, samples - self.decay + self.tail) / self.tail)
        else:
            height = _CURVES[style]((samples - self.warmup) / (self.decay - self.warmup))
        return floor + height * (peak - floor)

    def _weight_decay(self, samples: int) -> float:
        config = self.config
        if config.start_weight_decay is None or config.end_weight_decay is None:
            return config.weight_decay
        left = _CURVES[config.weight_decay_incr_style](min(1.0, samples / self.total))
        return config.end_weight_decay + left * (config.start_weight_decay - config.end_weight_decay)
