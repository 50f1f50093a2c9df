"""Read a tokenizer's files."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megafp8.errors import UserError

MAX_TOKENIZER_BYTES = 500_000_000  # Of one file. A vocabulary of 256,000 tokens takes about 35 MB.

Find = Callable[[str], Path | None]  # A tokenizer's file by its name, or None if it has no such file.


def in_folder(folder: Path) -> Find:
    """A link to nowhere, as a badly copied cache has, is a file that cannot be read and not one that is absent."""
    return lambda name: folder / name if os.path.lexists(folder / name) else None


def read_file(path: Path) -> bytes:
    """All of it, unless it is far too large, as a model's weights that were named by mistake are."""
    size = path.stat().st_size
    if path.is_char_device() or size > MAX_TOKENIZER_BYTES:
        raise UserError(
            f"{path} is no tokenizer's file, which has at most {MAX_TOKENIZER_BYTES:,} bytes. Check the path."
        )
    return path.read_bytes()


def decoded(data: bytes) -> str:
    """The text of a file that an editor may have saved again, with a byte order mark or in UTF-16."""
    return data.decode(json.detect_encoding(data))


def read_utf8(path: Path | None) -> bytes | None:
    try:
        return decoded(read_file(path)).encode() if path else None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Repair it, or fetch it again.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not text ({error}). Save it in UTF-8, or fetch it again.") from None


def read_json(path: Path | None) -> dict[str, Any]:
    """Empty if there is no file."""
    try:
        content = json.loads(read_utf8(path) or "{}")
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair it, or fetch it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no JSON object. Repair it, or fetch it again.")
    return content


def json_bytes(content: object) -> bytes:
    return json.dumps(content, indent=2).encode()
