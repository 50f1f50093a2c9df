"""Make sure that an id means the same token on every rank, and after a resume."""

from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.reading import crc32
from megafp8.errors import UserError
from megafp8.parallel.control import Control
from megafp8.tokenizer import carried
from megafp8.tokenizer.comparing import other_vocabulary
from megafp8.tokenizer.tokenizers import Tokenizer
from megafp8.training.changes import Change, Reach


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
    # A template changes only the data, and `as_trained` has kept the model's keys from changing any id.
    aside = dict.fromkeys(carried.NAMES, 0)
    if theirs is None or ours | aside == theirs | aside:
        return []
    stored = checkpoint.tokenizer()
    if stored and (example := other_vocabulary(tokenizer, stored[1])):
        raise UserError(
            f"The flags name another tokenizer than the one that {checkpoint.path} was trained with: {example}. Drop "
            "the tokenizer's flags to use the checkpoint's own copy, or give --finetune and a new --save to start "
            "from these weights."
        )
    return [Change("the tokenizer's files are not those in the checkpoint", Reach.OBJECTIVE)]


def _checksums(tokenizer: Tokenizer) -> dict[str, int]:
    return {name: crc32(data) for name, data in tokenizer.files().items()}
