"""Delayed scaling's memory: the amax of each tensor in each of the last steps.

A step casts with an amax taken from earlier steps, so no tensor is read once just to measure it. Its casts record the
true amax in passing. At the step's end the ranks agree on those, and if the step is applied they join the history.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.config import PrecisionConfig
from megafp8.parallel import Group


class Slot(NamedTuple):
    """One tensor's two numbers, each FP32 `[1]`."""

    amax: Tensor  # To cast with, once the history is primed.
    current: Tensor  # Where its casts record this step's amax.


class AmaxHistory:
    """It advances only in `commit`, once a step, so neither recomputation nor evaluation can move it."""

    def __init__(self, sites: Sequence[str], config: PrecisionConfig, device: torch.device) -> None:
        self.sites = {site: index for index, site in enumerate(sites)}
        self.past = torch.zeros(len(sites), config.fp8_amax_history_len or 1, device=device)  # Newest first.
        self.current, self.amaxes = torch.zeros(2, len(sites), device=device)
        self.primed = False  # Until every tensor has a past, each is scaled by its own amax.
        self._use_max = config.fp8_amax_compute_algo == "max"
        self._headroom = 2.0**config.fp8_margin

    def slot(self, site: str) -> Slot:
        at = slice(self.sites[site], self.sites[site] + 1)
        return Slot(self.amaxes[at], self.current[at])

    def begin(self) -> None:
        self.current.zero_()

    def reduce(self, group: Group, non_finite: Tensor, unseen: Tensor) -> None:
        """Agree on this step's amaxes. Add the count of `non_finite` ones, and that of tensors still `unseen`."""
        if self.sites:
            group.all_reduce_amax(self.current).wait()
        non_finite.add_((~self.current.isfinite()).sum())
        unseen.add_(((self.current == 0) & (self.amaxes == 0)).sum())

    def commit(self, primed: bool) -> None:
        """Take in a step that was applied. A tensor that was all zeros keeps its past."""
        advanced = torch.cat([self.current.unsqueeze(1), self.past[:, :-1]], dim=1)
        self.past.copy_(torch.where(self.current.unsqueeze(1) > 0, advanced, self.past))
        self.refresh(primed)

    def refresh(self, primed: bool) -> None:
        remembered = self.past.amax(dim=1) if self._use_max else self.past[:, 0]
        self.amaxes.copy_((remembered * self._headroom).clamp(max=torch.finfo(torch.float32).max))
        self.primed = primed
