"""What travels with a tokenizer besides its vocabulary: chat templates, and how its model generates.

They are further entries of `Tokenizer.files()`. So whatever stores those files also keeps these, and an export finds
them, however many runs and conversions lie between it and the source.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megafp8 import hub
from megafp8.console import warn_alone
from megafp8.errors import UserError
from megafp8.tokenizer.reading import Find, json_bytes, read_json, read_utf8

CHAT_TEMPLATE = "chat_template.jinja"  # It takes precedence over one in the settings.
NAMED_TEMPLATES = "named_chat_templates.json"  # Further ones, such as tool_use, by name.
GENERATION = "generation_config.json"
# Those of the model's config.json that speak of tokens. Its type bears on the ids, as `families` says.
MODEL_KEYS = "model_keys.json"
NAMES = (CHAT_TEMPLATE, NAMED_TEMPLATES, GENERATION, MODEL_KEYS)

NAMED_TEMPLATE_FILES = "additional_chat_templates/*.jinja"  # Where transformers saves them.
ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Models from before generation_config.json have these in config.json.
_OLDER_GENERATION_KEYS = """max_length max_new_tokens min_length min_new_tokens do_sample early_stopping num_beams
    temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size bad_words_ids
    forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens"""


def gather(find: Find, folder: Path) -> dict[str, bytes]:
    """Those of `NAMES` that a model's folder gives, or a folder of `Tokenizer.files()`, and always `MODEL_KEYS`."""
    return {MODEL_KEYS: json_bytes({})} | _templates(_or_absent(find), folder) | gather_generation(_or_absent(find))


def _or_absent(find: Find) -> Find:
    """A cache without these files still serves while the Hub is down."""

    def tolerant(name: str) -> Path | None:
        try:
            return find(name)
        except hub.NotGiven:
            warn_alone(f"The Hugging Face Hub did not give {name}. The model is taken to have none.")
            return None

    return tolerant


def _templates(find: Find, folder: Path) -> dict[str, bytes]:
    files = {}
    if template := read_utf8(find(CHAT_TEMPLATE)):
        files[CHAT_TEMPLATE] = template
    elif not read_json(find("tokenizer_config.json")).get("chat_template"):
        of_processor = _json_or_nothing(find("chat_template.json")).get("chat_template")
        if isinstance(of_processor, str):
            files[CHAT_TEMPLATE] = of_processor.encode()
    named = read_json(folder / NAMED_TEMPLATES) if (folder / NAMED_TEMPLATES).exists() else {}
    for path in sorted(folder.glob(NAMED_TEMPLATE_FILES)):
        if template := read_utf8(find(path.relative_to(folder).as_posix())):
            named[path.stem] = template.decode()
    if named:
        files[NAMED_TEMPLATES] = json_bytes(named)
    return files


def gather_generation(find: Find) -> dict[str, bytes]:
    """`GENERATION` and `MODEL_KEYS`, as far as the folder gives them."""
    path = find("config.json") or find(MODEL_KEYS)
    described = _with_sound_ids(path)
    keys = {key: described[key] for key in ("model_type", "tokenizer_class", *ID_KEYS) if key in described}
    own_file = find(GENERATION)
    generation = _with_sound_ids(own_file)
    if own_file and not own_file.stat().st_size:
        warn_alone(f"{own_file} is empty, so the model may lack some of its stop tokens. Fetch it again.")
    if not generation and described.get("eos_token_id") is not None:
        older = (*ID_KEYS, *_OLDER_GENERATION_KEYS.split())
        generation = {key: described[key] for key in older if described.get(key) is not None}
    return {name: json_bytes(content) for name, content in ((GENERATION, generation), (MODEL_KEYS, keys)) if content}


def _with_sound_ids(path: Path | None) -> dict[str, Any]:
    content = _json_or_nothing(path)
    for key in ID_KEYS:
        if any(type(token) is not int for token in id_list(content.get(key))):
            warn_alone(f"{path} sets {key} to {content.pop(key)!r}, which is passed over. Make it an id, or a list.")
    return content


def _json_or_nothing(path: Path | None) -> dict[str, Any]:
    """A tokenizer works without these files, so a bad one is no reason to stop a run."""
    try:
        return read_json(path)
    except UserError as error:
        warn_alone(f"{error} Until then it is passed over.")
        return {}


def parsed(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """One of the JSON files; empty if it is absent."""
    return json.loads(files.get(name, "{}"))


def id_list(value: Any) -> list[int]:
    """transformers takes one id, several or none."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def stop_ids(files: Mapping[str, bytes]) -> list[int]:
    """Where the model ends a text, by its generation settings."""
    return id_list(parsed(files, GENERATION).get("eos_token_id"))


def with_stops(files: Mapping[str, bytes], tokens: Iterable[int]) -> dict[str, bytes]:
    """`files`, whose generation settings stop at these and no others, if there are any such settings."""
    stops = list(dict.fromkeys(tokens))
    if GENERATION not in files or stops == stop_ids(files):
        return dict(files)
    return {**files, GENERATION: json_bytes(parsed(files, GENERATION) | {"eos_token_id": stops})}
