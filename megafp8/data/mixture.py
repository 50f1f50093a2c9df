"""Map a split's stream positions to samples of its corpora, across resumes that change the run or the blend.

Megatron derives the order from the run's length and the blend, so changing either reshuffles what is left. Here a
corpus keeps the order that it was first given, and a new blend opens a new *phase* in which each corpus carries on.
Only a *restart*, at one of --phase-transition-iterations, gives every corpus a new order and reads it from its start.
"""

import bisect
import collections
import dataclasses
import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from megafp8.config import Config
from megafp8.data.blend import Blend
from megafp8.data.cache import IndexCache
from megafp8.data.corpus import MOCK, Corpus
from megafp8.data.cyclic import Cycle
from megafp8.data.notes import Note
from megafp8.data.order import Order, pass_length
from megafp8.data.splits import Catalog, SplitData, normalised
from megafp8.errors import UserError

# Megatron's Llama 3 example asks the mock data for 16T tokens, whose indices would take 40 GB.
_MOCK_SAMPLES, _MOCK_EPOCHS = 1 << 24, 1000
# Every rank probes each corpus at every launch. A split's corpora share one allowance, so a blend costs little more.
_PROBES, _FEWEST_PROBES = 2048, 32
_CYCLE_BYTES = 20  # For each sample of a cyclic set: its member, its turn, and its place in a permutation.


@dataclass(frozen=True)
class OrderSpec:
    """All that fixes the order of one corpus, and a check on its content. Version 1 of the state lacks that."""

    prefix: str
    first: int
    end: int
    seq_length: int
    seed: int
    request: int | None
    probes: int = 0
    checksum: int = 0  # `Corpus.checksum(probes)`.

    def was_edited(self, corpus: Corpus) -> bool:
        return bool(self.probes) and corpus.checksum(self.probes) != self.checksum


@dataclass(frozen=True)
class Phase:
    """From position `start` the stream blends the sources `keys`, each from its sample `cursors[i]`."""

    start: int
    keys: list[str]
    weights: list[float]
    cursors: list[int]


class Mixture:
    """One split's samples by position. Not safe for two threads at once."""

    def __init__(
        self, config: Config, catalog: Catalog, cache: IndexCache, saved: dict[str, Any] | None, consumed: int
    ) -> None:
        """Take up the history in `saved`. `follow` must then say what the stream draws from `consumed` on."""
        self._config, self._catalog, self._cache, self._consumed = config, catalog, cache, consumed
        saved = saved or {"sources": {}, "phases": [], "cycle": None, "counts": None}
        try:
            self._sources = {key: OrderSpec(**source) for key, source in saved["sources"].items()}
            self._phases = [Phase(**phase) for phase in saved["phases"]]
            self._blends = [Blend(p.weights, saved["counts"] if p is self._phases[-1] else None) for p in self._phases]
            self._cycle = Cycle(**saved["cycle"]) if saved["cycle"] else None  # Only the first phase can be cyclic.
            self._restart = int(saved.get("restart", 0))  # The position of the last one.
            for phase in self._phases:
                known = [key for key in phase.keys if key in self._sources]
                if not len(known) == len(phase.keys) == len(phase.weights) == len(phase.cursors):
                    raise ValueError("a phase does not fit its sources")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"The checkpoint's data state is not as this release writes it ({error!r}).") from None
        self._orders: dict[str, Order] = {}
        self.notes: list[Note] = []
        self.length = 0  # Where Megatron's stream for these flags would end.
        self.changed = False  # Whether the corpora, their tokens or their weights differ from the history's last.

    def follow(self, split_data: SplitData, request: int, restart: int = 0) -> None:
        """Draw from `split_data` from here on, up to position `request`.

        `restart` is the last position so far at which the flags ask for one. If the history has gone past it without
        one, the history holds.
        """
        data, seed = self._config.data, self._config.random.seed
        if restart == self._consumed or not self._phases:
            self._restart = restart
        keys = _keys(split_data.corpora, data.seq_length, seed)
        if self._restart:
            keys = [f"{key}@{self._restart}" for key in keys]
        left = max(request - self._consumed, 0) if self._phases else request - self._restart
        weights, requests, length = _shares(split_data, left, data.seq_length, data.mid_level_dataset_surplus)
        used = {self._sources[key].prefix for key in self._phases[-1].keys} if self._phases else set()
        probes = max(_PROBES // len(keys), _FEWEST_PROBES)
        for key, corpus, asked in zip(keys, split_data.corpora, requests, strict=True):
            prefix = corpus.dataset.prefix
            if source := self._sources.get(key):
                asked = source.request
                if source.was_edited(corpus):
                    self.changed = True
                    text = f"some tokens of {prefix} changed since the checkpoint: its order goes on, with the new ones"
                    self.notes.append(Note("edited", text))
            elif prefix in used and self._restarts_here:
                text = f"{prefix} was read in the last phase too: its order starts afresh, so text may come again"
                self.notes.append(Note("again", text))
            elif prefix in used:
                text = f"{prefix}, --split, --seq-length or --seed changed since the checkpoint"
                self.notes.append(Note("afresh", f"{text}: its order starts afresh, so text may come again"))
            if prefix == MOCK and asked and asked > (most := _mock_limit(corpus, data.seq_length)):
                asked = most
                text = f"the mock data is shuffled {most:,} samples at a time, not in Megatron's order"
                self.notes.append(Note("mock", text))
            self._sources[key] = OrderSpec(
                prefix, corpus.first, corpus.end, data.seq_length, seed, asked, probes, corpus.checksum(probes)
            )
            self._orders[key] = Order(corpus, data.seq_length, seed, asked, self._cache)
        self.length = self._orders[keys[0]].length if length is None else length
        self._open_phase(keys, weights, request)

    @property
    def _restarts_here(self) -> bool:
        return 0 < self._restart == self._consumed

    @property
    def index_bytes(self) -> int:
        cycled = self._cycle.length if self._cycle else 0
        return sum(order.index_bytes for order in self._orders.values()) + _CYCLE_BYTES * cycled

    def prepare(self) -> None:
        for order in self._orders.values():
            order.prepare()

    def _open_phase(self, keys: list[str], weights: list[float], request: int) -> None:
        start, cursors = self._restart, {}
        cyclic = self._config.data.dataloader_type == "cyclic"
        if self._phases:
            same = (self._phases[-1].keys, self._phases[-1].weights) == (keys, weights)
            self.changed |= not same
            cycle = self._cycle if len(self._phases) == 1 else None
            # Going round a part of the blend again would repeat samples while others wait.
            if same and cycle and cyclic and not (cycle.partial and request > cycle.length):
                return
            if cyclic:
                text = "the run changed, so the cyclic loader now reshuffles each corpus by itself"
                self.notes.append(Note("cyclic", text))
            if same and not cycle:
                return
            kept = self._phase_at(self._consumed) + 1  # After a rollback, later phases have not begun.
            del self._phases[kept:], self._blends[kept:]
            start, cursors = self._consumed, self._cursors(self._consumed)
            if not self._restarts_here:
                text = f"a new blend starts at sample {start:,}, and each corpus goes on where it stopped"
                self.notes.append(Note("blend", text))
        elif cyclic:
            self._cycle = self._new_cycle(keys)
        self._phases.append(Phase(start, keys, weights, [cursors.get(key, 0) for key in keys]))
        self._blends.append(Blend(weights))

    def _new_cycle(self, keys: list[str]) -> Cycle:
        size, dp = self._config.batch.micro_batch_size, self._config.parallel.dp
        if self.length < size * dp:
            raise UserError(
                f"--dataloader-type cyclic has {self.length} samples, too few for a microbatch of {size} on each "
                f"of {dp} ranks. Give the split more data, or use --dataloader-type single."
            )
        partial = self.length < sum(self._orders[key].length for key in keys)
        return Cycle(self.length, size, dp, not self._config.data.no_data_sharding, partial)

    def _phase_at(self, position: int) -> int:
        return bisect.bisect_right(self._phases, position, key=lambda phase: phase.start) - 1

    def _cursors(self, position: int) -> dict[str, int]:
        """The next sample of every source so far, if the last phase ends at `position`."""
        cursors: dict[str, int] = {}
        ends = [*(phase.start for phase in self._phases[1:]), position]
        for number, (phase, blend, end) in enumerate(zip(self._phases, self._blends, ends, strict=True)):
            if number or not self._cycle:  # What a cyclic phase took is in `_gaps`.
                cursors |= zip(phase.keys, (phase.cursors + blend.counts(end - phase.start)).tolist(), strict=True)
        return cursors

    def locate(self, start: int, count: int) -> list[tuple[Order, int]]:
        """For each of `count` positions from `start`: an order, and which of its samples."""
        found: list[tuple[Order, int]] = []
        while len(found) < count:
            position = start + len(found)
            number = self._phase_at(position)
            if number < 0:
                raise UserError(f"Sample {position:,} is of a phase that another program ran, and left no record of.")
            phase, end = self._phases[number], min([start + count, *(p.start for p in self._phases[number + 1 :])])
            if self._cycle and not number:
                members, turns = self._cycled(position, end - position)
            else:
                members, turns = self._blends[number].span(position - phase.start, end - position)
            for member, turn in zip(members.tolist(), turns.tolist(), strict=True):
                key, index = phase.keys[member], phase.cursors[member] + turn
                if self._cycle and number and key in self._gaps:
                    index += int(np.searchsorted(self._gaps[key], index, "right"))
                found.append((self._order(key), index))
        return found

    @functools.cached_property
    def _cycle_set(self) -> tuple[np.ndarray, np.ndarray]:
        assert self._cycle
        return self._blends[0].span(0, self._cycle.length)

    def _cycled(self, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        assert self._cycle
        (members, turns), indices = self._cycle_set, self._cycle.indices(start, count)
        return members[indices], turns[indices]

    @functools.cached_property
    def _gaps(self) -> dict[str, np.ndarray]:
        """Later phases step over what a cyclic first phase took in its current pass, which is scattered.

        For each sample so taken from a source, this gives how many of those before it were not.
        """
        assert self._cycle
        end, period = self._phases[1].start, self._cycle.period
        start = 0 if self._cycle.partial else max(end - 1, 0) // period * period
        members, turns = self._cycled(start, min(end - start, period))
        taken = {key: np.sort(turns[members == member]) for member, key in enumerate(self._phases[0].keys)}
        return {key: indices - np.arange(len(indices)) for key, indices in taken.items()}

    def _order(self, key: str) -> Order:
        if key not in self._orders:  # A source of an earlier phase, which only a jump back needs.
            source = self._sources[key]
            corpus = Corpus(self._catalog.open(source.prefix), source.first, source.end)
            if (
                source.end > len(corpus.dataset.lengths)
                or not key.startswith(_keys((corpus,), source.seq_length, source.seed)[0])
                or source.was_edited(corpus)
            ):
                raise UserError(f"{source.prefix} has changed since the run read it, so those samples are gone.")
            self._orders[key] = Order(corpus, source.seq_length, source.seed, source.request, self._cache)
        return self._orders[key]

    def state(self, position: int) -> dict[str, Any]:
        """What the constructor needs to go on from `position`."""
        last = self._phases[-1]
        return {
            **({"restart": self._restart} if self._restart else {}),
            "sources": {key: dataclasses.asdict(source) for key, source in self._sources.items()},
            "phases": [dataclasses.asdict(phase) for phase in self._phases],
            "cycle": self._cycle and dataclasses.asdict(self._cycle),
            "counts": self._blends[-1].counts(max(position - last.start, 0)).tolist(),
        }


def _keys(corpora: tuple[Corpus, ...], seq_length: int, seed: int) -> list[str]:
    """Name each corpus by its content and cut, so that it is recognised after a move. A repeat gains a "+"."""
    seen: collections.Counter[str] = collections.Counter()
    keys = []
    for corpus in corpora:
        key = hashlib.sha256(f"{corpus.fingerprint} {seq_length} {seed}".encode()).hexdigest()[:16]
        keys.append(key + "+" * seen[key])
        seen[key] += 1
    return keys


def _shares(
    split_data: SplitData, request: int, seq_length: int, surplus: float
) -> tuple[list[float], list[int | None], int | None]:
    """Megatron's weights, its request to each corpus, and its length of the blend if there is one."""
    if split_data.weights is not None:
        weights = normalised(split_data.weights)
        targets = [math.ceil(request * weight) for weight in weights]
        return normalised(weights), [math.ceil(target * (1 + surplus)) for target in targets], sum(targets)
    if len(split_data.corpora) == 1:
        return [1.0], [request], None
    lengths = [pass_length(corpus, seq_length) for corpus in split_data.corpora]
    return normalised(lengths), [None] * len(lengths), min(request, sum(lengths))


def _mock_limit(corpus: Corpus, seq_length: int) -> int:
    return min(_MOCK_SAMPLES, pass_length(corpus, seq_length, _MOCK_EPOCHS))


class WholePass:
    """Every sample of every corpus once, whatever the weights, and then the same again."""

    def __init__(self, split_data: SplitData, config: Config, cache: IndexCache) -> None:
        seq_length, seed = config.data.seq_length, config.random.seed
        self._orders = [Order(corpus, seq_length, seed, None, cache) for corpus in split_data.corpora]
        self._starts = np.cumsum([0, *(order.length for order in self._orders)]).tolist()
        self.length = self._starts[-1]
        self.index_bytes = sum(order.index_bytes for order in self._orders)

    def prepare(self) -> None:
        for order in self._orders:
            order.prepare()

    def locate(self, start: int, count: int) -> list[tuple[Order, int]]:
        positions = [position % self.length for position in range(start, start + count)]
        members = [bisect.bisect_right(self._starts, position) - 1 for position in positions]
        return [(self._orders[m], position - self._starts[m]) for m, position in zip(members, positions, strict=True)]
