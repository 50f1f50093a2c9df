"""Checks of the weights themselves. Each reads the device, so neither runs at every step."""

import math
import zlib
from collections import Counter

import torch

from megafp8.engine import Engine
from megafp8.errors import RunFailed
from megafp8.parallel.naming import ranks_text

CHUNK_BYTES = 1 << 26


def require_finite_weights(engine: Engine, iteration: int) -> None:
    """It raises on all ranks or on none."""
    squares, _ = engine.grid.world.all_reduce(engine.optimizer.diagnostics(gradients=False)).wait().tolist()
    if not math.isfinite(squares):
        raise RunFailed(
            f"The weights are not finite after step {iteration}, so they were not saved. "
            "Resume from an earlier checkpoint with a lower --lr or a wider precision."
        )


def require_equal_replicas(engine: Engine, iteration: int) -> None:
    if ranks := diverged_ranks(engine):
        raise RunFailed(
            f"After step {iteration}, the weights on {ranks_text(ranks)} differ from their "
            "data-parallel replicas', so nothing more was saved. Check that hardware, then resume."
        )


def diverged_ranks(engine: Engine) -> list[int]:
    """The ranks whose weights differ from most of their data-parallel replicas'. In a tie, all the replicas.

    A shard is compared only among the ranks that hold the same one, if there are any.
    """
    engine.optimizer.drain()
    own: dict[tuple[int, ...], int] = {}  # A checksum of all that each set of ranks holds alike.
    for bucket in engine.optimizer.buckets:
        everyone, replicas = bucket.parameters[0].data_parallel, bucket.storage.sharing.replicas
        alike = [
            (replicas if bucket.storage.streams_weights else everyone, bucket.weights.working),
            (everyone, bucket.weights.scales),
            (replicas, bucket.held.extra),
        ]
        for group, tensor in alike:
            if tensor is not None and group.size > 1:
                for chunk in tensor.view(torch.uint8).split(CHUNK_BYTES):
                    own[group.ranks] = zlib.crc32(chunk.cpu().numpy().data, own.get(group.ranks, 0))
    by_group: dict[tuple[int, int], dict[int, int]] = {}
    named = [((ranks[0], len(ranks)), checksum) for ranks, checksum in own.items()]
    for rank, theirs in enumerate(engine.grid.control.gather_on_first(named)):
        for name, checksum in theirs:
            by_group.setdefault(name, {})[rank] = checksum
    diverged = set()
    for checksums in by_group.values():
        counts = Counter(checksums.values())
        diverged |= {rank for rank, value in checksums.items() if 2 * counts[value] <= len(checksums)}
    return engine.grid.control.from_first(sorted(diverged))
