"""Turn the data flags into each split's list of corpora and their weights."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megafp8.config import DataConfig
from megafp8.config.data import DEFAULT_SPLIT
from megafp8.data import lists
from megafp8.data.corpus import MOCK, Corpus, Dataset, MockDataset
from megafp8.data.indexed import IndexedDataset
from megafp8.data.lists import SPLITS, Listed
from megafp8.errors import UserError
from megafp8.tokenizer.tokenizers import Tokenizer


@dataclass(frozen=True)
class SplitData:
    """What one split draws from. Without weights, each corpus counts by its size."""

    corpora: tuple[Corpus, ...]
    weights: tuple[float, ...] | None
    left_out: tuple[str, ...]  # The prefixes whose weight is 0.


class Portion(NamedTuple):
    """What the flags give one split: of each listed dataset, the sequences between the fractions `low` and `high`."""

    listed: Sequence[Listed]
    low: float
    high: float


def portions(config: DataConfig) -> dict[str, Portion]:
    shared, own = _lists(config)
    if own:
        return {split: Portion(listed, 0.0, 1.0) for split, listed in own.items()}
    shares = _shares("1,1,1" if config.mock_data else DEFAULT_SPLIT if config.split is None else config.split)
    cuts = [0.0, *itertools.accumulate(shares)]
    return {split: Portion(shared, *cuts[index : index + 2]) for index, split in enumerate(SPLITS) if shares[index]}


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
        # Megatron drops the weight of a lone prefix in a split's own list, and keeps it in --data-path.
        weighs_one = bool(config.data_path or config.data_args_path)
        return {split: self._split_data(portion, weighs_one) for split, portion in portions(config).items()}

    def _split_data(self, portion: Portion, weighs_one: bool) -> SplitData:
        listed, low, high = portion
        kept = [each for each in listed if each.weight != 0]
        corpora = []
        for each in kept:
            try:
                dataset = self.open(each.prefix)
            except UserError as error:
                raise UserError(f"{each.place}: {error}") from None
            corpora.append(Corpus(dataset, round(low * len(dataset.lengths)), round(high * len(dataset.lengths))))
        weights = tuple(each.weight for each in kept if each.weight and (weighs_one or len(kept) > 1))
        return SplitData(tuple(corpora), weights or None, tuple(each.prefix for each in listed if each.weight == 0))


def normalised(weights: Sequence[float]) -> list[float]:
    """Divide by numpy's sum, whose rounding decides ties in a blend."""
    array = np.array(weights, np.float64)
    return (array / array.sum()).tolist()


def _lists(config: DataConfig) -> tuple[list[Listed], dict[str, list[Listed]]]:
    """The datasets that all splits share, or else each split's own."""
    by_split = (config.train_data_path, config.valid_data_path, config.test_data_path)
    ways = {
        "--mock-data": config.mock_data,
        "--data-path": config.data_path,
        "--data-args-path": config.data_args_path,
        "--train-data-path, --valid-data-path or --test-data-path": any(by_split),
        "--per-split-data-args-path": config.per_split_data_args_path,
    }
    given = [name for name, value in ways.items() if value]
    if not given:
        raise UserError("There is no data. Give --data-path PREFIX, --train-data-path PREFIX or --mock-data.")
    if len(given) > 1:
        raise UserError(f"{given[0]} and {given[1]} both name the data. Keep one.")
    if config.mock_data:
        return [Listed(MOCK, weight=None, place=MOCK)], {}
    if config.data_path:
        return lists.from_flag(config.data_path, "--data-path"), {}
    if config.data_args_path:
        return lists.from_text_file(config.data_args_path), {}
    if config.split is not None:
        raise UserError(f"--split does not apply with {given[0]}, where each split takes whole datasets. Drop it.")
    if config.per_split_data_args_path:
        return [], lists.from_json_file(config.per_split_data_args_path)
    own = zip(SPLITS, by_split, strict=True)
    return [], {split: lists.from_flag(words, f"--{split}-data-path") for split, words in own if words}


def _shares(text: str) -> list[float]:
    # Scripts pass quotes inside the value, so Megatron takes the runs of digits and dots. It would misread -1 and 1e3.
    try:
        shares = [float(word) for word in re.findall(r"[.0-9]+", text)]
    except ValueError:
        shares = []
    if re.search(r"[-a-zA-Z]", text) or len(shares) > 3 or not 0 < sum(shares) < math.inf:
        raise UserError(f"--split {text[:100]} must be up to three plain numbers, not all 0, as in 969,30,1.")
    return normalised(shares + [0.0] * (3 - len(shares)))
