"""The manifest: a checkpoint's settings and history, and where each box of each tensor lies."""

import contextlib
import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from megafp8.checkpoint.history import History
from megafp8.checkpoint.reading import crc32, parsing, read_json
from megafp8.checkpoint.records import record, require_known
from megafp8.config import ModelConfig
from megafp8.errors import DamagedCheckpoint, UserError

NAME = "manifest.json"
# A copy of the manifest's history. A large model's manifest has megabytes, and a launch looks at every step's history.
HISTORY = "history.json"
TOKENIZER = "tokenizer"  # The folder of its files.
AVERAGE = "average-"  # Starts the `stretch` of a mean of checkpoints, which no run led to.
FORMAT, VERSION = "megafp8", 2
MAX_MANIFEST_BYTES = 2**30  # A model of 70 billion parameters has 14 MB.

_KEYS = (
    *("history", "flags", "model", "tokenizer", "progress", "layout", "has_moments", "extension"),
    *("files", "tokenizer_crc32", "tensors"),
)
TENSOR_KEYS = ("shape", "dtype", "boxes", "pieces")
_FILE_NAME = re.compile(rf"({TOKENIZER}/)?\w[\w.-]*")  # Pruning deletes these, so none may lead out of the folder.


class Stored(NamedTuple):
    """One box of a tensor, row after row in one file. The manifest holds it as a list."""

    file: str
    offset: int
    start: list[int]
    size: list[int]
    crc32: int


def axes(model: ModelConfig) -> tuple[str, ...]:
    """The groups whose sizes are the manifest's `layout`."""
    return ("tp", "cp", "pp", "dp", *(("ep", "etp") if model.num_experts else ()))


def encode(content: dict[str, Any]) -> bytes:
    content = json.loads(json.dumps(content))  # As a reader will see it.
    return _canonical({"format": FORMAT, "version": VERSION, "crc32": crc32(_canonical(content)), **content})


def encode_history(history: History) -> bytes:
    return encode(dataclasses.asdict(history))


def read(folder: Path, checked: bool = True) -> dict[str, Any]:
    """The content in today's version. A rank may leave the checksum to another that reads the same file."""
    path = folder / NAME
    version, checksum, content = _unsealed(path, checked)
    with parsing(path):
        content = upgraded(content, version, checksum)
        require_known(content, _KEYS, path)
        for name in [*content["files"], *content["tokenizer_crc32"]]:
            if not _FILE_NAME.fullmatch(name):
                raise ValueError(f"it lists the file {name!r}")
    return content


def upgraded(content: dict[str, Any], version: int, checksum: int) -> dict[str, Any]:
    """An older manifest as today's version would have it, with None or 0 for what it did not record."""
    if version < 2:
        progress = content["progress"]
        extras = {name: state for name, state in progress["extras"].items() if name != "launch"}
        # The checksum covers those of all its tensors, so it tells this checkpoint from any other.
        history = History(stretch=f"v1-{checksum:08x}", step=progress["iteration"])
        content = {
            **content,
            "history": dataclasses.asdict(history),
            "flags": None,
            "progress": {**progress, "consumed_tokens": 0, "extras": extras},
            "extension": content.get("extension"),
        }
    return content


def stored_history(folder: Path) -> History | None:
    """None for another program's checkpoint, and for one that cannot be read. That is for its reader to report."""
    with contextlib.suppress(UserError), parsing(folder / HISTORY):
        return record(History, _unsealed(folder / HISTORY, checked=True)[2], folder / HISTORY)
    with contextlib.suppress(UserError), parsing(folder / NAME):
        status = (folder / NAME).stat()
        return _history_in_manifest(folder, (status.st_ino, status.st_size, status.st_mtime_ns))
    return None


def stored_model(folder: Path) -> ModelConfig | None:
    """None where `stored_history` may be."""
    with contextlib.suppress(UserError), parsing(folder / NAME):
        return record(ModelConfig, read(folder, checked=False)["model"], folder / NAME)
    return None


@functools.lru_cache(maxsize=2**16)
def _history_in_manifest(folder: Path, stamp: tuple[int, ...]) -> History:
    """Pruning asks at every save, so it is read again only when the file has another `stamp`."""
    return record(History, read(folder)["history"], folder / NAME)


def _unsealed(path: Path, checked: bool) -> tuple[int, int, dict[str, Any]]:
    """The version, the checksum and the content of a file that `encode` made."""
    with parsing(path):
        if (size := path.stat().st_size) > MAX_MANIFEST_BYTES:
            raise DamagedCheckpoint(f"{path} has {size:,} bytes, and a manifest has at most {MAX_MANIFEST_BYTES:,}.")
        content = read_json(path)
        format, version = content.pop("format"), content.pop("version")
        if format == FORMAT and version > VERSION:  # Before any other key is asked for, since it may have none of them.
            raise UserError(
                f"{path.parent} has format version {version}, and this megafp8 reads up to {VERSION}. Upgrade it."
            )
        if format != FORMAT or type(version) is not int or version not in range(1, VERSION + 1):
            raise DamagedCheckpoint(f"{path} is altered: it names no format of megafp8.")
        checksum = content.pop("crc32")
        if checked and checksum != crc32(_canonical(content)):
            raise DamagedCheckpoint(f"{path} is altered: it fails its checksum.")
    return version, checksum, content


def _canonical(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()
