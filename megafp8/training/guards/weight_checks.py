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
    squares, _ = engine.grid.world.all_reduce(engine.optimizer.diagnostics()).wait().tolist()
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
    """The ranks whose weights differ from most of their data-parallel replicas'. In a tie, all the replicas."""
    engine.optimizer.drain()
    checksum, grid = 0, engine.grid
    for bucket in engine.optimizer.buckets:
        whole = [bucket.weights, bucket.scales, None if bucket.sharded else bucket.extra]
        for tensor in (tensor for tensor in whole if tensor is not None):
            for chunk in tensor.view(torch.uint8).split(CHUNK_BYTES):
                checksum = zlib.crc32(chunk.cpu().numpy().data, checksum)
    replicas: dict[int, dict[int, int]] = {}
    for rank, (first, theirs) in enumerate(grid.control.gather_on_first((grid.data.ranks[0], checksum))):
        replicas.setdefault(first, {})[rank] = theirs
    diverged = []
    for checksums in replicas.values():
        counts = Counter(checksums.values())
        diverged += [rank for rank, value in checksums.items() if 2 * counts[value] <= len(checksums)]
    return grid.control.from_first(sorted(diverged))
