"""The tokenizer of a Megatron checkpoint: named by its arguments, with a copy of its files in the step's folder."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from megafp8.checkpoint.manifest import TOKENIZER
from megafp8.config import TokenizerConfig
from megafp8.config.data import TOKENIZER_TYPES
from megafp8.config.flags import changed_flags, flag_fields
from megafp8.formats.huggingface.export_tokenizer import tokenizer_files
from megafp8.formats.megatron.typed_args import flag_values
from megafp8.formats.settings import Settings
from megafp8.tokenizer import huggingface
from megafp8.tokenizer.tokenizers import Tokenizer, build_tokenizer, stored_tokenizer

_PATHS = ("tokenizer_model", "vocab_file", "merge_file")


def saved_tokenizer(args: Settings, step: Path) -> tuple[TokenizerConfig, Tokenizer] | None:
    """None unless its files are in the `step`, or still where they were."""
    if args.values.get("tokenizer_type") not in TOKENIZER_TYPES:
        return None
    fields = [field for field in flag_fields(TokenizerConfig) if field.name not in ("padded_vocab_size", *_PATHS)]
    values = flag_values(args, fields) | {key: args.values[key] for key in _PATHS if key in args.values}
    args.choice("tiktoken_pattern", "v1", "v2")
    copies = step / TOKENIZER
    for key in values.keys() & _PATHS:
        named = Path(str(values[key]))
        places = [copies / named.name, named]
        if (copies / huggingface.MODEL).exists():  # Such a tokenizer is a whole folder.
            places.insert(0, copies)
        values[key] = next((str(place) for place in places if os.path.exists(place)), None)
        if values[key] is None:
            return None
    config = TokenizerConfig(**values)
    tokenizer = build_tokenizer(config)
    if all(values.get(key) == str(copies / name) for name, key in tokenizer.sources):
        tokenizer = stored_tokenizer(config, copies)  # With the chat template that an export may have left there.
    return config, tokenizer


def exported_tokenizer(
    config: TokenizerConfig, tokenizer: Tokenizer, step: Path
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Megatron's flags for it, and the files that they expect in the `step`."""
    files = tokenizer.files()
    paths: dict[str, Any] = dict.fromkeys(_PATHS) | {
        key: str(step / TOKENIZER / name) for name, key in tokenizer.sources
    }
    if huggingface.MODEL in files:  # Megatron hands the folder to transformers.
        files |= tokenizer_files(tokenizer)
        paths |= {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(step / TOKENIZER)}
    config = dataclasses.replace(config, **paths, padded_vocab_size=None)
    flags = {"tokenizer_type": config.tokenizer_type} | changed_flags(config)
    if config.tokenizer_type == "TikTokenizer":
        flags["tiktoken_pattern"] = config.tiktoken_pattern  # Megatron has no default for it.
    return flags, files
