"""Megatron's interleaving of weighted corpora, computed as far as it is read."""

from collections.abc import Sequence

import numpy as np

from megafp8.data.indices import choose
from megafp8.errors import UserError

MAX_WALK = 50_000_000_000  # Positions between a sample that is asked for and the nearest known one before it.
_CHUNK = 1 << 16  # Positions between the counts that are kept, at first.
_KEPT = 256  # With more counts than this, every other one is dropped, so that they do not grow with the run.


class Blend:
    """Which member serves each position. The choice depends on all before it, so counts are kept along the way."""

    def __init__(self, weights: Sequence[float], counts: Sequence[int] | None = None) -> None:
        """`counts`, as they stood at some position, spare the walk from 0 to there."""
        self._weights = np.array(weights, np.float64)
        self._latest = np.zeros(len(weights), np.int64)
        self._known = {0: self._latest}  # Position to the counts before it.
        self._spacing, self._resumed_at = _CHUNK, sum(counts or ())
        if counts is not None:
            self._known[self._resumed_at] = np.array(counts, np.int64)

    def counts(self, position: int) -> np.ndarray:
        """How many of the samples before `position` each member gave."""
        if len(self._weights) == 1:
            return np.array([position])
        start, counts = int(self._latest.sum()), self._latest
        if not start <= position < start + _CHUNK:
            nearest = max(known for known in self._known if known <= position)
            if not nearest < start <= position:
                start, counts = nearest, self._known[nearest]
        if position - start > MAX_WALK:
            raise UserError(
                f"Sample {position:,} of a blend is found by going through the {position - start:,} before it, "
                f"and the limit is {MAX_WALK:,}. Ask for an earlier one."
            )
        while start < position:
            counts, count = counts.copy(), min(_CHUNK - start % _CHUNK, position - start)
            choose(self._weights, counts, start, count)
            start += count
            if start % self._spacing == 0:
                self._keep(start, counts)
        self._latest = counts
        return counts.copy()

    def _keep(self, position: int, counts: np.ndarray) -> None:
        self._known[position] = counts
        if len(self._known) > _KEPT:
            self._spacing *= 2
            self._known = {
                known: kept
                for known, kept in self._known.items()
                if known % self._spacing == 0 or known == self._resumed_at
            }

    def span(self, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For `count` positions from `start`: the member, and which of its samples."""
        if len(self._weights) == 1:
            return np.zeros(count, np.int32), np.arange(start, start + count)
        return choose(self._weights, self.counts(start), start, count)
