"""Read documents from JSON Lines, JSON, Parquet and plain text, in bounded memory.

Reading only cuts a file into records. `texts` parses and checks one, so that workers can share that work.
"""

import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megafp8.config.flags import flag
from megafp8.errors import UserError
from megafp8.preprocess.inputs import HEAD_BYTES, JSON_SUFFIXES, content_suffix, find_files, open_text, optional_module


@dataclass(frozen=True)
class InputConfig:
    """Input."""

    input: tuple[str, ...] = flag((), "Files, globs and folders; gzip, zstd, bzip2 and xz are unpacked. Required.")
    json_keys: tuple[str, ...] = flag((), "Keys or Parquet columns that hold the text; text if unset.")
    input_format: str = flag("auto", "How to read files other than Parquet.", choices=["auto", "jsonl", "json", "text"])
    text_unit: str = flag("file", "What makes a document in plain text.", choices=["file", "paragraph", "line"])
    encoding: str | None = flag(None, "Encoding of files without a byte order mark; UTF-8 or UTF-16 if unset.")
    max_document_chars: int = flag(32_000_000, "Refuse a document, or a line of JSON, longer than this.", at_least=1)
    skip_bad_lines: bool = flag(False, "Skip and count malformed or oversized documents instead of stopping.")

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.json_keys)) or ("text",)


class Record(NamedTuple):
    """One document as it was read."""

    place: str  # The file, and the word "line" or "row".
    number: int
    kind: str  # "json": `value` is unparsed; "value": it is parsed; "text": plain text; "large": it was not kept.
    value: Any
    chars: int

    def error(self, cause: object) -> UserError:
        return UserError(f"{self.place} {self.number}: {cause}")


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
            text.isascii() or text.encode()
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
            b" ".decode(config.encoding or "utf-8", "ignore")
        except LookupError:
            raise UserError(f"--encoding {config.encoding} is unknown. Try utf-8, cp1252 or latin-1.") from None
        self._config = config
        self.files, self.passed_over = find_files(config.input)
        self._sizes = [path.stat().st_size if path.is_file() else 0 for path in self.files]
        self.total_bytes = sum(self._sizes)
        self.done_bytes = 0  # Of the files as stored.

    def __iter__(self) -> Iterator[Record]:
        before = 0
        for path, size in zip(self.files, self._sizes, strict=True):
            try:
                with open(path, "rb", buffering=HEAD_BYTES) as raw:
                    assert isinstance(raw, io.BufferedReader)
                    for count, record in enumerate(_records(raw, path, self._config)):
                        if size and count % 64 == 0:
                            self.done_bytes = before + raw.tell()
                        yield record
            except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
                cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
                raise UserError(f"Cannot read {path}: {cause}.") from None
            self.done_bytes = before = before + size


def _records(raw: io.BufferedReader, path: Path, config: InputConfig) -> Iterator[Record]:
    if raw.peek(5).startswith(b"PAR1\x15") or content_suffix(path) == ".parquet":
        yield from _parquet_rows(raw, path, config.keys)
        return
    file, start = open_text(raw, path, config.encoding)
    kind = _guess_format(path, start) if config.input_format == "auto" else config.input_format
    place, limit = f"{path}, line", config.max_document_chars
    with file:
        if kind == "json":
            yield from _JsonValues(file, place, limit)
        elif kind == "jsonl":
            for number, line in _lines(file, limit):
                if line is None:
                    yield Record(place, number, "large", None, 0)
                elif line := line.strip("\ufeff\x1a\t\n "):  # Files joined with cat keep each one's byte order mark.
                    yield Record(place, number, "json", line, len(line))
        elif config.text_unit == "file":
            text = file.read(limit + 1)
            body = text.rstrip("\n")  # Editors differ in how many line breaks they leave at the end.
            yield Record(place, 1, "text", body and body + "\n", len(text))
        else:
            yield from _text_pieces(file, place, limit, config.text_unit == "line")


def _guess_format(path: Path, start: str) -> str:
    suffix, start = content_suffix(path), start.lstrip()
    if start.startswith("version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix in (".csv", ".tsv"):
        raise UserError(f"{path} is a table. Convert it to JSON Lines or Parquet, or give --input-format text.")
    if re.match(r'\[\s*\{\s*"|\{[ \t]*[\r\n]\s*"', start) or (suffix == ".json" and start.startswith("[")):
        return "json"
    return "jsonl" if suffix in JSON_SUFFIXES or re.match(r'\{\s*"', start) else "text"


def _lines(file: io.TextIOWrapper, limit: int) -> Iterator[tuple[int, str | None]]:
    """Numbered lines. One past `limit` comes as None at once, and is read to its end only if the caller goes on."""
    number = 0
    while line := file.readline(limit + 1):
        number += 1
        if len(line) <= limit or line.endswith("\n"):
            yield number, line
            continue
        yield number, None
        while line and not line.endswith("\n"):
            line = file.readline(1 << 20)


def _text_pieces(file: io.TextIOWrapper, place: str, limit: int, single_lines: bool) -> Iterator[Record]:
    """Each line that is not blank, or each run of them, without its last line break."""
    lines: list[str] = []
    first = chars = 0

    def finished() -> Iterator[Record]:
        if 0 < chars <= limit + 1:
            text = "".join(lines).removesuffix("\n")
            yield Record(place, first, "text", text, len(text))

    for number, line in _lines(file, limit):
        blank = line is not None and line.isspace()
        if blank or single_lines:
            yield from finished()
            lines, chars = [], 0
        if not blank and chars <= limit + 1:
            first = first if chars else number
            lines.append(line or "")
            chars += limit + 2 if line is None else len(line)
            if chars > limit + 1:
                yield Record(place, first, "large", None, 0)
    yield from finished()


class _JsonValues:
    """The items of a JSON array, or objects that follow one another over several lines each.

    After a syntax error nothing marks where the next document starts, so these cannot be skipped.
    """

    def __init__(self, file: io.TextIOWrapper, place: str, limit: int) -> None:
        self._file, self._place, self._limit = file, place, limit
        self._buffer, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[Record]:
        while mark := self._peek():
            if mark != "[":
                yield self._value()
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self._value()
                if self._peek() == ",":
                    self._advance(self._at + 1)
                elif self._peek() != "]":
                    raise UserError(f"{self._place} {self._line}: not valid JSON (the array lacks a ',' or its ']').")
            self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        """Double what is held, so that a long value is parsed only a few times."""
        more = self._file.read(max(HEAD_BYTES, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """Move to the next character that is not a space, and return it; nothing at the end of the file."""
        while not (match := _MARK.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._fill():
                return ""
        self._advance(match.start())
        return match[0]

    def _value(self) -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if unfinished and len(self._buffer) - self._at > self._limit:
                    raise UserError(
                        f"{self._place} {self._line}: the document is longer than --max-document-chars {self._limit}."
                    ) from None
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                if not (unfinished and self._fill()):
                    raise UserError(
                        f"{self._place} {line}: not valid JSON ({error.msg.removesuffix(' at')})."
                    ) from None
            except (RecursionError, ValueError) as error:
                raise UserError(f"{self._place} {self._line}: the JSON cannot be read ({error}).") from None
        record = Record(self._place, self._line, "value", value, end - self._at)
        self._advance(end)
        return record


_MARK, _DECODER = re.compile(r"[^\s\ufeff]"), json.JSONDecoder()


def _parquet_rows(raw: io.BufferedReader, path: Path, keys: tuple[str, ...]) -> Iterator[Record]:
    arrow, parquet = (optional_module(name, "Reading Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        table = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        columns = table.schema_arrow.names
        if missing := [key for key in keys if key not in columns]:
            raise UserError(
                f"{path} has no column {missing[0]!r}. Columns found: {', '.join(columns)}. Set --json-keys."
            )
        batches = table.iter_batches(256, columns=list(keys), use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            # Some writers store text as bytes.
            row = {key: v.decode(errors="surrogateescape") if isinstance(v, bytes) else v for key, v in row.items()}
            parts = [part for value in row.values() for part in (value if isinstance(value, list) else [value])]
            yield Record(f"{path}, row", number, "value", row, sum(len(p) for p in parts if isinstance(p, str)))
    except arrow.ArrowException as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from None
