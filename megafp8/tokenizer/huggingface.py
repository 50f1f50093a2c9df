"""Load a Hugging Face tokenizer, from a folder or the Hub, with the `tokenizers` library alone."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from megafp8 import hub
from megafp8.errors import UserError
from megafp8.tokenizer import carried, families
from megafp8.tokenizer.conversions import byte_level_bpe, frame_texts, from_sentencepiece_folder, is_list_of_ranks
from megafp8.tokenizer.reading import Find, in_folder, json_bytes, read_file, read_json, read_utf8

MODEL = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
VOCABULARIES = (MODEL, "vocab.json", "tokenizer.model")  # A folder has a tokenizer if it has any of these.

_ROLES = ("bos", "eos", "unk", "pad")
_provided: ContextVar[Mapping[str, dict[str, bytes]]] = ContextVar("provided")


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
    """Reduce a folder, its vocabulary's file or a Hub name to tokenizer.json and a complete tokenizer_config.json.

    What is `carried` comes too.
    """
    fetched = _provided.get(None)
    if fetched and source in fetched:
        return dict(fetched[source])
    if fetched is None and is_on_hub(source):
        try:
            snapshot = hub.Snapshot.latest(source, [MODEL, SETTINGS, carried.NAMED_TEMPLATE_FILES])
            return _gather(source, snapshot.find, next(filter(None, map(snapshot.find, VOCABULARIES)), None))
        except hub.NotGiven as error:
            raise UserError(f"--tokenizer-model {error}") from None
    path = Path(os.path.expanduser(source))
    if not path.exists():
        raise UserError(f"--tokenizer-model {source} does not exist. Name a folder, or a model on the Hub.")
    if path.is_dir():
        return _gather(source, in_folder(path), vocabulary_in(path))
    return _gather(source, in_folder(path.parent), path)


def vocabulary_in(folder: Path) -> Path | None:
    return next(filter(None, map(in_folder(folder), VOCABULARIES)), None)


def _gather(source: str, find: Find, vocabulary: Path | None) -> dict[str, bytes]:
    if vocabulary is None:
        raise UserError(f"--tokenizer-model {source} has none of {', '.join(VOCABULARIES)}. Check the path or name.")
    settings = read_json(find(SETTINGS))
    files = carried.gather(find, vocabulary.parent)
    model_keys = carried.parsed(files, carried.MODEL_KEYS)
    family = families.family_of(settings, model_keys)
    if vocabulary.name == "vocab.json" and family == families.GENERIC:  # That class has no rules of its own.
        family = families.family_of(settings, {"model_type": "gpt2"})
        files[carried.MODEL_KEYS] = json_bytes(model_keys | {"tokenizer_class": family})
    is_older = "added_tokens_decoder" not in settings  # Only older folders keep their special tokens apart.
    if is_older:
        settings |= read_json(find("special_tokens_map.json"))
    added = read_json(find("added_tokens.json")) if is_older else {}
    if vocabulary.suffix == ".model":
        if added:
            settings["added_tokens_decoder"] = _described(added, settings)
        model = from_sentencepiece(read_file(vocabulary), settings, family)
    else:
        model = read_utf8(vocabulary) or b""
        if vocabulary.name == "vocab.json":
            model = _from_merges(source, model, read_utf8(find("merges.txt")), settings, family)
        if added and (unknown := _not_added(added, model)):
            settings["added_tokens_decoder"] = _described(unknown, settings)
    if not settings.get("eos_token"):
        _name_both_ends(Tokenizer.from_buffer(model), settings, family, model_keys)
    if vocabulary.name == "vocab.json":
        model = _framed(Tokenizer.from_buffer(model), settings)
    return {MODEL: model, SETTINGS: json_bytes(settings)} | files


def from_sentencepiece(data: bytes, settings: dict[str, Any], family: str) -> bytes:
    """A tokenizer.json that holds the family's rules, and `settings` are changed to say so."""
    if is_list_of_ranks(data):
        raise ValueError("its tokenizer.model is a list of ranks, which is read as --tokenizer-type Llama3Tokenizer")
    model = from_sentencepiece_folder(data, settings, family)
    settings["tokenizer_class"] = families.GENERIC
    return _framed(model, settings)


def _from_merges(source: str, vocabulary: bytes, merges: bytes | None, settings: dict[str, Any], family: str) -> bytes:
    if merges is None:
        raise UserError(f"--tokenizer-model {source} has a vocab.json, but no merges.txt. Fetch it again.")
    if family not in families.BYTE_LEVEL:  # Other families split text by rules that only their code holds.
        raise UserError(
            f"--tokenizer-model {source} has no tokenizer.json, and its class is none of "
            f"{', '.join(families.BYTE_LEVEL)}. Write one with transformers' save_pretrained."
        )
    model = byte_level_bpe(vocabulary, merges)
    families.apply_byte_level_rules(model, family)
    return model.to_str().encode()


def _framed(model: Tokenizer, settings: dict[str, Any]) -> bytes:
    """Without a tokenizer.json, the settings say whether a text gets a BOS and an EOS."""
    first, last = (settings.get(f"add_{role}_token") and settings.get(f"{role}_token") for role in ("bos", "eos"))
    if first or last:
        _add_tokens(model, settings)
        frame_texts(model, first and _content(first), last and _content(last))
    return model.to_str().encode()


def _name_both_ends(model: Tokenizer, settings: dict[str, Any], family: str, model_keys: dict[str, Any]) -> None:
    """GPT-2 and its kin leave them to their class, or name them only in the model's configuration."""
    defaults = families.DEFAULT_TOKENS.get(family, {})
    has_defaults = "eos" in defaults and model.token_to_id(defaults["eos"]) is not None
    for role in ("bos", "eos"):
        ids = carried.id_list(model_keys.get(f"{role}_token_id"))
        if settings.get(f"{role}_token"):
            continue
        if has_defaults:
            settings[f"{role}_token"] = defaults.get(role)
        elif ids and ids[0] >= 0:
            settings[f"{role}_token"] = model.id_to_token(ids[0])


def _not_added(added: dict[str, int], model: bytes) -> dict[str, int]:
    known = {token.content for token in Tokenizer.from_buffer(model).get_added_tokens_decoder().values()}
    return {token: token_id for token, token_id in added.items() if token not in known}


def _described(added: dict[str, int], settings: dict[str, Any]) -> dict[str, Any]:
    """The tokens of an older folder's added_tokens.json, in the form of `added_tokens_decoder`."""
    special = _special_tokens(settings)
    return {
        str(token_id): {"content": token, "special": token in special, "normalized": token not in special}
        for token, token_id in added.items()
    }


def family_of(files: Mapping[str, bytes]) -> str:
    """The class under which transformers read the source of these files; the generic one if they do not tell."""
    if carried.MODEL_KEYS not in files:
        return families.GENERIC
    return families.family_of(carried.parsed(files, SETTINGS), carried.parsed(files, carried.MODEL_KEYS))


def load(files: dict[str, bytes]) -> tuple[Tokenizer, dict[str, int]]:
    """The tokenizer that `gather` described, and the ids of those of bos, eos, unk and pad that it has.

    An older checkpoint's copy has no `MODEL_KEYS`, and must give the ids that its model was trained on. There the
    settings only add tokens, and mend a prefix space on which the two files disagree.
    """
    model = Tokenizer.from_buffer(files[MODEL])
    settings = json.loads(files[SETTINGS])
    model.no_truncation()  # A saved tokenizer remembers these two, and would cut or pad every document.
    model.no_padding()
    if carried.MODEL_KEYS in files:
        families.apply_prefix_space(model, settings, family_of(files))
    else:
        families.mend_prefix_space(model, settings)
        known = {token.content for token in model.get_added_tokens_decoder().values()}
        added = settings.get("added_tokens_decoder", {})
        settings["added_tokens_decoder"] = {key: entry for key, entry in added.items() if entry["content"] not in known}
    model.encode_special_tokens = bool(settings.get("split_special_tokens"))
    _add_tokens(model, settings)
    named = {role: _content(settings[f"{role}_token"]) for role in _ROLES if settings.get(f"{role}_token")}
    ids = model.get_vocab()
    return model, {role: ids[token] for role, token in named.items()}


def _add_tokens(model: Tokenizer, settings: dict[str, Any]) -> None:
    """Those that only the settings name. They also have the last word on how a token takes the spaces around it."""
    known = {token.content: token for token in model.get_added_tokens_decoder().values()}
    added = settings.get("added_tokens_decoder", {})
    for token_id in sorted(added, key=int):  # Each new token takes the next id, so the order matters.
        token = AddedToken(**added[token_id])
        if known.get(token.content) != token:
            known[token.content] = token
            model.add_tokens([token])
    model.add_special_tokens([token for token in _special_tokens(settings) if token not in known])


def _special_tokens(settings: dict[str, Any]) -> list[str]:
    """All that the settings name, in the order in which transformers gives new ones their ids."""
    named = [settings.get(f"{role}_token") for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    extra = settings.get("extra_special_tokens") or []  # Its name in transformers 5, where it may also be a map.
    extra = list(extra.values() if isinstance(extra, dict) else extra)
    return [_content(token) for token in (*named, *extra, *(settings.get("additional_special_tokens") or [])) if token]


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token
