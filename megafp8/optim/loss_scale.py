"""FP16's loss scale, which keeps small gradients from vanishing."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from megafp8.config import PrecisionConfig


@dataclass
class LossScale:
    """1 outside FP16. A dynamic one halves after overflows, and doubles after a window without any."""

    value: float = 1.0
    clean_steps: int = 0
    overflows: int = 0  # Since it last doubled.

    @classmethod
    def restored(cls, config: PrecisionConfig, state: dict[str, Any] | None) -> "LossScale":
        """A dynamic scale goes on from its `state`, if there is one. Any other follows the flags."""
        if state and is_dynamic(config):
            return cls(**state)
        return cls(config.loss_scale or config.initial_loss_scale) if config.fp16 else cls()

    def state_dict(self, config: PrecisionConfig) -> dict[str, Any] | None:
        return dataclasses.asdict(self) if is_dynamic(config) else None

    def may_fall(self, config: PrecisionConfig) -> bool:
        """If so, an overflow is part of finding the scale and not a fault."""
        return is_dynamic(config) and self.value > config.min_loss_scale

    def observe(self, overflowed: bool, config: PrecisionConfig) -> None:
        if not is_dynamic(config):
            return
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        self.overflows += overflowed
        if overflowed and self.overflows >= config.hysteresis:
            self.value = max(self.value / 2, config.min_loss_scale)
        elif self.clean_steps >= config.loss_scale_window:
            self.value, self.clean_steps, self.overflows = self.value * 2, 0, 0


def is_dynamic(config: PrecisionConfig) -> bool:
    return config.fp16 and config.loss_scale is None
