"""How a command that scores a checkpoint begins: join the ranks, open it, and choose its tokenizer and its length."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from megafp8.checkpoint.interface import Checkpoint
from megafp8.config import ParallelConfig, TokenizerConfig
from megafp8.console import remark_notes, warn
from megafp8.errors import UserError
from megafp8.formats.detect import chosen_tokenizer, open_checkpoint
from megafp8.inference.flags import DEFAULT_SEQ_LENGTH
from megafp8.parallel.control import Control
from megafp8.parallel.launch import connected
from megafp8.tokenizer.tokenizers import Tokenizer

# Each rank has the whole model, so only small messages travel. The others wait while rank 0 downloads a task's data.
_CONNECTION = ParallelConfig(distributed_backend="gloo", distributed_timeout_minutes=24 * 60)


class Opened(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Tokenizer | None
    control: Control


@contextmanager
def opened(
    source: str, step: int | None, device: torch.device, tokenizer: TokenizerConfig, given: Collection[str]
) -> Iterator[Opened]:
    """On all ranks together. `given` has the fields whose flags were given."""
    with connected(_CONNECTION, device) as control:
        with control.agreed():
            checkpoint = open_checkpoint(source, step)
            chosen = chosen_tokenizer(tokenizer, given, checkpoint)
        if control.rank == 0:
            remark_notes(checkpoint.notes)
        yield Opened(checkpoint, chosen[1] if chosen else None, control)


def usual_length(checkpoint: Checkpoint) -> int:
    """That of its training, if it says."""
    trained = (checkpoint.flags or {}).get("seq_length")
    return min(checkpoint.model.max_position_embeddings, trained or DEFAULT_SEQ_LENGTH)


def checked_length(asked: int, checkpoint: Checkpoint, control: Control) -> int:
    if asked > (positions := checkpoint.model.max_position_embeddings):
        cause = f"--seq-length {asked} is more than the model's {positions:,} positions"
        if checkpoint.model.position_embedding_type == "learned_absolute":
            raise UserError(f"{cause}. Lower it.")
        warn(control, f"{cause}, so it will meet distances that it was not trained on.")
    return asked
