"""Read a tokenizer's files."""

import json
from pathlib import Path

from megafp8.errors import UserError

MAX_TOKENIZER_BYTES = 500_000_000  # Of one file. A vocabulary of 256,000 tokens takes about 35 MB.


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
