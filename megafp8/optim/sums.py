"""Sums of flat gradients over a group of ranks, as jobs: generators that yield while a transfer is on its way.

Whoever drives a job decides how much computation each of its transfers hides behind.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megafp8.kernels import Kernels
from megafp8.parallel import Group, Pending

Job = Iterator[None]


def advance(job: Job) -> bool:
    """Run a job up to its next transfer. Returns False if it has ended instead."""
    return next(job, True) is None


def finish(jobs: list[Job]) -> None:
    """By turns, so that all of one round's transfers have started before any is waited for."""
    while jobs:
        jobs = [job for job in jobs if advance(job)]


def awaited(pending: Pending) -> Job:
    yield
    pending.wait()


class Sums(NamedTuple):
    """A BF16 ring rounds at every hop. An all-to-all rounds once, for as many bytes, but more leave the node."""

    kernels: Kernels
    all_to_all: bool  # For BF16.

    def in_pairs(self, dtype: torch.dtype) -> bool:
        return self.all_to_all and dtype == torch.bfloat16

    def scattered(self, group: Group, x: Tensor, out: Tensor) -> Job:
        """This rank's share of the sum. `out` may be its part of `x`, and must be in a group of one."""
        if group.size == 1:
            return
        if self.in_pairs(x.dtype):
            received = group.all_to_all(x)
            yield
            self.kernels.sum_shards(received.wait().view(group.size, -1), out)
        else:
            yield from awaited(group.reduce_scatter(x, out))

    def everywhere(self, group: Group, x: Tensor) -> Job:
        """In place, with the same bits on every rank."""
        if group.size == 1:
            return
        if self.in_pairs(x.dtype):
            own = x[group.share(len(x))]
            yield from self.scattered(group, x, own)
            yield from awaited(group.all_gather(own, x))
        else:
            yield from awaited(group.all_reduce(x))
