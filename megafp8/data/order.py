"""The order in which one corpus gives its samples: Megatron's shuffle, then further passes without end."""

import functools
from typing import NamedTuple

import numpy as np

from megafp8.arithmetic import ceil_div
from megafp8.data.cache import Entry, IndexCache, Shape
from megafp8.data.corpus import Corpus
from megafp8.data.indices import legacy_bits, shuffle
from megafp8.data.memory import no_room

# Keeping the token count of every 16th sequence takes the place of Megatron's table of 8 or 16 bytes a sample.
_STRIDE = 16
_SLICE = _STRIDE << 16  # Sequences whose lengths are summed at a time.


class Shuffle(NamedTuple):
    sequences: np.ndarray  # The corpus's sequences, counted from its first, in the order in which they are joined.
    marks: np.ndarray  # marks[i] tokens of that joined text come before sequences[i * _STRIDE].
    samples: np.ndarray  # Sample i starts at token samples[i] * seq_length of it.


def pass_length(corpus: Corpus, seq_length: int, epochs: int = 1) -> int:
    """Samples in so many epochs. Each shares its last token with the next."""
    return max(epochs * corpus.tokens - 1, 0) // seq_length


class Order:
    """The first `length` samples are those that Megatron builds when asked for `request`, or for one pass if None."""

    def __init__(self, corpus: Corpus, seq_length: int, seed: int, request: int | None, cache: IndexCache) -> None:
        """Nothing large is built until `prepare`."""
        self.corpus, self._seq_length, self._seed, self._cache = corpus, seq_length, seed, cache
        epochs = 1 if request is None else self._epochs_for(request)
        self.length = pass_length(corpus, seq_length, epochs)
        # A last epoch of which the run needs little is shuffled apart, so that the earlier ones are used in full.
        needed = (request or 0) - pass_length(corpus, seq_length, epochs - 1)
        apart = epochs > 1 and needed < int(0.8 * pass_length(corpus, seq_length))
        self._stages = [epochs - 1, epochs] if apart else [epochs]
        self.index_bytes = sum(shape.nbytes for shape in self._shapes(epochs))
        self._first: Entry | None = None
        self._later = functools.lru_cache(2)(
            lambda turn: self._shuffle([seed, turn % 2**32], [self._epochs_for(1)])  # A seed's parts have 32 bits.
        )

    def prepare(self) -> None:
        """Call this before each batch of `pieces`: it makes sure that the files, and the index, can be read."""
        self.corpus.require_unchanged()
        if self._first is None or not self._first.is_readable():
            seed, stages = self._seed, self._stages
            key = (self.corpus.fingerprint, self._seq_length, seed, stages, _STRIDE)
            self._first = self._cache.entry(key, self._shapes(stages[-1]), lambda: self._shuffle(seed, stages))

    def pieces(self, index: int) -> list[np.ndarray]:
        """The `seq_length + 1` tokens of a sample, as one piece for each stored sequence that it touches."""
        assert self._first
        tables = Shuffle(*self._first.arrays)
        if index >= self.length:
            turn, index = divmod(index - self.length, pass_length(self.corpus, self._seq_length, self._epochs_for(1)))
            tables = self._later(turn)
        start = int(tables.samples[index]) * self._seq_length
        end = start + self._seq_length + 1
        low, high = np.searchsorted(tables.marks, [start + 1, end]).tolist()
        numbers = tables.sequences[(low - 1) * _STRIDE : high * _STRIDE]
        position, pieces = int(tables.marks[low - 1]), []
        for number, length in zip(numbers.tolist(), self.corpus.lengths[numbers].tolist(), strict=True):
            if max(position, start) < min(position + length, end):
                part = slice(max(start - position, 0), end - position)
                pieces.append(self.corpus.dataset.sequence(self.corpus.first + number, part))
            position += length
        return pieces

    def _epochs_for(self, samples: int) -> int:
        return ceil_div(samples * self._seq_length + 1, self.corpus.tokens)

    def _shapes(self, epochs: int) -> list[Shape]:
        """Of the fields of a `Shuffle`."""
        sequences, samples = len(self.corpus.lengths), pass_length(self.corpus, self._seq_length, epochs)
        return [
            Shape(counting_type(sequences), epochs * sequences),
            Shape(np.dtype(np.int64), ceil_div(epochs * sequences, _STRIDE) + 1),
            Shape(counting_type(samples), samples),
        ]

    def _shuffle(self, seed: int | list[int], stages: list[int]) -> Shuffle:
        try:
            return self._shuffled(seed, stages)
        except MemoryError:
            nbytes = sum(shape.nbytes for shape in self._shapes(stages[-1]))
            raise no_room(self.corpus.dataset.prefix, nbytes) from None

    def _shuffled(self, seed: int | list[int], stages: list[int]) -> Shuffle:
        """Shuffle sequences, then samples. Epochs mix only within a stage, which ends after `stages[i]` of them."""
        bits, lengths = legacy_bits(seed), self.corpus.lengths.copy()  # Unaligned in the file, which slows a gather.
        sequences = np.tile(_counting(len(lengths)), stages[-1])
        for stage in np.split(sequences, [epochs * len(lengths) for epochs in stages[:-1]]):
            shuffle(stage, bits)
        *cuts, total = (pass_length(self.corpus, self._seq_length, epochs) for epochs in stages)
        samples = _counting(total)
        for stage in np.split(samples, cuts):
            shuffle(stage, bits)
        marks = np.zeros(ceil_div(len(sequences), _STRIDE) + 1, np.int64)
        for first in range(0, len(sequences), _SLICE):
            part, mark = lengths.take(sequences[first : first + _SLICE]), first // _STRIDE
            sums = np.add.reduceat(part, np.arange(0, len(part), _STRIDE), dtype=np.int64)
            marks[mark + 1 : mark + 1 + len(sums)] = marks[mark] + sums.cumsum()
        return Shuffle(sequences, marks, samples)


def counting_type(count: int) -> np.dtype:
    """The type that holds the numbers below `count`."""
    return np.dtype(np.uint32 if count < 2**32 else np.int64)


def _counting(count: int) -> np.ndarray:
    return np.arange(count, dtype=counting_type(count))
