"""Keep one data path's tokens in a cache file, which one process writes and all ranks and later runs read.

The file is named after all that it depends on: the bytes of the conversations, the tokenizer, the template and
any date that it writes. It holds the tokens, an entry for each passage, a line of JSON, that line's length, and a
checksum of all before it.
"""

import dataclasses
import hashlib
import json
import os
import shutil
import struct
import tempfile
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np

from megafp8.console import remark, size_text
from megafp8.data.cache import identity, turn_to_build
from megafp8.data.held_file import HeldFile
from megafp8.errors import UserError
from megafp8.files import staged
from megafp8.preprocess.documents import DocumentReader, InputConfig
from megafp8.sft.conversations import KEYS
from megafp8.sft.encode import COUNTS, ENTRY, Options, Seen, Tally, encoded
from megafp8.tokenizer.chat import ChatTemplate

_VERSION = 4  # Raise it also when the same input comes to give other tokens.
_NUMBER = struct.Struct("<I")
_BLOCK_BYTES = 1 << 20
_ANNOUNCED_BYTES = 20_000_000  # Tokenizing more than this is a wait that needs explaining.


class Store:
    """Tokens stay on disk, and are read a passage at a time. Raises `ValueError` if the file is damaged."""

    def __init__(self, path: Path) -> None:
        self._file = file = HeldFile(str(path))
        end = file.size - _NUMBER.size
        if end < _NUMBER.size or _checksum(file, end) != _NUMBER.unpack(file.read(end, _NUMBER.size))[0]:
            raise ValueError("it fails its checksum")
        (length,) = _NUMBER.unpack(file.read(end - _NUMBER.size, _NUMBER.size))
        end -= _NUMBER.size + length
        facts = json.loads(file.read(end, length))
        kinds = "bad", "unanswered", "decomposed", "incomplete"
        self.tally = Tally(facts["conversations"], *(Seen(**facts[kind]) for kind in kinds))
        self.notes: list[str] = facts["notes"]
        self.fingerprint: str = facts["fingerprint"]  # Of the tokens and entries, whatever files they came from.
        self.entries = np.frombuffer(file.read(facts["token_bytes"], end - facts["token_bytes"]), ENTRY)
        self._stops = np.cumsum(self.entries["length"], dtype=np.int64)

    def passage(self, number: int, longest: int) -> tuple[np.ndarray, np.ndarray]:
        """Its first tokens, and whether each counts."""
        length = int(self.entries["length"][number])
        start = int(self._stops[number]) - length
        stored = np.frombuffer(self._file.read(4 * start, 4 * min(length, longest)), "<u4")
        return (stored % COUNTS).astype(np.int64), stored >= COUNTS


def stored(word: str, template: ChatTemplate, options: Options, cache_path: str | None) -> Store:
    """The tokens of the file, glob or folder `word`."""
    # As lines, plain text is refused at its first, and not read whole.
    try:
        reader = DocumentReader(InputConfig(input=(word,), json_keys=KEYS, text_unit="line"), keys_are_optional=True)
    except UserError as error:
        hint = " With --sft, name conversations, not token files." if os.path.exists(f"{word}.idx") else ""
        raise UserError(str(error).removeprefix("--input ") + hint) from None
    path = _folder(cache_path) / f"megafp8-{_VERSION}-{_digest(reader, template, options)}.conversations"
    found = identity(path)
    if store := _opened(path):
        return store
    with turn_to_build(path, found) as ours:
        if not ours and (store := _opened(path)):
            return store
        if ours and reader.total_bytes > _ANNOUNCED_BYTES:
            remark(f"Tokenizing {word} ({size_text(reader.total_bytes)}) into {path.parent}, once.")
        with staged(path) as file:  # After another process has failed, each finds the reason for itself.
            _write(file, reader, template, options, scratch=path.parent)
    if store := _opened(path):
        return store
    raise UserError(f"{path} was damaged as soon as it was written. Give another --data-cache-path.")


def _folder(cache_path: str | None) -> Path:
    """Without the flag: the user's cache, or the folder of temporary files if the home folder cannot be written."""
    if cache_path:
        return Path(cache_path)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "megafp8")
    nearest = next((each for each in (folder, *folder.parents) if os.path.exists(each)), folder)
    if folder.is_absolute() and os.access(nearest, os.W_OK):
        return folder
    return Path(tempfile.gettempdir(), f"megafp8-{os.getuid()}")


def _digest(reader: DocumentReader, template: ChatTemplate, options: Options) -> str:
    parts: list[object] = [template.source, tuple(options)]
    parts += [(name, hashlib.sha256(data).digest()) for name, data in sorted(template.tokenizer.files().items())]
    parts += [template.tokenizer.vocab_size, template.tokenizer.encode("Tiktoken's 2 patternsDiffer/\n")]
    parts += map(str, reader.passed_over)
    if template.day:
        parts.append(template.day.isoformat())
    for path in reader.files:
        if not path.is_file():
            raise UserError(f"{path} is a pipe or a device, and every rank must read it. Save it as a file.")
        with open(path, "rb") as file:  # Its name is in the stored notes.
            parts.append((str(path), hashlib.file_digest(file, "sha256").digest()))
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def _opened(path: Path) -> Store | None:
    try:
        return Store(path) if os.path.isfile(path) else None
    except ValueError:
        return None


def _checksum(file: HeldFile, stop: int) -> int:
    checksum = 0
    for block in range(0, stop, _BLOCK_BYTES):
        checksum = zlib.crc32(file.read(block, min(_BLOCK_BYTES, stop - block)), checksum)
    return checksum


class _Checked:
    """Writes to a file, and keeps the checksum of all that it wrote."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.checksum = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.checksum = zlib.crc32(data, self.checksum)


def _write(file: BinaryIO, reader: DocumentReader, template: ChatTemplate, options: Options, scratch: Path) -> None:
    tally, output = Tally(), _Checked(file)
    with tempfile.TemporaryFile(dir=scratch) as entries:
        for batch in encoded(reader, template, options, tally):
            output.write(batch.tokens.tobytes())
            entries.write(batch.entries.tobytes())
        token_bytes = file.tell()
        entries.seek(0)
        shutil.copyfileobj(entries, output)
    fingerprint = f"{token_bytes}-{output.checksum:08x}"
    facts = {**dataclasses.asdict(tally), "token_bytes": token_bytes, "fingerprint": fingerprint}
    line = json.dumps(facts | {"notes": reader.file_notes()}).encode()
    output.write(line + _NUMBER.pack(len(line)))
    file.write(_NUMBER.pack(output.checksum))
