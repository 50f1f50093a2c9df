"""Read documents from JSON Lines, JSON, Parquet, Arrow and plain text, in bounded memory.

Reading only cuts a file into records. `texts` parses and checks one, so that workers can share that work.
"""

import contextlib
import io
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from megafp8.config.flags import flag
from megafp8.errors import UserError, needs_extra
from megafp8.preprocess.compression import open_stored, unpacked
from megafp8.preprocess.decoding import open_text
from megafp8.preprocess.fields import parsed, sequences
from megafp8.preprocess.inputs import JSON_SUFFIXES, TABLE_SUFFIXES, content_suffix, find_files
from megafp8.preprocess.json_values import json_values
from megafp8.preprocess.lines import json_lines, paragraphs, text_lines, whole_text
from megafp8.preprocess.notes import listed, listed_files
from megafp8.preprocess.records import Record

_JSON_READERS = {"json": json_values, "jsonl": json_lines}
_TEXT_READERS = {"file": whole_text, "paragraph": paragraphs, "line": text_lines}
_TABLE_MARKS = {b"PAR1\x15": "Parquet", b"ARROW1\0\0": "Arrow file", b"\xff\xff\xff\xff": "Arrow stream"}
_HELD_OUT = re.compile(r"(test|valid|validation|dev)[-_.]")  # How the Hub names the files of those splits.


@dataclass(frozen=True)
class InputConfig:
    """Input."""

    input: tuple[str, ...] = flag((), "Files, globs and folders; gzip, zstd, bzip2 and xz are unpacked.", path=True)
    json_keys: tuple[str, ...] = flag((), "Keys or columns that hold the text; text if unset.")
    input_format: str = flag(
        "auto", "How to read files other than Parquet and Arrow.", choices=["auto", "jsonl", "json", "text"]
    )
    text_unit: str = flag("file", "What makes a document in plain text.", choices=["file", "paragraph", "line"])
    encoding: str | None = flag(None, "Encoding of files without a byte order mark; UTF-8 or UTF-16 if unset.")
    max_document_chars: int = flag(32_000_000, "Refuse a document, or a line of JSON, longer than this.", at_least=1)
    skip_bad_lines: bool = flag(False, "Skip and count malformed or oversized documents instead of stopping.")

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.json_keys)) or ("text",)


def texts(record: Record, config: InputConfig) -> list[list[str]]:
    """For each key, the texts of the document's sequences. A bad document raises an error that names its place."""
    if record.kind == "large" or record.chars > config.max_document_chars:
        raise record.error(
            f"the document is longer than --max-document-chars {config.max_document_chars}. "
            "Raise that limit, or cut plain text into documents with --text-unit paragraph or line."
        )
    if record.kind == "json":
        fields = parsed(record, config.keys)
    elif record.kind == "text":
        if len(config.keys) > 1:
            raise record.error("plain text has no keys, so it cannot serve several --json-keys.")
        fields = {config.keys[0]: record.value}
    else:
        fields = record.value
    return [sequences(record, fields, key) for key in config.keys]


class DocumentReader:
    """The records of all input files, in order."""

    def __init__(self, config: InputConfig, keys_are_optional: bool = False) -> None:
        """If `keys_are_optional`, a table needs only one of them as a column."""
        self._keys_are_optional = keys_are_optional
        if not config.input:
            raise UserError("Give --input: files, globs or folders of text.")
        try:
            b" ".decode(config.encoding or "utf-8", errors="ignore")
        except (LookupError, ValueError):
            raise UserError(f"--encoding {config.encoding} is unknown. Try utf-8, cp1252 or latin-1.") from None
        self._config = config
        self.files, self.passed_over, self._split_folders = find_files(config.input)
        self._sizes = [_stored_bytes(path) for path in self.files]
        self.total_bytes = sum(self._sizes)
        self.done_bytes = 0  # Of the files as stored.
        self._empty_files: list[Path] = []
        self._kinds: set[str] = set()  # Of the files read so far.

    def __iter__(self) -> Iterator[Record]:
        earlier_bytes = 0
        for path, size in zip(self.files, self._sizes, strict=True):
            is_empty = True
            with _explained(path), open_stored(path) as stored:
                for count, record in enumerate(self._records(stored, path)):
                    if size and count % 64 == 0:
                        self.done_bytes = earlier_bytes + stored.tell()
                    if record.value != "":
                        is_empty = False
                    yield record
            if is_empty:
                self._empty_files.append(path)
            earlier_bytes += size
            self.done_bytes = earlier_bytes

    def notes(self) -> list[str]:
        """What a command must say once it has read everything: all that gave no text, and flags that did nothing."""
        idle = self._idle_flags()
        return self.file_notes() + ([f"No effect on these files: {', '.join(idle)}."] if idle else [])

    def file_notes(self) -> list[str]:
        notes = []
        if self.passed_over:
            notes.append(
                f"Passed over {len(self.passed_over):,} other files, such as {listed_files(self.passed_over)}."
            )
        if self._empty_files:
            notes.append(f"Found nothing in {len(self._empty_files):,} files: {listed_files(self._empty_files)}.")
        for folder in self._split_folders:
            notes.append(
                f"Read all the splits of {listed([str(folder)])}, any for testing included. "
                "To read one, name its folder."
            )
        held_out = [path for path in self.files if _HELD_OUT.match(path.name) and str(path) not in self._config.input]
        if held_out and any(path.name.startswith("train") for path in self.files):
            notes.append(f"Read {listed_files(held_out)} along with the training files. To leave them out, use a glob.")
        return notes

    def _idle_flags(self) -> list[str]:
        only_tables = self._kinds <= set(_TABLE_MARKS.values())
        idle = []
        if self._config.text_unit != "file" and "text" not in self._kinds:
            idle.append("--text-unit")
        if self._config.input_format != "auto" and only_tables:
            idle.append("--input-format")
        if self._config.encoding and only_tables:
            idle.append("--encoding")
        return idle

    def _records(self, stored: io.BufferedReader, path: Path) -> Iterator[Record]:
        config = self._config
        stream = unpacked(stored, path)
        for mark, kind in _TABLE_MARKS.items():
            if stream.peek(len(mark)).startswith(mark):
                self._kinds.add(kind)
                if kind != "Arrow stream" and (stream is not stored or not stored.seekable()):
                    raise UserError(
                        f"{path} holds {kind.split()[0]} data, whose index is at its end, so it cannot be read "
                        "through a pipe or from inside a compressed file. Save it as a plain file."
                    )
                yield from _table_rows(kind, stream, path, config, self._keys_are_optional)
                return
        text = open_text(stream, path, config.encoding)
        with text.file:
            if text.start.lstrip().startswith("version https://git-lfs"):
                raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            kind = _guess_format(path, text.start) if config.input_format == "auto" else config.input_format
            self._kinds.add(kind)
            read = _TEXT_READERS[config.text_unit] if kind == "text" else _JSON_READERS[kind]
            yield from read(text.file, place=f"{path}, line", limit=config.max_document_chars)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except MemoryError:
        raise UserError(
            f"Cannot read {path}: memory ran out. It is damaged, or holds too much in one document or batch of rows."
        ) from None
    except Exception as error:  # Each library that unpacks has an error class of its own.
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UserError(f"Cannot read {path}: {cause}.") from None


def _stored_bytes(path: Path) -> int:
    """A file that is missing or locked is refused now, not after hours of work on those before it."""
    with _explained(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return 0
        path.open("rb").close()
        return status.st_size


def _table_rows(
    kind: str, stream: io.BufferedReader, path: Path, config: InputConfig, optional: bool
) -> Iterator[Record]:
    try:
        from megafp8.preprocess.tables import Columns, table_rows
    except ImportError:
        raise UserError(needs_extra(f"Reading {path} as {kind.split()[0]}", "pyarrow", "data")) from None
    return table_rows(kind, stream, path, Columns(config.keys, optional), config.max_document_chars)


def _guess_format(path: Path, start: str) -> str:
    """The content decides where it can, since JSON of either layout comes under any suffix."""
    suffix = content_suffix(path)
    start = start.lstrip()
    if suffix in (".csv", ".tsv"):
        raise UserError(f"{path} is a table. Convert it to JSON Lines or Parquet, or give --input-format text.")
    is_array_of_objects = re.match(r'\[\s*\{\s*"', start)
    is_indented_object = re.match(r'\{[ \t]*[\r\n]\s*"', start)
    if is_array_of_objects or is_indented_object or (suffix == ".json" and start.startswith("[")):
        return "json"
    if suffix in JSON_SUFFIXES or re.match(r'\{\s*"', start):
        return "jsonl"
    if suffix in TABLE_SUFFIXES:  # A failed download leaves an empty file, or the server's error page.
        raise UserError(f"{path} holds neither Parquet nor Arrow data. Download it again, or give --input-format text.")
    return "text"
