"""Keep a run's ids when the flags name its tokenizer's files again.

The same tokenizer.json and settings can give other ids beside another model's config.json, or beside none.
"""

from megafp8.checkpoint import manifest
from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.reading import crc32
from megafp8.config import TokenizerConfig
from megafp8.tokenizer.carried import MODEL_KEYS
from megafp8.tokenizer.huggingface import MODEL, SETTINGS
from megafp8.tokenizer.tokenizers import Tokenizer, stored_tokenizer


def as_trained(checkpoint: Checkpoint | None, flags: TokenizerConfig, tokenizer: Tokenizer) -> Tokenizer:
    """The checkpoint's copy of `tokenizer`, if it has one, with the templates and generation settings of this one."""
    if not (checkpoint and (theirs := checkpoint.tokenizer_checksums)):
        return tokenizer
    files = tokenizer.files()
    ours = {name: crc32(data) for name, data in files.items()}
    is_copy = all(name in ours and ours[name] == theirs.get(name) for name in (MODEL, SETTINGS))
    if not is_copy or ours.get(MODEL_KEYS) == theirs.get(MODEL_KEYS):
        return tokenizer
    copy = stored_tokenizer(flags, checkpoint.path / manifest.TOKENIZER)
    files.pop(MODEL_KEYS, None)
    if MODEL_KEYS in theirs:
        files[MODEL_KEYS] = copy.files()[MODEL_KEYS]
    return copy.carrying(files)
