"""The manifest: a checkpoint's settings, and where each box of each tensor lies."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from megafp8.checkpoint.folder import saved_steps, step_folder
from megafp8.checkpoint.reading import parsing, read_json
from megafp8.errors import DamagedCheckpoint, UserError

NAME = "manifest.json"
FORMAT, VERSION = "megafp8", 1


class Stored(NamedTuple):
    """One box of a tensor, row after row in one file. The manifest holds it as a list."""

    file: str
    offset: int
    start: list[int]
    size: list[int]
    crc32: int


def encode(content: dict[str, Any]) -> bytes:
    content = json.loads(json.dumps(content))  # As a reader will see it.
    return _canonical({"format": FORMAT, "version": VERSION, "crc32": zlib.crc32(_canonical(content)), **content})


def read(folder: Path) -> dict[str, Any]:
    content = read_json(path := folder / NAME)
    with parsing(path):
        format, version = content.pop("format"), content.pop("version")
        if format == FORMAT and version > VERSION:
            raise UserError(
                f"{folder} has format version {version}, and this megafp8 reads up to {VERSION}. Upgrade it."
            )
        if (format, version, content.pop("crc32")) != (FORMAT, VERSION, zlib.crc32(_canonical(content))):
            raise DamagedCheckpoint(f"{path} is altered: it fails its checksum.")
    return content


def _canonical(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def native_steps(root: Path) -> list[int]:
    """The folder's checkpoints in megafp8's own format, in ascending order."""
    return [step for step in saved_steps(root) if (step_folder(root, step) / NAME).exists()]
