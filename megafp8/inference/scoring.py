"""The log-probability of given tokens. Windows of like length share a pass, and logits exist a chunk at a time."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megafp8.inference.network import Network, padded, require_known_ids

# Tokens in a pass, unless the user gives a batch size. A CPU's products gain nothing from more, and padding grows.
BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}


class Window(NamedTuple):
    """The model reads all of `tokens` but the last, and is scored on the last `scored` of them."""

    tokens: np.ndarray
    scored: int
    asks_greedy: bool = False  # Finding the likeliest token takes longer than the softmax does.


class Score(NamedTuple):
    log_probability: float
    greedy: bool  # The window asked, and each scored token was the likeliest.


def scores(
    network: Network, windows: Sequence[Window], batch_size: int | None, advance: Callable[[int], None]
) -> list[Score]:
    """One for each window, in order. `advance` is told how many tokens each pass scored."""
    found = [Score(0.0, greedy=window.asks_greedy) for window in windows]
    for batch in _batches(windows, batch_size, BATCH_TOKENS[network.device.type]):
        tokens = padded([windows[row[0]].tokens[:-1] for row in batch])
        numbers, places, targets = [], [], []
        for index, row in enumerate(batch):
            for number in row:
                window = windows[number]
                end = index * tokens.shape[1] + len(window.tokens) - 1
                numbers.append(number)
                places.append(np.arange(end - window.scored, end))
                targets.append(window.tokens[-window.scored :].astype(np.int64))
        greedy = any(windows[number].asks_greedy for number in numbers)
        by_token = _by_token(network, tokens, _joined(places), _joined(targets), greedy)
        for number, own in zip(numbers, by_token.split([len(each) for each in places], dim=1), strict=True):
            found[number] = Score(
                float(own[0].sum(dtype=torch.float64)), windows[number].asks_greedy and bool(own[1].all())
            )
        advance(by_token.shape[1])
    return found


def _batches(windows: Sequence[Window], batch_size: int | None, batch_tokens: int) -> Iterator[list[list[int]]]:
    """A row of a batch lists the windows that read the same tokens, as a question's one-letter answers do.

    The longest come first, so a lack of memory shows at once.
    """
    by_input: dict[bytes, list[int]] = {}
    for number, window in enumerate(windows):
        if window.scored:
            by_input.setdefault(hashlib.sha256(window.tokens[:-1].astype(np.int64).data).digest(), []).append(number)
    rows = sorted(by_input.values(), key=lambda row: -len(windows[row[0]].tokens))
    start = 0
    while start < len(rows):
        longest = len(windows[rows[start][0]].tokens) - 1
        count = batch_size or max(1, batch_tokens // longest)
        yield rows[start : start + count]
        start += count


def _joined(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))


def _by_token(network: Network, tokens: Tensor, places: Tensor, targets: Tensor, greedy: bool) -> Tensor:
    """FP32 `[2, targets]` on the host: the log-probability, and with `greedy`, 1 if the target is the likeliest.

    `places` says which of the flattened `tokens` each target follows.
    """
    require_known_ids(int(targets.min()), int(targets.max()), network.architecture.vocabulary)
    places, targets = places.to(network.device), targets.to(network.device)
    states, parts = network.states(tokens), []
    for start in range(0, len(places), network.chunk_tokens):
        chunk = slice(start, start + network.chunk_tokens)
        parts.append(_of_chunk(network, states[places[chunk]], targets[chunk], greedy))
    return torch.cat(parts, dim=1).cpu()


def _of_chunk(network: Network, states: Tensor, targets: Tensor, greedy: bool) -> Tensor:
    logits = network.logits(states)
    statistics = logits.new_empty((3, len(logits)), dtype=torch.float32)
    network.kernels.loss_statistics(logits, targets, statistics)
    maxima, sums, target_logits = statistics.unbind()
    likeliest = (logits.argmax(dim=1) == targets).float() if greedy else torch.zeros_like(sums)
    return torch.stack([(target_logits - maxima) - sums.log(), likeliest])
