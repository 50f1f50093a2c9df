"""Read documents from JSON Lines, JSON, Parquet and plain text, in bounded memory.

Reading only cuts a file into records. `texts` parses and checks one, so that workers can share that work.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megafp8.config.flags import flag
from megafp8.errors import UserError
from megafp8.preprocess.decoding import open_stored, open_text
from megafp8.preprocess.inputs import JSON_SUFFIXES, content_suffix, find_files
from megafp8.preprocess.json_values import json_values
from megafp8.preprocess.lines import json_lines, paragraphs, text_lines, whole_text
from megafp8.preprocess.parquet import parquet_rows
from megafp8.preprocess.records import Record

_JSON_READERS = {"json": json_values, "jsonl": json_lines}
_TEXT_READERS = {"file": whole_text, "paragraph": paragraphs, "line": text_lines}


@dataclass(frozen=True)
class InputConfig:
    """Input."""

    input: tuple[str, ...] = flag(
        (), "Files, globs and folders; gzip, zstd, bzip2 and xz are unpacked. Required.", path=True
    )
    json_keys: tuple[str, ...] = flag((), "Keys or Parquet columns that hold the text; text if unset.")
    input_format: str = flag("auto", "How to read files other than Parquet.", choices=["auto", "jsonl", "json", "text"])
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
    value = record.value
    if record.kind == "json":
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise record.error(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1}).") from None
        except (RecursionError, ValueError) as error:
            raise record.error(f"the JSON cannot be read ({error}).") from None
    if record.kind == "text":
        if len(config.keys) > 1:
            raise record.error("plain text has no keys, so it cannot serve several --json-keys.")
        value = {config.keys[0]: value}
    if not isinstance(value, dict):
        raise record.error(f'expected an object such as {{"{config.keys[0]}": "..."}}, but found {_shown(value)}.')
    return [_sequences(record, value, key) for key in config.keys]


def _sequences(record: Record, fields: dict[str, Any], key: str) -> list[str]:
    if key not in fields:
        raise record.error(f"there is no key {key!r}. Keys found: {', '.join(fields) or 'none'}. Set --json-keys.")
    sequences = fields[key] if isinstance(fields[key], list) else [fields[key]]
    for text in sequences:
        if not isinstance(text, str):
            raise record.error(f"{key!r} must be a string or a list of strings, but holds {_shown(text)}.")
        try:
            if not text.isascii():
                text.encode()
        except UnicodeEncodeError as error:
            if record.kind == "text":
                record = record._replace(number=record.number + text.count("\n", 0, error.start))
            raise record.error(
                "the text is not valid UTF-8, or has half of a surrogate pair. "
                "Save the file as UTF-8, or name its --encoding."
            ) from None
    return sequences


def _shown(value: object) -> str:
    return json.dumps(value, default=repr)[:40]


class DocumentReader:
    """The records of all input files, in order."""

    def __init__(self, config: InputConfig) -> None:
        if not config.input:
            raise UserError("Give --input: files, globs or folders of text.")
        try:
            b" ".decode(config.encoding or "utf-8", errors="ignore")
        except LookupError:
            raise UserError(f"--encoding {config.encoding} is unknown. Try utf-8, cp1252 or latin-1.") from None
        self._config = config
        self.files, self.passed_over = find_files(config.input)
        self._sizes = [path.stat().st_size if path.is_file() else 0 for path in self.files]
        self.total_bytes = sum(self._sizes)
        self.done_bytes = 0  # Of the files as stored.

    def __iter__(self) -> Iterator[Record]:
        earlier_bytes = 0
        for path, size in zip(self.files, self._sizes, strict=True):
            try:
                with open_stored(path) as stored:
                    for count, record in enumerate(_records(stored, path, self._config)):
                        if size and count % 64 == 0:
                            self.done_bytes = earlier_bytes + stored.tell()
                        yield record
            except (UserError, MemoryError):
                raise
            except Exception as error:  # Each library that xopen may pick has an error class of its own.
                cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
                raise UserError(f"Cannot read {path}: {cause}.") from None
            earlier_bytes += size
            self.done_bytes = earlier_bytes


def _records(stored: io.BufferedReader, path: Path, config: InputConfig) -> Iterator[Record]:
    if stored.peek(5).startswith(b"PAR1\x15") or content_suffix(path) == ".parquet":
        yield from parquet_rows(stored, path, config.keys)
        return
    text = open_text(stored, path, config.encoding)
    with text.file:
        kind = _guess_format(path, text.start) if config.input_format == "auto" else config.input_format
        read = _TEXT_READERS[config.text_unit] if kind == "text" else _JSON_READERS[kind]
        yield from read(text.file, place=f"{path}, line", limit=config.max_document_chars)


def _guess_format(path: Path, start: str) -> str:
    """The content decides where it can, since JSON of either layout comes under any suffix."""
    suffix = content_suffix(path)
    start = start.lstrip()
    if start.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix in (".csv", ".tsv"):
        raise UserError(f"{path} is a table. Convert it to JSON Lines or Parquet, or give --input-format text.")
    is_array_of_objects = re.match(r'\[\s*\{\s*"', start)
    is_indented_object = re.match(r'\{[ \t]*[\r\n]\s*"', start)
    if is_array_of_objects or is_indented_object or (suffix == ".json" and start.startswith("[")):
        return "json"
    if suffix in JSON_SUFFIXES or re.match(r'\{\s*"', start):
        return "jsonl"
    return "text"
