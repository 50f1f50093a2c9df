"""The part of a dataset that one split owns, and how to tell that it is still the same."""

import functools
import hashlib
import zlib

import numpy as np

from megafp8.data.held_file import changed_in_use
from megafp8.data.indexed import IndexedDataset
from megafp8.tokenizer.tokenizers import Tokenizer

MOCK = "--mock-data"  # Stands where a prefix would.
_PROBE_TOKENS = 4096  # Stored checksums depend on it.


class MockDataset:
    """Megatron's synthetic data: each sequence counts up from 1, and ends with EOD."""

    prefix = MOCK

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.lengths = np.random.default_rng(0).integers(1, 4096, 100_000, dtype=np.int32)
        self._counting, self._eod = np.arange(1, 4096) % tokenizer.vocab_size, tokenizer.eod

    def sequence(self, number: int, part: slice = slice(None)) -> np.ndarray:
        return np.append(self._counting[: self.lengths[number] - 1], self._eod)[part]

    def modified_ns(self) -> tuple[int, int]:
        return 0, 0


Dataset = IndexedDataset | MockDataset


class Corpus:
    """The sequences from `first` up to `end` of a dataset."""

    def __init__(self, dataset: Dataset, first: int, end: int) -> None:
        self.dataset, self.first, self.end = dataset, first, end
        self.lengths = dataset.lengths[first:end]
        self._modified_ns = dataset.modified_ns()
        self._checksums: dict[int, int] = {}

    @functools.cached_property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    def spread(self, count: int, part: slice) -> list[np.ndarray]:
        """That part of each of up to `count` sequences, evenly spread."""
        numbers = np.linspace(self.first, self.end - 1, min(count, self.end - self.first)).astype(np.int64)
        return [self.dataset.sequence(number, part) for number in numbers]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Names the corpus, wherever its files lie: every length, and the ids of a few sequences.

        Checkpoints find each corpus's order under this name, so what goes into it can never change.
        """
        digest = hashlib.sha256(self.lengths.data)
        for sequence in self.spread(8, slice(1024)):
            digest.update(sequence.astype("<i8").data)
        return digest.hexdigest()

    def checksum(self, probes: int) -> int:
        """Of so many stretches of ids, evenly spread from end to end. They cover all of a small corpus."""
        if probes not in self._checksums:
            self._checksums[probes] = self._probed(probes)
        return self._checksums[probes]

    def _probed(self, probes: int) -> int:
        if isinstance(self.dataset, MockDataset):
            return 0
        first, checksum = self.dataset.first_token(self.first), 0
        if self.tokens <= probes * _PROBE_TOKENS:
            starts = list(range(0, self.tokens, _PROBE_TOKENS))
        else:
            starts = [probe * (self.tokens - _PROBE_TOKENS) // max(probes - 1, 1) for probe in range(probes)]
        for start in starts:
            ids = self.dataset.read(first + start, min(_PROBE_TOKENS, self.tokens - start))
            checksum = zlib.crc32(ids.astype("<i4").data, checksum)  # The stored type is no part of the content.
        return checksum

    def require_unchanged(self) -> None:
        """Call this before each use of the files. A new date alone is no change: people touch files to keep them."""
        modified_ns = self.dataset.modified_ns()
        if modified_ns == self._modified_ns:
            return
        now = Corpus(self.dataset, self.first, self.end)
        if now.fingerprint != self.fingerprint or any(now.checksum(n) != old for n, old in self._checksums.items()):
            raise changed_in_use(f"The dataset {self.dataset.prefix}", "it holds other tokens than at the start")
        self._modified_ns = modified_ns
