"""Flat buffers, gradient sync, update rules on each rank's shard, and the schedules that drive it."""

from megafp8.optim.optimizer import Optimizer
from megafp8.optim.schedule import Rates, Schedule

__all__ = ["Optimizer", "Rates", "Schedule"]
