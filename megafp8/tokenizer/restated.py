"""Restate any of our tokenizers in Hugging Face's `tokenizers` library."""

import json
from typing import Any

import tokenizers

from megafp8.tokenizer import conversions, huggingface
from megafp8.tokenizer.tokenizers import Tokenizer


def restated(tokenizer: Tokenizer) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """A new model, and its tokenizer_config.json. NullTokenizer has no text, and cannot be restated."""
    files = tokenizer.files()
    settings = {}
    if huggingface.MODEL in files:
        model, _ = huggingface.load(files)
        settings = json.loads(files[huggingface.SETTINGS])
    elif "merges.txt" in files:
        model = conversions.byte_level_bpe(files["vocab.json"], files["merges.txt"])
    elif "tokenizer.model" in files:
        model = conversions.from_sentencepiece(files["tokenizer.model"])
    else:
        model = _from_tiktoken(tokenizer._model)  # type: ignore[attr-defined]
    for role, token in {"bos": tokenizer.bos, "eos": tokenizer.eos, "unk": tokenizer.unk, "pad": tokenizer.pad}.items():
        if token is not None and not settings.get(f"{role}_token"):
            settings[f"{role}_token"] = model.id_to_token(token)
            model.add_special_tokens([settings[f"{role}_token"]])
    return model, settings


def _from_tiktoken(encoding: Any) -> tokenizers.Tokenizer:
    ranks = {token: encoding.encode_single_token(token) for token in encoding.token_byte_values()}
    special = {token: encoding.encode_single_token(token) for token in encoding.special_tokens_set}
    return conversions.from_ranks(ranks, special, encoding._pat_str)
