"""Write a model's special ids and how it generates, so that transformers reads them as it did the source's."""

import contextlib
from typing import Any

from megafp8.checkpoint.generation import generation_files
from megafp8.checkpoint.interface import Checkpoint
from megafp8.errors import UserError
from megafp8.tokenizer import carried
from megafp8.tokenizer.chat import ChatTemplate
from megafp8.tokenizer.reading import json_bytes
from megafp8.tokenizer.templates import own_template
from megafp8.tokenizer.tokenizers import Tokenizer


def token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """For config.json. Left out, they would take a family's defaults, which belong to another vocabulary."""
    ids = {"bos_token_id": tokenizer.bos if tokenizer else None, "eos_token_id": tokenizer.eos if tokenizer else None}
    files = tokenizer.files() if tokenizer else generation_files(checkpoint)
    model_keys = carried.parsed(files, carried.MODEL_KEYS)
    return ids | {key: model_keys[key] for key in carried.ID_KEYS if key in model_keys}


def generation_config(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> bytes:
    """The source's. A model that had none, or that was fine-tuned, also stops where its template ends a turn."""
    files = tokenizer.files() if tokenizer else generation_files(checkpoint)
    if carried.GENERATION in files and not (checkpoint.flags or {}).get("sft"):
        return files[carried.GENERATION]
    files.setdefault(carried.GENERATION, json_bytes(token_ids(checkpoint, tokenizer)))
    if tokenizer and own_template(tokenizer):
        with contextlib.suppress(UserError):  # A template that we cannot render is still exported.
            files = tokenizer.carrying(files).stopping_at(ChatTemplate.of(tokenizer).stop_ids).files()
    return files[carried.GENERATION]
