"""Write a tokenizer so that Hugging Face's libraries read it as they did the source."""

import copy
from typing import Any

import tokenizers

from megafp8.console import warn_alone
from megafp8.errors import UserError
from megafp8.tokenizer import carried, families, huggingface
from megafp8.tokenizer.reading import json_bytes
from megafp8.tokenizer.restated import restated
from megafp8.tokenizer.templates import own_templates
from megafp8.tokenizer.tokenizers import Tokenizer

_PROBE = "The 2 quick foxes jumped,\n  didn't they?\tNaïve café: 1024 → 東京 (x_y = 3.5)."


def tokenizer_files(tokenizer: Tokenizer, model_type: str | None = None) -> dict[str, bytes]:
    """Files that give the same ids as `tokenizer`. NullTokenizer has no text, and so no files."""
    if not tokenizer.files():
        return {}
    model, settings = restated(tokenizer)
    if tokenizer.encode(_PROBE) != model.encode(_PROBE).ids:
        model.post_processor = None  # The run left out the template's tokens.
        settings |= {"add_bos_token": False, "add_eos_token": False}
    if tokenizer.encode(_PROBE) != model.encode(_PROBE).ids:
        raise UserError(
            "This tokenizer has no exact tokenizer.json. Give --no-tokenizer, or name a Hugging Face one with "
            "--tokenizer-type HuggingFaceTokenizer --tokenizer-model FOLDER."
        )
    _name_class(tokenizer, model, settings)
    settings.setdefault("clean_up_tokenization_spaces", False)
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    exported = {huggingface.MODEL: model.to_str().encode()}
    templates = own_templates(tokenizer)
    if list(templates) == ["default"]:
        exported[carried.CHAT_TEMPLATE] = templates["default"].encode()
        settings["chat_template"] = templates["default"]  # Where older programs look for it.
    elif templates:  # A file for one of them would hide the others.
        settings["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    _warn_if_rebuilt(model, settings, families.family_of(settings, {"model_type": model_type}))
    return exported | {huggingface.SETTINGS: json_bytes(settings)}


def _name_class(tokenizer: Tokenizer, model: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """A family's class rebuilds parts of a tokenizer, so only the source's class gives the source's ids."""
    files = tokenizer.files()
    family = huggingface.family_of(files) if huggingface.MODEL in files else families.GENERIC
    if settings.pop("auto_map", None):
        warn_alone("The code that the tokenizer's auto_map names is not exported. The export goes by its files alone.")
        family = families.GENERIC
    if family == families.LLAMA and families.byte_level_steps(model):
        family = families.GENERIC
    if family == families.LLAMA and settings.get("add_prefix_space"):
        del settings["add_prefix_space"]  # It is the default, and would have transformers 4 look for a tokenizer.model.
    settings["tokenizer_class"] = family


def _warn_if_rebuilt(model: tokenizers.Tokenizer, settings: dict[str, Any], family: str) -> None:
    """The source may name a class that does not fit it, and every Qwen2 model gets Qwen's, whatever we name."""
    if family not in (*families.BYTE_LEVEL, families.LLAMA):
        return
    rebuilt = copy.deepcopy(model)
    if family == families.LLAMA:
        families.apply_llama_rules(rebuilt, settings)
    else:
        families.apply_byte_level_rules(rebuilt, family)
        families.apply_prefix_space(rebuilt, settings, family)
    probes = _PROBE, f" {_PROBE}</s>{_PROBE}"  # Llama's older files differ only at a first space or a special token.
    if any(rebuilt.encode(probe).ids != model.encode(probe).ids for probe in probes):
        warn_alone(
            f"transformers' AutoTokenizer will read this tokenizer as a {family}, whose rules give other ids than "
            "megafp8 takes from its files. To get those, load it with PreTrainedTokenizerFast.from_pretrained."
        )
