"""Load a Hugging Face tokenizer, from a folder or the Hub, with the `tokenizers` library alone."""

import json
import os
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from megafp8 import hub
from megafp8.errors import UserError

_ROLES = ("bos", "eos", "unk", "pad")


def gather(source: str) -> dict[str, bytes]:
    """Reduce a folder, its tokenizer.json or a Hub name to tokenizer.json and a complete tokenizer_config.json."""
    place, name = source, "tokenizer.json"
    if Path(source).is_file():
        place, name = str(Path(source).parent), Path(source).name
    model = _read(place, name)
    settings = _read_json(place, "tokenizer_config.json")
    if model is None:
        vocabulary = _read(place, "vocab.json")
        merges = _read(place, "merges.txt")
        # Other families ship the same two files, but split text by rules that only their code holds.
        gpt2 = settings.get("tokenizer_class", "GPT2").startswith("GPT2") and not settings.get("add_prefix_space")
        if vocabulary is None or merges is None or not gpt2:
            raise UserError(
                f"--tokenizer-model {source} has no tokenizer.json. Write one with transformers' save_pretrained, "
                "or name a tokenizer.model file with --tokenizer-type SentencePieceTokenizer."
            )
        model = byte_level_bpe(vocabulary, merges).to_str().encode()
    if "added_tokens_decoder" not in settings:  # Only older folders keep their special tokens apart.
        settings |= _read_json(place, "special_tokens_map.json")
    if not settings.get("eos_token"):  # GPT-2 and its kin name them only in the model's configuration.
        described = _read_json(place, "config.json")
        tokenizer = Tokenizer.from_buffer(model)
        for role in ("bos", "eos"):
            if isinstance(token := described.get(f"{role}_token_id"), int):
                settings[f"{role}_token"] = settings.get(f"{role}_token") or tokenizer.id_to_token(token)
    return {"tokenizer.json": model, "tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def _read(place: str, name: str) -> bytes | None:
    """A file of a folder or of a model on the Hub, or None if it has no such file."""
    if os.path.isdir(place):
        folder = Path(place)
    elif os.path.isabs(place) or place.startswith((".", "~")) or place.count("/") > 1:
        raise UserError(f"--tokenizer-model {place} does not exist. Name a folder, or a model on the Hub.")
    else:
        try:  # Every tokenizer needs the last two, and the client warns of a request that matches no file.
            folder = hub.fetch(place, optional=[name, "tokenizer.json", "tokenizer_config.json"])
        except UserError as error:
            raise UserError(f"--tokenizer-model {error}") from None
    return (folder / name).read_bytes() if (folder / name).is_file() else None


def _read_json(place: str, name: str) -> dict[str, Any]:
    return json.loads(_read(place, name) or "{}")


def load(files: dict[str, bytes]) -> tuple[Tokenizer, dict[str, int]]:
    """The tokenizer that `gather` described, and the ids of those of bos, eos, unk and pad that it has."""
    model = Tokenizer.from_buffer(files["tokenizer.json"])
    settings = json.loads(files["tokenizer_config.json"])
    model.no_truncation()  # A saved tokenizer remembers these two, and would cut or pad every document.
    model.no_padding()
    known = {token.content for token in model.get_added_tokens_decoder().values()}
    added = settings.get("added_tokens_decoder", {})
    for token_id in sorted(added, key=int):  # Each new token takes the next id, so the order matters.
        entry = added[token_id]
        if entry["content"] not in known:
            known.add(entry["content"])
            model.add_tokens([AddedToken(**entry)])
    named = {role: _content(settings[f"{role}_token"]) for role in _ROLES if settings.get(f"{role}_token")}
    extra = map(_content, settings.get("additional_special_tokens") or [])
    model.add_special_tokens([token for token in (*named.values(), *extra) if token not in known])
    if "eos" not in named:
        raise UserError(
            "The Hugging Face tokenizer has no token to end a document with. Set eos_token in its "
            "tokenizer_config.json."
        )
    ids = model.get_vocab()
    return model, {role: ids[token] for role, token in named.items()}


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def byte_level_bpe(vocabulary: bytes, merges: bytes) -> Tokenizer:
    """GPT-2's tokenizer, from the contents of vocab.json and merges.txt."""
    lines = [line.strip("\r") for line in merges.decode("utf-8-sig").split("\n")]
    pairs = []
    for line in lines:
        if line and not line.startswith("#version"):
            left, _, right = line.partition(" ")
            pairs.append((left, right))
    model = Tokenizer(models.BPE(json.loads(vocabulary), pairs))
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    return model
