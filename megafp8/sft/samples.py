"""One split's conversations as samples by position: packed once, and shuffled anew for each epoch."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from megafp8.config import Config
from megafp8.data.blend import Blend
from megafp8.data.indices import legacy_bits, shuffle
from megafp8.data.samples import Drawn
from megafp8.data.splits import normalised
from megafp8.extension.definition import Sample
from megafp8.sft.packing import packed, unpacked
from megafp8.sft.store import Store

_PACKING, _EPOCHS = 0, 1  # Parts of seeds.


class Share:
    """The conversations of one data path between the fractions `low` and `high`, in rows.

    A passage that is too long is cut on the right. If no token of an answer would be left, it is dropped.
    """

    def __init__(self, name: str, store: Store, low: float, high: float, config: Config) -> None:
        self.name = name
        self._store = store
        self._capacity = capacity = config.data.seq_length + 1
        bounds = [round(fraction * store.tally.conversations) for fraction in (low, high)]
        first, stop = np.searchsorted(store.entries["conversation"], bounds).tolist()
        entries = store.entries[first:stop]
        kept = entries["first"] < capacity
        self.conversations = _distinct(entries["conversation"][kept])
        self.dropped = bounds[1] - bounds[0] - self.conversations
        self.cut = _distinct(entries["conversation"][entries["stop"] > capacity]) - (
            _distinct(entries["conversation"]) - self.conversations
        )
        numbers = np.arange(first, stop, dtype=np.uint32)[kept]
        shuffle(numbers, legacy_bits([config.random.seed, _PACKING]))
        lengths = np.minimum(store.entries["length"][numbers], capacity)
        self.tokens = int(lengths.sum(dtype=np.int64))
        self.rows = unpacked(numbers) if config.sft.sft_no_packing else packed(numbers, lengths, capacity)
        self.identity = store.fingerprint, first, stop

    def drawn(self, row: int) -> Drawn:
        tokens, masks = zip(*(self._store.passage(each, self._capacity) for each in self.rows.row(row)), strict=True)
        starts = np.cumsum([0, *map(len, tokens[:-1])])
        return Drawn(Sample(np.concatenate(tokens), np.concatenate(masks), starts), origin=self.name, source=self.name)


def _distinct(ascending: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(ascending))) + 1 if len(ascending) else 0


class ConversationSamples:
    """Without weights, an epoch has every row once. With them, each share goes through epochs of its own."""

    def __init__(self, shares: Sequence[Share], weights: Sequence[float] | None, config: Config) -> None:
        self.shares = shares
        self.weights = normalised(weights) if weights and len(shares) > 1 else None
        self._starts = [0, *itertools.accumulate(share.rows.size for share in shares)]
        self.length = self._starts[-1]
        self._seed = config.random.seed
        self._blend = Blend(self.weights) if self.weights else None
        self._order = functools.lru_cache(maxsize=2 * len(shares))(self._shuffled)
        described = [share.identity for share in shares], self.weights, config.data.seq_length
        self._fingerprint = hashlib.sha256(repr((described, config.sft.sft_no_packing)).encode()).hexdigest()[:16]

    def at(self, positions: Sequence[int]) -> list[Drawn]:
        if self._blend is None:
            rows = [self._row(0, self.length, position) for position in positions]
        else:
            first = positions[0]
            members, turns = (each.tolist() for each in self._blend.span(first, positions[-1] + 1 - first))
            chosen = ((members[position - first], turns[position - first]) for position in positions)
            rows = [self._row(self._starts[member], self._starts[member + 1], turn) for member, turn in chosen]
        owners = (bisect.bisect_right(self._starts, row) - 1 for row in rows)
        return [self.shares[owner].drawn(row - self._starts[owner]) for owner, row in zip(owners, rows, strict=True)]

    def epochs(self, samples: int) -> list[float]:
        """How often so many samples go through each share."""
        sizes = [share.rows.size for share in self.shares]
        return [samples * part / size for part, size in zip(self.weights or normalised(sizes), sizes, strict=True)]

    def state_dict(self, position: int) -> dict[str, Any]:
        return {"length": self.length, "seed": self._seed, "fingerprint": self._fingerprint}

    def differs_from(self, saved: dict[str, Any]) -> bool:
        return saved != self.state_dict(0)

    def _row(self, first: int, stop: int, turn: int) -> int:
        """The one that comes at this turn, of the rows from `first` up to `stop`."""
        epoch, place = divmod(turn, stop - first)
        return int(self._order(first, stop, epoch)[place])

    def _shuffled(self, first: int, stop: int, epoch: int) -> np.ndarray:
        order = np.arange(first, stop, dtype=np.uint32)
        shuffle(order, legacy_bits([self._seed, _EPOCHS, first, epoch % 2**32]))
        return order
