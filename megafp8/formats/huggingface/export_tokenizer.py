"""Restate a tokenizer as the `tokenizer.json` that Hugging Face's libraries load."""

import json

from megafp8.errors import UserError
from megafp8.tokenizer.huggingface import CHAT_TEMPLATE
from megafp8.tokenizer.restated import restated
from megafp8.tokenizer.tokenizers import Tokenizer

_PROBE = "The 2 quick foxes jumped,\n  didn't they?\tNaïve café: 1024 → 東京 (x_y = 3.5)."


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Files that give the same ids as `tokenizer`. NullTokenizer has no text, and so no files."""
    files = tokenizer.files()
    if not files:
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
    # Under a family's own class, transformers would rebuild parts of the tokenizer in that family's way.
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    exported = {"tokenizer.json": model.to_str().encode()}
    if CHAT_TEMPLATE in files:
        exported[CHAT_TEMPLATE] = files[CHAT_TEMPLATE]
        settings["chat_template"] = files[CHAT_TEMPLATE].decode()  # Where older programs look for it.
    return exported | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}
