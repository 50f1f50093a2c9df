"""`--moe-expert-capacity-factor`: an expert keeps only so many of the pairs that a rank's microbatch sends it."""

import math

import torch
from torch import Tensor


def capacity_of(pairs: int, experts: int, factor: float) -> int:
    return min(pairs, math.ceil(pairs / experts * factor))


def over_capacity(chosen: Tensor, priorities: Tensor | None, capacity: int) -> Tensor:
    """Marks the pairs of `chosen` that are dropped. The largest `priorities` stay, and among equals the earliest."""
    experts = chosen.flatten()
    places = torch.arange(len(experts), device=experts.device)
    order = places if priorities is None else priorities.flatten().sort(descending=True, stable=True).indices
    in_runs, by_expert = experts[order].sort(stable=True)
    ranks = places - torch.searchsorted(in_runs, in_runs)  # Each pair's place in its expert's run.
    return torch.empty_like(experts, dtype=torch.bool).scatter_(0, order[by_expert], ranks >= capacity).view_as(chosen)
