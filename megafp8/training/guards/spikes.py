"""Tell a spike in the loss or the gradient norm from their ordinary noise."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

WINDOW = 128  # Steps that the statistics cover.
RECENT = 16  # Steps that give the level of a falling series.
LEAST_STEPS = 20  # Nothing is a spike until this many are known.
# A large batch is so steady that many deviations can still be harmless, so a spike must also be this high.
LEAST_LOSS_RISE, LEAST_NORM_FACTOR = 0.2, 4.0


@dataclass
class SpikeGuard:
    """Its fields are saved with each checkpoint, so a resumed run judges as an unbroken one would."""

    losses: list[float] = field(default_factory=list)
    log_norms: list[float] = field(default_factory=list)
    streak: int = 0  # Spikes and non-finite steps in a row.
    last_update: int = 0  # The last step that changed the weights.

    @classmethod
    def restored(cls, state: dict[str, Any] | None, iteration: int) -> "SpikeGuard":
        return cls(**state) if state else cls(last_update=iteration)

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def judge(self, loss: float, grad_norm: float, threshold: float) -> str | None:
        """Take in a step's finite figures, and describe the spike if they are one.

        Spikes join the window too. Medians ignore a few, and a lasting change becomes the new level.
        """
        log_norm, found = math.log(max(grad_norm, 1e-30)), []
        if (level := _level_exceeded(self.losses, loss, threshold, LEAST_LOSS_RISE)) is not None:
            found.append(f"loss {loss:.4g} against a usual {level:.4g}")
        if (level := _level_exceeded(self.log_norms, log_norm, threshold, math.log(LEAST_NORM_FACTOR))) is not None:
            found.append(f"gradient norm {grad_norm:.4g} against a usual {math.exp(level):.4g}")
        self.losses = [*self.losses[1 - WINDOW :], loss]
        self.log_norms = [*self.log_norms[1 - WINDOW :], log_norm]
        self.streak = self.streak + 1 if found else 0
        return " and ".join(found) or None


def _level_exceeded(past: Sequence[float], value: float, threshold: float, least_rise: float) -> float | None:
    """The series' level, if `value` is an outlier above it."""
    if len(past) < LEAST_STEPS:
        return None
    # The lower median follows a fall at once, and is not carried along by a rise.
    level = min(median(past), median(past[-RECENT:]))
    if value - level <= least_rise:
        return None
    # From step-to-step changes, which a trend hardly touches. The factor makes it a normal's standard deviation.
    deviation = 1.4826 / math.sqrt(2) * median(abs(b - a) for a, b in itertools.pairwise(past))
    return level if value - level > threshold * deviation else None
