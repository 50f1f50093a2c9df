"""Fetch a model's files from the Hugging Face Hub into the Hub client's cache."""

import re
from pathlib import Path

from megafp8.errors import UserError


def is_hub_name(name: str) -> bool:
    """OWNER/NAME, unless OWNER is a folder here: then it is a mistyped path, and must not become another's model."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def fetch(model: str, file: str, required: bool = False) -> Path | None:
    """The local copy of one file, or None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download  # Slow to import, and only a name needs it.

    try:
        return Path(hf_hub_download(model, file))
    except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
        if isinstance(error, errors.EntryNotFoundError) and not required:
            return None
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise UserError(
            f"{model} does not exist here, and the Hugging Face Hub did not give its {file} ({reason}). "
            "Check the path or name, and the network; a gated model needs `hf auth login`."
        ) from None
