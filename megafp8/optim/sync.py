"""Sum gradients over the ranks that share a weight, a bucket at a time, while the backward pass goes on."""

import functools
from collections import deque
from collections.abc import Sequence

import torch

from megafp8.config import ParallelConfig
from megafp8.model import Parameter
from megafp8.optim.bucket import Bucket
from megafp8.parallel import Group, Pending, Piece

ALL_TO_ALL_IN_FLIGHT = 2  # Each needs a receive buffer the size of its bucket.


class GradientSync:
    def __init__(self, buckets: Sequence[Bucket], config: ParallelConfig) -> None:
        self._buckets, self._all_to_all = buckets, config.grad_reduce_method == "all-to-all"
        self._missing: dict[Bucket, int] = {}
        self._reducing: list[Pending] = []
        self._exchanging: deque[tuple[Bucket, Pending]] = deque()
        self._shared = [(bucket, *run) for bucket in buckets for run in bucket.stretches(_sharers, bucket.held)]
        for bucket in buckets:
            for parameter in bucket.parameters:
                parameter.on_complete = functools.partial(self._complete, bucket)

    def begin(self) -> None:
        self._missing = {bucket: len(bucket.parameters) for bucket in self._buckets}

    def finish(self) -> None:
        """Afterwards each bucket's held gradients are whole."""
        assert not any(self._missing.values()), "a parameter got no gradient"
        while self._exchanging:
            self._sum_oldest()
        self._drain()
        # Replicas have equal buckets, and so equal shards. Summing those last sends the least, and leaves every
        # replica with the same bits even if their data-parallel reductions added in different orders.
        self._reducing += [group.all_reduce(bucket.grads[span]) for bucket, group, span in self._shared]
        self._drain()

    def _complete(self, bucket: Bucket) -> None:
        self._missing[bucket] -= 1
        if self._missing[bucket] or bucket.group.size == 1:
            return
        if bucket.grads.dtype == torch.bfloat16 and self._all_to_all:
            # A BF16 ring rounds at every hop, and this once. It sends as many bytes, but more leave the node.
            if len(self._exchanging) == ALL_TO_ALL_IN_FLIGHT:
                self._sum_oldest()
            self._exchanging.append((bucket, bucket.group.all_to_all(bucket.grads)))
        elif bucket.sharded:
            self._reducing.append(bucket.group.reduce_scatter(bucket.grads, bucket.grads[bucket.shard]))
        else:
            self._reducing.append(bucket.group.all_reduce(bucket.grads))

    def _sum_oldest(self) -> None:
        bucket, received = self._exchanging.popleft()
        bucket.kernels.sum_shards(received.wait().view(bucket.group.size, -1), bucket.grads[bucket.shard])
        if not bucket.sharded:
            self._reducing.append(bucket.group.all_gather(bucket.grads[bucket.shard], bucket.grads))

    def _drain(self) -> None:
        for pending in self._reducing:
            pending.wait()
        self._reducing = []


def _sharers(parameter: Parameter, piece: Piece) -> Group | None:
    """The ranks, data-parallel ones aside, that each computed a part of this piece's gradient."""
    if parameter.tied.size > 1:
        return parameter.tied
    return piece.replicas if piece.partial else None
