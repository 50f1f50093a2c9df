"""Keep a model's generation settings when the flags name its tokenizer, or when it has none."""

import contextlib

from megafp8.checkpoint import manifest
from megafp8.checkpoint.interface import Checkpoint
from megafp8.errors import UserError
from megafp8.tokenizer import carried
from megafp8.tokenizer.comparing import other_vocabulary
from megafp8.tokenizer.reading import in_folder, json_bytes
from megafp8.tokenizer.tokenizers import Tokenizer


def generation_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """They lie with its copy of the tokenizer, or else beside its weights."""
    folder = checkpoint.path / manifest.TOKENIZER
    return carried.gather_generation(in_folder(folder if folder.is_dir() else checkpoint.path))


def with_generation_of(checkpoint: Checkpoint | None, tokenizer: Tokenizer) -> Tokenizer:
    """The checkpoint's settings replace any that came with the tokenizer, unless their ids are another vocabulary's."""
    files = tokenizer.files()
    theirs = generation_files(checkpoint) if checkpoint and files else {}
    if not checkpoint or theirs.get(carried.GENERATION) in (None, files.get(carried.GENERATION)):
        return tokenizer
    files[carried.GENERATION] = theirs[carried.GENERATION]
    if tokenizer.eos not in carried.stop_ids(theirs):
        own = _own_tokenizer(checkpoint)
        if own is None or other_vocabulary(tokenizer, own):
            return tokenizer
        if own.eos != tokenizer.eos:
            return tokenizer.carrying(
                carried.with_stops(files, carried.stop_ids(files) + carried.id_list(tokenizer.eos))
            )
    ids = {key: value for key, value in carried.parsed(theirs, carried.MODEL_KEYS).items() if key in carried.ID_KEYS}
    return tokenizer.carrying(files | {carried.MODEL_KEYS: json_bytes(carried.parsed(files, carried.MODEL_KEYS) | ids)})


def _own_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    with contextlib.suppress(UserError):  # The flags may name another because this one cannot be read.
        if own := checkpoint.tokenizer():
            return own[1]
    return None
