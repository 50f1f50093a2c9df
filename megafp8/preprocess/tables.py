"""Cut Parquet and Arrow files into records, one for each row. `limit` is the most characters that one may have.

Both formats store a repeated value once, so a small file can stand for gigabytes. Rows therefore become Python's
strings one at a time, and only once they are known to fit the limit.
"""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from megafp8.errors import UserError
from megafp8.preprocess.notes import listed
from megafp8.preprocess.records import Record

# A row group above `_BATCH_BYTES` may unpack to this many times its file's size. Prose gives less than 10.
MAX_PARQUET_EXPANSION = 1000

_BATCH_BYTES = 1 << 28  # What the Parquet rows that are unpacked together take at worst.
_BATCH_ROWS = 256
_SMALL_FILE_BYTES = 1 << 20
_MOST_BYTES_PER_CHAR = 4


class Columns(NamedTuple):
    """Those to read. If they are `optional`, a table needs only one of them."""

    keys: tuple[str, ...]
    optional: bool

    def among(self, schema: pyarrow.Schema, path: Path) -> tuple[str, ...]:
        names = schema.names
        for key in self.keys:
            if key not in names and not self.optional:
                raise UserError(f"{path} has no column {key!r}. Columns found: {listed(names)}. Set --json-keys.")
            if names.count(key) > 1:
                raise UserError(f"{path} has several columns named {key!r}. Rename all but the one to read.")
        if not (found := tuple(key for key in self.keys if key in names)):
            raise UserError(f"{path} has none of the columns {listed(self.keys)}. Columns found: {listed(names)}.")
        return found


def table_rows(kind: str, file: io.BufferedReader, path: Path, columns: Columns, limit: int) -> Iterator[Record]:
    """`kind` is "Parquet", "Arrow file" or "Arrow stream"."""
    read = {"Parquet": _parquet_batches, "Arrow file": _arrow_file_batches, "Arrow stream": _arrow_stream_batches}[kind]
    place = f"{path}, row"
    number = 0
    try:
        for batch in read(file, path, columns):
            keys = columns.among(batch.schema, path)
            for cells in zip(*map(batch.column, keys), strict=True):
                number += 1
                yield _record(place, number, dict(zip(keys, cells, strict=True)), limit)
    except MemoryError:
        raise
    except (pyarrow.ArrowException, EOFError, OSError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UserError(f"Cannot read {path} as {kind.split()[0]}: {cause}.") from None


def _parquet_batches(file: io.BufferedReader, path: Path, columns: Columns) -> Iterator[pyarrow.RecordBatch]:
    """Batches of so few rows that they are safe to unpack.

    A row's size is unknown until it is unpacked, but no value is larger than its whole row group. A list may repeat
    such a value any number of times, so in a small file lists are read with each distinct value kept once. In a large
    one that would be slow. A column's own size would be a closer bound, but pyarrow aborts the process if it is asked
    for that of a damaged one.
    """
    stored_bytes = os.fstat(file.fileno()).st_size
    metadata = pyarrow.parquet.read_metadata(file)
    stored = map(metadata.schema.column, range(metadata.num_columns))
    lists = [column.path for column in stored if column.max_repetition_level > 0]
    table = pyarrow.parquet.ParquetFile(
        file,
        metadata=metadata,
        read_dictionary=lists if stored_bytes <= _SMALL_FILE_BYTES else None,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
    )
    keys = columns.among(table.schema_arrow, path)
    rows = 0
    for group in range(metadata.num_row_groups):
        group_bytes = max(1, metadata.row_group(group).total_byte_size)
        if group_bytes > max(_BATCH_BYTES, MAX_PARQUET_EXPANSION * stored_bytes):
            raise UserError(
                f"{path} has {stored_bytes:,} bytes, but a row group of it would unpack to {group_bytes:,}. "
                f"The limit is {MAX_PARQUET_EXPANSION:,} times the stored size. Write it in smaller row groups."
            )
        batch_rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // group_bytes))
        for batch in table.iter_batches(batch_rows, row_groups=[group], columns=list(keys), use_threads=False):
            rows += batch.num_rows
            yield batch
    if rows != metadata.num_rows:  # pyarrow passes over a page whose header is damaged.
        raise EOFError(f"its pages hold {rows:,} of its {metadata.num_rows:,} rows")


def _arrow_file_batches(file: io.BufferedReader, path: Path, columns: Columns) -> Iterator[pyarrow.RecordBatch]:
    schema = pyarrow.ipc.open_file(file).schema
    keys = columns.among(schema, path)
    options = pyarrow.ipc.IpcReadOptions(included_fields=list(map(schema.get_field_index, keys)), use_threads=False)
    reader = pyarrow.ipc.open_file(file, options=options)
    for index in range(reader.num_record_batches):
        yield _validated(reader.get_batch(index), keys)


def _arrow_stream_batches(file: io.BufferedReader, path: Path, columns: Columns) -> Iterator[pyarrow.RecordBatch]:
    while file.peek(1):  # Files joined with cat hold several streams.
        reader = pyarrow.ipc.open_stream(_NoShortReads(file), options=pyarrow.ipc.IpcReadOptions(use_threads=False))
        keys = columns.among(reader.schema, path)
        for batch in reader:
            yield _validated(batch, keys)


class _NoShortReads(io.RawIOBase):
    """pyarrow takes the end of the file for a stream's closing mark, so it would miss a cut between two batches."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise EOFError("it ends before the stream's closing mark")
        return data


def _validated(batch: pyarrow.RecordBatch, keys: tuple[str, ...]) -> pyarrow.RecordBatch:
    """Arrow uses a file's offsets as they are, so a damaged one would be read from outside the buffer."""
    batch = batch.select(keys)
    batch.validate(full=True)
    return batch


def _record(place: str, number: int, cells: dict[str, pyarrow.Scalar], limit: int) -> Record:
    fields = {}
    chars = 0
    for key, cell in cells.items():
        is_list = isinstance(cell, pyarrow.ListScalar) and cell.is_valid
        if is_list and len(cell) > limit:
            return Record(place, number, kind="large")
        values = []
        for item in cell.values if is_list else [cell]:
            if isinstance(item, pyarrow.DictionaryScalar) and item.is_valid:
                item = item.value
            if isinstance(item, pyarrow.BinaryScalar) and item.is_valid:  # Some writers store text as bytes.
                stored = item.as_buffer()
                if len(stored) > _MOST_BYTES_PER_CHAR * limit:
                    return Record(place, number, kind="large")
                value = str(stored, "utf-8", errors="surrogateescape")
            else:
                value = item.as_py()
            values.append(value)
            if isinstance(value, str):
                chars += len(value)
            if chars > limit:
                return Record(place, number, kind="large")
        fields[key] = values if is_list else values[0]
    return Record(place, number, kind="value", value=fields, chars=chars)
