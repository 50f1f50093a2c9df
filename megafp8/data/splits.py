"""Turn the data flags into each split's list of corpora and their weights."""

import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megafp8.config import DataConfig
from megafp8.data.indexed import IndexedDataset
from megafp8.errors import UserError
from megafp8.tokenizer.tokenizers import Tokenizer

SPLITS = ("train", "valid", "test")
MOCK = "--mock-data"  # Stands where a prefix would.


class MockDataset:
    """Megatron's synthetic data: each sequence counts up from 1, and ends with EOD."""

    prefix = MOCK

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.lengths = np.random.default_rng(0).integers(1, 4096, 100_000, dtype=np.int32)
        self._counting, self._eod = np.arange(1, 4096) % tokenizer.vocab_size, tokenizer.eod

    def sequence(self, number: int) -> np.ndarray:
        return np.append(self._counting[: self.lengths[number] - 1], self._eod)


Dataset = IndexedDataset | MockDataset


@dataclass(frozen=True)
class Corpus:
    """The sequences from `first` up to `end` of a dataset: the part that one split owns."""

    dataset: Dataset
    first: int
    end: int

    @property
    def lengths(self) -> np.ndarray:
        return self.dataset.lengths[self.first : self.end]

    @functools.cached_property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    def probe(self, count: int) -> list[np.ndarray]:
        """Up to `count` sequences, evenly spread."""
        numbers = np.linspace(self.first, self.end - 1, min(count, self.end - self.first)).astype(np.int64)
        return [self.dataset.sequence(number) for number in numbers]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Names the content, wherever the files lie: every length, and the ids of a few sequences."""
        digest = hashlib.sha256(self.lengths.data)
        for sequence in self.probe(8):
            digest.update(sequence[:1024].astype("<i8").data)
        return digest.hexdigest()


@dataclass(frozen=True)
class SplitData:
    """What one split draws from. Without weights, each corpus counts by its size."""

    corpora: tuple[Corpus, ...]
    weights: tuple[float, ...] | None


class Catalog:
    """Opens each dataset once, however many splits use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.datasets: dict[str, Dataset] = {}
        self._tokenizer = tokenizer

    def open(self, prefix: str) -> Dataset:
        if prefix not in self.datasets:
            self.datasets[prefix] = MockDataset(self._tokenizer) if prefix == MOCK else IndexedDataset(prefix)
        return self.datasets[prefix]

    def splits(self, config: DataConfig) -> dict[str, SplitData]:
        """The splits that the flags give any data."""
        shared, own = _words(config)
        if own:
            blends = {split: _blend(words) for split, words in own.items()}
            # Megatron drops the weight of a lone prefix here, and keeps it in --data-path.
            return {
                split: self._split_data(prefixes, weights if len(prefixes) > 1 else None, 0.0, 1.0)
                for split, (prefixes, weights) in blends.items()
            }
        prefixes, weights = _blend(shared)
        shares = _shares("1,1,1" if config.mock_data else "969,30,1" if config.split is None else config.split)
        cuts = [0.0, *itertools.accumulate(shares)]
        return {
            split: self._split_data(prefixes, weights, cuts[index], cuts[index + 1])
            for index, split in enumerate(SPLITS)
            if shares[index]
        }

    def _split_data(
        self, prefixes: Sequence[str], weights: tuple[float, ...] | None, low: float, high: float
    ) -> SplitData:
        datasets = [self.open(prefix) for prefix in prefixes]
        corpora = (Corpus(data, round(low * len(data.lengths)), round(high * len(data.lengths))) for data in datasets)
        return SplitData(tuple(corpora), weights)


def normalised(weights: Sequence[float]) -> list[float]:
    """Divide by numpy's sum, whose rounding decides ties in a blend."""
    array = np.array(weights, np.float64)
    return (array / array.sum()).tolist()


def _words(config: DataConfig) -> tuple[Sequence[str], dict[str, Sequence[str]]]:
    """The words that all splits share, or else each split's own."""
    lists = (config.train_data_path, config.valid_data_path, config.test_data_path)
    own: dict[str, Sequence[str]] = {split: words for split, words in zip(SPLITS, lists, strict=True) if words}
    ways = {
        "--mock-data": config.mock_data,
        "--data-path": config.data_path,
        "--data-args-path": config.data_args_path,
        "--train-data-path, --valid-data-path or --test-data-path": own,
        "--per-split-data-args-path": config.per_split_data_args_path,
    }
    given = [name for name, value in ways.items() if value]
    if not given:
        raise UserError("There is no data. Give --data-path PREFIX, --train-data-path PREFIX or --mock-data.")
    if len(given) > 1:
        raise UserError(f"{given[0]} and {given[1]} both name the data. Keep one.")
    if config.per_split_data_args_path:
        own = _per_split_words(config.per_split_data_args_path)
    if own and config.split is not None:
        raise UserError(f"--split does not apply with {given[0]}, where each split takes whole datasets. Drop it.")
    if config.data_args_path:
        return _read(config.data_args_path, "--data-args-path").split(), own
    return [MOCK] if config.mock_data else config.data_path, own


def _per_split_words(path: str) -> dict[str, Sequence[str]]:
    try:
        table = json.loads(_read(path, "--per-split-data-args-path"))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    valid = isinstance(table, dict) and set(table) <= set(SPLITS) and any(table.values())
    if not valid or not all(isinstance(words, str | list | None) for words in table.values()):
        raise UserError(f"{path} must be an object with keys train, valid and test, each a list or a string of words.")
    return {
        split: words.split() if isinstance(words, str) else [str(word) for word in words]
        for split, words in table.items()
        if words
    }


def _read(path: str, flag: str) -> str:
    try:
        data = Path(path).read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UserError(f"Cannot read {flag} {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"Cannot read {flag} {path}: it is not UTF-8. Save it as UTF-8.") from None


def _blend(words: Sequence[str]) -> tuple[list[str], tuple[float, ...] | None]:
    """Prefixes, and their weights if every other word is a number. A weight of 0 leaves its dataset out."""
    if not words:
        raise UserError("The list of datasets is empty. Name at least one prefix.")
    numbers = [_number(word) for word in words]
    weights = [number for number in numbers[::2] if number is not None]
    if 2 * len(weights) != len(words):
        for word, number in zip(words, numbers, strict=True):
            if number is not None and not Path(f"{word}.idx").exists():
                raise UserError(f"{word} looks like a weight. Give every dataset one, as WEIGHT PREFIX pairs, or none.")
        return [word.strip() for word in words], None
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
        raise UserError(f"The weights of a blend must be finite, not negative and not all 0: {' '.join(words[::2])}")
    kept = [(prefix.strip(), weight) for prefix, weight in zip(words[1::2], weights, strict=True) if weight]
    return [prefix for prefix, _ in kept], tuple(weight for _, weight in kept)


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _shares(text: str) -> list[float]:
    # Scripts pass quotes inside the value, so Megatron takes the runs of digits and dots. It would misread -1 and 1e3.
    shares = [_number(word) for word in re.findall(r"[.0-9]+", text)]
    if re.search(r"[-a-zA-Z]", text) or None in shares or len(shares) > 3 or not any(shares):
        raise UserError(f"--split {text} must be up to three plain numbers, not all 0, as in 969,30,1.")
    return normalised([share or 0.0 for share in shares] + [0.0] * (3 - len(shares)))
