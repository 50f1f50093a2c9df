"""Make sure that an id means the same token on every rank, and after a resume."""

from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.reading import crc32
from megafp8.errors import UserError
from megafp8.parallel.grid import Control
from megafp8.tokenizer.huggingface import CHAT_TEMPLATE
from megafp8.tokenizer.tokenizers import Tokenizer
from megafp8.training.changes import Change, Reach

PROBED_IDS = 2000
# Labs rename reserved tokens, of which a vocabulary has under 1%. A retrained one agrees on little but its bytes.
MOST_RENAMED = 0.05


def require_same_on_all_ranks(tokenizer: Tokenizer, control: Control) -> None:
    """All ranks call this together."""
    first = control.from_first(_checksums(tokenizer))
    with control.agreed():
        if _checksums(tokenizer) != first:
            raise UserError(
                f"The tokenizer's files are not the same on rank {control.rank} as on rank 0. "
                "Give every node the same copy, or use storage that they share."
            )


def tokenizer_change(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[Change]:
    """Other files are a change to list, if they hold much the same vocabulary. Another vocabulary is refused."""
    ours, theirs = _checksums(tokenizer), checkpoint.tokenizer_checksums
    if theirs is None or ours | {CHAT_TEMPLATE: 0} == theirs | {CHAT_TEMPLATE: 0}:  # A template changes only data.
        return []
    stored = checkpoint.tokenizer()
    if stored and ours and theirs:  # NullTokenizer has no files, and gives its ids no meaning.
        size = min(tokenizer.vocab_size, stored[1].vocab_size)
        ids = range(0, size, max(1, size // PROBED_IDS))
        renamed = [each for each in ids if _text(tokenizer, each) != _text(stored[1], each)]
        if len(renamed) > MOST_RENAMED * len(ids):
            example = renamed[len(renamed) // 2]
            raise UserError(
                f"The flags name another tokenizer than the one that {checkpoint.path} was trained with: id {example} "
                f"is {_text(tokenizer, example)!r}, and was {_text(stored[1], example)!r}. Drop the tokenizer's flags "
                "to use the checkpoint's own copy, or give --finetune and a new --save to start from these weights."
            )
    return [Change("the tokenizer's files are not those in the checkpoint", Reach.OBJECTIVE)]


def _checksums(tokenizer: Tokenizer) -> dict[str, int]:
    return {name: crc32(data) for name, data in tokenizer.files().items()}


def _text(tokenizer: Tokenizer, token: int) -> str:
    """Libraries differ on the space before a lone token."""
    return tokenizer.decode([token]).strip()
