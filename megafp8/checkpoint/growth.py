"""Give a checkpoint's vocabulary more rows, for a tokenizer that has gained tokens.

A new row of the embedding, or of the output matrix, starts as the mean of that matrix's stored rows. A new token's
logit is then the mean of the old logits, so its probability is at most one over the old vocabulary's size, and the
model goes on predicting what it did. A random row could take most of the probability: trained logits are mostly
negative. The optimizer's state for a new row is zero, as it is for a token that the data never held.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.lazy import row_chunks
from megafp8.errors import UserError
from megafp8.model.parameter import BoxReader
from megafp8.parallel import Box
from megafp8.tokenizer.comparing import other_vocabulary
from megafp8.tokenizer.tokenizers import Tokenizer

GROWING = ("embedding.weight", "output.weight")


def rows_for(checkpoint: Checkpoint, tokenizer: Tokenizer, asked: int | None) -> int:
    """The size of a run's vocabulary, where `asked` is --padded-vocab-size. It never shrinks."""
    stored = checkpoint.model.vocabulary
    if asked and asked < stored:
        raise UserError(f"--padded-vocab-size is {asked}, but the checkpoint has {stored} rows. Drop the flag.")
    if asked or tokenizer.vocab_size <= stored:
        return asked or stored
    # Unasked, it grows only for a tokenizer that is seen to extend its own. Any other may be a mistake.
    own = checkpoint.tokenizer()
    example = other_vocabulary(tokenizer, own[1]) if own else None
    if own and own[1].files() and tokenizer.files() and not example:
        return tokenizer.vocab_size
    raise UserError(
        f"The tokenizer has {tokenizer.vocab_size} tokens, but the checkpoint has only {stored}"
        f"{f', of another vocabulary: {example}' if example else ''}. Use its own tokenizer, or give "
        f"--padded-vocab-size {tokenizer.vocab_size} to add rows."
    )


def require_rows_for(checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    """For the commands that add none."""
    if tokenizer.vocab_size > checkpoint.model.vocabulary:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but the checkpoint has only "
            f"{checkpoint.model.vocabulary}. Use its own tokenizer."
        )


def growth_notes(checkpoint: Checkpoint, rows: int) -> list[str]:
    stored = checkpoint.model.vocabulary
    if rows == stored:
        return []
    return [f"the vocabulary grows from {stored:,} to {rows:,} rows; the new ones start as the mean of the old"]


def with_mean_rows(read: BoxReader, checkpoint: Checkpoint) -> BoxReader:
    """For weights. Only a rank that holds new rows reads a whole matrix for its mean."""

    @functools.cache
    def mean(name: str) -> Tensor:
        shape = checkpoint.model.vocabulary, checkpoint.model.hidden_size
        # NumPy adds the rows in order, so every rank gets the same bits, however many threads it has.
        total = sum(read(name, box).float().numpy().sum(axis=0, dtype=np.float64) for box in row_chunks(shape))
        return torch.tensor(total / shape[0], dtype=torch.float32)

    return _continued(read, checkpoint.model.vocabulary, mean)


def with_zero_rows(read: BoxReader, checkpoint: Checkpoint) -> BoxReader:
    """For the optimizer's state."""
    return _continued(read, checkpoint.model.vocabulary, lambda _: torch.zeros(checkpoint.model.hidden_size))


def _continued(read: BoxReader, stored_rows: int, new_row: Callable[[str], Tensor]) -> BoxReader:
    def read_past(name: str, box: Box) -> Tensor:
        if name not in GROWING or box.stop[0] <= stored_rows:
            return read(name, box)
        values = new_row(name)[box.slices()[1]].repeat(box.size[0], 1)
        if (old := stored_rows - box.start[0]) > 0:
            values[:old] = read(name, Box(box.start, (old, box.size[1])))
        return values

    return read_past
