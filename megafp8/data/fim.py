"""Rewrite a sample's documents for fill-in-the-middle (Bavarian et al. 2022), after the sample has been cut.

A chosen document's text is cut at two uniform character positions, and its three parts are tokenized apart. With P, S
and M for the marking tokens, they are joined as `P prefix S suffix M middle`, or as `P S suffix M prefix middle`.
Each sample has a generator of its own, so what it becomes depends on neither who reads it nor what was read before.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from megafp8.config import Config
from megafp8.data.lists import SPLITS
from megafp8.errors import UserError
from megafp8.tokenizer.tokenizers import Tokenizer

Draws = np.random.RandomState  # numpy keeps this generator's numbers the same in all its releases.


class FillInTheMiddle:
    """For one split."""

    def __init__(self, config: Config, tokenizer: Tokenizer, split: str) -> None:
        self._config = fim = config.fim
        self._tokenizer = tokenizer
        self._key = [config.random.seed, SPLITS.index(split)]
        if not tokenizer.files():
            raise UserError("--fim-data cuts text, and NullTokenizer has none. Name the tokenizer that made the data.")
        self._prefix = self._token("--fim-prefix-token", fim.fim_prefix_token)
        self._middle = self._token("--fim-middle-token", fim.fim_middle_token)
        self._suffix = self._token("--fim-suffix-token", fim.fim_suffix_token)
        self._pad = self._token("--fim-pad-token", fim.fim_pad_token)
        self._file_separators = (
            [self._token("--fim-split-sample", fim.fim_split_sample)] if fim.fim_split_sample else []
        )
        self._document_ends = [tokenizer.eod]
        if "fim_eod_token" in config.given or tokenizer.token_id(fim.fim_eod_token) is not None:
            self._document_ends.append(self._token("--fim-eod-token", fim.fim_eod_token))

    def rewritten(self, pieces: Sequence[np.ndarray], position: int) -> list[np.ndarray]:
        """Each of the pieces of the sample at `position` by itself, cut or filled up to as many tokens in all."""
        draws = Draws([*self._key, *divmod(position, 2**32)])  # A seed's parts have 32 bits.
        room, kept = sum(map(len, pieces)), []
        for piece in pieces:
            if room:
                tokens = _between(piece.astype(np.int64), self._document_ends, lambda part: self._document(part, draws))
                kept.append(tokens[:room])
                room -= len(kept[-1])
        kept[-1] = np.concatenate([kept[-1], np.full(room, self._pad)])
        return kept

    def _document(self, tokens: np.ndarray, draws: Draws) -> np.ndarray:
        if not draws.binomial(1, self._config.fim_rate):
            return tokens
        if not np.isin(tokens, self._file_separators).any():
            return self._reordered(tokens, draws)
        rate = self._config.fim_fragment_rate
        assert rate is not None
        return _between(
            tokens,
            self._file_separators,
            lambda file: self._reordered(file, draws) if draws.binomial(1, rate) else file,
        )

    def _reordered(self, tokens: np.ndarray, draws: Draws) -> np.ndarray:
        """A leading BOS stays in front."""
        config, tokenizer = self._config, self._tokenizer
        if not 0 <= tokens.min() <= tokens.max() < tokenizer.vocab_size:
            return tokens  # Such ids have no text. Left in place, they are trained or refused as without this flag.
        start = 1 if tokens[0] == tokenizer.bos else 0
        text = tokenizer.decode(tokens[start:].tolist())
        if not text or (config.fim_no_prefix and text.startswith(config.fim_no_prefix)):
            return tokens
        low, high = sorted(draws.randint(len(text) + 1, size=2).tolist())
        prefix, middle, suffix = tokenizer.encode_parts([text[:low], text[low:high], text[high:]])
        if draws.binomial(1, config.fim_spm_rate):
            ids = [self._prefix, self._suffix, *suffix, self._middle, *prefix, *middle]
        else:
            ids = [self._prefix, *prefix, self._suffix, *suffix, self._middle, *middle]
        return np.concatenate([tokens[:start], ids])

    def _token(self, flag: str, name: str) -> int:
        found = self._tokenizer.token_id(name)
        if found is None:
            raise UserError(
                f"{flag} is {name}, which is no single token of the tokenizer. Name one that is, such as a "
                "reserved one, or add it to the tokenizer."
            )
        return found


def _between(tokens: np.ndarray, separators: Collection[int], change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """`tokens` with each stretch between separators changed, unless it is empty."""
    parts, start = [], 0
    for end in [*np.flatnonzero(np.isin(tokens, list(separators))).tolist(), len(tokens)]:
        if start < end:
            parts.append(change(tokens[start:end]))
        parts.append(tokens[end : end + 1])
        start = end + 1
    return np.concatenate(parts)
