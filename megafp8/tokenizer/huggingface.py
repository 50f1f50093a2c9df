"""Load a Hugging Face tokenizer, from a folder or the Hub, with the `tokenizers` library alone."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from megafp8 import hub
from megafp8.errors import UserError
from megafp8.tokenizer.prefix_space import apply_prefix_space
from megafp8.tokenizer.reading import decoded, read_file

CHAT_TEMPLATE = "chat_template.jinja"  # It takes precedence over one in the settings.

_ROLES = ("bos", "eos", "unk", "pad")
_MODEL = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_provided: ContextVar[Mapping[str, dict[str, bytes]]] = ContextVar("provided")

Find = Callable[[str], Path | None]  # A tokenizer's file by its name, or None if it has no such file.


@contextlib.contextmanager
def provided(files_by_name: Mapping[str, dict[str, bytes]]) -> Iterator[None]:
    """In the block, `gather` gives these files for these names, and takes any other for a path."""
    token = _provided.set(files_by_name)
    try:
        yield
    finally:
        _provided.reset(token)


def is_on_hub(source: str) -> bool:
    """Whether it can only be a model's name. The oldest models, such as gpt2, also have one without an owner."""
    is_path = os.path.exists(source) or os.path.isabs(source) or source.startswith((".", "~")) or source.count("/") > 1
    return not is_path


def gather(source: str) -> dict[str, bytes]:
    """Reduce a folder, its tokenizer.json or a Hub name to tokenizer.json and a complete tokenizer_config.json.

    A chat template that has a file of its own comes too.
    """
    fetched = _provided.get(None)
    if fetched and source in fetched:
        return dict(fetched[source])
    if fetched is None and is_on_hub(source):
        try:
            return _gather(source, hub.Snapshot.latest(source, [_MODEL, _SETTINGS]).find, _MODEL)
        except hub.NotGiven as error:
            raise UserError(f"--tokenizer-model {error}") from None
    path = Path(os.path.expanduser(source))
    if not path.exists():
        raise UserError(f"--tokenizer-model {source} does not exist. Name a folder, or a model on the Hub.")
    if path.is_dir():
        return _gather(source, _in_folder(path), _MODEL)
    return _gather(source, _in_folder(path.parent), path.name)


def _in_folder(folder: Path) -> Find:
    """A link to nowhere, as a badly copied cache has, is a file that cannot be read and not one that is absent."""
    return lambda name: folder / name if os.path.lexists(folder / name) else None


def _gather(source: str, find: Find, model_name: str) -> dict[str, bytes]:
    model = _read(find(model_name))
    settings = _read_json(find(_SETTINGS))
    if model is None:
        vocabulary = _read(find("vocab.json"))
        merges = _read(find("merges.txt"))
        # Other families ship the same two files, but split text by rules that only their code holds.
        gpt2 = (settings.get("tokenizer_class") or "GPT2").startswith("GPT2")
        if vocabulary is None or merges is None or not gpt2:
            raise UserError(
                f"--tokenizer-model {source} has no tokenizer.json. Write one with transformers' save_pretrained, "
                "or name a tokenizer.model file with --tokenizer-type SentencePieceTokenizer."
            )
        model = byte_level_bpe(vocabulary, merges).to_str().encode()
    if "added_tokens_decoder" not in settings:  # Only older folders keep their special tokens apart.
        settings |= _read_json(find("special_tokens_map.json"))
        if added := _added_tokens(find("added_tokens.json"), model, settings):
            settings["added_tokens_decoder"] = added
    if not settings.get("eos_token"):  # GPT-2 and its kin name them only in the model's configuration.
        described = _read_json(find("config.json"))
        tokenizer = Tokenizer.from_buffer(model)
        for role in ("bos", "eos"):
            if isinstance(token := described.get(f"{role}_token_id"), int):
                settings[f"{role}_token"] = settings.get(f"{role}_token") or tokenizer.id_to_token(token)
    files = {_MODEL: model, _SETTINGS: json.dumps(settings, indent=2).encode()}
    if template := _read(find_template(find)):
        files[CHAT_TEMPLATE] = template
    return files


def find_template(find: Find) -> Path | None:
    """It changes no id, so a cache without it still serves while the Hub is down."""
    try:
        return find(CHAT_TEMPLATE)
    except hub.NotGiven:
        return None


def _added_tokens(path: Path | None, model: bytes, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of an older folder's added_tokens.json that the model lacks, in the form of `added_tokens_decoder`."""
    if path is None:
        return {}
    known = {token.content for token in Tokenizer.from_buffer(model).get_added_tokens_decoder().values()}
    special = _special_tokens(settings)
    return {
        str(token_id): {"content": token, "special": token in special, "normalized": token not in special}
        for token, token_id in _read_json(path).items()
        if token not in known
    }


def _read(path: Path | None) -> bytes | None:
    """In UTF-8."""
    return decoded(read_file(path)).encode() if path else None


def _read_json(path: Path | None) -> dict[str, Any]:
    try:
        content = json.loads(_read(path) or "{}")
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair it, or fetch it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no JSON object. Repair it, or fetch it again.")
    return content


def load(files: dict[str, bytes]) -> tuple[Tokenizer, dict[str, int]]:
    """The tokenizer that `gather` described, and the ids of those of bos, eos, unk and pad that it has."""
    model = Tokenizer.from_buffer(files["tokenizer.json"])
    settings = json.loads(files["tokenizer_config.json"])
    model.no_truncation()  # A saved tokenizer remembers these two, and would cut or pad every document.
    model.no_padding()
    apply_prefix_space(model, settings)
    model.encode_special_tokens = bool(settings.get("split_special_tokens"))
    known = {token.content for token in model.get_added_tokens_decoder().values()}
    added = settings.get("added_tokens_decoder", {})
    for token_id in sorted(added, key=int):  # Each new token takes the next id, so the order matters.
        entry = added[token_id]
        if entry["content"] not in known:
            known.add(entry["content"])
            model.add_tokens([AddedToken(**entry)])
    named = {role: _content(settings[f"{role}_token"]) for role in _ROLES if settings.get(f"{role}_token")}
    model.add_special_tokens([token for token in _special_tokens(settings) if token not in known])
    if "eos" not in named:
        raise UserError(
            "The Hugging Face tokenizer has no token to end a document with. Set eos_token in its "
            "tokenizer_config.json."
        )
    ids = model.get_vocab()
    return model, {role: ids[token] for role, token in named.items()}


def _special_tokens(settings: dict[str, Any]) -> list[str]:
    """All that the settings name, in the order in which transformers gives new ones their ids."""
    named = [settings.get(f"{role}_token") for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    extra = settings.get("extra_special_tokens") or []  # Its name in transformers 5, where it may also be a map.
    extra = list(extra.values() if isinstance(extra, dict) else extra)
    return [_content(token) for token in (*named, *extra, *(settings.get("additional_special_tokens") or [])) if token]


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def byte_level_bpe(vocabulary: bytes, merges: bytes) -> Tokenizer:
    """GPT-2's tokenizer, from the contents of vocab.json and merges.txt."""
    lines = [line.strip("\r") for line in decoded(merges).split("\n")]
    pairs = []
    for line in lines:
        if line and not line.startswith("#version"):
            left, _, right = line.partition(" ")
            pairs.append((left, right))
    model = Tokenizer(models.BPE(json.loads(vocabulary), pairs))
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    return model
