"""Fetch a model's files from the Hugging Face Hub into the Hub client's cache."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megafp8.errors import UserError


def is_hub_name(name: str) -> bool:
    """OWNER/NAME, unless OWNER is a folder here: then it is a mistyped path, and must not become another's model."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def fetch(model: str, *, required: Sequence[str] = (), optional: Sequence[str] = (), progress: bool = False) -> Path:
    """The model's folder in the cache, with the `required` files and those `optional` ones that the model has.

    Without a network, the folder holds what was fetched before. `progress` draws a bar on a terminal.
    """
    from huggingface_hub import snapshot_download  # Slow to import, and only a name needs it.
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = None if progress else True  # None leaves it to whether there is a terminal.
            super().__init__(*arguments, **options)

    files = [*required, *optional]
    reason = "the model has no such file"
    try:
        folder = Path(snapshot_download(model, allow_patterns=[glob.escape(file) for file in files], tqdm_class=Bar))
    except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
        reason = getattr(error, "strerror", None) or type(error).__name__
        if not hasattr(error, "snapshot_path"):
            raise _not_given(model, files[0], reason) from None
        folder = Path(error.snapshot_path)  # There is no network, and the cache lacks some of the files.
    for file in required:
        if not (folder / file).exists():
            raise _not_given(model, file, reason)
    return folder


def _not_given(model: str, file: str, reason: str) -> UserError:
    return UserError(
        f"{model} does not exist here, and the Hugging Face Hub did not give its {file} ({reason}). "
        "Check the path or name, and the network; a gated model needs `hf auth login`."
    )
